"""A step's replies to updates, and an update to passes through the model.

Every rank holds all of a step's groups, so each works out the same plan without talking: the step
is cut into updates, an update into pieces that fit a pass, and only then are pieces dealt to ranks.
The gradient therefore depends on neither the rank count nor the size of a pass.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby, pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

import grpo
import ranks
from _lora_grpo.layers import paths, segments
from _lora_grpo.layers.segments import Segment
from engine import Group, Reply
from prompts import Prompt

if TYPE_CHECKING:
    from models import Base
    from options import Options

_CPU_TOKENS, _GPU_TOKENS = 768, 4096  # of a pass, by default


@dataclass(eq=False)
class Pass:
    """Replies that go through the model together. Each tensor has one entry for each token that the policy wrote."""

    groups: list[Group]  # whole groups, or pieces of them
    image_token: int | None = None
    numbers: list[int] = field(default_factory=list)  # each reply's place among all that were planned
    weights: list[float] = field(default_factory=list)  # what a token of each reply counts in its update's mean
    is_filler: bool = False  # it only keeps this rank in step with the others
    old: Tensor | None = None  # log-probs of the policy at the start of the step; the trainer fills these two
    reference: Tensor | None = None  # and of the policy of step 0
    read_as: dict[int, list[int]] = field(default_factory=dict)  # a target that is scored as any of these tokens

    @cached_property
    def replies(self) -> list[Reply]:
        return [reply for group in self.groups for reply in group.replies]

    @cached_property
    def lengths(self) -> list[int]:
        return [reply.length for reply in self.replies]

    @cached_property
    def reply_segments(self) -> list[Segment]:
        """Each continues its prompt's last segment. A reply's last token predicts nothing, so it is left out."""
        prompts = segments.of_prompts([group.prompt for group in self.groups], self.image_token)
        pairs = zip(prompts, self.groups, strict=True)
        return [Segment(reply.ids[:-1], prompt) for prompt, group in pairs for reply in group.replies]

    @cached_property
    def segments(self) -> list[Segment]:
        """All tokens of the pass, each once, with every segment after the one that it continues."""
        return [segment for segment in segments.still_needed(self.reply_segments) if segment.ids]

    @cached_property
    def target(self) -> Tensor:
        return _end_to_end((reply.written(reply.ids) for reply in self.replies), torch.long)

    @cached_property
    def advantage(self) -> Tensor:
        return _end_to_end(reply.token_advantages for reply in self.replies)

    @cached_property
    def weight(self) -> Tensor:
        return self.by_token(self.weights)

    @cached_property
    def sampled(self) -> Tensor:
        """The log-probs that the engine reported."""
        return _end_to_end(reply.written(reply.logprobs) for reply in self.replies)

    @cached_property
    def teacher(self) -> Tensor:
        return _end_to_end(reply.teacher_logprobs for reply in self.replies)

    def by_token(self, values: Sequence[float]) -> Tensor:
        """One value for each reply, repeated for each of its tokens."""
        return _end_to_end([value] * length for value, length in zip(values, self.lengths, strict=True))


Update = list[Pass]  # this rank's passes; every rank has as many, since each pass gathers the weights


def _end_to_end(parts: Iterable[Sequence[Any]], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(list(chain.from_iterable(parts)), dtype=dtype).to(ranks.device(), non_blocking=True)


class _Item(NamedTuple):
    """One reply, with what the plan needs to know of it."""

    group_number: int
    number: int
    group: Group
    reply: Reply
    weight: float = 0.0


@dataclass
class _Piece:
    """Replies to one prompt that fit one pass."""

    items: list[_Item]
    beginning: list[tuple[int, ...]]  # the blocks of the prompt that others may share
    tokens: int

    def tokens_after(self, other: _Piece) -> int:
        """What it adds to a pass that holds `other`."""
        same_group = self.beginning is other.beginning
        shared_blocks = self.beginning if same_group else commonprefix([self.beginning, other.beginning])
        return self.tokens - len(shared_blocks) * segments.BLOCK


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A plan's many small objects would set off full collections, each of which visits every token of the step."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def plan(groups: Sequence[Group], base: Base, opts: Options) -> list[Update]:
    """The step's updates, in order. An update none of whose replies has a gradient is empty."""
    items, updates = _items(groups), []
    size = opts.train_batch_size or len(items)
    for first in range(0, len(items), size):
        batch = [item for item in items[first : first + size] if not grpo.is_masked(item.reply, opts)]
        weights = grpo.token_weights([item.reply.length for item in batch], opts.loss_agg_mode, opts.generate_max_len)
        weighted = (item._replace(weight=weight) for item, weight in zip(batch, weights, strict=True))
        updates.append(_deal([item for item in weighted if grpo.has_gradient(item.reply, opts)], base, opts))
    return updates


