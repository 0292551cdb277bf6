"""The trainer's forward pass: the log-prob and the entropy at every token that the policy wrote.

A pass is one sequence, `[common beginning | prompt | reply 1 | ... | reply n | next prompt | ...]`, with
no padding. The model is transformers' own; only the layers in which tokens meet are told who continues
whom (`_lora_grpo/layers/`). Logits are made for the policy's tokens only, a slice at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import ranks
from _lora_grpo.layers import decoder, patches, proof
from _lora_grpo.layers.head import Head
from _lora_grpo.layers.segments import Segment
from _lora_grpo.layers.tree import Tree

if TYPE_CHECKING:
    from engine import Group
    from packing import Pass
    from vision import Images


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
    return Head.of(model).logprobs(before, batch.target.to(hidden.device), temperature, entropy)


def plain(model: Any, groups: Sequence[Group], temperature: float, entropy: bool = True) -> tuple[Tensor, Tensor]:
    """The same for any causal model: one group, a row for each reply, through the model's own forward."""
    (group,) = groups
    longest = max(len(reply.ids) for reply in group.replies)

    # Padding on the right needs no mask: no real token looks that way.
    rows = [group.prompt.ids + reply.ids + [0] * (longest - len(reply.ids)) for reply in group.replies]
    ids = torch.tensor(rows).to(decoder.device(model))
    written = [(row, at) for row, reply in enumerate(group.replies) for at in reply.written(range(len(reply.ids)))]
    row, at = torch.tensor(written).to(ids.device).T
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=longest).logits[:, -longest:]
    whole = (logits[row, at].float() / temperature).log_softmax(-1)
    logp = whole.gather(1, ids[:, -longest:][row, at, None])[:, 0]
    return logp, checkpoint(_entropy, whole, use_reentrant=False) if entropy else torch.full_like(logp, torch.nan)


def _entropy(logp: Tensor) -> Tensor:
    return -(logp.exp() * logp).sum(-1)


# Released names, on top of the above.

# (layer, query, key, value, scale) -> [1, tokens, heads, dim]; the inputs are [1, heads, tokens, dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def why_not_shared(config: Any) -> str:
    """Why the functions below are not known to be exact for this model; empty if they are."""
    return proof.doubt(config)


def share_prompts(model: Any) -> None:
    """From here on, the model's decoder takes its attention as an argument, `attend`."""
    patches.share(model)


def packed_inputs(model: Any, images: Images | None, groups: Sequence[Group]) -> dict[str, Any]:
    """The decoder's arguments for `[prompt | replies | next prompt | ...]`, without each reply's last token."""
    given = decoder.inputs(model, images, _flat_tree(groups))
    if "input_ids" in given:
        given["inputs_embeds"] = model.get_input_embeddings()(given.pop("input_ids"))
    return given


def group_attention(groups: Sequence[Group]) -> Attend:
    """Attention over `packed_inputs`."""
    return _flat_tree(groups)


def _flat_tree(groups: Sequence[Group]) -> Tree:
    found = []
    for group in groups:
        found.append(prompt := Segment(group.prompt.ids, None, group.prompt if group.prompt.images else None))
        found += [Segment(reply.ids[:-1], prompt) for reply in group.replies if len(reply.ids) > 1]
    return Tree(found, ranks.device())


def shared(model: Any, images: Images | None, groups: Sequence[Group], temperature: float) -> tuple[Tensor, Tensor]:
    """`of_pass`, for groups."""
    from packing import Pass  # it imports this module

    return of_pass(model, images, Pass(list(groups), getattr(model.config, "image_token_id", None)), temperature)
