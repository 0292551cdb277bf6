"""The trainer's forward pass, with each prompt computed once.

A pass is one sequence, `[prompt | reply 1 | ... | reply n | next prompt | ...]`, with no padding.
The model is transformers' own; only its attention is ours, which lets each reply see its prompt
and itself. Logits are made at reply positions only, a chunk at a time.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from _lora_grpo.layers import matmul
from engine import Group
from vision import Images

# (layer, query, key, value, scale) -> [1, tokens, heads, dim]; the inputs are [1, heads, tokens, dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

# Models in which tokens meet only in plain causal attention, and whose logits are the head's output.
_SHARING = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
_CHUNK = {"cpu": 2**20, "cuda": 2**27}  # logits at a time


def why_not_shared(config: Any) -> str:
    """Why this model must take the plain path; empty if it need not."""
    text = config.get_text_config()
    if getattr(text, "sliding_window", None) and "sliding_attention" in getattr(
        text, "layer_types", ["sliding_attention"]
    ):
        return "it has a sliding window"
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its positions depend on the length of the sequence"
    return "" if text.model_type in _SHARING else f"prompt sharing is not known to be exact for {text.model_type}"


def share_prompts(model: Any) -> None:
    """From here on, the model's decoder takes its attention as an argument, `attend`."""

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, attend: Attend, **more: Any) -> Any:
        return attend(module.layer_idx, q, k, v, more["scaling"]), None

    AttentionInterface.register("shared_prompt", attention)
    model.get_decoder().config._attn_implementation = "shared_prompt"
    for norm in model.get_decoder().modules():  # in these models, one fused call does what eight would
        if type(norm).__name__.endswith("RMSNorm"):
            norm.forward = partial(_rms_norm, norm)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def packed_inputs(model: Any, images: Images | None, groups: Sequence[Group]) -> dict[str, Any]:
    """The decoder's arguments for one pass. A reply's last token predicts nothing, so it is left out."""
    embedding = model.get_input_embeddings()
    device = embedding.weight.device
    ids: list[int] = []
    positions, seen = [], []
    for group in groups:
        prompt = group.prompt
        features = images.features(model, prompt) if images and prompt.images else None
        seen += [(len(ids), features)] if features else []
        own = features.positions if features and features.positions is not None else torch.arange(len(prompt.ids))[None]
        positions += [own, *(own.max() + 1 + torch.arange(len(reply.ids) - 1)[None] for reply in group.replies)]
        ids += prompt.ids + [token for reply in group.replies for token in reply.ids[:-1]]
    axes = max(len(part) for part in positions)
    position_ids = torch.cat([part.expand(axes, -1) for part in positions], 1).to(device)
    inputs = {
        "inputs_embeds": embedding(torch.tensor([ids], device=device)),
        "position_ids": position_ids if axes == 1 else position_ids[:, None],
        "use_cache": False,
    }
    if seen:  # only the prompts' slots get features: a reply may well sample an image token
        slots = torch.zeros(1, len(ids), dtype=torch.bool, device=device)
        for start, features in seen:
            slots[0, start : start + len(features.slots)] = features.slots
        inputs["inputs_embeds"][slots] = torch.cat([features.embeds for _, features in seen])
        if deep := [torch.cat(layer) for layer in zip(*(features.deep for _, features in seen), strict=True)]:
            inputs |= {"visual_pos_masks": slots, "deepstack_visual_embeds": deep}
    return inputs


def group_attention(groups: Sequence[Group]) -> Attend:
    """Attention over `packed_inputs`: one fused call for each prompt and each reply."""
    parts = [
        (i == 0, n)
        for g in groups
        for i, n in enumerate([len(g.prompt.ids), *(len(r.ids) - 1 for r in g.replies)])
        if n
    ]
    sizes = [size for _, size in parts]

    @cache
    def mask(queries: int, keys: int, dtype: torch.dtype, on_gpu: bool) -> Tensor:
        if on_gpu:  # not a real tensor: it selects the causal FlashAttention or memory-efficient kernel
            return causal_lower_right(queries, keys)
        return torch.full((queries, keys), -torch.inf, dtype=dtype).triu(keys - queries + 1)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if query.is_cuda:  # the memory-efficient kernel wants as many key heads as query heads
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        outputs = []
        for (is_prompt, size), q, k, v in zip(parts, *(x.split(sizes, 2) for x in (query, key, value)), strict=True):
            if is_prompt:
                prompt_k, prompt_v, bias = k, v, None
            else:
                k, v = torch.cat([prompt_k, k], 2), torch.cat([prompt_v, v], 2)
                bias = mask(size, k.shape[2], q.dtype, q.is_cuda)
            grouped = q.shape[1] != k.shape[1]
            output = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_prompt, scale=scale, enable_gqa=grouped)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    return attend