@torch.no_grad()
def scored(
    model: Any,
    base: Base,
    groups: Sequence[Group],
    temperature: float,
    opts: Options,
    entropy: bool = True,
    read_as: dict[int, list[int]] | None = None,
) -> list[Tensor]:
    """For each reply, its log-probs and entropies as [2, tokens]. The ranks share the work, and all get all of it."""
    mine: dict[int, Tensor] = {}
    for batch in _deal(_items(groups), base, opts):
        batch.read_as = read_as or {}
        values = torch.stack(paths.of(base).logprobs(model, batch, temperature, entropy)).cpu()
        if not batch.is_filler:
            mine.update(zip(batch.numbers, (part.clone() for part in values.split(batch.lengths, 1)), strict=True))
    found = {number: part for theirs in ranks.gather(mine) for number, part in theirs.items()}
    return [found[number] for number in range(len(found))]


def _items(groups: Sequence[Group]) -> list[_Item]:
    found = [(group_number, group, reply) for group_number, group in enumerate(groups) for reply in group.replies]
    return [_Item(group_number, number, group, reply) for number, (group_number, group, reply) in enumerate(found)]


def _deal(items: list[_Item], base: Base, opts: Options) -> list[Pass]:
    if not items:
        return []
    usual = _CPU_TOKENS if ranks.device().type == "cpu" else _GPU_TOKENS
    most_tokens = opts.micro_train_tokens or max(usual, 2 * max(len(item.group.prompt.ids) for item in items))
    most_replies = opts.micro_train_batch_size or math.inf
    path = paths.of(base)

    pieces = []
    for _, of_one_group in groupby(items, key=lambda item: item.group_number):
        pieces += _cut(list(of_one_group), path, most_tokens, most_replies)
    pieces.sort(key=lambda piece: piece.beginning)  # prompts that begin alike become neighbours
    hands = [
        _fill(share, most_tokens, most_replies) if path.mixes_prompts else [[piece] for piece in share]
        for share in _equal_shares(pieces, ranks.size())
    ]
    mine = [_pass(some, base.image_token) for some in hands[ranks.rank()]]
    return mine + [_filler() for _ in range(max(map(len, hands)) - len(mine))]


def _cut(items: list[_Item], path: paths.Path, most_tokens: int, most_replies: float) -> list[_Piece]:
    """One group in as few pieces as fit. A reply that fits no pass gets one of its own."""
    prompt = items[0].group.prompt
    beginning = path.beginning(prompt)
    pieces: list[_Piece] = []
    total = longest = 0  # of the last piece's replies
    for item in items:
        length = len(item.reply.ids)
        total, longest = total + length, max(longest, length)
        count = len(pieces[-1].items) + 1 if pieces else 1
        tokens = path.tokens(len(prompt.ids), count, total, longest)
        if pieces and tokens <= most_tokens and count <= most_replies:
            pieces[-1].items.append(item)
            pieces[-1].tokens = tokens
        else:
            total = longest = length
            pieces.append(_Piece([item], beginning, path.tokens(len(prompt.ids), 1, length, length)))
    return pieces


def _equal_shares(pieces: list[_Piece], count: int) -> list[list[_Piece]]:
    """Runs of neighbours with about as many tokens each. A piece goes to the share in which its middle lies."""
    costs = [pieces[0].tokens, *(piece.tokens_after(before) for before, piece in pairwise(pieces))]
    a_share, done = sum(costs) / count, 0
    shares: list[list[_Piece]] = [[] for _ in range(count)]
    for piece, cost in zip(pieces, costs, strict=True):
        shares[int((done + cost / 2) / a_share)].append(piece)
        done += cost
    return shares


def _fill(pieces: list[_Piece], most_tokens: int, most_replies: float) -> list[list[_Piece]]:
    """Fill one pass after another."""
    passes: list[list[_Piece]] = []
    tokens = replies = 0  # of the last pass
    for piece in pieces:
        tokens += piece.tokens_after(passes[-1][-1]) if passes else 0
        replies += len(piece.items)
        if passes and tokens <= most_tokens and replies <= most_replies:
            passes[-1].append(piece)
        else:
            passes.append([piece])
            tokens, replies = piece.tokens, len(piece.items)
    return passes


def _pass(pieces: list[_Piece], image_token: int | None) -> Pass:
    groups = [replace(piece.items[0].group, replies=[item.reply for item in piece.items]) for piece in pieces]
    items = [item for piece in pieces for item in piece.items]
    return Pass(groups, image_token, [item.number for item in items], [item.weight for item in items])


def _filler() -> Pass:
    reply = Reply([0], [0.0], True, token_advantages=[0.0], teacher_logprobs=[0.0])
    return Pass([Group(Prompt(0, "", "", [0], [0], [], "", {}), [reply])], weights=[0.0], is_filler=True)
