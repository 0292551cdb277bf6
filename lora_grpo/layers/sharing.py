"""Have a transformers model read a tree of tokens: its attention, and its recurrent layers, ask `tree`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lora_grpo.layers import delta
from lora_grpo.layers.attention import Rule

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
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    if tree is None or not isinstance(mask, _Reach):
        raise Unshareable("its layers do not pass their mask and arguments on to the attention")
    if unknown := [name for name, given in more.items() if given is not None and name not in _HARMLESS]:
        raise Unshareable(f"its attention takes an unknown argument, {unknown[0]}")
    rule = Rule(scaling or query.shape[-1] ** -0.5, mask.window, softcap, s_aux, mask.sees)
    return tree.attend(module.layer_idx, query, key, value, rule), None


AttentionInterface.register(_SHARED, _attention)
AttentionMaskInterface.register(_SHARED, _reach)
