"""The fused operators that SGLang's Qwen3.5 looks up in `torch.ops.sgl_kernel`, in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from .mamba import decode, gating


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over each head, with a gain of 1 + weight."""
    return F.rms_norm(x.reshape(-1, len(weight)).float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)


def _norms(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, width: int) -> tuple[Tensor, Tensor]:
    return _norm(q, q_weight, eps), _norm(k, k_weight, eps)


def _norms_and_gate(
    q_and_gate: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, width: int, heads: int
) -> tuple[Tensor, ...]:
    q, gate = q_and_gate.unflatten(1, (heads, 2, width)).unbind(2)
    return *_norms(q, k, q_weight, k_weight, eps, width), gate.contiguous()


def _split(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_width: int, value_width: int
) -> tuple[Tensor, ...]:
    qkv, z = qkvz.tensor_split([2 * key_heads * key_width + value_heads * value_width], 1)
    return tuple(part.contiguous() for part in (qkv, z.unflatten(1, (value_heads, value_width)), *ba.chunk(2, 1)))


OPERATORS = {
    "fused_sigmoid_mul_cpu": lambda x, gate: x.mul_(gate.reshape(x.shape).sigmoid()),
    "fused_qk_gemma_rmsnorm_cpu": _norms,
    "fused_qk_gemma_rmsnorm_with_gate_cpu": _norms_and_gate,
    "fused_qkvzba_split_reshape_cat_contiguous_cpu": _split,
    "fused_gdn_gating_cpu": gating,
    "fused_sigmoid_gating_delta_rule_update_cpu": decode,
}
