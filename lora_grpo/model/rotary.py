"""The attention of Llama and its like, with rotary positions in three operations each way in place of five and nine.

Only a tree is read in this way. Any other pass is transformers' own, so the equivalence check compares the two.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lora_grpo.model.attention import Rule

CLASSES = """LlamaAttention MistralAttention Qwen2Attention Qwen2MoeAttention Qwen3Attention Qwen3MoeAttention
    Qwen2VLAttention Qwen2_5_VLAttention Qwen3VLTextAttention Qwen3VLMoeTextAttention"""


def attention(layer: Any, own: Callable[..., Any], hidden_states: Tensor, **given: Any) -> Any:
    if "tree" not in given:
        return own(hidden_states, **given)
    shape, reach = (*hidden_states.shape[:-1], -1, layer.head_dim), given["attention_mask"]
    query, key, value = (one(hidden_states).view(shape) for one in (layer.q_proj, layer.k_proj, layer.v_proj))
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    query, key = (_Rotation.apply(x, *given["position_embeddings"]) for x in (query, key))
    rule = Rule(layer.scaling, reach.window, sees=reach.sees)
    output = given["tree"].attend(layer.layer_idx, *(x.transpose(1, 2) for x in (query, key, value)), rule)
    return layer.o_proj(output.flatten(2)), None


class _Rotation(torch.autograd.Function):
    """Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        cos, sin = ctx.angles
        return _turned(grads[0], cos, sin, -1), None, None


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """`x` is [1, tokens, heads, dim]. The others are [1, tokens, dim], and their two halves are equal."""
    half = x.shape[-1] // 2
    output, sin = x * cos[:, :, None], sin[:, :, None, :half]
    output[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    output[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return output
