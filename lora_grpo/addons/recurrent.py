"""Qwen3.5's gated delta layers, on a tree of tokens.

Such a layer keeps no keys and values. A sequence carries its last convolution inputs and a matrix of memory, which each
token fades and then corrects at its key (the delta rule). So a prefix is shared by starting every reply from the state
in which its prompt ended: `Tree.recur` does that for a pass, and `Step.recur` for a decode step.
"""

import inspect
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from lora_grpo.model.patches import swapped
from lora_grpo.model.tree import State

_CHUNK = 64  # tokens whose writes are solved for together
# What has faded to exp(-25) is far below fp32's rounding. It fades no further, since a CPU multiplies
# subnormal numbers some ten times slower.
_FAINTEST = -25.0


def replace_layers(model: Any) -> None:
    """See `hooks.LayerHook`. Other kinds of recurrent layer stay as they are, and their model shares no prefix."""
    for module in model.modules():
        if type(module).__name__.endswith("GatedDeltaNet") and hasattr(module, "in_proj_qkv"):
            module.forward = partial(_forward, module)


def _own_forward(layer: Any, hidden_states: Tensor, *args: Any, **more: Any) -> Tensor:
    """transformers' own. Where flash-linear-attention is installed, it would be asked in fp32 too, and refuse."""
    source = sys.modules[type(layer).__module__]
    rule = source.torch_chunk_gated_delta_rule
    if hidden_states.dtype != torch.float32 or rule is inspect.unwrap(rule):
        return type(layer).forward(layer, hidden_states, *args, **more)
    with swapped(source, "torch_chunk_gated_delta_rule", inspect.unwrap(rule)):
        return type(layer).forward(layer, hidden_states, *args, **more)


def _forward(layer: Any, hidden_states: Tensor, *args: Any, tree: Any = None, **more: Any) -> Tensor:
    """The projections and the norm work a token at a time. Only what lies between them asks the tree."""
    if tree is None:
        return _own_forward(layer, hidden_states, *args, **more)
    x = hidden_states[0]
    log_decay = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(x).float() + layer.dt_bias)
    # A padding token has zeros for these two, which neither fade the state nor write to it.
    inputs = layer.in_proj_qkv(x), log_decay, layer.in_proj_b(x).sigmoid()
    read = tree.recur(layer.layer_idx, _Delta(layer), inputs)
    gated = layer.norm(read.reshape(-1, layer.head_v_dim), layer.in_proj_z(x).view(-1, layer.head_v_dim))
    return layer.out_proj(gated.view(1, len(x), -1))


class _Delta:
    """See `tree.Recurrence`."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._carried = layer, layer.conv_kernel_size - 1

    def blank(self, like: Tensor) -> State:
        layer = self._layer
        memory = like.new_zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32)
        return like.new_zeros(self._carried, layer.conv_dim), memory

    def scan(self, inputs: Sequence[Tensor], lengths: Tensor, state: State) -> tuple[Tensor, State]:
        (mixed, log_decay, strength), (recent, memory) = inputs, state
        window = torch.cat([recent, mixed], 1)
        if mixed.dtype == torch.float32:
            read, memory = _by_chunks(*self._convolved(window), log_decay, strength, memory)
        else:  # transformers hands this to flash-linear-attention where that is installed, which has no fp32
            rule = sys.modules[type(self._layer).__module__].torch_chunk_gated_delta_rule
            if mixed.is_cpu:  # nor any kernel for a CPU
                rule = inspect.unwrap(rule)
            read, memory = rule(
                *self._convolved(window),
                g=log_decay,
                beta=strength,
                initial_state=memory,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )
        last = lengths[:, None] + torch.arange(self._carried, device=lengths.device)
        return read, (window.take_along_dim(last[..., None], 1), memory)

    def step(self, inputs: Sequence[Tensor], state: State) -> Tensor:
        (mixed, log_decay, strength), (recent, memory) = inputs, state
        window = torch.cat([recent, mixed[:, None]], 1)
        recent.copy_(window[:, 1:])
        query, key, value = (x[:, 0, :, None].float() for x in self._convolved(window))  # [rows, heads, 1, dim]
        query, key = _unit(query) / query.shape[-1] ** 0.5, _unit(key)
        memory.mul_(log_decay.exp()[..., None, None])
        known, read = (torch.cat([key, query], 2) @ memory).split(1, 2)  # one sweep over the state serves both
        news = (value - known) * strength[..., None, None]
        memory.addcmul_(key.mT, news)
        return (read + (query * key).sum(-1, keepdim=True) * news)[:, :, 0].to(mixed.dtype)

    def _convolved(self, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, [sequences, tokens, heads, dim], of all tokens but the carried ones."""
        layer, tokens = self._layer, window.shape[1] - self._carried
        taps = layer.conv1d.weight[:, 0].T.float().contiguous()
        mixed = window[:, :tokens] * taps[0]
        for tap in range(1, len(taps)):
            mixed = torch.addcmul(mixed, window[:, tap : tap + tokens], taps[tap])
        mixed = ACT2FN[layer.activation](mixed).to(window.dtype)
        query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        query, key = (x.unflatten(-1, (-1, layer.head_k_dim)) for x in (query, key))
        if (repeats := layer.num_v_heads // layer.num_k_heads) > 1:
            query, key = query.repeat_interleave(repeats, 2), key.repeat_interleave(repeats, 2)
        return query, key, value.unflatten(-1, (-1, layer.head_v_dim))


def _by_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """`_Delta.step` for every token, a chunk at a time. Inputs and what is read are [sequences, tokens, heads, ...]."""
    inputs = _unit(query) / query.shape[-1] ** 0.5, _unit(key), value, log_decay[..., None], strength[..., None]
    reads = []
    for chunk in zip(*(x.transpose(1, 2).split(_CHUNK, 2) for x in inputs), strict=True):
        query, key, value, log_decay, strength = (x.contiguous() for x in chunk)
        log_left = log_decay.cumsum(2)
        left = log_left.clamp(min=_FAINTEST).exp()  # of the memory with which the chunk began, at each token
        left_of_writes = (log_left - log_left.mT).tril().clamp(min=_FAINTEST).exp().tril()  # [token, earlier token]
        # A token writes what its key does not yet recall, and it recalls the earlier writes of its chunk too.
        recalled = (key @ key.mT) * left_of_writes * strength
        unknown = (value - left * (key @ memory)) * strength
        news = torch.linalg.solve_triangular(recalled, unknown, upper=False, unitriangular=True)
        reads.append((left * (query @ memory) + ((query @ key.mT) * left_of_writes) @ news).transpose(1, 2))
        memory = left[:, :, -1:] * memory + (key.mT * left_of_writes[:, :, -1:]) @ news
    return torch.cat(reads, 1), memory


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
