"""--curriculum: draw prompts by the chance that their next group is not tied.

A tied group has no gradient, and a row that was tied last time is mostly tied again. So a row's history is the outcome
of its last two groups, and the run itself counts how often each history is followed by an untied group. That share is
the row's chance. Only equality and order of rewards are used, so their scale does not matter.

The next rows are those with the highest chance^2 x draws waited. Without the square, many rows of a small chance would
outweigh the few that teach. A row that is unseen, or has waited five epochs, comes first, so none is given up. Nothing
is random: ranks that see the same rewards draw the same rows.
"""

import base64
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_grpo.data.dataset import RowOrder
from lora_grpo.records import Group

# A group's outcome. A history is 4 x the last but one + the last, with 0 for a group that has not been sampled.
_UNTIED, _TIED_AT_BEST, _TIED_BELOW = 1, 2, 3
_OUTCOMES = 4
_FADE = 1 - 1 / 40  # of a history's counts, with each of its groups, since the model changes
_PRIOR_TIES = 8  # a prior for the histories that end in a tie, or a short run would spend its draws on them
_LONGEST_WAIT = 5  # epochs


class Curriculum:
    """A `RowOrder`. The `plain` order still says how many rows a batch has, from which sources, and when they end."""

    def __init__(
        self, plain: RowOrder, sources: Sequence[list[int]], drawn: Sequence[int], saved: dict[str, Any]
    ) -> None:
        """Each of the `sources` has its rows in the order of their first visits, and has had so many `drawn`."""
        self._plain = plain
        self._sources = [np.sort(rows) for rows in sources]
        size = 1 + max(map(max, sources))
        self._source_of = np.zeros(size, np.int32)
        self._history = np.zeros(size, np.uint8)
        self._drawn_at = np.zeros(size, "<i4")  # counted in the draws from the row's source
        self._counts = np.zeros((_OUTCOMES**2, 2))  # by history: the tied and the untied groups that followed it
        ends_in_a_tie = np.arange(_OUTCOMES**2) % _OUTCOMES > _UNTIED
        self._counts[ends_in_a_tie, 0] = _PRIOR_TIES
        self._best = -sys.float_info.max  # the run's highest reward; JSON has no infinity
        for number, rows in enumerate(sources):
            self._source_of[rows] = number
            # Below 0 is unseen. The row that is next in the plain order has waited longest.
            self._drawn_at[rows] = np.roll(np.arange(-len(rows), 0), drawn[number])
        if ours := saved.get("curriculum"):  # the run may have begun without one
            self._history[:] = np.frombuffer(base64.b64decode(ours["history"]), self._history.dtype)
            self._drawn_at[:] = np.frombuffer(base64.b64decode(ours["drawn_at"]), self._drawn_at.dtype)
            self._counts[:], self._best = ours["counts"], ours["best"]

    def take(self, count: int) -> list[int]:
        rows_per_source = np.bincount(self._source_of[self._plain.take(count)])
        batch: list[int] = []
        for rows, wanted in zip(self._sources, rows_per_source, strict=False):
            if wanted:
                batch += self._draw(rows, wanted)
        return batch

    def record(self, groups: Sequence[Group]) -> None:
        scored = [[reply.reward for reply in group.replies if reply.reward is not None] for group in groups]
        self._best = max([self._best, *(max(rewards) for rewards in scored if rewards)])
        for group, rewards in zip(groups, scored, strict=True):
            if len(rewards) < 2:  # its replies failed, which says nothing of the row
                continue
            tie = _TIED_AT_BEST if rewards[0] == self._best else _TIED_BELOW
            history = self._history[group.prompt.index]
            self._counts[history] = _FADE * self._counts[history] + (group.tied, not group.tied)
            self._history[group.prompt.index] = history % _OUTCOMES * _OUTCOMES + (tie if group.tied else _UNTIED)

    def state(self) -> dict[str, Any]:
        ours = {
            "history": base64.b64encode(self._history.tobytes()).decode(),
            "drawn_at": base64.b64encode(self._drawn_at.tobytes()).decode(),
            "counts": self._counts.tolist(),
            "best": self._best,
        }
        return self._plain.state() | {"curriculum": ours}

    def _draw(self, rows: NDArray[np.int64], count: int) -> list[int]:
        """The most overdue of one source's `rows`. A source that has too few gives some twice."""
        tied, untied = self._counts.T
        chance = (untied + 1) / (tied + untied + 2)  # Laplace's rule of succession
        drawn_at = self._drawn_at[rows]
        now = drawn_at.max() + 1
        waited = now - drawn_at
        comes_first = (drawn_at < 0) | (waited >= _LONGEST_WAIT * len(rows))
        priority = np.where(comes_first, 1, chance[self._history[rows]] ** 2) * waited
        kept = min(count, len(rows))
        # Unlike `argpartition`, this settles equal priorities alike on every CPU.
        highest = np.flatnonzero(priority >= np.partition(priority, -kept)[-kept])
        chosen = rows[highest[np.argsort(-priority[highest], kind="stable")[:kept]]]
        self._drawn_at[chosen] = now + np.arange(kept)
        return np.resize(chosen, count).tolist()
