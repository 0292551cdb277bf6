"""Replies that are decoded together and share what stands before them.

A row attends to three stores of keys and values: a long prefix that the prompts have in common, its prompt, and its
own tokens. The first two are prefix caches, which hold each text once for all of its rows. In the KV cache it has a
slot, and a step computes the first so many slots. A free slot goes to the next row that joins. Rows move only when so
many have left that a smaller batch holds the rest.

Prompts and an environment's observations are read by `Prefill`, through the same tree as a training pass.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from lora_grpo.engines.builtin import kv_cache, sampler
from lora_grpo.engines.builtin.graphs import Graphs
from lora_grpo.engines.builtin.kv_cache import KvCache, PrefixCache, batch_size, joined
from lora_grpo.engines.builtin.scheduler import Row
from lora_grpo.engines.builtin.step import Cursor, PrefixGrid, PrefixSpan, Step, StepShape
from lora_grpo.model import prefix_sharing, segments
from lora_grpo.model.head import Head
from lora_grpo.model.loading import Base
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import State, Tree
from lora_grpo.records import Prompt, Request, Sampling, Source, Turn

_GPU_AHEAD = 8  # steps that run before the host looks at their tokens
_PASS_TOKENS = 1024  # unless one segment is longer
_LONG_PREFIX = 128  # tokens. A shorter one is copied to each prompt, which saves a third store's operations

_Key = tuple[Request, tuple[Source, ...], tuple[int, ...]]  # a group, and the images and ids of one of its prompts
_PrefixLayout = tuple[PrefixCache, PrefixGrid, list[PrefixSpan | None]]  # with a span for each row


def example_token(model: Any) -> Segment:
    """One computed token, which shows what each layer keeps, and in which shapes."""
    token = Segment([0])
    prefix_sharing.hidden_states(model, None, Tree([token], prefix_sharing.device(model), keep=True))
    return token


def long_prefix(prompts: Sequence[Prompt], image_token: int | None) -> Segment | None:
    """What all of these prompts begin with, if that is long."""
    roots = {last.lineage()[0] for last in segments.of_prompts(prompts, image_token)}
    root = roots.pop()
    return root if not roots and len(prompts) > 1 and len(root.ids) >= _LONG_PREFIX else None


class Prefill:
    """It reads the prompts of one call, each shared token once."""

    def __init__(self, model: Any, base: Base, head: Head) -> None:
        self._model, self._base, self._head = model, base, head
        self.common: Segment | None = None  # a long prefix, which is read once for the whole call
        # For as long as something else holds them. An agent's rows may come late, or with a prompt that has grown.
        self._lasts: WeakValueDictionary[_Key, Segment] = WeakValueDictionary()
        self._ends: WeakKeyDictionary[Segment, Tensor] = WeakKeyDictionary()  # the hidden state of the last token

    def prompts(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> list[Segment]:
        """The last segment of each row's prompt. Rows of one group with equal prompts get the same one."""
        keys = [(row.request, tuple(row.turn.prompt.images), tuple(row.turn.prompt.ids)) for row in rows]
        distinct = {key: row.turn.prompt for key, row in zip(keys, rows, strict=True)}
        lasts = {key: last for key in distinct if (last := self._going_on(key))}
        new = {key: prompt for key, prompt in distinct.items() if key not in lasts}
        prompts, token = list(new.values()), self._base.image_token
        if prompts and not self.common:  # an agent's prompts may have nothing in common with the data's
            self.common = long_prefix([*prompts, *to_come], token) or long_prefix(prompts, token)
        lasts.update(zip(new, segments.of_prompts(prompts, token, self.common), strict=True))
        self._lasts.update(lasts)
        return [lasts[key] for key in keys]

    def _going_on(self, key: _Key) -> Segment | None:
        """A prompt's last segment, if it begins with an earlier prompt of its group."""
        ids = key[2]
        earlier = [last for old, last in self._lasts.items() if old[:2] == key[:2] and old[2] == ids[: last.end]]
        longest = max(earlier, key=lambda last: last.end, default=None)
        return Segment(list(ids[longest.end :]), longest) if longest and longest.end < len(ids) else longest

    def logits(self, lasts: Sequence[Segment]) -> Tensor:
        """After each of these segments. They and all above them keep their keys, values and states."""
        passes: list[list[Segment]] = []
        room = 0
        for segment in segments.still_needed(lasts):
            if len(segment.ids) > room:
                passes.append([])
                room = _PASS_TOKENS
            passes[-1].append(segment)
            room -= len(segment.ids)
        for some in passes:
            tree = Tree(some, prefix_sharing.device(self._model), keep=True)
            hidden = prefix_sharing.hidden_states(self._model, self._base.images, tree)
            places = [tree.first[segment] + len(segment.ids) - 1 for segment in some]
            self._ends.update(zip(some, hidden[places], strict=True))
        number = {last: number for number, last in enumerate(dict.fromkeys(lasts))}
        return self._head.logits(torch.stack([self._ends[last] for last in number]))[[number[last] for last in lasts]]


