"""Products that need no gradient. In fp32 on an x86 CPU they go through oneDNN; anywhere else this is `F.linear`.

torch's default there, MKL, repacks the weight for every product, which is most of the work when there are
few rows. The two operators are the ones that `torch.compile` emits for a frozen linear layer.
"""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def _by_onednn(x: Tensor) -> bool:
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32


def packed(weight: Tensor) -> Tensor:
    """The weight in the layout that `linear` reads fastest. Nothing else can read it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16) if _by_onednn(weight) else weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _by_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
