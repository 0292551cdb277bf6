"""One token for every row of a batch, in a fixed shape.

A step reads and writes only tensors that were made before it, and the host learns nothing from it. So a GPU can
replay it as a graph, and run several ahead of the host. The model's layers call `attend` and `recur` here, as
they call a `Tree`'s in any other pass.

A row's scores against its own tokens and against each prefix cache are laid side by side, and go through one softmax.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lora_grpo.engines.builtin import sampler
from lora_grpo.engines.builtin.kv_cache import KvCache, KvCacheReader, PrefixCache, PrefixCacheReader, joined
from lora_grpo.model import attention, prefix_sharing
from lora_grpo.model.attention import Rule
from lora_grpo.model.head import Head
from lora_grpo.model.tree import Recurrence

_NEVER = 2**40  # the place of padding: it lies in every token's future
_UNSEEN = torch.finfo(torch.float32).min  # not infinite, or an idle row, which may see nothing, would be NaN


@dataclass(frozen=True)
class PrefixGrid:
    """How the rows are grouped to read a prefix cache. See `PrefixCacheReader`."""

    entries: int
    width: int
    rows_per_entry: int
    in_order: bool


@dataclass(frozen=True)
class StepShape:
    """Steps of one shape launch the same kernels on the same memory."""

    rows: int
    width: int  # of the rows' own tokens
    grids: tuple[PrefixGrid, ...]
    temperature: float
    top_p: float


@dataclass
class PrefixSpan:
    """Where a row reads a prefix cache: its cell of the grid, and the places in its text that the piece has."""

    cell: int
    start: int
    end: int


@dataclass
class Cursor:
    """Where a row stands."""

    token: int  # drawn, and not yet read
    index: int  # of that token among the row's own
    place: int  # of that token in the row's text
    position: int  # for the rotary embedding
    spans: Sequence[PrefixSpan | None]  # in each prefix cache


class Step:
    """`load` tells it where the rows stand. Each call then moves them on by a token, with no help from the host."""

    def __init__(
        self, model: Any, head: Head, cache: KvCache, prefix_caches: Sequence[PrefixCache], shape: StepShape
    ) -> None:
        self._decoder, self._head, self._cache, self._shape = model.get_decoder(), head, cache, shape
        rows, device = shape.rows, cache.device
        self._reader = KvCacheReader(cache, rows, shape.width)
        self._prefix_readers = [
            PrefixCacheReader(prefixes, rows, grid.rows_per_entry, grid.in_order, device)
            for prefixes, grid in zip(prefix_caches, shape.grids, strict=True)
        ]
        self._widths = [shape.width, *(reader.width for reader in self._prefix_readers)]
        self._states = {layer: tuple(part[:rows] for part in state) for layer, state in cache.states.items()}
        self._slots = torch.arange(rows, device=device)
        # One tensor, so that the host fills it in one copy. Four fields of a `Cursor`, and whether the row is in use.
        self._table = torch.zeros(5, rows, dtype=torch.long, device=device)
        self.tokens, self._indices, self._now, self._positions, self._going = self._table
        self._places = torch.zeros(rows, 1, sum(self._widths), dtype=torch.long, device=device)  # of the keys
        self._given = prefix_sharing.text_inputs(self._positions[None])
        self._seen, self._unseen = torch.tensor([0, _UNSEEN]).to(device)
        self.noise = torch.ones(rows, sampler.noise_width(model), device=device)
        self.logps = torch.zeros(rows, device=device)

    def load(self, cursors: Sequence[Cursor | None]) -> None:
        """One for each row. An idle row writes to its slot's last place, which no reply ever reads."""
        device, idle = self._cache.device, (0, self._cache.tokens - 1, 0, 0, 0)
        table = [(one.token, one.index, one.place, one.position, 1) if one else idle for one in cursors]
        self._table.copy_(torch.tensor(table).T)
        own, *of_prefixes = self._places[:, 0].split(self._widths, 1)
        own.copy_((self._now - self._indices)[:, None] + torch.arange(self._shape.width, device=device))
        for number, (reader, places) in enumerate(zip(self._prefix_readers, of_prefixes, strict=True)):
            spans = [one.spans[number] if one else None for one in cursors]
            bounds = [(span.cell, span.start, span.end) if span else (0, 0, 0) for span in spans]
            cells, starts, ends = torch.tensor(bounds).to(device).T
            row_in = {span.cell: row for row, span in enumerate(spans) if span}
            reader.cells.copy_(cells)
            reader.rows.copy_(torch.tensor([row_in.get(cell, 0) for cell in range(len(reader.rows))]))
            places.copy_(starts[:, None] + torch.arange(reader.width, device=device))
            places.masked_fill_(places >= ends[:, None], _NEVER)

    def __call__(self) -> None:
        """Read `tokens`, and put the next ones there, drawn with `noise`."""
        self._addresses = self._cache.addresses(self._slots, self._indices)
        self._masks: dict[int | None, Tensor] = {}
        hidden = self._decoder(input_ids=self.tokens[None], **self._given, tree=self)[0][0]
        tokens, logps = sampler.tokens(
            self._head.logits(hidden), self.noise, self._shape.temperature, self._shape.top_p
        )
        self.tokens.copy_(tokens)
        self.logps.copy_(logps)
        self._table[1:4] += self._going

    def changes(self) -> list[Tensor]:
        """All that a step writes, but for its keys and values: a second try would write the same ones."""
        return [self.logps, self._table, *(part for state in self._states.values() for part in state)]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """From [1, heads, rows, dim] to [1, rows, heads, dim]."""
        query = query[0].transpose(0, 1)
        return self.read(layer, query, joined(key[0], value[0]), key.shape[1], rule).view(1, *query.shape[:2], -1)

    def read(self, layer: int, query: Tensor, keys_values: Tensor, key_heads: int, rule: Rule) -> Tensor:
        """The same from [rows, heads, dim], and what `KvCache.write` takes, to [rows, all heads' channels]."""
        self._cache.write(layer, self._addresses[layer], keys_values)
        rows, _, dim = query.shape
        query = query.view(rows, key_heads, -1, 1, dim).transpose(0, 1)
        queries = query.expand(-1, -1, -1, self._reader.pages, -1).contiguous()
        query = queries.select(3, 0)
        of_prefixes = [reader.scores(layer, query) for reader in self._prefix_readers]
        products = torch.cat([self._reader.scores(layer, queries), *of_prefixes], 3)

        scores = attention.scores(products, self._mask(rule.window), rule)
        weights = attention.weights(scores, rule, (key_heads, 1, -1, 1))
        if query.dtype != weights.dtype:
            weights = weights.to(query.dtype)
        on_own, *on_prefixes = weights.split_with_sizes(self._widths, 3)
        output = self._reader.mix(layer, on_own)
        for reader, on_prefix in zip(self._prefix_readers, on_prefixes, strict=True):
            reader.add_mix(layer, on_prefix, output)
        return output.transpose(0, 1).reshape(rows, -1)

    def _mask(self, window: int | None) -> Tensor:
        """[rows, 1, keys], to add to the scores. All layers with this window share it."""
        if window not in self._masks:
            now = self._now[:, None, None]
            unseen = self._places > now
            if window:
                unseen |= self._places <= now - window
            self._masks[window] = torch.where(unseen, self._unseen, self._seen)
        return self._masks[window]

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        return recurrence.step(inputs, self._states[layer])