@dataclass
class _Held:
    """What a row holds from its first `read` until it is dropped."""

    slot: int
    prompt: Segment
    paused_at: int = 0  # how many of its own tokens it had read when its turn ended
    states: dict[int, State] = field(default_factory=dict)  # at that point; the slot's go on changing while it idles


class SharedBatch:
    """See `scheduler.Batch`. It can serve one call after another, and on a GPU its graphs last as long as it does."""

    def __init__(self, model: Any, base: Base, head: Head, example: Segment, slots: int, tokens: int, graphs: Graphs):
        """`example` is one computed token, which shows what each layer keeps."""
        self._model, self._base, self._head, self._graphs = model, base, head, graphs
        self.device, self.noise_width = prefix_sharing.device(model), sampler.noise_width(model)
        self.cache = KvCache(example, slots, tokens, self.device)
        # Of the prompts, and of their common prefix.
        self._prefix_caches = PrefixCache(example, self.device), PrefixCache(example, self.device)
        self._steps: dict[StepShape, Step] = {}
        self._shape: StepShape  # of the current step
        self.begin(episodes=False)

    def begin(self, episodes: bool) -> None:
        """Forget the last call's tokens."""
        cannot_go_back = episodes and self.cache.states  # to the end of a turn, from the tokens after it
        self.ahead = _GPU_AHEAD if kv_cache.few_shapes(self.device) and not cannot_go_back else 1
        self._prefill = Prefill(self._model, self._base, self._head)
        self._held: dict[Row, _Held] = {}
        self._rows: Sequence[Row] = ()  # that the current step holds
        self.cache.pages_in_use = 0
        for prefixes in self._prefix_caches:
            prefixes.entry = {}

    @property
    def tokens(self) -> int:
        """That its memory could hold."""
        return self.cache.slots * self.cache.tokens + sum(prefixes.room for prefixes in self._prefix_caches)

    # Rows come and go

    def read(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> Tensor:
        new = [row for row in rows if row not in self._held]
        free = sorted(set(range(self.cache.slots)) - {held.slot for held in self._held.values()})
        for row, prompt, slot in zip(new, self._prefill.prompts(new, to_come), free, strict=False):
            self._held[row] = _Held(slot, prompt)
        lasts = [self._unread(row) for row in rows]
        logits = self._prefill.logits(lasts)
        self._store([self._held[row] for row in rows], lasts)
        self._rows = ()
        return logits

    def _unread(self, row: Row) -> Segment:
        """The segment that ends with the row's last token."""
        held, ids = self._held[row], row.turn.reply.ids
        above = held.prompt
        if held.paused_at:
            above = Segment(ids[: held.paused_at], above, shift=above.shift, states=held.states)
            above.keys_values = self.cache.read(held.slot, held.paused_at)
        return Segment(ids[held.paused_at :], above) if ids else above

    def _store(self, rows: Sequence[_Held], lasts: Sequence[Segment]) -> None:
        """Copy what the prefill computed into the rows' slots. A prompt's keys stay out: it goes to a prefix cache."""
        cache = self.cache
        for held, last in zip(rows, lasts, strict=True):
            for layer, state in last.states.items():
                for store, part in zip(cache.states[layer], state, strict=True):
                    store[held.slot] = part
        pairs = [(held, last) for held, last in zip(rows, lasts, strict=True) if last is not held.prompt]
        if places := [(held.slot, held.paused_at + i) for held, last in pairs for i in range(len(last.ids))]:
            cache.reach(max(index for _, index in places) + 1)
            for layer, addresses in cache.addresses(*torch.tensor(places).to(self.device).T).items():
                keys, values = zip(*(last.keys_values[layer] for _, last in pairs), strict=True)
                cache.write(layer, addresses, joined(torch.cat(keys, 1), torch.cat(values, 1)))

    def pause(self, row: Row) -> None:
        held = self._held[row]
        held.paused_at = len(row.turn.reply.ids) - 1  # the last token of a turn was drawn, but not read
        held.states = {layer: tuple(x[held.slot].clone() for x in state) for layer, state in self.cache.states.items()}

    def switch(self, row: Row, turn: Turn) -> None:
        held = self._held.get(row)
        if held and turn.prompt is row.turn.prompt and not held.states:  # a recurrent state cannot go back
            held.paused_at = len(commonprefix([row.turn.reply.ids[: held.paused_at], turn.reply.ids[:-1]]))
        else:
            self.drop(row)

    def drop(self, row: Row) -> None:
        self._held.pop(row, None)

    # Steps

    def steps(self, rows: Sequence[Row], noise: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        width = self.cache.reach(max(len(row.turn.reply.ids) for row in rows) + len(noise) - 1)
        if rows != self._rows or width != self._shape.width:
            self._arrange(rows, width, sampling)
        step, tokens, logps = self._steps[self._shape], [], []
        for numbers in noise:
            step.noise.index_copy_(0, self._slots, numbers)
            self._graphs.run(step)
            tokens.append(step.tokens.index_select(0, self._slots))
            logps.append(step.logps.index_select(0, self._slots))
        if len(noise) == 1:
            return tokens[0][None], logps[0][None]
        return torch.stack(tokens), torch.stack(logps)

    def _arrange(self, rows: Sequence[Row], width: int, sampling: Sampling) -> None:
        """Choose the step's shape, and tell it where each row stands."""
        size = min(batch_size(len(rows), self.device), self.cache.slots)
        self._move_into(size, rows)
        held = [self._held[row] for row in rows]
        prefix_caches, grids, spans = zip(*self._prefix_layouts(held, size), strict=True)
        shape = StepShape(size, width, grids, sampling.temperature, sampling.top_p)
        if shape not in self._steps:
            if not self._graphs.enabled:
                self._steps.clear()
            self._steps[shape] = Step(self._model, self._head, self.cache, prefix_caches, shape)

        cursors: list[Cursor | None] = [None] * size
        for row, one, its_spans in zip(rows, held, zip(*spans, strict=True), strict=True):
            ids = row.turn.reply.ids
            place = one.prompt.end + len(ids) - 1
            cursors[one.slot] = Cursor(ids[-1], len(ids) - 1, place, place + one.prompt.shift, its_spans)
        self._shape, self._rows = shape, rows
        self._steps[shape].load(cursors)
        self._slots = torch.tensor([one.slot for one in held]).to(self.device)

    def _move_into(self, size: int, rows: Sequence[Row]) -> None:
        """Rows beyond the first `size` slots change places with the idle ones there."""
        taken = {self._held[row].slot for row in rows}
        if outside := sorted(slot for slot in taken if slot >= size):
            inside = [slot for slot in range(size) if slot not in taken][: len(outside)]
            moves = dict(zip(outside + inside, inside + outside, strict=True))
            movers = {row: held for row, held in self._held.items() if held.slot in moves}
            going = set(rows)  # the environment may be adding to the ids of the others
            lengths = [len(row.turn.reply.ids) - 1 if row in going else one.paused_at for row, one in movers.items()]
            self.cache.swap(outside, inside, max(lengths))
            for held in movers.values():
                held.slot = moves[held.slot]

    def _prefix_layouts(self, rows: Sequence[_Held], size: int) -> list[_PrefixLayout]:
        """Fill the prefix caches for all rows that are held, and say how `rows` read each one that is in use."""
        common = self._prefill.common
        starts = {
            held.prompt: common.end if common and held.prompt.lineage()[0] is common else 0
            for held in sorted(self._held.values(), key=lambda held: held.slot)
        }
        of_prompts, of_common = self._prefix_caches
        if not of_prompts.has_room(starts) or (common and not of_common.has_room({common: 0})):
            self._steps.clear()  # now, since they would keep a cache's old memory beside its new one
        of_prompts.hold(starts)
        layouts = [self._layout(of_prompts, [(one.slot, one.prompt, starts[one.prompt]) for one in rows], size)]
        if common:
            of_common.hold({common: 0})
            readers = [(one.slot, common, 0) if starts[one.prompt] else None for one in rows]
            layouts.append(self._layout(of_common, readers, size))
        return layouts

    def _layout(
        self, prefixes: PrefixCache, readers: Sequence[tuple[int, Segment, int] | None], size: int
    ) -> _PrefixLayout:
        """Give each reader a cell beside the others of its entry. A reader is a slot, and its piece's end and start.

        While whole groups lie in the order of their prompts, a row's cell is its slot, and nothing is gathered.
        """
        entries = {slot: prefixes.entry[last] for slot, last, _ in filter(None, readers)}
        per_entry, rest = divmod(size, prefixes.entries)
        in_order = not rest and all(slot // per_entry == entry for slot, entry in entries.items())
        cells = {slot: slot for slot in entries}
        if not in_order:
            per_entry, taken = batch_size(max(Counter(entries.values()).values()), self.device), Counter[int]()
            for slot, entry in entries.items():
                cells[slot] = entry * per_entry + taken[entry]
                taken[entry] += 1
        spans = [PrefixSpan(cells[one[0]], one[2], one[1].end) if one else None for one in readers]
        return prefixes, PrefixGrid(prefixes.entries, prefixes.width, per_entry, in_order), spans
