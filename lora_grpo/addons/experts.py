"""Routed experts with an adapter. A token goes through its experts' A and B, so W + BA is never built."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import _grouped_mm

from lora_grpo.adapters import by_expert
from lora_grpo.model import matmul

# What to add to one matrix of every expert: A [experts, in, rank], B [experts, rank, out] and their scale.
Factors = tuple[Tensor, Tensor, float]
_ALIGNED = 8  # the grouped product wants rows that are multiples of 16 bytes


def factors(a: Tensor, b: Tensor, count: int, scale: float) -> Factors:
    """From an adapter's halves."""
    a, b = by_expert(a, b, count)
    if missing := -a.shape[1] % _ALIGNED:
        a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
    return a.mT, b.contiguous().mT, scale


def forward(
    experts: Any, adapters: Callable[[str], list[Factors]], x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`x` is [tokens, width]; `chosen` and `weights` are [tokens, experts a token]. `adapters` goes by matrix."""
    expert, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(len(experts.down_proj), device=x.device)
    ends = torch.searchsorted(expert, numbers, right=True, out_int32=True)  # of each expert's rows

    def project(matrix: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, matrix)
        output = matmul.grouped(rows, weight.mT if experts.is_transposed else weight, ends)
        if experts.has_bias:
            output = output + getattr(experts, f"{matrix}_bias")[expert]
        for a, b, scale in adapters(matrix):
            output = output + _grouped_mm(_grouped_mm(rows, a, ends) * scale, b, ends)
        return output

    rows = x.index_select(0, order // chosen.shape[1])
    output = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    output = output.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (output * weights[..., None]).sum(1).to(x.dtype)
