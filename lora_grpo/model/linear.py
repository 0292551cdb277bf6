"""The frozen linear layer, which the trainer and the built-in engine both multiply through.

It knows no adapter. The trainer's is in PEFT's layer around it, and the engine's in an `Overlay`.

An adapter that is not among the model's parameters: the engine's live version, or a teacher.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_grpo import adapters
from lora_grpo.adapters import Adapter
from lora_grpo.addons import experts
from lora_grpo.model import matmul


class Overlay:
    def __init__(self) -> None:
        self.adapter: Adapter = {}
        self.scale = 0.0
        self._by_expert: dict[str, experts.Factors] = {}

    def set(self, adapter: Adapter, scale: float) -> None:
        if adapter is not self.adapter:
            self.adapter, self.scale, self._by_expert = adapter, scale, {}

    def overwrite(self, adapter: Adapter) -> None:
        """Another version of the adapter that is set, into the same tensors."""
        for name, half in adapter.items():
            self.adapter[name].copy_(half)
        for name, (a, b, _) in self._by_expert.items():
            new_a, new_b, _ = experts.factors(*adapters.pair(adapter, name), len(a), self.scale)
            a.copy_(new_a)
            b.copy_(new_b)

    def add(self, layer: str, rows: Tensor, output: Tensor) -> None:
        """Add its share to a linear layer's output, in place. Both are [tokens, width]."""
        if f"{layer}.lora_A.weight" in self.adapter:
            a, b = adapters.pair(self.adapter, layer)
            output.addmm_(rows @ a.T, b.T, alpha=self.scale)

    def hook(self, layer: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        """`add`, as a forward hook."""
        if f"{layer}.lora_A.weight" in self.adapter:
            self.add(layer, inputs[0].flatten(0, -2), output.view(-1, output.shape[-1]))

    def factors(self, layer: str, count: int, matrix: str) -> list[experts.Factors]:
        name = f"{layer}.{matrix}"
        if name not in self._by_expert and f"{name}.lora_A.weight" in self.adapter:
            self._by_expert[name] = experts.factors(*adapters.pair(self.adapter, name), count, self.scale)
        return [self._by_expert[name]] if name in self._by_expert else []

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
