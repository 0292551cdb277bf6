"""Replies that are decoded together and share what stands before them.

A row reads three stores of keys and values: a long beginning that all prompts have, its prompt's, and
its own. All rows of a store read it in one matrix product.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_grpo.layers import attention, decoder, segments
from lora_grpo.layers.attention import Rule
from lora_grpo.layers.head import Head
from lora_grpo.layers.models import Base
from lora_grpo.layers.segments import Segment
from lora_grpo.layers.tree import Recurrence, State, Tree
from lora_grpo.records import Prompt, Sampling

_PREFILL_TOKENS = 1024  # a pass, unless one segment is longer
_LONG_BEGINNING = 128  # tokens. A shorter one is copied to each prompt, which saves the third store's operations
_GROWTH = 64  # tokens by which the rows' own store grows


class SharedBatch:
    """The caches of the rows that are being decoded. New rows go to the end, and all logits are [rows, vocabulary].

    In `step`, the model's layers call `attend` and `recur` here, as they call a `Tree`'s in any other pass.
    """

    def __init__(self, model: Any, base: Base, prompts: Sequence[Prompt], sampling: Sampling) -> None:
        self._model, self._images, self._head, self._device = model, base.images, Head.of(model), decoder.device(model)
        self._sampling, self._longest = sampling, max(len(prompt.ids) for prompt in prompts)
        self._waiting = dict(enumerate(segments.of_prompts(prompts, base.image_token)))
        roots = {last.lineage()[0] for last in self._waiting.values()}
        root = roots.pop()
        self._common = root if not roots and len(prompts) > 1 and len(root.ids) >= _LONG_BEGINNING else None

        self._prompts: list[Segment] = []  # of each row
        self._lengths: list[int] = []  # tokens in each row's own store
        self._own: dict[int, list[Tensor]] = {}  # by layer: keys and values, [rows, heads, room, dim]
        self._states: dict[int, State] = {}  # by layer: [rows, ...]
        self._shelf: _Shelf  # made anew whenever rows join
        # Of the current step. For each row: its number, and its new token's index in its own store and in its text.
        self._rows = self._slot = self._place = torch.empty(0)
        self._width = 0  # the most tokens in any row's own store
        self._masks: dict[int | None, Tensor] = {}  # by window

    def most_rows(self, memory: int) -> int:
        """Measured on one token, since layers differ in what they keep."""
        token = Segment([0])
        decoder.hidden_states(self._model, None, Tree([token], self._device, keep=True))
        a_token, states = (
            sum(x.nbytes for xs in kept.values() for x in xs) for kept in (token.keys_values, token.states)
        )
        prompt = self._longest - (self._common.end if self._common else 0)
        return int(memory / (states + a_token * (self._sampling.max_tokens + 2 * prompt / self._sampling.n)))

    # Rows come and go

    def join(self, numbers: Sequence[int]) -> Tensor:
        """Add `sampling.n` rows for each of these prompts."""
        lasts = [self._waiting.pop(number) for number in numbers]
        logits = self._prefill(lasts)
        rows = [last for last in lasts for _ in range(self._sampling.n)]
        self._add_rows(rows, rows)
        return logits.repeat_interleave(self._sampling.n, 0)

    def pause(self, row: int) -> tuple[Segment, Segment]:
        """What `rejoin` needs once `keep` has dropped this row: its prompt, and a computed segment after it."""
        prompt, length = self._prompts[row], self._lengths[row]
        own = Segment([0] * length, prompt, shift=prompt.shift)  # a computed segment's ids only give its length
        for layer, (keys, values) in self._own.items():
            own.keys_values[layer] = keys[row, :, :length].clone(), values[row, :, :length].clone()
        own.states = {layer: tuple(part[row].clone() for part in state) for layer, state in self._states.items()}
        return prompt, own

    def rejoin(self, paused: Sequence[tuple[Segment, Segment]], ids: Sequence[list[int]]) -> Tensor:
        """Add the rows again, each after reading some more tokens."""
        lasts = [Segment(unread, own) for (_, own), unread in zip(paused, ids, strict=True)]
        logits = self._prefill(lasts)
        self._add_rows([prompt for prompt, _ in paused], lasts)
        return logits

    def _prefill(self, lasts: list[Segment]) -> Tensor:
        """The logits after each of these segments."""
        passes: list[list[Segment]] = []
        room = 0
        for segment in segments.still_needed(lasts):
            if len(segment.ids) > room:
                passes.append([])
                room = _PREFILL_TOKENS
            passes[-1].append(segment)
            room -= len(segment.ids)
        ends: dict[Segment, Tensor] = {}
        for some in passes:
            tree = Tree(some, self._device, keep=True)
            hidden = decoder.hidden_states(self._model, self._images, tree)
            places = [tree.first[segment] + len(segment.ids) - 1 for segment in some]
            ends.update(zip(some, hidden[places], strict=True))
        return self._head.logits(torch.stack([ends[last] for last in lasts]))

    def _add_rows(self, prompts: list[Segment], lasts: list[Segment]) -> None:
        """A row for each of `lasts`, whose own store begins with all that lies between its prompt and its end."""
        before = len(self._prompts)
        self._prompts += prompts
        self._lengths += [last.end - prompt.end for prompt, last in zip(prompts, lasts, strict=True)]
        room = max(self._lengths) + 1
        for layer, examples in prompts[0].keys_values.items():
            stores = [x.new_zeros(len(self._prompts), len(x), room, x.shape[-1]) for x in examples]
            for store, old in zip(stores, self._own.get(layer, ()), strict=False):
                store[:before] = _grown(old[:before], room)
            for row, (prompt, last) in enumerate(zip(prompts, lasts, strict=True), before):
                _store(stores, row, layer, last, prompt.end)
            self._own[layer] = stores
        for layer in prompts[0].states:
            new = [torch.stack(parts) for parts in zip(*(last.states[layer] for last in lasts), strict=True)]
            old_parts = self._states.get(layer, new)
            self._states[layer] = tuple(torch.cat([old[:before], x]) for old, x in zip(old_parts, new, strict=True))
        self._shelf = _Shelf(self._prompts, self._common, self._device)

    def keep(self, rows: list[int]) -> None:
        """These rows stay, in this order. A row only ever moves into the place of one that leaves."""
        for row, old in enumerate(rows):
            if row != old:
                for store in (x for kept in (self._own, self._states) for xs in kept.values() for x in xs):
                    store[row] = store[old]
        self._prompts = [self._prompts[row] for row in rows]
        self._lengths = [self._lengths[row] for row in rows]
        self._shelf.seat(self._prompts)

    # One token for each row

    def step(self, tokens: Tensor) -> Tensor:
        places = [(length, p.end + length, p.shift) for p, length in zip(self._prompts, self._lengths, strict=True)]
        self._slot, self._place, shift = torch.tensor(places).to(self._device).T
        self._rows = torch.arange(len(places), device=self._device)
        self._lengths = [length + 1 for length in self._lengths]
        self._width, self._masks = max(self._lengths), {}
        given = decoder.text_inputs((self._place + shift)[None])
        return self._head.logits(self._model.get_decoder()(input_ids=tokens[None], **given, tree=self)[0][0])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        rows, heads, shelf = len(self._prompts), key.shape[1], self._shelf
        if self._own[layer][0].shape[2] < self._width:
            self._own[layer] = [_grown(store[:rows], self._width + _GROWTH) for store in self._own[layer]]
        own_keys, own_values = (store[:rows, :, : self._width] for store in self._own[layer])
        own_keys[self._rows, :, self._slot] = key[0].transpose(0, 1)
        own_values[self._rows, :, self._slot] = value[0].transpose(0, 1)
        prompt_keys, prompt_values = shelf.stores[layer]

        query = query[0].transpose(0, 1).unflatten(1, (heads, -1))  # [rows, key heads, queries of each, dim]
        scores = [attention.scores(query, own_keys, rule)]
        scores.append(shelf.by_row(attention.scores(shelf.by_prompt(query), prompt_keys, rule)))
        if self._common:
            common_keys, common_values = self._common.keys_values[layer]
            scores.append(_by_row(attention.scores(_by_head(query), common_keys, rule), rows))
        masked = torch.cat(scores, -1).masked_fill_(self._unseen(rule.window), -torch.inf)
        weights = attention.weights(masked, rule, (heads, -1, 1)).to(value.dtype)
        on_own, on_prompt, *on_common = weights.split([x.shape[-1] for x in scores], -1)
        output = on_own @ own_values + shelf.by_row(shelf.by_prompt(on_prompt) @ prompt_values)
        if self._common:
            output += _by_row(_by_head(on_common[0]) @ common_values, rows)
        return output.flatten(1, 2)[None]

    def _unseen(self, window: int | None) -> Tensor:
        """[rows, 1, 1, keys] over the three stores, in the order of `attend`."""
        if window not in self._masks:
            common = self._common.end if self._common else 0
            now, prompt_end = self._place[:, None], (self._place - self._slot)[:, None]
            steps = torch.arange(max(self._width, self._shelf.width, common), device=self._device).expand(len(now), -1)
            in_prompt = common + steps[:, : self._shelf.width]
            in_prompt = torch.where(in_prompt < prompt_end, in_prompt, now + 1)  # padding lies in the future
            places = torch.cat([prompt_end + steps[:, : self._width], in_prompt, steps[:, :common]], 1)
            unseen = places > now
            if window:
                unseen |= places <= now - window
            self._masks[window] = unseen[:, None, None]
        return self._masks[window]

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        return recurrence.step(inputs, tuple(part[: len(self._prompts)] for part in self._states[layer]))


class _Shelf:
    """The prompts' keys and values side by side, and each row's seat at its prompt."""

    def __init__(self, rows: list[Segment], common: Segment | None, device: torch.device) -> None:
        prompts, start, self._device = list(dict.fromkeys(rows)), common.end if common else 0, device
        self._numbers = {prompt: number for number, prompt in enumerate(prompts)}
        self.width = max(prompt.end - start for prompt in prompts)
        self.stores: dict[int, list[Tensor]] = {}  # by layer: [prompts, heads, tokens, dim]
        for layer, examples in prompts[0].keys_values.items():
            self.stores[layer] = [x.new_zeros(len(prompts), len(x), self.width, x.shape[-1]) for x in examples]
            for number, prompt in enumerate(prompts):
                _store(self.stores[layer], number, layer, prompt, start)
        self.seat(rows)

    def seat(self, rows: list[Segment]) -> None:
        taken: Counter[Segment] = Counter()
        seats = []
        for prompt in rows:
            seats.append((self._numbers[prompt], taken[prompt]))
            taken[prompt] += 1
        self._seats = max(taken.values(), default=0)
        # While no seat is empty and the rows are in order, a transposition does the work of an index.
        self._in_order = seats == list(product(range(len(self._numbers)), range(self._seats)))
        self._prompt, self._seat = torch.tensor(seats, dtype=torch.long).view(-1, 2).to(self._device).T

    def by_prompt(self, x: Tensor) -> Tensor:
        """[rows, heads, queries, any] to [prompts, heads, seats * queries, any], with zeros in the empty seats."""
        if self._in_order:
            return x.unflatten(0, (-1, self._seats)).transpose(1, 2).flatten(2, 3)
        grid = x.new_zeros(len(self._numbers), x.shape[1], self._seats, *x.shape[2:])
        grid[self._prompt, :, self._seat] = x
        return grid.flatten(2, 3)

    def by_row(self, x: Tensor) -> Tensor:
        grid = x.unflatten(2, (self._seats, -1))
        return grid.transpose(1, 2).flatten(0, 1) if self._in_order else grid[self._prompt, :, self._seat]


def _store(stores: Sequence[Tensor], row: int, layer: int, last: Segment, start: int) -> None:
    """Write the keys and values of `last`'s lineage, from the token `start` on, into one row of each store."""
    for segment in last.lineage():
        if segment.end > start:
            for store, kept in zip(stores, segment.keys_values[layer], strict=True):
                store[row, :, segment.start - start : segment.end - start] = kept


def _grown(store: Tensor, room: int) -> Tensor:
    """With zeros after its tokens, or cut. Memory that was never written could hold NaN, which no mask cancels."""
    return F.pad(store, (0, 0, 0, room - store.shape[2]))


def _by_head(x: Tensor) -> Tensor:
    """[rows, heads, queries, any] to [heads, rows * queries, any]."""
    return x.transpose(0, 1).flatten(1, 2)


def _by_row(x: Tensor, rows: int) -> Tensor:
    return x.unflatten(1, (rows, -1)).transpose(0, 1)
