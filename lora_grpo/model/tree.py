"""The segments of one pass, as the layers in which tokens meet need them.

The segments lie end to end in one sequence, with no padding. Attention asks `Tree.attend`, and a recurrent layer asks
`Tree.recur`. Every other layer works a token at a time, and never learns of the tree.

A CPU attends segment by segment. A GPU makes a few calls, which a `Layout` plans so that their memory follows the
tokens of the pass. A kernel wants each sequence's keys in one piece, so a segment usually gets a copy of all the keys
that it sees. Where those copies would be too many, as with short replies behind a long prefix, neighbours share one
copy, and a mask keeps them apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from lora_grpo.model import attention
from lora_grpo.model.attention import Rule, Runs
from lora_grpo.model.segments import Segment

_COPIES = 8  # keys that may be copied for each token. They then take less memory than its other activations in a layer
_FEW_KEYS = 2**15  # so many may be copied in any pass
_SHORT = 64  # tokens. Rows up to this length are padded alike, and longer ones to less than twice their length
# On a CPU, a segment keeps its copy of the keys before it unless they are more than this, and so many times its own.
_MANY_KEYS, _MANY_TIMES = 256, 16
_BAND = 128  # queries in one call, on a CPU

State = tuple[Tensor, ...]  # of a recurrent layer; each part is [sequences, ...]


class Recurrence(Protocol):
    """A layer that carries a state from token to token."""

    def blank(self, like: Tensor) -> State:
        """The state of one sequence before its first token, without the sequences' axis."""

    def scan(self, inputs: Sequence[Tensor], lengths: Tensor, state: State) -> tuple[Tensor, State]:
        """Inputs and output are [sequences, tokens, ...], with zeros after each sequence's length."""

    def step(self, inputs: Sequence[Tensor], state: State) -> Tensor:
        """One token of each sequence, [sequences, ...]. It changes `state` in place."""


@dataclass
class _Level:
    """Segments of one depth and of like lengths, as rows of equal length. They depend only on the levels above."""

    segments: list[Segment]
    lengths: Tensor  # [segments]
    places: Tensor  # [segments, longest]: where each token lies in the pass; padding points one past the end