def shared(model: Any, images: Images | None, groups: Sequence[Group], temperature: float) -> tuple[Tensor, Tensor]:
    """The log-prob and the entropy at every reply token, reply after reply. Only the first has a gradient."""
    hidden = model.get_decoder()(
        **packed_inputs(model, images, groups), attend=group_attention(groups)
    ).last_hidden_state
    rows, at = [], 0
    for group in groups:
        at += len(group.prompt.ids)
        last_of_prompt = at - 1  # it predicts the first token of every reply
        for reply in group.replies:
            rows += [last_of_prompt, *range(at, at + len(reply.ids) - 1)]
            at += len(reply.ids) - 1
    targets = torch.tensor([t for group in groups for reply in group.replies for t in reply.ids], device=hidden.device)
    return _Head.apply(hidden[0, rows], model.get_output_embeddings().weight, targets, temperature)


class _Head(torch.autograd.Function):
    """The head is frozen, so a log-prob's gradient is known in the forward pass: no logits need be kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        # A running softmax over slices of the vocabulary. Each sum is of exp(logit - top) times something.
        top, chosen = hidden.new_full((2, len(hidden), 1), -torch.inf, dtype=torch.float32)
        total, of_logits = torch.zeros_like(top), torch.zeros_like(top)
        of_weights = torch.zeros_like(hidden, dtype=torch.float32)
        width = max(512, _CHUNK[hidden.device.type] // len(hidden))
        for first in range(0, len(weight), width):
            rows, at = weight[first : first + width], targets[:, None] - first
            logits = matmul.linear(hidden, rows).float().div_(temperature)  # [tokens, width]
            chosen = logits.gather(1, at.clamp(0, len(rows) - 1)).where(at >= 0, chosen)
            earlier, top = top, top.maximum(logits.amax(1, keepdim=True))
            fade, e = (earlier - top).exp(), (logits - top).exp_()
            total = total * fade + e.sum(1, keepdim=True)
            of_logits = of_logits * fade + logits.mul_(e).sum(1, keepdim=True)
            if ctx.needs_input_grad[0]:
                of_weights.mul_(fade).add_(matmul.linear(e.to(rows.dtype), rows.T))
        # d logp / d hidden = (the target's row - the mean row under the softmax) / temperature
        ctx.slope = ((weight[targets] - of_weights / total) / temperature).to(hidden.dtype)
        entropy = (top - of_logits / total + total.log())[:, 0]
        ctx.mark_non_differentiable(entropy)
        return (chosen - top - total.log())[:, 0], entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return (grads[0][:, None] * ctx.slope).to(ctx.slope.dtype), None, None, None


def plain(model: Any, groups: Sequence[Group], temperature: float) -> tuple[Tensor, Tensor]:
    """The same for any causal model: one group, a row for each reply, through the model's own forward."""
    (group,) = groups
    longest, device = max(len(reply.ids) for reply in group.replies), model.get_input_embeddings().weight.device
    # Padding on the right needs no mask: no real token looks that way.
    ids = torch.tensor([group.prompt.ids + r.ids + [0] * (longest - len(r.ids)) for r in group.replies], device=device)
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=longest).logits[:, -longest:]
    real = torch.tensor([[i < len(reply.ids) for i in range(longest)] for reply in group.replies], device=device)
    logp = (logits[real].float() / temperature).log_softmax(-1)
    return logp.gather(1, ids[:, -longest:][real][:, None])[:, 0], torch.special.entr(logp.detach().exp()).sum(-1)
