"""Qwen3.5's convolution and gated delta rule, one token at a time. The states are updated in place."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _convolve(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` is [channels, tokens], and `state` holds the inputs before it."""
    inputs = torch.cat([state.to(x.dtype), x], 1)
    state.copy_(inputs[:, -state.shape[1] :])
    return F.silu(F.conv1d(inputs, weight[:, None], bias, groups=len(x)))


def causal_conv1d_fn_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: Any,
) -> Tensor:
    conv_states[cache_indices[~has_initial_state]] = 0
    spans = zip(cache_indices.tolist(), pairwise(query_start_loc.tolist()), strict=True)
    return torch.cat([_convolve(x[:, start:end], conv_states[slot], weight, bias) for slot, (start, end) in spans], 1)


def causal_conv1d_update_cpu(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, activation: str, conv_state_indices: Tensor
) -> Tensor:
    rows = zip(x, conv_state_indices.tolist(), strict=True)
    return torch.stack([_convolve(row[:, None], states[slot], weight, bias)[:, 0] for row, slot in rows])


def gating(log_rate: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The log of each token's decay, and the strength of its write."""
    return (-log_rate.float().exp() * F.softplus(a.float() + bias))[None], b.float().sigmoid()[None]


def chunk_gated_delta_rule_cpu(
    *, g: Tensor, beta: Tensor, initial_state: Tensor, initial_state_indices: Tensor, cu_seqlens: Tensor, **given: Any
) -> tuple[Tensor, None, None]:
    """`q`, `k` and `v` are [1, tokens, heads, width], and a state is [heads, value width, key width]."""
    v = given["v"][0].float()
    q, k = (_unit(given[name][0].float()).repeat_interleave(v.shape[1] // given[name].shape[2], 1) for name in "qk")
    output = torch.empty_like(v)
    for slot, (start, end) in zip(initial_state_indices.tolist(), pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot].float()
        for token in range(start, end):
            state = state * g[0, token, :, None, None].exp()
            surprise = v[token, :, :, None] - state @ k[token, :, :, None]
            state = state + beta[0, token, :, None, None] * surprise * k[token, :, None]
            output[token] = (state @ q[token, :, :, None])[..., 0] / q.shape[-1] ** 0.5
        initial_state[slot] = state
    return output[None].to(given["v"].dtype), None, None


def decode(
    *, A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, initial_state_source: Tensor, **rest: Any
) -> Tensor:
    g, beta = gating(A_log, a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(g=g, beta=beta, initial_state=initial_state_source, **rest)[0]


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
