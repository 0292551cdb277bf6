"""Images: from bytes to the token count, the pixels and the features that a model reads.

Both engines and the trainer see an image through `Images.open`, so they cannot disagree about
its size or colours. The frozen vision tower runs in `Images.features` and nowhere else.
"""

import base64
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from PIL import Image, ImageOps
from torch import Tensor

from errors import RunError

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm")
Source = bytes | Path | str  # a file's content, its path, or a data: URL
_EXIF_ORIENTATION = 0x0112


@dataclass
class Features:
    slots: Tensor  # [prompt], true where an image token stands
    embeds: Tensor  # [slots, hidden]
    deep: list[Tensor]  # the same shape, for each of Qwen3-VL's first layers
    positions: Tensor | None  # [3, prompt], for Qwen's time, height and width axes


class Images:
    """A vision model's processor, and the features of the prompts that are in use."""

    def __init__(self, processor: Any, max_pixels: int | None = None) -> None:
        self.processor, self._max_pixels = processor, max_pixels
        self._features: WeakKeyDictionary[Any, Features] = WeakKeyDictionary()
        pixels = processor.image_processor
        if max_pixels and hasattr(pixels, "do_image_splitting"):
            # SmolVLM scales every image to a fixed number of tiles, so the cap goes to its processor.
            tile, side = pixels.max_image_size["longest_edge"], math.isqrt(max_pixels)
            token = tile // math.isqrt(processor.image_seq_len)  # pixels along one token
            if side < tile:
                tile = max(token, side // token * token)
                pixels.max_image_size, processor.image_seq_len = {"longest_edge": tile}, (tile // token) ** 2
            # Split images are followed by one more tile, of the whole.
            edge = min(pixels.size["longest_edge"], max(1, math.isqrt(max(0, max_pixels // tile**2 - 1))) * tile)
            pixels.size = type(pixels.size)(longest_edge=edge)
            pixels.do_image_splitting = pixels.do_image_splitting and edge > tile
            self._max_pixels = None
        elif max_pixels and max_pixels < pixels.size["shortest_edge"]:
            raise RunError(
                f"--max_pixels is below the {pixels.size['shortest_edge']} that this model scales images up to"
            )

    def render(self, messages: list[dict[str, Any]], count: int) -> str:
        """The chat as text, with an image wherever `<image>` stands, or before the first question."""
        marks = sum(message["content"].count("<image>") for message in messages)
        if marks not in (0, count):
            raise ValueError(f"the prompt has {marks} <image> marks for {count} images")
        chat, unplaced = [], count - marks
        for message in messages:
            text = message["content"]
            if message["role"] == "user":
                text, unplaced = "<image>" * unplaced + text, 0
            parts: list[dict[str, str]] = []
            for number, piece in enumerate(text.split("<image>")):
                parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": piece}] * bool(piece)
            chat.append({"role": message["role"], "content": parts or [{"type": "text", "text": ""}]})
        return self.processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    def extra_tokens(self, sources: list[Source], where: str) -> int:
        """The tokens that images add beyond one placeholder each, from the files' headers alone."""
        try:
            sizes = []
            for source in sources:
                with _open(source) as image:
                    # PNG would decode itself to look for a rotation, which changes no count but a tiled one.
                    turned = image.format != "PNG" and image.getexif().get(_EXIF_ORIENTATION, 1) > 4
                    sizes.append(self._capped(*(image.size[::-1] if turned else image.size))[::-1])
            return sum(self.processor._get_num_multimodal_tokens(sizes).num_image_tokens) - len(sources)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise RunError(f"{where}: cannot read an image: {error}") from error

    def open(self, source: Source) -> Image.Image:
        """Upright, RGB on white, and within --max_pixels."""
        try:
            with _open(source) as file:
                image = ImageOps.exif_transpose(file)
        except OSError as error:
            raise RunError(f"cannot decode {source if isinstance(source, Path) else 'an image'}: {error}") from error
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white
            image = image.point(lambda value: value / 256)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
        return image.resize(self._capped(*image.size), Image.Resampling.BICUBIC)

    def _capped(self, width: int, height: int) -> tuple[int, int]:
        """A size that Qwen's processor will not round up past the cap."""
        if not self._max_pixels:
            return width, height
        pixels = self.processor.image_processor
        if pixels.get_number_of_image_patches(height, width, {}) * pixels.patch_size**2 <= self._max_pixels:
            return width, height
        unit = pixels.patch_size * pixels.merge_size  # pixels along one token
        tokens = self._max_pixels // unit**2
        across = max(1, min(tokens, round(math.sqrt(tokens * width / height))))
        return across * unit, tokens // across * unit

    def inputs(self, text: str, sources: list[Source]) -> Any:
        images = [[self.open(source) for source in sources]]
        return self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")

    @torch.no_grad()
    def features(self, model: Any, prompt: Any) -> Features:
        """The tower's output, kept for as long as the prompt lives: once for engine and trainer together."""
        if prompt not in self._features:
            inputs = self.inputs(prompt.text, prompt.images).to(model.get_input_embeddings().weight.device)
            ids, pixels, core, positions = inputs["input_ids"], inputs["pixel_values"], model.model, None
            slots = ids == model.config.image_token_id
            if (grid := inputs.get("image_grid_thw")) is not None:
                output = core.get_image_features(pixels, grid, return_dict=True)
                positions = core.get_rope_index(ids, mm_token_type_ids=slots.int(), image_grid_thw=grid)[0][:, 0].cpu()
            else:
                output = core.get_image_features(pixels, inputs.get("pixel_attention_mask"), return_dict=True)
            deep = [torch.cat(list(layer)) for layer in getattr(output, "deepstack_features", None) or []]
            self._features[prompt] = Features(slots[0], torch.cat(list(output.pooler_output)), deep, positions)
        return self._features[prompt]


def _open(source: Source) -> Image.Image:
    if isinstance(source, str):
        source = base64.b64decode(source.partition(",")[2])
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
