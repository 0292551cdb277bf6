"""A tree of segments through the model's decoder: token ids, positions and images in, hidden states out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_grpo.layers.segments import Segment
from lora_grpo.layers.tree import Tree
from lora_grpo.layers.vision import Features, Images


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
