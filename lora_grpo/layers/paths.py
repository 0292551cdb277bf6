"""The trainer's two ways through a model, and the choice between them.

Each gives the log-prob and the entropy at every token that the policy wrote, reply after reply. Both have their
gradient, and an entropy that is not asked for is NaN. The planner and the trainer are handed a path, and ask no more.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lora_grpo import ranks
from lora_grpo.errors import RunError, notice
from lora_grpo.layers import decoder, proof, segments, sharing
from lora_grpo.layers.head import Head
from lora_grpo.layers.models import Base
from lora_grpo.layers.passes import Pass
from lora_grpo.layers.tree import Tree
from lora_grpo.records import Prompt


@dataclass
class SharedPath:
    """Every token is computed once, however many replies or prompts it stands before.

    A pass is one sequence, `[common beginning | prompt | reply 1 | ... | reply n | next prompt | ...]`, with no
    padding. The model is transformers' own; only the layers in which tokens meet are told who continues whom.
    """

    base: Base
    mixes_prompts = True  # a pass may hold several

    def beginning(self, prompt: Prompt) -> list[tuple[int, ...]]:
        """The blocks of tokens that it can share with other prompts."""
        return segments.blocks(prompt, self.base.image_token)

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        """What a pass computes for one prompt and its replies, given their count and their lengths."""
        return prompt + total

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        tree = Tree(batch.segments, decoder.device(model))
        hidden = decoder.hidden_states(model, self.base.images, tree)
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

    def beginning(self, prompt: Prompt) -> list[tuple[int, ...]]:
        return []

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        return replies * (prompt + longest)

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        (group,) = batch.groups
        self.refuse_images([group.prompt])
        longest = max(len(reply.ids) for reply in group.replies)

        # Padding on the right needs no mask: no real token looks that way.
        rows = [group.prompt.ids + reply.ids + [0] * (longest - len(reply.ids)) for reply in group.replies]
        ids = torch.tensor(rows).to(decoder.device(model))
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
    base.why_plain = ranks.gather(proof.why_not(model, blocks, ranks.device()) if ranks.rank() == 0 else "")[0]
    if base.why_plain:
        notice(f"{base.name} takes the plain path, which shares no prompt: {base.why_plain}.")
    else:
        sharing.share(model)


def of(base: Base) -> Path:
    return PlainPath(base) if base.why_plain else SharedPath(base)


def _entropy(logp: Tensor) -> Tensor:
    return -(logp.exp() * logp).sum(-1)
