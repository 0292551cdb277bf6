"""The trainer's two ways through a model, and the `Pass` that goes through them.

The shared path computes each prefix once, and the plain path is the fallback for a model that cannot. Each gives the
log-prob and the entropy at every token that the policy wrote, reply after reply. Both have their gradient, and an
entropy that is not asked for is NaN. The planner and the trainer are handed a path, and ask no more.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lora_grpo import ranks
from lora_grpo.errors import RunError, notice
from lora_grpo.model import equivalence, prefix_sharing, segments
from lora_grpo.model.head import Head
from lora_grpo.model.loading import Base
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import Tree
from lora_grpo.records import Group, Prompt, Reply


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
        """The last of each reply, which descends from its prompt's."""
        prompts = segments.of_prompts([group.prompt for group in self.groups], self.image_token)
        pairs = zip(prompts, self.groups, strict=True)
        return [last for prompt, group in pairs for last in segments.of_replies(group.replies, prompt)]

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

    def column(self, name: str) -> Tensor:
        """What the replies hold in `columns[name]`."""
        if self.is_filler:
            return self.sampled
        return _end_to_end(reply.columns[name] for reply in self.replies)

    def by_token(self, values: Sequence[float]) -> Tensor:
        """One value for each reply, repeated for each of its tokens."""
        return _end_to_end([value] * length for value, length in zip(values, self.lengths, strict=True))


def _end_to_end(parts: Iterable[Sequence[Any]], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(list(chain.from_iterable(parts)), dtype=dtype).to(ranks.device(), non_blocking=True)


@dataclass
class SharedPath:
    """Every token is computed once, however many replies or prompts it stands before.

    A pass is one sequence, `[common prefix | prompt | reply 1 | ... | reply n | next prompt | ...]`, with no
    padding. The model is transformers' own; only the layers in which tokens meet are told who continues whom.
    """

    base: Base
    mixes_prompts = True  # a pass may hold several

    def prefix(self, prompt: Prompt) -> list[tuple[int, ...]]:
        """The blocks of tokens that it can share with other prompts."""
        return segments.blocks(prompt, self.base.image_token)

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        """What a pass computes for one prompt and its replies, given their count and their lengths."""
        return prompt + total

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        tree = Tree(batch.segments, prefix_sharing.device(model))
        hidden = prefix_sharing.hidden_states(model, self.base.images, tree)
        places: list[int] = []  # of the token before each target
        for reply, last in zip(batch.replies, batch.reply_segments, strict=True):
            seen = [range(tree.first[one], tree.first[one] + len(one.ids)) for one in last.lineage() if one.ids]
            places += reply.written([*chain(*seen)][-len(reply.ids) :])
        before = hidden.index_select(0, torch.tensor(places).to(hidden.device, non_blocking=True))
        head, target = Head.of(model), batch.target.to(hidden.device)
        logp, entropies = head.logprobs(before, target, temperature, entropy)
        for token, others in batch.read_as.items():
            if len(rows := before[target == token]):
                each = [head.logprobs(rows, target.new_full([len(rows)], one), temperature, False)[0] for one in others]
                logp[target == token] = torch.stack(each).logsumexp(0)
        return logp, entropies


@dataclass
class PlainPath:
    """The model's own forward on one group, with a padded row for each reply. It is exact for any causal model."""

    base: Base
    mixes_prompts = False

    def prefix(self, prompt: Prompt) -> list[tuple[int, ...]]:
        return []

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        return replies * (prompt + longest)

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        (group,) = batch.groups
        self.refuse_images([group.prompt])
        longest = max(len(reply.ids) for reply in group.replies)

        # Padding on the right needs no mask: no real token looks that way.
        rows = [group.prompt.ids + reply.ids + [0] * (longest - len(reply.ids)) for reply in group.replies]
        ids = torch.tensor(rows).to(prefix_sharing.device(model))
        written = [(row, at) for row, reply in enumerate(group.replies) for at in reply.written(range(len(reply.ids)))]
        row, at = torch.tensor(written).to(ids.device).T
        logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=longest).logits[:, -longest:]
        whole = (logits[row, at].float() / temperature).log_softmax(-1)
        target = ids[:, -longest:][row, at]
        logp = whole.gather(1, target[:, None])[:, 0]
        for token, others in batch.read_as.items():
            logp = whole[:, others].logsumexp(1).where(target == token, logp)
        return logp, checkpoint(_entropy, whole, use_reentrant=False) if entropy else torch.full_like(logp, torch.nan)

    def refuse_images(self, prompts: Iterable[Prompt]) -> None:
        if first := next((prompt for prompt in prompts if prompt.images), None):
            raise RunError(f"{first.where} has an image, but {self.base.name} is on the plain path, which reads none")


Path = SharedPath | PlainPath


def choose(model: Any, blocks: Any, base: Base) -> None:
    """Try the shared path on rank 0, which has the weights, and set every rank's model up for what it finds."""
    reason = equivalence.fallback_reason(model, blocks, ranks.device()) if ranks.rank() == 0 else ""
    base.fallback_reason = ranks.gather(reason)[0]
    if base.fallback_reason:
        notice(f"{base.name} takes the plain path, which shares no prompt: {base.fallback_reason}.")
    else:
        prefix_sharing.share(model)


def of(base: Base) -> Path:
    """The path that `choose` found for this model."""
    return PlainPath(base) if base.fallback_reason else SharedPath(base)


def _entropy(logp: Tensor) -> Tensor:
    return -(logp.exp() * logp).sum(-1)
