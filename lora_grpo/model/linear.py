"""The frozen linear layer, which the trainer and the built-in engine both multiply through.

`Frozen` knows no adapter, so a quantised layer need only replace its product. The trainer's adapter is in PEFT's layer
around it (`trained`). One that is not among the model's parameters is in an `Overlay`: the engine's live version
(`served`), or a teacher's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_grpo import adapters
from lora_grpo.adapters import Adapter
from lora_grpo.model import matmul

# From a layer's A and B to the same numbers in other shapes.
Relayout = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Overlay:
    """An adapter that layers add to their outputs, without a gradient. It begins empty."""

    def __init__(self) -> None:
        self.adapter: Adapter = {}
        self.scale = 0.0
        self._laid_out: dict[str, tuple[Relayout, tuple[Tensor, Tensor]]] = {}  # by layer

    def set(self, adapter: Adapter, scale: float) -> None:
        if adapter is not self.adapter:
            self.adapter, self.scale, self._laid_out = adapter, scale, {}

    def overwrite(self, adapter: Adapter) -> None:
        """Another version of the adapter that is set, into the same tensors: a CUDA graph holds their addresses."""
        for name, matrix in adapter.items():
            self.adapter[name].copy_(matrix)
        for layer, (layout, kept) in self._laid_out.items():
            for old, new in zip(kept, layout(*adapters.pair(adapter, layer)), strict=True):
                old.copy_(new)

    def add(self, layer: str, rows: Tensor, output: Tensor) -> None:
        """Add its share to a linear layer's output, in place. Both are [tokens, width]."""
        if f"{layer}.lora_A.weight" in self.adapter:
            a, b = adapters.pair(self.adapter, layer)
            output.addmm_(rows @ a.T, b.T, alpha=self.scale)

    def hook(self, layer: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        """`add`, as a forward hook."""
        if f"{layer}.lora_A.weight" in self.adapter:
            self.add(layer, inputs[0].flatten(0, -2), output.view(-1, output.shape[-1]))

    def laid_out(self, layer: str, layout: Relayout) -> tuple[Tensor, Tensor] | None:
        """A and B for a layer that does its own adding, if it has any. They are laid out once, and kept up to date."""
        if f"{layer}.lora_A.weight" not in self.adapter:
            return None
        if layer not in self._laid_out:
            self._laid_out[layer] = layout, layout(*adapters.pair(self.adapter, layer))
        return self._laid_out[layer][1]

    @contextmanager
    def applied(self, model: Any, adapter: Adapter, scale: float) -> Iterator[None]:
        """On a model that `for_training` prepared with this overlay, for a while and without gradients."""
        linear = [layer for layer in adapters.layers(adapter) if not adapters.is_expert(layer)]
        hooks = [model.get_submodule(layer).register_forward_hook(partial(self.hook, layer)) for layer in linear]
        self.set(adapter, scale)
        try:
            yield
        finally:
            self.set({}, 0.0)
            for handle in hooks:
                handle.remove()


class Frozen(nn.Linear):
    """A linear layer whose weight gets no gradient. Its `forward` is still torch's; we call `times`."""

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
    """The forward of the engine's layer that is called `name`."""
    rows = x.reshape(-1, x.shape[-1])
    output = frozen.times(rows)
    overlay.add(name, rows, output)
    return output.view(*x.shape[:-1], -1)
