"""Attention over a tree on a GPU, in a few calls whose memory follows the tokens of the pass.

A kernel wants each sequence's keys in one piece, so a segment usually gets a copy of all the keys that it sees. Where
those copies would be too many, as with short replies behind a long beginning, neighbours share one copy, and a mask
keeps them apart.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lora_grpo.layers import attention
from lora_grpo.layers.attention import Rule, Runs
from lora_grpo.layers.segments import Segment

_COPIES = 8  # keys that may be copied for each token. They then take less memory than its other activations in a layer
_FEW_KEYS = 2**15  # so many may be copied in any pass
_SHORT = 64  # tokens. Rows up to this length are padded alike, and longer ones to less than twice their length


@dataclass
class _Rows:
    """The tokens of one padded call, as [rows, longest] places in the pass. Padding points one past the last key."""

    queries: Tensor
    keys: Tensor


class Layout:
    """Which queries meet which keys in which call. All layers that attend alike share one."""

    def __init__(
        self,
        segments: list[Segment],
        first: dict[Segment, int],
        ahead: dict[Segment, Tensor],
        flash: bool,
        device: torch.device,
    ) -> None:
        """`first` and `ahead` are a `Tree`'s `first` and `sees_ahead`. `flash` allows FlashAttention."""
        self._first, self._ahead, self._device = first, ahead, device
        self._size, self._padding = _tokens(segments), _tokens(first)
        self._masks: dict[int | None, list[Tensor]] = {}  # by window

        is_crowded = sum(segment.end for segment in segments) > max(_FEW_KEYS, _COPIES * self._padding)
        alone = [segment for segment in segments if not is_crowded or segment.end <= _COPIES * len(segment.ids)]
        rows = [] if flash else [[segment] for segment in alone]
        if is_crowded:
            crowd = set(segments).difference(alone)
            rows += _sharing_rows(segment for segment in self._depth_first if segment in crowd)
        self._flashed, self._calls = alone if flash else [], self._padded(rows)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """All are [tokens, heads, dim]."""
        if not self._calls:
            return self._flash(query, key, value, rule)
        outputs = [self._flash(query[self._flashed_queries], key, value, rule)] if self._flashed else []
        # The kernel that takes a mask wants as many key heads as query heads.
        key, value = (with_padding(x).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        if rule.window not in self._masks:
            self._masks[rule.window] = [self._mask(rows, rule.window, query.dtype) for rows in self._calls]
        for rows, mask in zip(self._calls, self._masks[rule.window], strict=True):
            q, k, v = (x.transpose(1, 2) for x in (query[self._real(rows.queries)], key[rows.keys], value[rows.keys]))
            outputs.append(attention.masked(q, k, v, mask, rule).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._order)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        copies, queries, keys = self._runs
        return attention.flash(query, key.index_select(0, copies), value.index_select(0, copies), queries, keys, rule)

    @cached_property
    def _runs(self) -> tuple[Tensor, Runs, Runs]:
        def runs(lengths: list[int]) -> Runs:
            return Runs(self._send(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)), max(lengths))

        copies = places((above for segment in self._flashed for above in segment.lineage()), self._first)
        queries, keys = [len(segment.ids) for segment in self._flashed], [segment.end for segment in self._flashed]
        return self._send(copies), runs(queries), runs(keys)

    @cached_property
    def _flashed_queries(self) -> Tensor:
        return self._send(places(self._flashed, self._first))

    def _padded(self, rows: list[list[Segment]]) -> list[_Rows]:
        """One call for the rows that have about as many queries and about as many keys."""
        alike = defaultdict(list)
        for row in rows:
            seen = dict.fromkeys(above for segment in row for above in segment.lineage())
            queries, keys = places(row, self._first), places(seen, self._first)
            alike[length_class(len(queries)), length_class(len(keys))].append((queries, keys))

        def stacked(some: Iterable[Tensor]) -> Tensor:
            return self._send(pad_sequence(list(some), batch_first=True, padding_value=self._padding))

        return [_Rows(*map(stacked, zip(*pairs, strict=True))) for pairs in alike.values()]

    def _real(self, queries: Tensor) -> Tensor:
        """Padding repeats its row's first query, so that it sees a key and stays finite."""
        return torch.where(queries == self._padding, queries[:, :1], queries)

    def _mask(self, rows: _Rows, window: int | None, dtype: torch.dtype) -> Tensor:
        """[rows, 1, queries, keys]: 0 where a query sees a key."""
        at, up_to, number, _ = self._facts[:, self._real(rows.queries)][:, :, None, :, None]
        key_at, _, key_number, last_below = self._facts[:, rows.keys][:, :, None, None, :]
        unseen = key_at > up_to
        unseen |= number < key_number
        unseen |= number > last_below
        if window:
            unseen |= key_at <= at - window
        return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)

    @cached_property
    def _facts(self) -> Tensor:
        """[4, tokens]: a token's place in its own text, the last place that it sees, and its segment's two numbers.

        Segments are numbered depth first, so all that continue one lie between its number and that of the last below.
        """
        numbers = {segment: number for number, segment in enumerate(self._depth_first)}
        last_below = {above: number for segment, number in numbers.items() for above in segment.lineage()}
        parts = []
        for segment in self._first:
            at = np.arange(segment.start, segment.end)
            up_to = self._ahead[segment].numpy() if segment in self._ahead else at
            parts.append(np.stack(np.broadcast_arrays(at, up_to, numbers[segment], last_below[segment])))
        parts.append(np.full((4, 1), -1))  # nothing continues padding
        return self._send(torch.from_numpy(np.concatenate(parts, 1)))

    @cached_property
    def _depth_first(self) -> list[Segment]:
        numbers = {segment: number for number, segment in enumerate(self._first)}
        return sorted(numbers, key=lambda segment: [numbers[above] for above in segment.lineage()])

    @cached_property
    def _order(self) -> Tensor:
        """Where each token of the pass lies among the outputs of the calls."""
        flashed = [self._flashed_queries] if self._flashed else []
        return torch.cat([*flashed, *(rows.queries.flatten() for rows in self._calls)]).argsort()[: self._size]

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)


def _sharing_rows(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Neighbours join a row until it has enough queries for its keys, if it holds most of the keys that they see."""
    rows: list[list[Segment]] = []
    seen: set[Segment] = set()
    queries = keys = 0  # of the last row
    for segment in segments:
        lineage = set(segment.lineage())
        if keys <= _COPIES * queries or _tokens(lineage - seen) > _tokens(lineage & seen):
            rows.append([])
            seen, queries, keys = set(), 0, 0
        rows[-1].append(segment)
        queries += len(segment.ids)
        keys += _tokens(lineage - seen)
        seen |= lineage
    return rows


def _tokens(segments: Iterable[Segment]) -> int:
    return sum(len(segment.ids) for segment in segments)


def places(segments: Iterable[Segment], first: dict[Segment, int]) -> Tensor:
    """Where their tokens lie in the pass."""
    return torch.from_numpy(np.concatenate([np.arange(len(one.ids)) + first[one] for one in segments]))


def length_class(length: int) -> int:
    """Equal for lengths that are padded together."""
    return ((length - 1) // _SHORT).bit_length()


def with_padding(x: Tensor) -> Tensor:
    """One more token, all zeros."""
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, 1))