class Tree:
    """One pass. Each segment must come after its parent, unless an earlier pass has computed that with `keep`."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, keep: bool = False) -> None:
        """With `keep`, each segment stores what a later pass needs to continue it."""
        self.segments, self._device, self._keep = list(segments), device, keep
        self._sizes = [len(segment.ids) for segment in segments]
        self.size = sum(self._sizes)
        # Segments of earlier passes that these continue. Their keys are numbered after this pass's own.
        seen = dict.fromkeys([*segments, *(above for segment in segments for above in segment.lineage())])
        self._earlier = list(seen)[len(segments) :]
        self.first = dict(zip(seen, accumulate((len(segment.ids) for segment in seen), initial=0), strict=False))
        # Gemma's image tokens also see the rest of their image: for each token, the last place that it sees.
        self.sees_ahead: dict[Segment, Tensor] = {}
        self.ahead_only_in_windows = False
        self._masks: dict[tuple[object, ...], Tensor] = {}
        self._layouts: dict[tuple[bool, bool], Layout] = {}

    def _send(self, tensor: Tensor) -> Tensor:
        """To the device, without waiting for the work that is queued there."""
        return tensor.to(self._device, non_blocking=True)

    # Attention

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """From [1, heads, tokens, dim] to [1, tokens, heads, dim]. A token sees its lineage, up to itself."""
        if self._keep:
            parts = zip(self.segments, key[0].split(self._sizes, 1), value[0].split(self._sizes, 1), strict=True)
            for segment, its_key, its_value in parts:
                segment.keys_values[layer] = its_key, its_value
        if self._earlier:
            keys, values = zip(*(segment.keys_values[layer] for segment in self._earlier), strict=True)
            key, value = torch.cat([key[0], *keys], 1)[None], torch.cat([value[0], *values], 1)[None]
        if query.is_cpu:
            return self._segment_by_segment(query, key, value, rule)
        return self._in_few_calls(query, key, value, rule)

    def _segment_by_segment(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """For the CPU, where a call costs little and padding much."""
        sizes = [len(segment.ids) for segment in self.first]
        keys, values = (dict(zip(self.first, x.split(sizes, 2), strict=True)) for x in (key, value))
        simple = not (rule.window or rule.cap or rule.sinks is not None or self._looks_ahead(rule))
        outputs = []
        for segment, its_query in zip(self.segments, query.split(self._sizes, 2), strict=True):
            if simple and not segment.parent:
                output = attention.masked(its_query, keys[segment], values[segment], None, rule)
            else:
                lineage = segment.lineage()
                seen = [keys[above] for above in lineage], [values[above] for above in lineage]
                # Queries that look ahead may need any key of their segment, so they stay together.
                band = len(segment.ids) if segment in self.sees_ahead else _BAND
                given = its_query, *seen, self._mask(segment, band, rule, query.dtype), rule, band
                is_costly = segment.start > max(_MANY_KEYS, _MANY_TIMES * len(segment.ids))
                output = _recomputed(_over_parts, *given) if is_costly else _over_parts(*given)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    def _in_few_calls(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """For a GPU, where a call costs much and padding little."""
        ahead = self.sees_ahead if self._looks_ahead(rule) else {}
        flash = not ahead and attention.flash_can(query, value, rule)
        kind = bool(ahead), flash
        if kind not in self._layouts:
            self._layouts[kind] = Layout(self.segments, self.first, ahead, flash, self._device)
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        return _recomputed(self._layouts[kind].attend, query, key, value, rule)[None]

    def _looks_ahead(self, rule: Rule) -> bool:
        return bool(self.sees_ahead) and (rule.window is not None or not self.ahead_only_in_windows)

    def _mask(self, segment: Segment, band: int, rule: Rule, dtype: torch.dtype) -> Tensor:
        """[1, 1, the last `band` queries, keys]: 0 where one sees a key. Layers and segments that can share one do."""
        looks_ahead = self._looks_ahead(rule) and segment in self.sees_ahead
        first = max(segment.start, segment.end - band)
        name = rule.window, segment if looks_ahead else (first, segment.end)
        if name not in self._masks:
            at, keys = torch.arange(first, segment.end), torch.arange(segment.end)
            unseen = keys > (self.sees_ahead[segment] if looks_ahead else at)[:, None]
            if rule.window:
                unseen |= keys <= at[:, None] - rule.window
            self._masks[name] = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)[None, None]
        return self._masks[name]

    # Recurrence

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """Each segment starts from the state in which its parent ended. Inputs and output are [tokens, ...]."""
        blank = recurrence.blank(inputs[0])
        ended = {segment: segment.states[layer] for segment in self._earlier if layer in segment.states}
        inputs, outputs = [with_padding(x) for x in inputs], []
        for level in self._levels:
            starts = [ended[segment.parent] if segment.parent else blank for segment in level.segments]
            state = tuple(torch.stack(parts) for parts in zip(*starts, strict=True))
            output, state = _recomputed(recurrence.scan, [x[level.places] for x in inputs], level.lengths, state)
            ended.update(zip(level.segments, zip(*(part.unbind() for part in state), strict=True), strict=True))
            outputs.append(output)
        if self._keep:
            for segment in self.segments:
                segment.states[layer] = ended[segment]
        return self._unpadded(outputs)

    @cached_property
    def _levels(self) -> list[_Level]:
        """In an order in which each segment's parent has been scanned before it."""
        depths: dict[Segment | None, int] = {}
        alike = defaultdict(list)
        for segment in self.segments:
            depths[segment] = depths.get(segment.parent, -1) + 1
            alike[depths[segment], length_class(len(segment.ids))].append(segment)
        levels = []
        for segments in (alike[kind] for kind in sorted(alike)):
            rows = [places([segment], self.first) for segment in segments]
            padded = pad_sequence(rows, batch_first=True, padding_value=self.size)
            levels.append(_Level(segments, self._send((padded < self.size).sum(1)), self._send(padded)))
        return levels

    def _unpadded(self, outputs: list[Tensor]) -> Tensor:
        """Each level's [segments, longest, ...], back in the order of the pass."""
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._order)

    @cached_property
    def _order(self) -> Tensor:
        return torch.cat([level.places.flatten() for level in self._levels]).argsort()[: self.size]


def _over_parts(query: Tensor, keys: list[Tensor], values: list[Tensor], mask: Tensor, rule: Rule, band: int) -> Tensor:
    """`band` queries at a time, without the keys after them: the kernel would compute all that the mask hides."""
    key, value = torch.cat(keys, 2), torch.cat(values, 2)
    if query.shape[2] <= band:
        return attention.masked(query, key, value, mask, rule)
    outputs, end = [], key.shape[2] - query.shape[2]
    for some in query.split(band, 2):
        end += some.shape[2]
        its_mask = mask[..., -some.shape[2] :, -end:]  # only the distance from a query to a key counts
        outputs.append(attention.masked(some, key[:, :, :end], value[:, :, :end], its_mask, rule))
    return torch.cat(outputs, 2)


def _recomputed(function: Callable[..., Any], *given: Any) -> Any:
    """Keep only the inputs for the backward pass. Copies of shared keys, or a scan's states, would be far larger."""
    if not torch.is_grad_enabled():
        return function(*given)
    return checkpoint(function, *given, use_reentrant=False, preserve_rng_state=False)


# Attention on a GPU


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
