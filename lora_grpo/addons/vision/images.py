"""Images: from bytes to the token count, the pixels and the features that a model reads.

Both engines and the trainer see an image through `Vision.open`, so they cannot disagree about its size or colours.
The vision tower is frozen, so it runs once for a prompt, in `Vision._features_of` and nowhere else. A pass then goes
through the language model alone, with those features in place of the image tokens' embeddings.
"""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

from lora_grpo.addons.vision import pictures
from lora_grpo.errors import RunError, notice
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import Tree
from lora_grpo.pixels import on_white, rgba
from lora_grpo.records import Source, image_bytes

_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
FAMILIES = (*_QWEN, "idefics3", "smolvlm", "gemma3", "gemma4")
# Tokens that a processor puts around an image and leaves out of its own count: marks, and at most two blank lines.
_FRAME_TOKENS = {"Gemma3Processor": 4, "Gemma4Processor": 2}
_EXIF_ORIENTATION = 0x0112


def load_vision(name: str, config: Any, max_pixels: int | None) -> "Vision | None":
    """The hook for a model that has a vision tower; None, and a notice, if its family is not one of ours."""
    if config.model_type not in FAMILIES:
        notice(f"{name} is trained on text alone: images are supported for {', '.join(FAMILIES)}.")
        return None
    return Vision(transformers.AutoProcessor.from_pretrained(name), max_pixels)


@dataclass
class Features:
    """What the images of one prompt change in a pass."""

    slots: Tensor  # [prompt], true where an image token stands
    embeds: Tensor  # [slots, hidden]
    deep: list[Tensor]  # the same shape, for each of Qwen3-VL's first layers
    positions: Tensor | None  # [3, prompt], for Qwen's time, height and width axes
    last_seen: Tensor | None = None  # [prompt]: in Gemma, an image token sees up to the end of its image
    ahead_only_in_windows: bool = False  # and in Gemma 4, only in the layers with a sliding window


class Vision:
    """See `hooks.Images`. It holds the processor, and the features of the prompts that are in use."""

    def __init__(self, processor: Any, max_pixels: int | None = None) -> None:
        self.processor, self._max_pixels = processor, max_pixels
        self._features: WeakKeyDictionary[Any, Features] = WeakKeyDictionary()
        pixels = processor.image_processor
        if max_pixels and hasattr(pixels, "do_image_splitting"):
            _limit_tiles(processor, max_pixels)
            self._max_pixels = None
        elif max_pixels and hasattr(pixels, "merge_size") and max_pixels < pixels.size["shortest_edge"]:
            raise RunError(
                f"--max_pixels is below the {pixels.size['shortest_edge']} that this model scales images up to"
            )

    sources, checked_bytes = staticmethod(pictures.sources), staticmethod(pictures.checked_bytes)

    def extra_tokens(self, sources: list[Source]) -> int:
        """The tokens that images add beyond one placeholder each, from the files' headers alone."""
        sizes = []
        for source in sources:
            with _open(source) as image:
                # PNG would decode itself to look for a rotation, which changes no count but a tiled one.
                turned = image.format != "PNG" and image.getexif().get(_EXIF_ORIENTATION, 1) > 4
                sizes.append(self._capped(*(image.size[::-1] if turned else image.size))[::-1])
        own = sum(self.processor._get_num_multimodal_tokens(sizes).num_image_tokens)
        return own + len(sources) * (_FRAME_TOKENS.get(type(self.processor).__name__, 0) - 1)

    def open(self, source: Source) -> Image.Image:
        """Upright, RGB on white, and within --max_pixels."""
        try:
            with _open(source) as file:
                image = ImageOps.exif_transpose(file)
        except OSError as error:
            raise RunError(f"cannot decode {source if isinstance(source, Path) else 'an image'}: {error}") from error
        image = on_white(rgba(image))
        return image.resize(self._capped(*image.size), Image.Resampling.BICUBIC)

    def _capped(self, width: int, height: int) -> tuple[int, int]:
        """A size within the cap, which Qwen's processor will not round up past it."""
        if not self._max_pixels:
            return width, height
        pixels = self.processor.image_processor
        if not hasattr(pixels, "merge_size"):  # Gemma scales whatever it gets to a fixed budget of tokens
            factor = min(1.0, math.sqrt(self._max_pixels / (width * height)))
            return max(1, int(width * factor)), max(1, int(height * factor))
        if pixels.get_number_of_image_patches(height, width, {}) * pixels.patch_size**2 <= self._max_pixels:
            return width, height
        unit = pixels.patch_size * pixels.merge_size  # pixels along one token
        tokens = self._max_pixels // unit**2
        across = max(1, min(tokens, round(math.sqrt(tokens * width / height))))
        return across * unit, tokens // across * unit

    def inputs(self, text: str, sources: list[Source]) -> Any:
        images = [[self.open(source) for source in sources]]
        return self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")

    def embed(self, model: Any, tree: Tree, ids: Tensor) -> tuple[dict[str, Any], dict[Segment, Tensor]]:
        """It also tells the tree which image tokens see ahead. A prompt's images all lie in its last segment."""
        found = {one: self._features_of(model, one.image_prompt) for one in tree.segments if one.image_prompt}
        slots = torch.zeros_like(ids, dtype=torch.bool)  # only those of prompts: a reply may well sample an image token
        positions = {}
        for segment, features in found.items():
            first = tree.first[segment]
            slots[0, first : first + len(segment.ids)] = features.slots[segment.start :]
            if features.positions is not None:
                positions[segment] = features.positions[:, segment.start :]
            if features.last_seen is not None:
                tree.sees_ahead[segment] = features.last_seen[segment.start :]
                tree.ahead_only_in_windows = features.ahead_only_in_windows
        return _decoder_inputs(model, ids, slots, list(found.values())), positions

    @torch.no_grad()
    def _features_of(self, model: Any, prompt: Any) -> Features:
        """The tower's output, kept for as long as the prompt lives: once for engine and trainer together."""
        if prompt not in self._features:
            inputs = self.inputs(prompt.text, prompt.images).to(model.get_input_embeddings().weight.device)
            if inputs["input_ids"][0].tolist() != prompt.ids:  # only a teacher's processor can differ
                raise RunError(
                    f"{model.name_or_path} reads the images of {prompt.where} as other tokens than the policy"
                )
            self._features[prompt] = _tower(model, inputs)
        return self._features[prompt]


