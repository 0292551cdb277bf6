"""Matrix products. In fp32 on an x86 CPU they go through oneDNN; anywhere else they are torch's own.

torch's default there, MKL, repacks the weight for every product, which is most of the work when there are
few rows, and it is slower on AMD's cores. The operators are the ones that `torch.compile` emits for a
frozen linear layer. They have no gradient of their own.
On two cores of an AMD EPYC, SmolLM2-135M samples 1.5 times as fast for it (`scripts/fast_paths.py`).
"""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import _grouped_mm

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_FEW_ROWS = 64
_ROWS_APART = 8  # an expert's rows are padded to a multiple: oneDNN makes a plan for each number, and keeps few


def _by_onednn(x: Tensor) -> bool:
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32


def packed(weight: Tensor) -> Tensor:
    """The weight in the layout that `linear` reads fastest. Nothing else can read it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16) if _by_onednn(weight) else weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without a gradient."""
    if _by_onednn(x):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def few_rows(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` for a decode step. oneDNN repacks only its second factor, so an unpacked weight goes first."""
    if _by_onednn(rows) and not weight.is_mkldnn and bias is None and len(rows) <= _FEW_ROWS:
        return linear(weight, rows).T.contiguous()
    return linear(rows, weight, bias)


def trained(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on [tokens, width], with its gradients."""
    return _Trained.apply(rows, weight, bias) if _by_onednn(rows) else F.linear(rows, weight, bias)


def add_frozen(output: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`output + rows @ weight.T`, in place."""
    if _by_onednn(rows) and not weight.requires_grad:
        return output.add_(_Frozen.apply(rows, weight, linear))
    return output.addmm_(rows, weight.T)


def grouped(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows, which end at `ends`, times its frozen weight. `weights` is [experts, out, in]."""
    if _by_onednn(rows):
        return _Frozen.apply(rows, weights, partial(_each_expert, ends=ends))
    return _grouped_mm(rows, weights.mT, ends)


@torch.library.custom_op("lora_grpo::each_expert", mutates_args=())
def _each_expert(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """One operator, as torch's grouped product is, so that a decode step's calls do not depend on routing."""
    outputs = []
    for its_rows, weight in zip(rows.tensor_split(ends[:-1].tolist()), weights, strict=True):
        if count := len(its_rows):
            padded = F.pad(its_rows, (0, 0, 0, -count % _ROWS_APART))
            outputs.append(linear(padded, weight)[:count])
    return torch.cat(outputs)


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (rows, weight), (grad,) = ctx.saved_tensors, grads
        # oneDNN copies a first factor that is transposed, so the narrower one goes there.
        of_weight = linear(grad.T, rows.T) if len(weight) < weight.shape[1] else linear(rows.T, grad.T).T
        of_rows = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        return of_rows, of_weight, grad.sum(0) if ctx.needs_input_grad[2] else None


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.product = product
        ctx.weight = weight  # not as a saved tensor: a recomputation would run this product only to save it again
        return product(rows, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.product(grads[0], ctx.weight.mT), None, None
