"""A step's replies to updates, and an update to passes through the model.

    step ──> updates ──> pieces ──> a share for each rank ──> passes

An update is one move of the optimizer, on --train_batch_size replies. A pass is one forward and backward pass, a
micro-batch. A piece is as much of one group as fits a pass, so that its prompt is computed once for all of its replies.

Every rank holds all of a step's groups, so each works out the same plan without talking. A token's weight in its
update's mean is fixed before anything is cut, so the gradient depends on neither the rank count nor the size of a pass.
That holds for any loss that is a sum over replies. One that compares replies, as DPO does, must ask for `whole_groups`.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, count, groupby, pairwise
from operator import attrgetter
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import grpo
from lora_grpo import ranks
from lora_grpo.errors import RunError
from lora_grpo.model import paths, segments
from lora_grpo.model.loading import Base
from lora_grpo.model.paths import Pass as Pass
from lora_grpo.records import Group, Prompt, Reply
from options import Options

Update = list[Pass]  # this rank's passes; every rank has as many, since each pass gathers the weights
_P = TypeVar("_P", bound=Pass)


@dataclass(eq=False)
class GroupPass(Pass):
    """What a loss gets from `plan(..., whole_groups=True)`. A plain `Pass` lacks these names, so no loss can forget."""

    whole_groups: list[Group] = field(default_factory=list)  # as sampled, less the replies that `grpo.is_masked` names

    def sum_over(self, reply: Reply, values: Tensor) -> Tensor:
        """Of one value for each token of the pass, the sum over the tokens of `reply` and of its branches."""
        own = {id(reply), *(id(branch) for _, branch in reply.branches)}
        parts = zip(self.replies, values.split(self.lengths), strict=True)
        return torch.cat([part for sequence, part in parts if id(sequence) in own]).sum()


class _Sequence(NamedTuple):
    """A prompt and the tokens that follow it. A reply is one sequence, and an agent's has one more for each branch."""

    number: int  # its place among all that are planned
    group_number: int  # the same for all sequences of a group
    prompt_number: int  # the same for those of them that follow one prompt
    group: Group  # with that prompt as its own
    reply: Reply
    weight: float = 0.0  # what each of its tokens counts in the update's mean


_Episode = list[_Sequence]  # all that one reward pays for; empty if an agent never called the model


@dataclass
class _Piece:
    """Sequences that stay together in one pass."""

    sequences: list[_Sequence]
    prefix: list[tuple[int, ...]]  # the blocks of its prompt that other prompts may share
    tokens: int  # that a pass computes for it alone
    whole_group: Group | None = None  # where it is one

    def tokens_after(self, other: _Piece) -> int:
        """What it adds to a pass that holds `other`."""
        shared_blocks = self.prefix if self.prefix is other.prefix else commonprefix([self.prefix, other.prefix])
        return self.tokens - len(shared_blocks) * segments.BLOCK


class _PassSize(NamedTuple):
    """The most that a pass holds. A piece that is larger still gets a pass of its own."""

    tokens: float
    replies: float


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
def plan(groups: Sequence[Group], base: Base, opts: Options, whole_groups: bool = False) -> list[Update]:
    """The step's updates, in order, each as this rank's passes. One in which no reply has a gradient is empty.

    With `whole_groups`, every pass is a `GroupPass`, and no group is split between updates, ranks or passes, even if it
    is larger than a pass should be. A group then skips the trainer only if none of its replies has a gradient.
    """
    episodes = _episodes(groups)
    size = opts.train_batch_size or len(episodes)
    if whole_groups:
        _check_updates_split_no_group(groups, size)
    updates = []
    for first in range(0, len(episodes), size):
        sequences = _weighted(episodes[first : first + size], opts)
        if whole_groups:
            updates.append(_passes_of_whole_groups(sequences, groups, base, opts))
        else:
            updates.append(_passes([one for one in sequences if grpo.has_gradient(one.reply, opts)], base, opts))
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
    """Each sequence's log-probs and entropies as [2, tokens], in the order of `Group.sequences`.

    The ranks share the work, and all get all of it. A token in `read_as` is scored as any of the tokens that it names.
    """
    mine: dict[int, Tensor] = {}
    for batch in _passes([*chain(*_episodes(groups))], base, opts):
        batch.read_as = read_as or {}
        values = torch.stack(paths.of(base).logprobs(model, batch, temperature, entropy)).cpu()
        if not batch.is_filler:
            mine.update(zip(batch.numbers, (part.clone() for part in values.split(batch.lengths, 1)), strict=True))
    found = {number: part for theirs in ranks.gather(mine) for number, part in theirs.items()}
    return [found[number] for number in range(len(found))]


