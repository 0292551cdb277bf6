"""Replies that are decoded together and share what stands before them.

A row reads three stores of keys and values: a long beginning that the prompts have in common, its prompt's, and
its own. It has a slot in the last, and a step computes the first so many slots. A free slot goes to the next row
that joins. Rows move only when so many have left that a smaller batch holds the rest.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from lora_grpo.engines.builtin import draw, kv_cache
from lora_grpo.engines.builtin.graphs import Graphs
from lora_grpo.engines.builtin.kv_cache import KvCache, PrefixCache, batch_size, joined
from lora_grpo.engines.builtin.prefill import Prefill
from lora_grpo.engines.builtin.scheduler import Row
from lora_grpo.engines.builtin.step import Cursor, Grid, Seat, Shape, Step
from lora_grpo.model import prefix_sharing
from lora_grpo.model.head import Head
from lora_grpo.model.loading import Base
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import State
from lora_grpo.records import Prompt, Sampling, Turn

_GPU_AHEAD = 8


@dataclass
class _Held:
    slot: int
    prompt: Segment
    paused_at: int = 0  # how many of its own tokens it had read when its turn ended
    states: dict[int, State] = field(default_factory=dict)  # at that point; the slot's go on changing while it idles


class SharedBatch:
    """See `rows.Batch`. It can serve one call after another, and on a GPU its graphs last as long as it does."""

    def __init__(self, model: Any, base: Base, head: Head, example: Segment, slots: int, tokens: int, graphs: Graphs):
        """`example` is one computed token, which shows what each layer keeps."""
        self._model, self._base, self._head, self._graphs = model, base, head, graphs
        self.device, self.noise_width = prefix_sharing.device(model), draw.noise_width(model)
        self.own = KvCache(example, slots, tokens, self.device)
        self._shelves = (
            PrefixCache(example, self.device),
            PrefixCache(example, self.device),
        )  # prompts, and their beginning
        self._steps: dict[Shape, Step] = {}
        self._shape: Shape  # of the current step
        self.begin(episodes=False)

    def begin(self, episodes: bool) -> None:
        """Forget the last call's tokens."""
        cannot_go_back = episodes and self.own.states  # to the end of a turn, from the tokens after it
        self.ahead = _GPU_AHEAD if kv_cache.few_shapes(self.device) and not cannot_go_back else 1
        self._prefill = Prefill(self._model, self._base, self._head)
        self._held: dict[Row, _Held] = {}
        self._rows: Sequence[Row] = ()  # that the current step holds
        self.own.pages_in_use = 0
        for shelf in self._shelves:
            shelf.entry = {}

    @property
    def tokens(self) -> int:
        """That its memory could hold."""
        return self.own.slots * self.own.tokens + sum(shelf.room for shelf in self._shelves)

    # Rows come and go

    def read(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> Tensor:
        new = [row for row in rows if row not in self._held]
        free = sorted(set(range(self.own.slots)) - {held.slot for held in self._held.values()})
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
            above.keys_values = self.own.read(held.slot, held.paused_at)
        return Segment(ids[held.paused_at :], above) if ids else above

    def _store(self, rows: Sequence[_Held], lasts: Sequence[Segment]) -> None:
        own = self.own
        for held, last in zip(rows, lasts, strict=True):
            for layer, state in last.states.items():
                for store, part in zip(own.states[layer], state, strict=True):
                    store[held.slot] = part
        pairs = [(held, last) for held, last in zip(rows, lasts, strict=True) if last is not held.prompt]
        if places := [(held.slot, held.paused_at + i) for held, last in pairs for i in range(len(last.ids))]:
            own.reach(max(index for _, index in places) + 1)
            for layer, addresses in own.addresses(*torch.tensor(places).to(self.device).T).items():
                keys, values = zip(*(last.keys_values[layer] for _, last in pairs), strict=True)
                own.write(layer, addresses, joined(torch.cat(keys, 1), torch.cat(values, 1)))

    def pause(self, row: Row) -> None:
        held = self._held[row]
        held.paused_at = len(row.turn.reply.ids) - 1  # the last token of a turn was drawn, but not read
        held.states = {layer: tuple(x[held.slot].clone() for x in state) for layer, state in self.own.states.items()}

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
        width = self.own.reach(max(len(row.turn.reply.ids) for row in rows) + len(noise) - 1)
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
        size = min(batch_size(len(rows), self.device), self.own.slots)
        self._move_into(size, rows)
        held = [self._held[row] for row in rows]
        seatings = self._seat(held, size)
        shelves, grids, seats = zip(*seatings, strict=True)
        shape = Shape(size, width, grids, sampling.temperature, sampling.top_p)
        if shape not in self._steps:
            if not self._graphs.enabled:
                self._steps.clear()
            self._steps[shape] = Step(self._model, self._head, self.own, shelves, shape)

        cursors: list[Cursor | None] = [None] * size
        for row, one, its_seats in zip(rows, held, zip(*seats, strict=True), strict=True):
            ids = row.turn.reply.ids
            place = one.prompt.end + len(ids) - 1
            cursors[one.slot] = Cursor(ids[-1], len(ids) - 1, place, place + one.prompt.shift, its_seats)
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
            going = set(rows)  # the world may be adding to the ids of the others
            lengths = [len(row.turn.reply.ids) - 1 if row in going else one.paused_at for row, one in movers.items()]
            self.own.swap(outside, inside, max(lengths))
            for held in movers.values():
                held.slot = moves[held.slot]

    def _seat(self, rows: Sequence[_Held], size: int) -> list[tuple[PrefixCache, Grid, list[Seat | None]]]:
        """Each shelf that is in use, with each row's seat at it."""
        common = self._prefill.common
        starts = {
            held.prompt: common.end if common and held.prompt.lineage()[0] is common else 0
            for held in sorted(self._held.values(), key=lambda held: held.slot)
        }
        prompts, beginning = self._shelves
        if not prompts.has_room(starts) or (common and not beginning.has_room({common: 0})):
            self._steps.clear()  # now, since they would keep a shelf's old memory beside its new one
        prompts.hold(starts)
        seatings = [self._at(prompts, [(one.slot, one.prompt, starts[one.prompt]) for one in rows], size)]
        if common:
            beginning.hold({common: 0})
            seatings.append(
                self._at(beginning, [(one.slot, common, 0) if starts[one.prompt] else None for one in rows], size)
            )
        return seatings

    def _at(
        self, shelf: PrefixCache, readers: Sequence[tuple[int, Segment, int] | None], size: int
    ) -> tuple[PrefixCache, Grid, list[Seat | None]]:
        """A reader is a slot, its piece's last segment, and the piece's start."""
        entries = {slot: shelf.entry[last] for slot, last, _ in filter(None, readers)}
        seats, rest = divmod(size, shelf.entries)
        in_order = not rest and all(slot // seats == entry for slot, entry in entries.items())
        cells = {slot: slot for slot in entries}
        if not in_order:
            seats, taken = batch_size(max(Counter(entries.values()).values()), self.device), Counter[int]()
            for slot, entry in entries.items():
                cells[slot] = entry * seats + taken[entry]
                taken[entry] += 1
        found = [Seat(cells[one[0]], one[2], one[1].end) if one else None for one in readers]
        return shelf, Grid(shelf.entries, shelf.width, seats, in_order), found
