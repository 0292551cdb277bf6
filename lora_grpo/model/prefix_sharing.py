"""Have a transformers model read a tree of tokens: its attention, and its recurrent layers, ask `tree`.

A tree of segments through the model's decoder: token ids, positions and images in, hidden states out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lora_grpo.addons import recurrent
from lora_grpo.addons.vision.images import Features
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
    """The decoder's arguments. It also tells the tree what the images change in it."""
    pictured = {s: images.features(model, s.pictured) for s in tree.segments if images and s.pictured}
    ids = torch.tensor([[token for segment in tree.segments for token in segment.ids]])
    ids = ids.to(device(model), non_blocking=True)
    given = _with_images(model, tree, ids, pictured) if pictured else {"input_ids": ids}
    return given | text_inputs(_positions(tree, pictured).to(ids.device, non_blocking=True))


def text_inputs(positions: Tensor) -> dict[str, Any]:
    """What the decoder needs beside the tokens. `positions` is [1, tokens], or [3, tokens] with Qwen's images."""
    return {
        "position_ids": positions if len(positions) == 1 else positions[:, None],
        # Without a mask, transformers would take a jump in the positions for the start of another sequence.
        "attention_mask": torch.ones_like(positions[:1], dtype=torch.bool),
        "use_cache": False,
    }


def _positions(tree: Tree, pictured: dict[Segment, Features]) -> Tensor:
    parts = []
    for segment in tree.segments:
        if segment in pictured and (own := pictured[segment].positions) is not None:
            parts.append(own[:, segment.start :].numpy())
            segment.shift = int(own.max()) + 1 - segment.end
        else:
            segment.shift = segment.parent.shift if segment.parent else 0
            parts.append(np.arange(segment.start, segment.end)[None] + segment.shift)
    axes = max(len(part) for part in parts)
    return torch.from_numpy(np.concatenate([np.broadcast_to(part, (axes, part.shape[1])) for part in parts], 1))


def _with_images(model: Any, tree: Tree, ids: Tensor, pictured: dict[Segment, Features]) -> dict[str, Any]:
    decoder = model.get_decoder()
    slots = torch.zeros_like(ids, dtype=torch.bool)  # only those of prompts: a reply may well sample an image token
    for segment, features in pictured.items():
        first = tree.first[segment]
        slots[0, first : first + len(segment.ids)] = features.slots[segment.start :]
        if features.last_seen is not None:
            tree.sees_ahead[segment] = features.last_seen[segment.start :]
            tree.ahead_only_in_windows = features.ahead_only_in_windows

    ids = ids.masked_fill(slots, getattr(decoder.config, "pad_token_id", None) or 0)
    embeds = torch.cat([features.embeds for features in pictured.values()])
    given: dict[str, Any] = {
        "inputs_embeds": model.get_input_embeddings()(ids).masked_scatter(slots[..., None], embeds)
    }
    if deep := [torch.cat(layer) for layer in zip(*(features.deep for features in pictured.values()), strict=True)]:
        given |= {"visual_pos_masks": slots, "deepstack_visual_embeds": deep}  # Qwen3-VL
    if getattr(decoder, "hidden_size_per_layer_input", 0):
        given["per_layer_inputs"] = decoder.get_per_layer_inputs(ids, None)  # Gemma 4
    return given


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
        if recurrent.is_delta(module):
            module.forward = partial(recurrent.forward, module)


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