# From a step to the sequences of an update


def _episodes(groups: Sequence[Group]) -> list[_Episode]:
    """One for each reply. An agent chooses its own prompts, so the sequences of a group may follow several."""
    episodes: list[_Episode] = []
    numbers, prompt_numbers = count(), count()
    for group_number, group in enumerate(groups):
        by_prompt: dict[Prompt, tuple[int, Group]] = {}
        for reply in group.replies:
            episodes.append([])
            for prompt, sequence in reply.sequences(group.prompt):
                if prompt not in by_prompt:
                    by_prompt[prompt] = next(prompt_numbers), replace(group, prompt=prompt)
                episodes[-1].append(_Sequence(next(numbers), group_number, *by_prompt[prompt], sequence))
    return episodes


def _weighted(episodes: list[_Episode], opts: Options) -> list[_Sequence]:
    """The sequences that count in one update's mean, with their weights. An episode's branches share one."""
    counted = [episode for episode in episodes if episode and not grpo.is_masked(episode[0].reply, opts)]
    lengths = [episode[0].reply.episode_length for episode in counted]
    weights = grpo.token_weights(lengths, opts.loss_agg_mode, opts.generate_max_len)
    return [one._replace(weight=weight) for episode, weight in zip(counted, weights, strict=True) for one in episode]


def _check_updates_split_no_group(groups: Sequence[Group], size: int) -> None:
    first = 0
    for group in groups:
        if first % size + len(group.replies) > size:
            raise RunError(
                f"--train_batch_size {size} would split a group of {len(group.replies)} replies between two updates, "
                "and the loss needs whole groups: make it a multiple of --n_samples_per_prompt"
            )
        first += len(group.replies)


# From sequences to pieces


def _passes(sequences: list[_Sequence], base: Base, opts: Options) -> list[Pass]:
    """This rank's passes, with groups cut wherever they do not fit."""
    if not sequences:
        return []
    path, most = paths.of(base), _pass_size(sequences, opts)
    pieces = [piece for of_one_prompt in _by_prompt(sequences) for piece in _cut(of_one_prompt, path, most)]
    return [_pass(Pass, some, base) for some in _this_ranks_share(pieces, path, most)]


def _passes_of_whole_groups(
    sequences: list[_Sequence], groups: Sequence[Group], base: Base, opts: Options
) -> list[Pass]:
    """This rank's passes, with each group as one piece."""
    path, pieces = paths.of(base), []
    for number, of_one_group in groupby(sequences, attrgetter("group_number")):
        own = list(of_one_group)
        if any(grpo.has_gradient(one.reply, opts) for one in own):
            pieces.append(_whole_piece(own, groups[number], path))
    if not pieces:
        return []
    passes: list[Pass] = []
    for some in _this_ranks_share(pieces, path, _pass_size(sequences, opts)):
        batch = _pass(GroupPass, some, base)
        batch.whole_groups = [piece.whole_group for piece in some if piece.whole_group]
        passes.append(batch)
    return passes


def _pass_size(sequences: list[_Sequence], opts: Options) -> _PassSize:
    longest_prompt = max(len(one.group.prompt.ids) for one in sequences)
    tokens = opts.pass_tokens(ranks.device().type != "cpu", longest_prompt)
    return _PassSize(tokens, opts.micro_train_batch_size or math.inf)


def _by_prompt(sequences: list[_Sequence]) -> list[list[_Sequence]]:
    prompt_number = attrgetter("prompt_number")
    return [list(same) for _, same in groupby(sorted(sequences, key=prompt_number), prompt_number)]


