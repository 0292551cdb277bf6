"""The order in which rows are trained on. It follows from the seed, so one number resumes it on any rank count."""

import random
from collections.abc import Sequence


class Order:
    """The rows to train on, pass after pass. `position` is all of its state."""

    def __init__(self, indices: list[int], passes: int | None, seed: int, shuffle: bool, position: int = 0) -> None:
        self.position = position
        self._indices, self._passes, self._seed, self._shuffle = indices, passes, seed, shuffle
        self._shuffled: list[int] = []
        self._shuffled_for: int | None = None  # which pass

    def has_more(self) -> bool:
        return self._passes is None or self.position < self._passes * len(self._indices)

    def take(self, count: int) -> list[int]:
        """The next `count` rows: fewer at the end of a pass, and none after the last."""
        if not self.has_more():
            return []
        left_in_pass = len(self._indices) - self.position % len(self._indices)
        batch = [self.row_at(self.position + ahead) for ahead in range(min(count, left_in_pass))]
        self.position += len(batch)
        return batch

    def row_at(self, position: int) -> int:
        done, place = divmod(position, len(self._indices))
        if not self._shuffle:
            return self._indices[place]
        if self._shuffled_for != done:
            self._shuffled, self._shuffled_for = list(self._indices), done
            random.Random(f"{self._seed} {done}").shuffle(self._shuffled)
        return self._shuffled[place]


class Mixture(Order):
    """Several sources, each with its share of the draws and its own passes over its rows.

    Each draw goes to the source that is furthest behind its share, so every batch has the shares to within a row or
    two. A pass of the mixture is as many draws as the sources have rows together.
    """

    def __init__(
        self,
        sources: Sequence[list[int]],
        shares: Sequence[float],
        passes: int | None,
        seed: int,
        shuffle: bool,
        position: int = 0,
    ) -> None:
        super().__init__([index for rows in sources for index in rows], passes, seed, shuffle, position)
        self._shares = shares
        # Seeds are below 2**32, so no two sources and no two runs share one.
        self._orders = [Order(rows, None, seed + number * 2**32, shuffle) for number, rows in enumerate(sources)]
        self._drawn = [0] * len(sources)

    def row_at(self, position: int) -> int:
        if sum(self._drawn) > position:
            self._drawn = [0] * len(self._drawn)
        for _ in range(position - sum(self._drawn)):  # after a resume
            self._draw()
        source = self._draw()
        return self._orders[source].row_at(self._drawn[source] - 1)

    def _draw(self) -> int:
        draws = sum(self._drawn) + 1
        behind = [share * draws - drawn for share, drawn in zip(self._shares, self._drawn, strict=True)]
        source = behind.index(max(behind))
        self._drawn[source] += 1
        return source
