"""Have a transformers model read a tree of tokens, in which a shared prefix stands once.

The model's code is not edited. transformers lets a model choose its attention by name, and passes unknown arguments of
the decoder down to it. So `share` chooses ours, and `hidden_states` calls the decoder with one more argument, `tree`,
which our attention asks who sees whom. Each token is given the position that it would have in its own text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lora_grpo.model.attention import Rule
from lora_grpo.model.hooks import Images
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import Tree


def device(model: Any) -> torch.device:
    return model.get_input_embeddings().weight.device


def hidden_states(model: Any, images: Images | None, tree: Tree) -> Tensor:
    """[tokens, width], after the last norm."""
    return model.get_decoder()(**inputs(model, images, tree), tree=tree).last_hidden_state[0]


def inputs(model: Any, images: Images | None, tree: Tree) -> dict[str, Any]:
    """The decoder's arguments: the segments' tokens end to end, and their positions."""
    ids = torch.tensor([[token for segment in tree.segments for token in segment.ids]])
    ids = ids.to(device(model), non_blocking=True)
    if images and any(segment.image_prompt for segment in tree.segments):
        given, own_positions = images.embed(model, tree, ids)
    else:
        given, own_positions = {"input_ids": ids}, {}
    return given | text_inputs(_positions(tree, own_positions).to(ids.device, non_blocking=True))


def text_inputs(positions: Tensor) -> dict[str, Any]:
    """What the decoder needs beside the tokens. `positions` is [1, tokens], or has a row for each axis."""
    return {
        "position_ids": positions if len(positions) == 1 else positions[:, None],
        # Without a mask, transformers would take a jump in the positions for the start of another sequence.
        "attention_mask": torch.ones_like(positions[:1], dtype=torch.bool),
        "use_cache": False,
    }


def _positions(tree: Tree, own_positions: dict[Segment, Tensor]) -> Tensor:
    """[axes, tokens]. A segment counts on from its parent, unless it has positions of its own."""
    parts = []
    for segment in tree.segments:
        if (own := own_positions.get(segment)) is not None:
            parts.append(own.numpy())
            segment.shift = int(own.max()) + 1 - segment.end
        else:
            segment.shift = segment.parent.shift if segment.parent else 0
            parts.append(np.arange(segment.start, segment.end)[None] + segment.shift)
    axes = max(len(part) for part in parts)
    return torch.from_numpy(np.concatenate([np.broadcast_to(part, (axes, part.shape[1])) for part in parts], 1))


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
    model.get_decoder().config._attn_implementation = _SHARED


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
    """An attention function as transformers calls one. It refuses any argument whose meaning it would drop."""
    if tree is None or not isinstance(mask, _Reach):
        raise Unshareable("its layers do not pass their mask and arguments on to the attention")
    if unknown := [name for name, given in more.items() if given is not None and name not in _HARMLESS]:
        raise Unshareable(f"its attention takes an unknown argument, {unknown[0]}")
    rule = Rule(scaling or query.shape[-1] ** -0.5, mask.window, softcap, s_aux, mask.sees)
    return tree.attend(module.layer_idx, query, key, value, rule), None


AttentionInterface.register(_SHARED, _attention)
AttentionMaskInterface.register(_SHARED, _reach)