def _cut(sequences: list[_Sequence], path: paths.Path, most: _PassSize) -> list[_Piece]:
    """The sequences of one prompt, in as few pieces as fit."""
    prompt = sequences[0].group.prompt
    prefix = path.prefix(prompt)
    pieces: list[_Piece] = []
    total = longest = 0  # of the last piece's replies
    for sequence in sequences:
        length = len(sequence.reply.ids)
        total, longest = total + length, max(longest, length)
        replies = len(pieces[-1].sequences) + 1 if pieces else 1
        tokens = path.tokens(len(prompt.ids), replies, total, longest)
        if pieces and tokens <= most.tokens and replies <= most.replies:
            pieces[-1].sequences.append(sequence)
            pieces[-1].tokens = tokens
        else:
            total = longest = length
            pieces.append(_Piece([sequence], prefix, path.tokens(len(prompt.ids), 1, length, length)))
    return pieces


def _whole_piece(sequences: list[_Sequence], group: Group, path: paths.Path) -> _Piece:
    """The sequences of one group as one piece, whatever its size and however many prompts they follow."""
    no_limit = _PassSize(math.inf, math.inf)
    parts = [part for of_one_prompt in _by_prompt(sequences) for part in _cut(of_one_prompt, path, no_limit)]
    if len(parts) > 1 and not path.mixes_prompts:
        raise RunError(
            f"the loss needs whole groups, and that of {group.prompt.where} has {len(parts)} prompts, but "
            f"{path.base.name} is on the plain path, which takes one a pass: use a model that is on the shared path"
        )
    counted = {id(one.reply) for one in sequences}
    whole = replace(group, replies=[reply for reply in group.replies if id(reply) in counted])
    return _Piece(sequences, parts[0].prefix, sum(part.tokens for part in parts), whole)


# From pieces to passes


def _this_ranks_share(pieces: list[_Piece], path: paths.Path, most: _PassSize) -> list[list[_Piece]]:
    """The pieces of each of this rank's passes. A rank with fewer passes than another gets empty ones at the end."""
    pieces = sorted(pieces, key=lambda piece: piece.prefix)  # prompts with a shared prefix become neighbours
    by_rank = [
        _fill(share, most) if path.mixes_prompts else [[piece] for piece in share]
        for share in _balance(pieces, ranks.size())
    ]
    mine = by_rank[ranks.rank()]
    return mine + [[] for _ in range(max(map(len, by_rank)) - len(mine))]


def _balance(pieces: list[_Piece], rank_count: int) -> list[list[_Piece]]:
    """For each rank, a run of neighbours with about as many tokens. A piece goes to the rank that has its middle."""
    costs = [pieces[0].tokens, *(piece.tokens_after(before) for before, piece in pairwise(pieces))]
    tokens_per_rank, done = sum(costs) / rank_count, 0
    shares: list[list[_Piece]] = [[] for _ in range(rank_count)]
    for piece, cost in zip(pieces, costs, strict=True):
        shares[int((done + cost / 2) / tokens_per_rank)].append(piece)
        done += cost
    return shares


def _fill(pieces: list[_Piece], most: _PassSize) -> list[list[_Piece]]:
    """Fill one pass after another, in order, so that neighbours share their prefix."""
    passes: list[list[_Piece]] = []
    tokens = replies = 0  # of the last pass
    for piece in pieces:
        tokens += piece.tokens_after(passes[-1][-1]) if passes else 0
        replies += len(piece.sequences)
        if passes and tokens <= most.tokens and replies <= most.replies:
            passes[-1].append(piece)
        else:
            passes.append([piece])
            tokens, replies = piece.tokens, len(piece.sequences)
    return passes


def _pass(kind: type[_P], pieces: list[_Piece], base: Base) -> _P:
    """With no pieces it is a filler: one token of weight 0, which takes this rank through FSDP2's collectives."""
    if not pieces:
        reply = Reply([0], [0.0], True, token_advantages=[0.0])
        return kind([Group(Prompt(0, "", "", [0], [0], [], "", {}), [reply])], weights=[0.0], is_filler=True)
    by_prompt = [same for piece in pieces for same in _by_prompt(piece.sequences)]
    groups = [replace(same[0].group, replies=[one.reply for one in same]) for same in by_prompt]
    sequences = [*chain(*by_prompt)]
    return kind(groups, base.image_token, [one.number for one in sequences], [one.weight for one in sequences])
