"""Attention kernels. They know nothing of the tree: they are handed queries, keys and who sees whom."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_ALIGNED = 8  # CUDA's fused kernels want a head's width to be a multiple of this
_WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero
    sees: Callable[..., Tensor] | None = None  # the model's own (batch, head, query, key) -> bool, to be checked


def masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rule: Rule) -> Tensor:
    """Inputs and output are [batch, heads, tokens, dim]. `mask` is added to the scores; without one, it is causal."""
    if rule.cap:
        return checkpoint(_spelled_out, query, key, value, mask, rule, use_reentrant=False)
    width = value.shape[-1]
    if rule.sinks is not None:
        assert mask is not None
        query, key, value, mask = _with_sink_key(query, key, value, mask, rule.sinks / rule.scale)
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=grouped
    )
    return output if rule.sinks is None else output[..., :width]


def _with_sink_key(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, products: Tensor) -> tuple[Tensor, ...]:
    """Sinks for a kernel that has none: one more key, which meets the queries only in a few more channels."""
    channels = (products / _ALIGNED).to(query.dtype)[:, None, None].expand(*query.shape[:-1], _ALIGNED)
    key, value = (F.pad(x, (0, _ALIGNED, 0, 1)) for x in (key, value))
    key[..., -1, -_ALIGNED:] = 1
    return torch.cat([query, channels], -1), key, value, F.pad(mask, (0, 1))


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rule: Rule) -> Tensor:
    """For a soft cap, which no fused kernel of torch's has."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return weights(scores(products(query, key), mask, rule), rule, (-1, 1, 1)).to(value.dtype) @ value


def products(query: Tensor, key: Tensor) -> Tensor:
    """[..., queries, keys] in fp32: a bf16 score of 30 is off by up to 0.06, and so is its weight's logarithm."""
    if query.dtype == torch.float32:
        return torch.bmm(query, key.mT) if query.ndim == 3 else query @ key.mT
    if query.is_cuda and not torch.is_grad_enabled():  # this one has no backward
        found = torch.bmm(query.flatten(0, -3), key.flatten(0, -3).mT, out_dtype=torch.float32)
        return found.unflatten(0, query.shape[:-2])
    return query.float() @ key.float().mT


def scores(products: Tensor, mask: Tensor, rule: Rule) -> Tensor:
    """Scaled, capped if the rule says so, and with the mask added."""
    if rule.cap:
        return mask.add(torch.tanh(products * (rule.scale / rule.cap)), alpha=rule.cap)
    return mask.add(products, alpha=rule.scale)


def weights(masked_scores: Tensor, rule: Rule, sink_shape: tuple[int, ...]) -> Tensor:
    """The softmax over keys. `sink_shape` lines the sinks up with the scores' heads."""
    if rule.sinks is None:
        return masked_scores.softmax(-1)
    sinks = rule.sinks.float().view(sink_shape).expand(*masked_scores.shape[:-1], 1)
    return torch.cat([masked_scores, sinks], -1).softmax(-1)[..., :-1]


def flash_can(query: Tensor, value: Tensor, rule: Rule) -> bool:
    width = query.shape[-1]
    return (
        query.dtype != torch.float32
        and width == value.shape[-1] <= _WIDEST_FLASH_HEAD
        and width % _ALIGNED == 0
        and rule.cap is None
        and rule.sinks is None
        and torch.cuda.get_device_capability() >= (8, 0)
    )


@dataclass
class Runs:
    """Sequences that lie end to end."""

    bounds: Tensor  # [sequences + 1], int32
    longest: int


def flash(query: Tensor, key: Tensor, value: Tensor, queries: Runs, keys: Runs, rule: Rule) -> Tensor:
    """FlashAttention over sequences of any lengths, all [tokens, heads, dim]. The last query sees the last key.

    This is the kernel under `torch.nn.attention.varlen`, which would choose cuDNN's on some cards. That one
    plans again for each new shape, and our shapes never repeat.
    """
    window = {"window_size_left": rule.window - 1, "window_size_right": 0} if rule.window else {}
    lengths = queries.bounds, keys.bounds, queries.longest, keys.longest
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=rule.scale, **window
    )[0]
