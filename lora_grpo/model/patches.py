"""The layers of a transformers model that we replace with the same function in less time or memory.

A replacement is set on one model's module, never on its class, so other models in the process stay as they are. A
layer that is not known by name keeps its own forward. `prefix_sharing.py` has the one replacement that changes what a
model can do: attention over a tree.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from lora_grpo.model import linear
from lora_grpo.model.hooks import ExpertsHook
from lora_grpo.model.linear import Overlay


@dataclass(frozen=True)
class MemoryOptions:
    """Ways to train in less memory. None changes the gradient."""

    checkpointing: bool = False  # a block keeps only its input, and is computed again in the backward pass
    offload: bool = False  # and that input waits in host memory
    mlp_tokens: float = math.inf  # an MLP takes a longer pass in slices


NO_MEMORY_OPTIONS = MemoryOptions()


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    """One call in place of eight."""
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _offset_rms_norm(norm: Any, x: Tensor) -> Tensor:
    """In 16 bits, 1 + weight would lose the weight's last bits."""
    return F.rms_norm(x.float(), norm.weight.shape, 1 + norm.weight.float(), norm.eps).to(x.dtype)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    """Keep two of the four wide activations, and make the others again in the backward pass."""

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    return checkpoint(rest, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False)


# Our forward, and the classes of transformers whose own it equals. A class that is not named keeps its own.
REPLACED = {
    _rms_norm: """LlamaRMSNorm SmolLM3RMSNorm MistralRMSNorm MinistralRMSNorm MixtralRMSNorm Phi3RMSNorm GraniteRMSNorm
        Qwen2RMSNorm Qwen2MoeRMSNorm Qwen2VLRMSNorm Qwen2_5_VLRMSNorm Qwen3RMSNorm Qwen3MoeRMSNorm Qwen3VLTextRMSNorm
        Qwen3VLMoeTextRMSNorm Lfm2RMSNorm DeepseekV3RMSNorm Glm4RMSNorm Glm4MoeRMSNorm Olmo2RMSNorm Olmo3RMSNorm
        GptOssRMSNorm""",
    _offset_rms_norm: "GemmaRMSNorm Gemma2RMSNorm Gemma3RMSNorm Qwen3_5RMSNorm Qwen3_5MoeRMSNorm",
    _gated_mlp: """LlamaMLP SmolLM3MLP MistralMLP MinistralMLP GraniteMLP Qwen2MLP Qwen2MoeMLP Qwen3MLP Qwen3MoeMLP
        Qwen3VLTextMLP Qwen3VLMoeTextMLP Qwen3_5MLP Qwen3_5MoeMLP GemmaMLP Gemma2MLP Gemma3MLP Gemma4TextMLP Olmo2MLP
        Olmo3MLP CohereMLP DeepseekV3MLP Glm4MoeMLP""",
}
_SLICED = {*REPLACED[_gated_mlp].split(), "Phi3MLP", "Glm4MLP", "GPTNeoXMLP"}


def _replace(within: nn.Module, *forwards: Any) -> None:
    ours = {name: forward for forward in forwards for name in REPLACED[forward].split()}
    for module in within.modules():
        if forward := ours.get(type(module).__name__):
            module.forward = partial(forward, module)


def for_sampling(model: Any, expert_names: Collection[str], experts_hook: ExpertsHook | None) -> Overlay:
    """Prepare the built-in engine's model. Its linear layers and experts add the overlay that this returns."""
    overlay = Overlay()
    _replace(model.get_decoder(), _rms_norm, _offset_rms_norm)
    linear.freeze(model.requires_grad_(False))
    for name, module in model.named_modules():
        if isinstance(module, linear.Frozen):
            module.forward = partial(linear.served, module, name, overlay)  # type: ignore[method-assign, assignment]
        elif isinstance(module, nn.Linear):
            module.register_forward_hook(partial(overlay.hook, name))
        elif experts_hook and name in expert_names:
            module.forward = experts_hook(module, name, overlay, {})
    return overlay


def for_training(
    model: Any,
    blocks: Any,
    adapted: dict[str, Any],
    expert_modules: dict[str, Any],
    experts_hook: ExpertsHook | None,
    savings: MemoryOptions,
) -> Overlay:
    """Prepare the trainer's model, and give the overlay that `Overlay.applied` can put on it.

    `adapted` has PEFT's layers by name; a teacher has none.
    """
    overlay = Overlay()
    _replace(model.eval().get_decoder(), _rms_norm, _offset_rms_norm)
    linear.freeze(blocks)
    for layer in adapted.values():
        if isinstance(layer.base_layer, linear.Frozen):
            layer.forward = partial(linear.trained, layer)
    if experts_hook:
        for name, module in expert_modules.items():
            outermost = model.get_submodule(name)  # PEFT's wrapper, if it has one
            outermost.forward = partial(_in_slices, experts_hook(module, name, overlay, adapted), savings.mlp_tokens)
    if savings.checkpointing:
        for block in blocks:
            block.forward = partial(_recomputed_block, block.forward, savings.offload)
    else:
        _replace(blocks, _gated_mlp)
    for module in blocks.modules():
        if type(module).__name__ in _SLICED:
            module.forward = partial(_in_slices, module.forward, savings.mlp_tokens)
    return overlay


def _in_slices(forward: Callable[..., Tensor], most_tokens: float, *inputs: Tensor) -> Tensor:
    """A layer that works a token at a time, with the wide activations of only one slice alive. Tokens are axis -2."""
    if (tokens := inputs[0].shape[-2]) <= most_tokens:
        return forward(*inputs)
    slices = zip(*(x.chunk(math.ceil(tokens / most_tokens), -2) for x in inputs), strict=True)
    return torch.cat([checkpoint(forward, *some, use_reentrant=False) for some in slices], -2)


def _recomputed_block(forward: Callable[..., Any], offload: bool, *args: Any, **kwargs: Any) -> Any:
    """transformers' own switch works only in training mode, which would also turn on some families' dropout."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with save_on_cpu(pin_memory=True) if offload else nullcontext():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Another value for a library's attribute within the block, where the library offers no argument for it."""
    own = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own)
