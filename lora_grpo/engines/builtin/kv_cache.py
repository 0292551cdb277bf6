"""Where a decode step finds its keys and values: each row's own tokens, and the prompts that rows share.

There is no page table and no custom kernel. A row's tokens lie in its slot of the `KvCache`, and a prompt lies once in
a `PrefixCache`, where one product serves all of its rows. So a group of 8 reads its prompt once a step, not 8 times.

Queries, scores and outputs are [key heads, rows, queries of each head, ...]. Memory is zeroed before a step
reads it, since what was never written could hold NaN, and no mask cancels that.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from lora_grpo.model import attention
from lora_grpo.model.segments import Segment

_CPU_PAGE = 32  # tokens. A CPU's memory costs nothing until a page is reached. On a GPU one page holds all
_LEAST_GPU_WIDTH = 256


def few_shapes(device: torch.device) -> bool:
    """A CPU pays for padding. A GPU pays for each shape's graph, and for each wait of the host."""
    return device.type != "cpu"


def batch_size(count: int, device: torch.device) -> int:
    """The smallest batch that holds so many."""
    if not few_shapes(device):
        return count if count <= 4 else 4 * math.ceil(count / 4)
    return 1 << (count - 1).bit_length()


def _prefix_cache_shape(pieces: int, width: int, device: torch.device) -> tuple[int, int]:
    """The entries and the width that hold so many pieces, of which the longest has `width` tokens."""
    unit = _LEAST_GPU_WIDTH if few_shapes(device) else 1
    return batch_size(pieces, device) if pieces else 0, unit * math.ceil(width / unit)


def tokens_on_gpu(rows: int, reply: int, prompts: int, prompt: int) -> int:
    """The tokens whose keys and values a GPU allocates for so many rows and prompts, of up to these lengths.

    A prompt is held as it was read, and padded in a prefix cache.
    """
    entries, width = _prefix_cache_shape(prompts, prompt, torch.device("cuda"))
    return rows * _whole_pages(reply) + prompts * prompt + entries * width


def _whole_pages(tokens: int) -> int:
    return _CPU_PAGE * math.ceil(tokens / _CPU_PAGE)


