"""The frozen linear layer, which the trainer and the built-in engine both multiply through.

It knows no adapter. The trainer's is in PEFT's layer around it, and the engine's in an `Overlay`.
"""

from typing import Any

from torch import Tensor, nn

from lora_grpo.layers import matmul
from lora_grpo.layers.overlay import Overlay


class Frozen(nn.Linear):
    def times(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        """[tokens, in] to [tokens, out]. It is added in place `onto` a sum that has the bias, with a gradient."""
        if onto is None:
            return matmul.few_rows(rows, self.weight, self.bias)
        return matmul.add_frozen(onto, rows, self.weight)


def freeze(model: nn.Module) -> None:
    """Every plain `nn.Linear` becomes one. A family's own kind of linear layer keeps its forward."""
    for module in model.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad:
            module.__class__ = Frozen


def trained(layer: Any, x: Tensor) -> Tensor:
    """What PEFT's layer computes, without its casts and temporaries."""
    rows, frozen = x.reshape(-1, x.shape[-1]), layer.base_layer
    low = matmul.trained(layer.lora_dropout["default"](rows), layer.lora_A["default"].weight) * layer.scaling["default"]
    output = matmul.trained(low, layer.lora_B["default"].weight, frozen.bias)
    # The large product comes last, so that a recomputation, which needs only its inputs, stops before it.
    return frozen.times(rows, onto=output).view(*x.shape[:-1], -1)


def served(frozen: Frozen, name: str, overlay: Overlay, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    output = frozen.times(rows)
    overlay.add(name, rows, output)
    return output.view(*x.shape[:-1], -1)
