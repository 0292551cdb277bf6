"""Where a decode step finds its keys and values: each row's own tokens, and the prompts that rows share.

Queries, scores and outputs are [key heads, rows, queries of each head, ...]. Memory is zeroed before a step
reads it, since what was never written could hold NaN, and no mask cancels that.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_grpo.layers import attention
from lora_grpo.layers.segments import Segment

_CPU_PAGE = 32  # tokens. A CPU's memory costs nothing until a page is reached. On a GPU one page holds all
_LEAST_GPU_WIDTH = 256


def batch_size(count: int, device: torch.device) -> int:
    """The smallest batch that holds so many. A CPU pays for an idle row, and a GPU for each size's graph."""
    if device.type == "cpu":
        return count if count <= 4 else 4 * math.ceil(count / 4)
    return 1 << (count - 1).bit_length()


def _width(tokens: int, device: torch.device) -> int:
    return tokens if device.type == "cpu" else max(_LEAST_GPU_WIDTH, batch_size(tokens, device))


class Own:
    """What follows the prompt in each slot, and the slot's recurrent states. It is allocated once."""

    def __init__(self, example: Segment, slots: int, tokens: int, device: torch.device) -> None:
        self.slots, self.tokens, self.device = slots, tokens, device
        self.page = _CPU_PAGE if device.type == "cpu" else _CPU_PAGE * math.ceil(tokens / _CPU_PAGE)
        pages = math.ceil(tokens / self.page)
        self.keys: dict[int, Tensor] = {}  # by layer: [pages, slots, heads, dim, page]
        self.values: dict[int, Tensor] = {}  # by layer: [pages, slots, heads, page, dim]
        for layer, (key, value) in example.keys_values.items():
            self.keys[layer] = key.new_empty(pages, slots, len(key), key.shape[-1], self.page)
            self.values[layer] = value.new_empty(pages, slots, len(value), self.page, value.shape[-1])
        self.states = {
            layer: tuple(part.new_zeros(slots, *part.shape) for part in state)
            for layer, state in example.states.items()
        }
        self.pages_in_use = 0

    def reach(self, tokens: int) -> int:
        """Make ready the first so many tokens of every slot, and give the width of a step that reads them."""
        pages = math.ceil(tokens / self.page)
        if pages > self.pages_in_use:
            for store in (*self.keys.values(), *self.values.values()):
                store[self.pages_in_use : pages].zero_()
            self.pages_in_use = pages
        return pages * self.page if self.device.type == "cpu" else min(self.page, _width(tokens, self.device))

    def address(self, slots: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return indices // self.page, slots, indices % self.page

    def write(self, layer: int, address: tuple[Tensor, Tensor, Tensor], keys: Tensor, values: Tensor) -> None:
        """Keys and values are [tokens, heads, dim]."""
        page, slot, place = address
        self.keys[layer][page, slot, :, :, place] = keys
        self.values[layer][page, slot, :, place] = values

    def read(self, slot: int, tokens: int) -> dict[int, tuple[Tensor, Tensor]]:
        """As a `Segment` has them."""

        def joined(pages: Tensor) -> Tensor:
            return pages[: math.ceil(tokens / self.page), slot].transpose(0, 1).flatten(1, 2)[:, :tokens]

        return {layer: (joined(keys.mT), joined(self.values[layer])) for layer, keys in self.keys.items()}

    def swap(self, these: list[int], those: list[int], tokens: int) -> None:
        """Exchange what some slots hold. None of them has more than `tokens`."""
        here, there = torch.tensor([these + those, those + these]).to(self.device)
        pages = math.ceil(tokens / self.page)
        for store in (*(keys.mT for keys in self.keys.values()), *self.values.values()):
            store[:pages, here, :, :tokens] = store[:pages, there, :, :tokens]
        for part in (part for state in self.states.values() for part in state):
            part[here] = part[there]


class OwnReader:
    """The two products with the first `width` tokens of the first `rows` slots."""

    def __init__(self, own: Own, rows: int, width: int) -> None:
        self._own, self._rows = own, rows
        self.pages, self._span = math.ceil(width / own.page), min(width, own.page)
        self._bags: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def scores(self, layer: int, queries: Tensor) -> Sequence[Tensor]:
        """One for each page. `queries` has a copy for each page."""
        keys = self._own.keys[layer]
        if _by_bags(keys):
            return self._weighted_sums(keys, queries, pages_apart=True).unbind()
        keys = keys[: self.pages, : self._rows, ..., : self._span]
        return attention.products(queries.transpose(1, 2), keys.mT).transpose(1, 2).unbind()

    def mix(self, layer: int, weights: Tensor) -> Tensor:
        values = self._own.values[layer]
        if _by_bags(values):
            return self._weighted_sums(values, weights, pages_apart=False)
        by_page = weights.unflatten(-1, (self.pages, -1)).permute(3, 1, 0, 2, 4)
        return (by_page @ values[: self.pages, : self._rows, :, : self._span]).transpose(1, 2).sum(0).contiguous()

    def _weighted_sums(self, store: Tensor, weights: Tensor, pages_apart: bool) -> Tensor:
        """A product with a few queries, as sums of the store's rows. They take 0.4 of the time of a CPU's `bmm`."""
        table, kind = store.view(-1, store.shape[-1]), (store.shape, weights.shape)
        if kind not in self._bags:
            _, slots, heads, height, _ = store.shape
            rows = torch.arange(self.pages * slots * heads * height).view(self.pages, slots, heads, 1, height)
            rows = rows[:, : self._rows].transpose(1, 2)
            rows = rows if pages_apart else rows.movedim(0, 3).flatten(3)
            self._bags[kind] = rows.expand_as(weights).flatten(), torch.arange(0, weights.numel(), weights.shape[-1])
        sums = torch.embedding_bag(table, *self._bags[kind], per_sample_weights=weights.reshape(-1))[0]
        return sums.view(*weights.shape[:-1], -1)


def _by_bags(store: Tensor) -> bool:
    return store.is_cpu and store.dtype == torch.float32


class Shelf:
    """Pieces of text that several rows read, side by side. A piece is a segment's lineage from some token on."""

    def __init__(self, example: Segment, device: torch.device) -> None:
        self._example, self._device = example, device
        self._memory: dict[int, list[Tensor]] = {}  # flat, so that every shape lies at the same address
        self.room = 0  # tokens of memory
        self.entries = self.width = 0
        self.stores: dict[int, list[Tensor]] = {}  # by layer: keys and values, [heads, entries, width, dim]
        self.entry: dict[Segment, int] = {}

    def hold(self, starts: dict[Segment, int]) -> None:
        """These pieces and no others. Those that are here stay where they are, unless the shelf must change shape."""
        self.entry = {last: entry for last, entry in self.entry.items() if last in starts}
        width = max((last.end - start for last, start in starts.items()), default=0)
        if not self.entry or width > self.width or not self.entries // 2 < len(starts) <= self.entries:
            self._reshape(starts, width)
        free = sorted(set(range(self.entries)) - set(self.entry.values()))
        for last, entry in zip([last for last in starts if last not in self.entry], free, strict=False):
            self.entry[last], start = entry, starts[last]
            for segment in (segment for segment in last.lineage() if segment.end > start):
                for layer, stores in self.stores.items():
                    for store, kept in zip(stores, segment.keys_values[layer], strict=True):
                        store[:, entry, segment.start - start : segment.end - start] = kept

    def _reshape(self, pieces: Collection[Segment], width: int) -> None:
        self.entry, self.stores, self.entries, self.width = {}, {}, 0, 0
        if not pieces:
            return
        self.entries, self.width = batch_size(len(pieces), self._device), _width(width, self._device)
        tokens = self.entries * self.width
        if tokens > self.room:
            self._memory, self.room = {}, tokens
        for layer, examples in self._example.keys_values.items():
            if layer not in self._memory:
                self._memory[layer] = [x.new_zeros(self.room, x.numel()) for x in examples]
            pairs = zip(self._memory[layer], examples, strict=True)
            self.stores[layer] = [flat[:tokens].view(len(x), self.entries, self.width, -1) for flat, x in pairs]


class ShelfReader:
    """The same two products. The rows sit on a grid of [entries, seats], and each entry is read once for its seats."""

    def __init__(self, shelf: Shelf, rows: int, seats: int, in_order: bool, device: torch.device) -> None:
        """`in_order` says that each row's number is that of its cell."""
        self.width, self._in_order = shelf.width, in_order
        self._stores = {layer: [x.flatten(0, 1) for x in stores] for layer, stores in shelf.stores.items()}
        self.cells = torch.zeros(rows, dtype=torch.long, device=device)  # of each row
        self.rows = torch.zeros(shelf.entries * seats, dtype=torch.long, device=device)  # in each cell, or any

    def scores(self, layer: int, query: Tensor) -> Tensor:
        keys = self._stores[layer][0]
        return self._by_row(attention.products(self._by_entry(query, keys), keys), query)

    def add_mix(self, layer: int, weights: Tensor, output: Tensor) -> None:
        values = self._stores[layer][1]
        if self._in_order:
            output.view(len(values), -1, output.shape[-1]).baddbmm_(self._by_entry(weights, values), values)
        else:
            output += self._by_row(torch.bmm(self._by_entry(weights, values), values), output)

    def _by_entry(self, x: Tensor, store: Tensor) -> Tensor:
        return (x if self._in_order else x.index_select(1, self.rows)).reshape(len(store), -1, x.shape[-1])

    def _by_row(self, x: Tensor, like: Tensor) -> Tensor:
        x = x.view(len(like), -1, like.shape[2], x.shape[-1])
        return x if self._in_order else x.index_select(1, self.cells)
