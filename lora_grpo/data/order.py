"""The order in which rows are trained on. It follows from the seed, so one number resumes it on any rank count."""

import itertools
import random
from collections.abc import Iterator, Sequence


class Order:
    """Batches out of an endless stream of rows. `position` is all of its state."""

    def __init__(self, rows: Iterator[int], epoch_size: int, epochs: int | None, position: int = 0) -> None:
        self.position, self._epoch_size, self._epochs = position, epoch_size, epochs
        self._rows = itertools.islice(rows, position, None)

    def take(self, count: int) -> list[int]:
        """The next `count` rows: fewer at the end of an epoch, and none after the last."""
        epoch, place = divmod(self.position, self._epoch_size)
        if self._epochs is not None and epoch >= self._epochs:
            return []
        batch = list(itertools.islice(self._rows, min(count, self._epoch_size - place)))
        self.position += len(batch)
        return batch


def repeated(indices: list[int], seed: int, shuffle: bool) -> Iterator[int]:
    """Every row, epoch after epoch."""
    for epoch in itertools.count():
        rows = list(indices)
        if shuffle:
            random.Random(f"{seed} {epoch}").shuffle(rows)
        yield from rows


def mixed(sources: Sequence[list[int]], shares: Sequence[float], seed: int, shuffle: bool) -> Iterator[int]:
    """Each draw goes to the source that is furthest behind its share, so every batch has the shares to a row or two."""
    # Seeds are below 2**32, so no two sources and no two runs share one.
    streams = [repeated(rows, seed + number * 2**32, shuffle) for number, rows in enumerate(sources)]
    drawn = [0] * len(sources)
    for draws in itertools.count(1):
        behind = [share * draws - count for share, count in zip(shares, drawn, strict=True)]
        source = behind.index(max(behind))
        drawn[source] += 1
        yield next(streams[source])
