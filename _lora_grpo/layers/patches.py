"""Every change that the recipe makes to a model's `forward`. The model stays transformers' own.

`share` is what lets the model read a tree. The others compute the same thing in less time or memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import lora
from _lora_grpo.layers import delta, experts, matmul
from _lora_grpo.layers.attention import Rule

_SHARED = "shared_prompt"  # our attention's name in transformers
# What a layer may hand its attention that changes nothing in it. `sliding_window` repeats what the mask says.
_HARMLESS = {"dropout", "position_ids", "use_cache", "sliding_window", "output_attentions", "output_router_logits"}


class Unshareable(Exception):
    """The model does something that a tree cannot be told."""


class _Reach(NamedTuple):
    """In place of a mask: what the model asked of one."""

    window: int | None
    sees: Callable[..., Tensor]


def share(model: Any) -> None:
    """From here on, the model's decoder needs the argument `tree`."""
    AttentionInterface.register(_SHARED, _attention)
    AttentionMaskInterface.register(_SHARED, _reach)
    decoder = model.get_decoder()
    decoder.config._attn_implementation = _SHARED
    for module in decoder.modules():
        if delta.is_delta(module):
            module.forward = partial(delta.forward, module)


def _reach(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Reach:
    return _Reach(local_size, mask_function)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    tree: Any = None,
    attend: Any = None,  # the released way in: a `logprobs.Attend`
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    if attend is not None:
        return attend(module.layer_idx, query, key, value, scaling), None
    if tree is None or not isinstance(mask, _Reach):
        raise Unshareable("its layers do not pass their mask and arguments on to the attention")
    if unknown := [name for name, given in more.items() if given is not None and name not in _HARMLESS]:
        raise Unshareable(f"its attention takes an unknown argument, {unknown[0]}")
    rule = Rule(scaling or query.shape[-1] ** -0.5, mask.window, softcap, s_aux, mask.sees)
    return tree.attend(module.layer_idx, query, key, value, rule), None


def _is_written_as(module: nn.Module, known: type[nn.Module]) -> bool:
    """Most families copy Llama's norm and MLP word for word. Those that change one keep their own."""
    found, wanted = getattr(type(module).forward, "__code__", None), known.forward.__code__
    return all(getattr(found, part, None) == getattr(wanted, part) for part in ("co_code", "co_names", "co_consts"))


def _fuse_norms(model: Any) -> None:
    """One call in place of eight."""
    for module in model.get_decoder().modules():
        if _is_written_as(module, LlamaRMSNorm) and module.weight.dim() == 1:
            module.forward = partial(_rms_norm, module)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


# An adapter beside the model


class Overlay:
    """An adapter that is not among the model's parameters: the engine's live version, or a teacher."""

    def __init__(self) -> None:
        self.adapter: lora.Adapter = {}
        self.scale = 0.0
        self._by_expert: dict[str, experts.Factors] = {}

    def set(self, adapter: lora.Adapter, scale: float) -> None:
        if adapter is not self.adapter:
            self.adapter, self.scale, self._by_expert = adapter, scale, {}

    def add(self, layer: str, rows: Tensor, output: Tensor) -> None:
        """Add its share to a linear layer's output, in place. Both are [tokens, width]."""
        if f"{layer}.lora_A.weight" in self.adapter:
            a, b = lora.pair(self.adapter, layer)
            output.addmm_(rows @ a.T, b.T, alpha=self.scale)

    def hook(self, layer: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        """`add`, as a forward hook."""
        if f"{layer}.lora_A.weight" in self.adapter:
            self.add(layer, inputs[0].flatten(0, -2), output.view(-1, output.shape[-1]))

    def factors(self, layer: str, count: int, matrix: str) -> list[experts.Factors]:
        name = f"{layer}.{matrix}"
        if name not in self._by_expert and f"{name}.lora_A.weight" in self.adapter:
            self._by_expert[name] = experts.factors(*lora.pair(self.adapter, name), count, self.scale)
        return [self._by_expert[name]] if name in self._by_expert else []

    @contextmanager
    def applied(self, model: Any, adapter: lora.Adapter, scale: float) -> Iterator[None]:
        """On a model that `for_training` prepared with this overlay, for a while and without gradients."""
        linear = [layer for layer in lora.adapted(adapter) if not lora.is_expert(layer)]
        hooks = [model.get_submodule(layer).register_forward_hook(partial(self.hook, layer)) for layer in linear]
        self.set(adapter, scale)
        try:
            yield
        finally:
            self.set({}, 0.0)
            for handle in hooks:
                handle.remove()


# Sampling


def for_sampling(model: Any, overlay: Overlay) -> None:
    """Linear layers and experts add the overlay, and a plain `nn.Linear` can read a packed weight."""
    _fuse_norms(model)
    for name, module in model.named_modules():
        if type(module) is nn.Linear:
            module.forward = partial(_served_linear, module, name, overlay)  # type: ignore[method-assign]
        elif isinstance(module, nn.Linear):
            module.register_forward_hook(partial(overlay.hook, name))
    for name, module in lora.experts(model).items():
        module.forward = partial(experts.forward, module, partial(overlay.factors, name, len(module.down_proj)))


def _served_linear(layer: nn.Linear, name: str, overlay: Overlay, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    output = matmul.few_rows(rows, layer.weight, layer.bias)
    overlay.add(name, rows, output)
    return output.view(*x.shape[:-1], -1)


# Training


def for_training(model: Any, overlay: Overlay, gradient_checkpointing: bool) -> None:
    """`model` has PEFT's layers in it, unless it is a teacher."""
    _fuse_norms(model)
    adapted = lora.layers(model)
    for layer in adapted.values():
        if type(layer.base_layer) is nn.Linear:
            layer.forward = partial(_lora_linear, layer)
    for name, module in lora.experts(model).items():
        adapters = partial(_expert_factors, adapted, overlay, name, len(module.down_proj))
        model.get_submodule(name).forward = partial(experts.forward, module, adapters)  # PEFT's wrapper, if it has one
    if gradient_checkpointing:
        for block in lora.blocks(model):
            block.forward = partial(_recomputed_block, block.forward)  # type: ignore[method-assign]
    else:
        for module in lora.blocks(model).modules():
            if _is_written_as(module, LlamaMLP):
                module.forward = partial(_gated_mlp, module)  # type: ignore[method-assign]


def _recomputed_block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers' own switch works only in training mode, which would also turn on some families' dropout."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _expert_factors(
    adapted: dict[str, Any], overlay: Overlay, name: str, count: int, matrix: str
) -> list[experts.Factors]:
    found = overlay.factors(name, count, matrix)
    if (layer := adapted.get(f"{name}.{matrix}")) is not None:
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        found.append(experts.factors(a, b, count, layer.scaling["default"]))
    return found


def _lora_linear(layer: Any, x: Tensor) -> Tensor:
    """What PEFT's layer computes, without its casts and temporaries."""
    rows, base = x.reshape(-1, x.shape[-1]), layer.base_layer
    low = matmul.trained(layer.lora_dropout["default"](rows), layer.lora_A["default"].weight) * layer.scaling["default"]
    output = matmul.trained(low, layer.lora_B["default"].weight, base.bias)
    # The large product comes last, so that a recomputation, which needs only its inputs, stops before it.
    return matmul.add_frozen(output, rows, base.weight).view(*x.shape[:-1], -1)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    """Keep two of the four wide activations, and make the others again in the backward pass."""

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    return checkpoint(rest, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False)
