"""Routed experts with an adapter. A token goes through its experts' A and B, so W + BA is never built.

PEFT would build that sum for all experts in every pass, which takes as much memory as the experts themselves. Here the
tokens are sorted by expert, and each matrix is one grouped product, with two narrow ones for each adapter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import _grouped_mm

from lora_grpo.adapters import by_expert
from lora_grpo.model import matmul
from lora_grpo.model.linear import Overlay

# What to add to one matrix of every expert: A [experts, in, rank], B [experts, rank, out] and their scale.
Factors = tuple[Tensor, Tensor, float]
_ALIGNED = 8  # the grouped product wants rows that are multiples of 16 bytes


def adapted_forward(module: Any, name: str, overlay: Overlay, adapted: dict[str, Any]) -> Callable[..., Tensor]:
    """See `hooks.ExpertsHook`."""
    layout = partial(_for_grouped_product, len(module.down_proj))

    def factors(matrix: str) -> list[Factors]:
        found = []
        if pair := overlay.laid_out(f"{name}.{matrix}", layout):
            found.append((*pair, overlay.scale))
        if (layer := adapted.get(f"{name}.{matrix}")) is not None:
            pair = layout(layer.lora_A["default"].weight, layer.lora_B["default"].weight)
            found.append((*pair, layer.scaling["default"]))
        return found

    return partial(_forward, module, factors)


def _for_grouped_product(count: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """From PEFT's shapes for `count` experts to those of `Factors`, with zeros to fill the rank up."""
    a, b = by_expert(a, b, count)
    if missing := -a.shape[1] % _ALIGNED:
        a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
    return a.mT, b.contiguous().mT


def _forward(
    experts: Any, factors: Callable[[str], list[Factors]], x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`x` is [tokens, width]; `chosen` and `weights` are [tokens, experts a token]. `factors` goes by matrix."""
    expert, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(len(experts.down_proj), device=x.device)
    ends = torch.searchsorted(expert, numbers, right=True, out_int32=True)  # of each expert's rows

    def project(matrix: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, matrix)
        output = matmul.grouped(rows, weight.mT if experts.is_transposed else weight, ends)
        if experts.has_bias:
            output = output + getattr(experts, f"{matrix}_bias")[expert]
        for a, b, scale in factors(matrix):
            output = output + _grouped_mm(_grouped_mm(rows, a, ends) * scale, b, ends)
        return output

    rows = x.index_select(0, order // chosen.shape[1])
    output = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    output = output.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (output * weights[..., None]).sum(1).to(x.dtype)
