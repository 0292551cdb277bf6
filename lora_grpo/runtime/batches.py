"""Groups on their way from the engine: waiting for them on every rank, and how many replies may fail.

Each rank has a share of a batch sampled and scored, and then all ranks exchange their groups. An error travels the
same way, so that no rank is left waiting for one that has raised.
"""

import hashlib
from collections import Counter
from collections.abc import Awaitable
from concurrent.futures import Future, as_completed
from time import perf_counter
from typing import Any

from lora_grpo import event_loop, progress, ranks
from lora_grpo.errors import RunError
from lora_grpo.records import Group


class PendingBatch:
    def __init__(self, rows: list[int], replies: int, spare: int) -> None:
        """A quarter of its replies may fail, or `spare` if that is more."""
        self.rows, self._replies, self._may_fail = rows, replies, max(replies // 4, spare)
        self.seconds = 0.0  # until the last score
        self.error: RunError | None = None  # on this rank
        self._began = perf_counter()
        self._places: dict[Future[Group], int] = {}  # of this rank's groups

    def add(self, place: int, group: Awaitable[Group]) -> None:
        """Start the coroutine that gives the scored group at this place in `rows`."""

        async def timed() -> Group:
            scored = await group
            self.seconds = perf_counter() - self._began
            return scored

        future = event_loop.start(timed())
        self._places[future] = place
        progress.follow(future, "groups")

    def wait(self) -> list[Group]:
        """Give every rank all groups. If one rank has an error, all raise, and so all clean up."""
        mine: dict[int, Group] = {}
        try:
            for scored in as_completed(self._places):
                mine[self._places[scored]] = group = scored.result()
                if _failures([group]) and len(_failures([*mine.values()])) > self._may_fail:
                    break  # `check` will raise, so the rest need not be waited for
        except RunError as error:
            self.error = error
        by_place: dict[int, Group] = {}
        for theirs, seconds, error_text in ranks.gather((mine, self.seconds, self.error and str(self.error))):
            if error_text:
                raise RunError(error_text) from self.error
            by_place |= theirs
            self.seconds = max(self.seconds, seconds)
        return [by_place[place] for place in sorted(by_place)]

    def check(self, groups: list[Group]) -> None:
        """Stop the run if too many replies have failed."""
        if len(failures := _failures(groups)) > self._may_fail:
            raise RunError(f"more than a quarter of {self._replies} replies failed. The first: {failures[0]}")


def _failures(groups: list[Group]) -> list[str]:
    return [reply.failure for group in groups for reply in group.replies if reply.failure]


def seeds(seed: int, key: Any, rows: list[int]) -> list[int]:
    """One for each row, whichever rank samples it.

    A small source may stand in a batch twice, and then gets other replies the second time.
    """
    found: list[int] = []
    earlier: Counter[int] = Counter()
    for row in rows:
        name = (seed, key, row, earlier[row]) if earlier[row] else (seed, key, row)
        found.append(int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=7).digest(), "big"))
        earlier[row] += 1
    return found