class KvCache:
    """What follows the prompt in each slot, and the slot's recurrent states. It is allocated once."""

    def __init__(self, example: Segment, slots: int, tokens: int, device: torch.device) -> None:
        self.slots, self.tokens, self.device = slots, tokens, device
        self.page = _whole_pages(tokens) if few_shapes(device) else _CPU_PAGE
        pages = math.ceil(tokens / self.page)
        self.keys: dict[int, Tensor] = {}  # by layer: [pages, slots, heads, dim, page]
        self.values: dict[int, Tensor] = {}  # by layer: [pages, slots, heads, page, dim]
        self._memory: dict[int, Tensor] = {}  # by layer: both, flat, so that one call writes a token
        self._strides: dict[Any, Tensor] = {}  # for each kind of layer
        self._kinds = {layer: (key.shape, value.shape) for layer, (key, value) in example.keys_values.items()}
        for layer, (key, value) in example.keys_values.items():
            sizes = [pages * slots * self.page * x.numel() for x in (key, value)]
            self._memory[layer] = key.new_empty(sum(sizes))
            keys, values = self._memory[layer].split(sizes)
            self.keys[layer] = keys.view(pages, slots, len(key), -1, self.page)
            self.values[layer] = values.view(pages, slots, len(value), self.page, -1)
            if self._kinds[layer] not in self._strides:
                both = _strides(self.keys[layer].mT), _strides(self.values[layer])
                self._strides[self._kinds[layer]] = torch.cat(both, 1).to(device)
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
        if few_shapes(self.device):
            return min(self.page, max(_LEAST_GPU_WIDTH, batch_size(tokens, self.device)))
        return pages * self.page

    def addresses(self, slots: Tensor, indices: Tensor) -> dict[int, Tensor]:
        """By layer: where these tokens of these slots have their keys and then their values, [tokens, numbers]."""
        page, slot, place = (x[:, None] for x in (indices // self.page, slots, indices % self.page))
        found = {
            kind: first.addcmul(page, a_page).addcmul_(slot, a_slot).addcmul_(place, a_place)
            for kind, (first, a_page, a_slot, a_place) in self._strides.items()
        }
        return {layer: found[kind] for layer, kind in self._kinds.items()}

    def write(self, layer: int, addresses: Tensor, keys_values: Tensor) -> None:
        self._memory[layer].put_(addresses, keys_values)

    def read(self, slot: int, tokens: int) -> dict[int, tuple[Tensor, Tensor]]:
        """As a `Segment` has them."""

        def in_a_row(pages: Tensor) -> Tensor:
            return pages[: math.ceil(tokens / self.page), slot].transpose(0, 1).flatten(1, 2)[:, :tokens]

        return {layer: (in_a_row(keys.mT), in_a_row(self.values[layer])) for layer, keys in self.keys.items()}

    def swap(self, these: list[int], those: list[int], tokens: int) -> None:
        """Exchange what some slots hold. None of them has more than `tokens`."""
        here, there = torch.tensor([these + those, those + these]).to(self.device)
        pages = math.ceil(tokens / self.page)
        for store in (*(keys.mT for keys in self.keys.values()), *self.values.values()):
            store[:pages, here, :, :tokens] = store[:pages, there, :, :tokens]
        for part in (part for state in self.states.values() for part in state):
            part[here] = part[there]


def _strides(store: Tensor) -> Tensor:
    """For each of a token's numbers in [pages, slots, heads, page, dim]: its first address, and three strides."""
    a_page, a_slot, a_head, a_place, a_channel = store.stride()
    heads, channels = torch.arange(store.shape[2])[:, None], torch.arange(store.shape[4])
    first = (heads * a_head + channels * a_channel + store.storage_offset()).flatten()
    return torch.stack([first, *(torch.full_like(first, stride) for stride in (a_page, a_slot, a_place))])


def joined(keys: Tensor, values: Tensor) -> Tensor:
    """From [heads, tokens, dim] to what `KvCache.write` takes."""
    return torch.cat([x.transpose(0, 1).flatten(1) for x in (keys, values)], 1)


class KvCacheReader:
    """The two products with the first `width` tokens of the first `rows` slots."""

    def __init__(self, cache: KvCache, rows: int, width: int) -> None:
        self._cache, self._rows = cache, rows
        self.pages, self._span = math.ceil(width / cache.page), min(width, cache.page)
        self._bags: dict[Any, tuple[Tensor, Tensor]] = {}
        self._tables = {  # only for `_weighted_sums`
            layer: (keys.flatten(0, -2), cache.values[layer].flatten(0, -2))
            for layer, keys in cache.keys.items()
            if not few_shapes(cache.device) and keys.dtype == torch.float32
        }

    def scores(self, layer: int, queries: Tensor) -> Tensor:
        """`queries` is [key heads, rows, queries, pages, dim], the same for each page."""
        if self._tables:
            return self._weighted_sums(self._cache.keys[layer], self._tables[layer][0], queries)
        keys = self._cache.keys[layer][: self.pages, : self._rows, ..., : self._span]
        return attention.products(queries.permute(3, 1, 0, 2, 4), keys.mT).permute(2, 1, 3, 0, 4).flatten(3)

    def mix(self, layer: int, weights: Tensor) -> Tensor:
        """The rows' own values, summed with their attention weights."""
        values = self._cache.values[layer]
        if self._tables:
            return self._weighted_sums(values, self._tables[layer][1], weights)
        by_page = weights.unflatten(-1, (self.pages, -1)).permute(3, 1, 0, 2, 4)
        return (by_page @ values[: self.pages, : self._rows, :, : self._span]).transpose(1, 2).sum(0).contiguous()

    def _weighted_sums(self, store: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        """A product with a few queries, as sums of the store's rows. They take 0.4 of the time of a CPU's `bmm`."""
        shape = weights.shape
        if (kind := (store.shape, shape)) not in self._bags:
            _, slots, heads, height, _ = store.shape
            rows = torch.arange(self.pages * slots * heads * height).view(self.pages, slots, heads, 1, height)
            rows = rows[:, : self._rows].permute(2, 1, 3, 0, 4).expand(-1, -1, shape[2], -1, -1)
            self._bags[kind] = rows.flatten(), torch.arange(0, weights.numel(), shape[-1])
        sums = torch.embedding_bag(table, *self._bags[kind], per_sample_weights=weights.reshape(-1))[0]
        return sums.view(shape[0], shape[1], shape[2], -1)


class PrefixCache:
    """Pieces of text that several rows read, side by side. A piece is a segment's lineage from some token on."""

    def __init__(self, example: Segment, device: torch.device) -> None:
        self._example, self._device = example, device
        self._memory: dict[int, list[Tensor]] = {}  # flat, so that every shape lies at the same address
        self.room = 0  # tokens of memory
        self.entries = self.width = 0
        self.stores: dict[int, list[Tensor]] = {}  # by layer: keys and values, [heads, entries, width, dim]
        self.entry: dict[Segment, int] = {}

    def has_room(self, starts: dict[Segment, int]) -> bool:
        """Whether `hold` would leave its memory where it is."""
        return math.prod(_prefix_cache_shape(len(starts), _longest(starts), self._device)) <= self.room

    def hold(self, starts: dict[Segment, int]) -> None:
        """These pieces and no others. Those that are here stay where they are, unless the shape must change."""
        self.entry = {last: entry for last, entry in self.entry.items() if last in starts}
        width = _longest(starts)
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
        self.entries, self.width = _prefix_cache_shape(len(pieces), width, self._device)
        tokens = self.entries * self.width
        if tokens > self.room:
            self._memory, self.room = {}, tokens
        for layer, examples in self._example.keys_values.items():
            if layer not in self._memory:
                self._memory[layer] = [x.new_zeros(self.room, x.numel()) for x in examples]
            pairs = zip(self._memory[layer], examples, strict=True)
            self.stores[layer] = [flat[:tokens].view(len(x), self.entries, self.width, -1) for flat, x in pairs]


def _longest(starts: dict[Segment, int]) -> int:
    return max((last.end - start for last, start in starts.items()), default=0)


class PrefixCacheReader:
    """The same two products. The rows lie on a grid of [entries, rows per entry], and each entry is read once."""

    def __init__(
        self, cache: PrefixCache, rows: int, rows_per_entry: int, in_order: bool, device: torch.device
    ) -> None:
        """`in_order` says that each row's number is that of its cell."""
        self.width, self._entries, self._in_order = cache.width, cache.entries, in_order
        self._stores = {layer: [x.flatten(0, 1) for x in stores] for layer, stores in cache.stores.items()}
        self.cells = torch.zeros(rows, dtype=torch.long, device=device)  # of each row
        self.rows = torch.zeros(cache.entries * rows_per_entry, dtype=torch.long, device=device)  # in each cell, or any

    def scores(self, layer: int, query: Tensor) -> Tensor:
        return self._by_row(attention.products(self._by_entry(query), self._stores[layer][0]), query)

    def add_mix(self, layer: int, weights: Tensor, output: Tensor) -> None:
        values = self._stores[layer][1]
        if self._in_order:
            self._by_entry(output).baddbmm_(self._by_entry(weights), values)
        else:
            output += self._by_row(torch.bmm(self._by_entry(weights), values), output)

    def _by_entry(self, x: Tensor) -> Tensor:
        heads, _, _, width = x.shape
        return (x if self._in_order else x.index_select(1, self.rows)).view(heads * self._entries, -1, width)

    def _by_row(self, x: Tensor, like: Tensor) -> Tensor:
        heads, _, queries, _ = like.shape
        x = x.view(heads, -1, queries, x.shape[2])
        return x if self._in_order else x.index_select(1, self.cells)
