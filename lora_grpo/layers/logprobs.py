"""The trainer's forward pass: the log-prob and the entropy at every token that the policy wrote.

A pass is one sequence, `[common beginning | prompt | reply 1 | ... | reply n | next prompt | ...]`, with
no padding. The model is transformers' own; only the layers in which tokens meet are told who continues
whom (`lora_grpo/layers/`). Logits are made for the policy's tokens only, a slice at a time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lora_grpo.layers import decoder
from lora_grpo.layers.head import Head
from lora_grpo.layers.passes import Pass
from lora_grpo.layers.tree import Tree
from lora_grpo.layers.vision import Images


def of_pass(
    model: Any, images: Images | None, batch: Pass, temperature: float, entropy: bool = True
) -> tuple[Tensor, Tensor]:
    """Both have their gradient, reply after reply. An entropy that is not asked for is NaN."""
    tree = Tree(batch.segments, decoder.device(model))
    hidden = decoder.hidden_states(model, images, tree)
    places: list[int] = []  # of the token before each target
    for reply, segment in zip(batch.replies, batch.reply_segments, strict=True):
        prompt, first = segment.parent, tree.first.get(segment, 0)  # a reply of one token has no place of its own
        assert prompt
        places += reply.written([tree.first[prompt] + len(prompt.ids) - 1, *range(first, first + len(segment.ids))])
    before = hidden.index_select(0, torch.tensor(places).to(hidden.device, non_blocking=True))
    head, target = Head.of(model), batch.target.to(hidden.device)
    logp, entropies = head.logprobs(before, target, temperature, entropy)
    for token, others in batch.read_as.items():
        if len(rows := before[target == token]):
            each = [head.logprobs(rows, target.new_full([len(rows)], other), temperature, False)[0] for other in others]
            logp[target == token] = torch.stack(each).logsumexp(0)
    return logp, entropies


def plain(model: Any, batch: Pass, temperature: float, entropy: bool = True) -> tuple[Tensor, Tensor]:
    """The same for any causal model: one group, a row for each reply, through the model's own forward."""
    (group,) = batch.groups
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


def _entropy(logp: Tensor) -> Tensor:
    return -(logp.exp() * logp).sum(-1)
