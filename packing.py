"""A step's replies to updates, and an update to passes through the model.

Every rank holds all of a step's groups, so each works out the same plan without talking: the step
is cut into updates, an update into pieces that fit a pass, and only then are pieces dealt to ranks.
The gradient therefore depends on neither the rank count nor the size of a pass.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, groupby, pairwise
from operator import attrgetter
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor

import grpo
from lora_grpo import ranks
from lora_grpo.model import paths, segments
from lora_grpo.model.loading import Base
from lora_grpo.model.paths import Pass as Pass
from lora_grpo.records import Group, Prompt, Reply
from options import Options

_GROUP_NUMBER = attrgetter("group_number")


Update = list[Pass]  # this rank's passes; every rank has as many, since each pass gathers the weights


class _Item(NamedTuple):
    """One sequence, with what the plan needs to know of it. Most episodes are a single one."""

    number: int
    group: Group
    group_number: int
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
    episodes, updates = _episodes(groups), []
    size = opts.train_batch_size or len(episodes)
    for first in range(0, len(episodes), size):
        counted = [one for one in episodes[first : first + size] if one and not grpo.is_masked(one[0].reply, opts)]
        lengths = [episode[0].reply.episode_length for episode in counted]
        weights = grpo.token_weights(lengths, opts.loss_agg_mode, opts.generate_max_len)
        items: list[_Item] = []
        for episode, weight in zip(counted, weights, strict=True):
            items += [item._replace(weight=weight) for item in episode if grpo.has_gradient(item.reply, opts)]
        updates.append(_deal(items, base, opts))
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
    """Each sequence's log-probs and entropies as [2, tokens]. The ranks share the work, and all get all of it."""
    mine: dict[int, Tensor] = {}
    for batch in _deal([*chain(*_episodes(groups))], base, opts):
        batch.read_as = read_as or {}
        values = torch.stack(paths.of(base).logprobs(model, batch, temperature, entropy)).cpu()
        if not batch.is_filler:
            mine.update(zip(batch.numbers, (part.clone() for part in values.split(batch.lengths, 1)), strict=True))
    found = {number: part for theirs in ranks.gather(mine) for number, part in theirs.items()}
    return [found[number] for number in range(len(found))]


def _episodes(groups: Sequence[Group]) -> list[list[_Item]]:
    """The sequences of each. An agent chooses their prompts, and those that share one are a group here."""
    episodes: list[list[_Item]] = []
    numbers, group_numbers = count(), count()
    for group in groups:
        by_prompt: dict[Prompt, tuple[Group, int]] = {}
        for reply in group.replies:
            episodes.append([])
            for prompt, sequence in reply.sequences(group.prompt):
                if prompt not in by_prompt:
                    by_prompt[prompt] = replace(group, prompt=prompt), next(group_numbers)
                episodes[-1].append(_Item(next(numbers), *by_prompt[prompt], sequence))
    return episodes


def _deal(items: list[_Item], base: Base, opts: Options) -> list[Pass]:
    if not items:
        return []
    most_tokens = opts.pass_tokens(ranks.device().type != "cpu", max(len(item.group.prompt.ids) for item in items))
    most_replies = opts.micro_train_batch_size or math.inf
    path = paths.of(base)

    pieces = []
    for _, of_one_group in groupby(sorted(items, key=_GROUP_NUMBER), key=_GROUP_NUMBER):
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
        replies = len(pieces[-1].items) + 1 if pieces else 1
        tokens = path.tokens(len(prompt.ids), replies, total, longest)
        if pieces and tokens <= most_tokens and replies <= most_replies:
            pieces[-1].items.append(item)
            pieces[-1].tokens = tokens
        else:
            total = longest = length
            pieces.append(_Piece([item], beginning, path.tokens(len(prompt.ids), 1, length, length)))
    return pieces


def _equal_shares(pieces: list[_Piece], hands: int) -> list[list[_Piece]]:
    """Runs of neighbours with about as many tokens each. A piece goes to the share in which its middle lies."""
    costs = [pieces[0].tokens, *(piece.tokens_after(before) for before, piece in pairwise(pieces))]
    a_share, done = sum(costs) / hands, 0
    shares: list[list[_Piece]] = [[] for _ in range(hands)]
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
    reply = Reply([0], [0.0], True, token_advantages=[0.0])
    return Pass([Group(Prompt(0, "", "", [0], [0], [], "", {}), [reply])], weights=[0.0], is_filler=True)
