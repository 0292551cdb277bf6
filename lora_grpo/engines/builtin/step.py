"""One token for every row of a batch, in a fixed shape.

A step reads and writes only tensors that were made before it, and the host learns nothing from it. So a GPU can
replay it as a graph, and run several ahead of the host. The model's layers call `attend` and `recur` here, as
they call a `Tree`'s in any other pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lora_grpo.engines.builtin import draw
from lora_grpo.engines.builtin.kv_cache import KvCache, KvCacheReader, PrefixCache, PrefixCacheReader, joined
from lora_grpo.model import attention, prefix_sharing
from lora_grpo.model.attention import Rule
from lora_grpo.model.head import Head
from lora_grpo.model.tree import Recurrence

_NEVER = 2**40  # the place of padding: it lies in every token's future
_UNSEEN = torch.finfo(torch.float32).min  # not infinite, or an idle row, which may see nothing, would be NaN


@dataclass(frozen=True)
class Grid:
    """How rows sit at a shelf."""

    entries: int
    width: int
    seats: int
    in_order: bool


@dataclass(frozen=True)
class Shape:
    """Steps of one shape launch the same kernels on the same memory."""

    rows: int
    width: int  # of the rows' own tokens
    grids: tuple[Grid, ...]
    temperature: float
    top_p: float


@dataclass
class Seat:
    """Where a row reads a shelf: its cell of the grid, and the places in its text that the piece has."""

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
    seats: Sequence[Seat | None]  # at each shelf


class Step:
    def __init__(self, model: Any, head: Head, own: KvCache, shelves: Sequence[PrefixCache], shape: Shape) -> None:
        self._decoder, self._head, self._own, self._shape = model.get_decoder(), head, own, shape
        rows, device = shape.rows, own.device
        self._reader = KvCacheReader(own, rows, shape.width)
        self._shelves = [
            PrefixCacheReader(shelf, rows, grid.seats, grid.in_order, device)
            for shelf, grid in zip(shelves, shape.grids, strict=True)
        ]
        self._widths = [shape.width, *(shelf.width for shelf in self._shelves)]
        self._states = {layer: tuple(part[:rows] for part in state) for layer, state in own.states.items()}
        self._slots = torch.arange(rows, device=device)
        self._table = torch.zeros(5, rows, dtype=torch.long, device=device)
        self.tokens, self._indices, self._now, self._positions, self._going = self._table
        self._places = torch.zeros(rows, 1, sum(self._widths), dtype=torch.long, device=device)  # of the keys
        self._given = prefix_sharing.text_inputs(self._positions[None])
        self._seen, self._unseen = torch.tensor([0, _UNSEEN]).to(device)
        self.noise = torch.ones(rows, draw.noise_width(model), device=device)
        self.logps = torch.zeros(rows, device=device)

    def load(self, cursors: Sequence[Cursor | None]) -> None:
        """One for each row. An idle row writes to its slot's last place, which no reply ever reads."""
        device, idle = self._own.device, (0, self._own.tokens - 1, 0, 0, 0)
        table = [(one.token, one.index, one.place, one.position, 1) if one else idle for one in cursors]
        self._table.copy_(torch.tensor(table).T)
        own, *of_shelves = self._places[:, 0].split(self._widths, 1)
        own.copy_((self._now - self._indices)[:, None] + torch.arange(self._shape.width, device=device))
        for number, (shelf, places) in enumerate(zip(self._shelves, of_shelves, strict=True)):
            seats = [one.seats[number] if one else None for one in cursors]
            spans = [(seat.cell, seat.start, seat.end) if seat else (0, 0, 0) for seat in seats]
            cells, starts, ends = torch.tensor(spans).to(device).T
            row_in = {seat.cell: row for row, seat in enumerate(seats) if seat}
            shelf.cells.copy_(cells)
            shelf.rows.copy_(torch.tensor([row_in.get(cell, 0) for cell in range(len(shelf.rows))]))
            places.copy_(starts[:, None] + torch.arange(shelf.width, device=device))
            places.masked_fill_(places >= ends[:, None], _NEVER)

    def __call__(self) -> None:
        """Read `tokens`, and put the next ones there, drawn with `noise`."""
        self._addresses = self._own.addresses(self._slots, self._indices)
        self._masks: dict[int | None, Tensor] = {}
        hidden = self._decoder(input_ids=self.tokens[None], **self._given, tree=self)[0][0]
        tokens, logps = draw.tokens(self._head.logits(hidden), self.noise, self._shape.temperature, self._shape.top_p)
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
        self._own.write(layer, self._addresses[layer], keys_values)
        rows, _, dim = query.shape
        query = query.view(rows, key_heads, -1, 1, dim).transpose(0, 1)
        queries = query.expand(-1, -1, -1, self._reader.pages, -1).contiguous()
        query = queries.select(3, 0)
        of_shelves = [shelf.scores(layer, query) for shelf in self._shelves]
        products = torch.cat([self._reader.scores(layer, queries), *of_shelves], 3)

        scores = attention.scores(products, self._mask(rule.window), rule)
        weights = attention.weights(scores, rule, (key_heads, 1, -1, 1))
        if query.dtype != weights.dtype:
            weights = weights.to(query.dtype)
        on_own, *on_shelves = weights.split_with_sizes(self._widths, 3)
        output = self._reader.mix(layer, on_own)
        for shelf, on_shelf in zip(self._shelves, on_shelves, strict=True):
            shelf.add_mix(layer, on_shelf, output)
        return output.transpose(0, 1).reshape(rows, -1)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            now = self._now[:, None, None]
            unseen = self._places > now
            if window:
                unseen |= self._places <= now - window
            self._masks[window] = torch.where(unseen, self._unseen, self._seen)
        return self._masks[window]

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        return recurrence.step(inputs, self._states[layer])