def _decoder_inputs(model: Any, ids: Tensor, slots: Tensor, prompts: list[Features]) -> dict[str, Any]:
    """What the whole model would hand its language model, where `slots` marks the image tokens of these prompts."""
    decoder = model.get_decoder()
    ids = ids.masked_fill(slots, getattr(decoder.config, "pad_token_id", None) or 0)
    embeds = torch.cat([features.embeds for features in prompts])
    given = {"inputs_embeds": model.get_input_embeddings()(ids).masked_scatter(slots[..., None], embeds)}
    if deep := [torch.cat(layer) for layer in zip(*(features.deep for features in prompts), strict=True)]:
        given |= {"visual_pos_masks": slots, "deepstack_visual_embeds": deep}  # Qwen3-VL
    if getattr(decoder, "hidden_size_per_layer_input", 0):
        given["per_layer_inputs"] = decoder.get_per_layer_inputs(ids, None)  # Gemma 4
    return given


def _tower(model: Any, inputs: Any) -> Features:
    """Run the vision tower on the processor's output for one prompt."""
    ids, pixels, core, family = inputs["input_ids"], inputs["pixel_values"], model.model, model.config.model_type
    slots = ids == model.config.image_token_id
    layout = [inputs[key] for key in ("image_grid_thw", "pixel_attention_mask", "image_position_ids") if key in inputs]
    output = core.get_image_features(pixels, *layout, return_dict=True)
    deep = [torch.cat(list(layer)) for layer in getattr(output, "deepstack_features", None) or []]
    features = Features(slots[0], torch.cat(list(output.pooler_output)), deep, None)
    if family in _QWEN:
        positions, _ = core.get_rope_index(ids, mm_token_type_ids=slots.int(), image_grid_thw=layout[0])
        features.positions = positions[:, 0].cpu()
    elif family == "gemma3" or (family == "gemma4" and model.config.text_config.use_bidirectional_attention):
        features.last_seen, features.ahead_only_in_windows = _image_ends(slots[0].tolist()), family == "gemma4"
    return features


def _image_ends(slots: list[bool]) -> Tensor:
    """For an image token, the last place of its image; for any other token, its own place."""
    ends = list(range(len(slots)))
    for place in reversed(range(len(slots) - 1)):
        if slots[place] and slots[place + 1]:
            ends[place] = ends[place + 1]
    return torch.tensor(ends)


def _limit_tiles(processor: Any, max_pixels: int) -> None:
    """SmolVLM scales every image to a fixed number of tiles, so the cap goes to its processor."""
    pixels = processor.image_processor
    tile, side = pixels.max_image_size["longest_edge"], math.isqrt(max_pixels)
    token = tile // math.isqrt(processor.image_seq_len)  # pixels along one token
    if side < tile:
        tile = max(token, side // token * token)
        pixels.max_image_size, processor.image_seq_len = {"longest_edge": tile}, (tile // token) ** 2
    split_tiles = max(0, max_pixels // tile**2 - 1)  # they are followed by one more tile, of the whole
    edge = min(pixels.size["longest_edge"], max(1, math.isqrt(split_tiles)) * tile)
    pixels.size = type(pixels.size)(longest_edge=edge)
    pixels.do_image_splitting = pixels.do_image_splitting and edge > tile


def _open(source: Source) -> Image.Image:
    return Image.open(source if isinstance(source, Path) else io.BytesIO(image_bytes(source)))
