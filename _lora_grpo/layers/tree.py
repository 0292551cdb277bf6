"""The segments of one pass, as the layers in which tokens meet need them.

The segments lie end to end in one sequence, with no padding. Every other layer works a token at a
time, and never learns of the tree.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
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

from _lora_grpo.layers import attention
from _lora_grpo.layers.attention import Rule, Runs
from _lora_grpo.layers.segments import Segment

_SHORT = 64  # tokens. Segments up to this length are padded alike, and longer ones to less than twice their length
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
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        is_usual = attention.flash_can(query, value, rule) and not self._looks_ahead(rule)
        return _recomputed(self._all_at_once if is_usual else self._level_by_level, query, key, value, rule)[None]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Plain causal attention, as a `logprobs.Attend`."""
        return self.attend(layer, query, key, value, Rule(scale))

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
                given = its_query, *seen, self._mask([segment], rule, query.dtype), rule, band
                is_costly = segment.start > max(_MANY_KEYS, _MANY_TIMES * len(segment.ids))
                output = _recomputed(_over_parts, *given) if is_costly else _over_parts(*given)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    def _all_at_once(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """One kernel for the whole pass, on a copy of each segment's keys and values. All are [tokens, heads, dim]."""
        places, queries, keys = self._runs
        return attention.flash(query, key.index_select(0, places), value.index_select(0, places), queries, keys, rule)

    def _level_by_level(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """What FlashAttention cannot do, as one padded call for each level. All are [tokens, heads, dim]."""
        # The kernel that takes a mask wants as many key heads as query heads.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        query, outputs = _with_padding(query), []
        for level, key_places in zip(self._levels, self._key_places, strict=True):
            q, k, v = (x.transpose(1, 2) for x in (query[level.places], key[key_places], value[key_places]))
            outputs.append(attention.masked(q, k, v, self._mask(level.segments, rule, q.dtype), rule).transpose(1, 2))
        return self._unpadded(outputs)

    def _looks_ahead(self, rule: Rule) -> bool:
        return bool(self.sees_ahead) and (rule.window is not None or not self.ahead_only_in_windows)

    def _mask(self, segments: list[Segment], rule: Rule, dtype: torch.dtype) -> Tensor:
        """[segments, 1, queries, keys]: 0 where a query sees a key. Layers and segments that can share one do."""
        ahead = self.sees_ahead if self._looks_ahead(rule) else {}
        name = rule.window, *(segment if segment in ahead else (segment.start, segment.end) for segment in segments)
        if name not in self._masks:
            own = [torch.arange(segment.start, segment.end) for segment in segments]
            last = [ahead.get(segment, places) for segment, places in zip(segments, own, strict=True)]
            # A padding query stands at place 0, so that it sees one key and stays finite.
            at, up_to = (self._send(pad_sequence(x, batch_first=True))[:, None, :, None] for x in (own, last))
            keys = torch.arange(max(segment.end for segment in segments), device=self._device)
            unseen = keys > up_to
            if rule.window:
                unseen |= keys <= at - rule.window
            self._masks[name] = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
        return self._masks[name]

    def _places(self, segments: Sequence[Segment]) -> Tensor:
        return torch.from_numpy(np.concatenate([np.arange(len(one.ids)) + self.first[one] for one in segments]))

    @cached_property
    def _runs(self) -> tuple[Tensor, Runs, Runs]:
        def runs(lengths: list[int]) -> Runs:
            return Runs(self._send(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)), max(lengths))

        places = self._places([above for segment in self.segments for above in segment.lineage()])
        return self._send(places), runs(self._sizes), runs([segment.end for segment in self.segments])

    @cached_property
    def _key_places(self) -> list[Tensor]:
        by_level = ([self._places(segment.lineage()) for segment in level.segments] for level in self._levels)
        return [self._send(pad_sequence(places, batch_first=True)) for places in by_level]

    # Recurrence

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """Each segment starts from the state in which its parent ended. Inputs and output are [tokens, ...]."""
        blank = recurrence.blank(inputs[0])
        ended = {segment: segment.states[layer] for segment in self._earlier if layer in segment.states}
        inputs, outputs = [_with_padding(x) for x in inputs], []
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

    # Levels

    @cached_property
    def _levels(self) -> list[_Level]:
        depths: dict[Segment | None, int] = {}
        alike = defaultdict(list)
        for segment in self.segments:
            depths[segment] = depths.get(segment.parent, -1) + 1
            alike[depths[segment], ((len(segment.ids) - 1) // _SHORT).bit_length()].append(segment)
        levels = []
        for segments in (alike[kind] for kind in sorted(alike)):
            places = pad_sequence([self._places([one]) for one in segments], batch_first=True, padding_value=self.size)
            levels.append(_Level(segments, self._send((places < self.size).sum(1)), self._send(places)))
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
    for some, its_mask in zip(query.split(band, 2), mask.split(band, 2), strict=True):
        end += some.shape[2]
        outputs.append(attention.masked(some, key[:, :, :end], value[:, :, :end], its_mask[..., :end], rule))
    return torch.cat(outputs, 2)


def _recomputed(function: Callable[..., Any], *given: Any) -> Any:
    """Keep only the inputs for the backward pass. Copies of shared keys, or a scan's states, would be far larger."""
    if not torch.is_grad_enabled():
        return function(*given)
    return checkpoint(function, *given, use_reentrant=False, preserve_rng_state=False)


def _with_padding(x: Tensor) -> Tensor:
    """One more token, all zeros."""
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, 1))
