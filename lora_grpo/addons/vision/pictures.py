"""Where a row's images are, and whether they are whole: found out at start-up, not in the middle of a run."""

import io
import warnings
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

from lora_grpo.data import cells, limits
from lora_grpo.records import Source, image_bytes


def sources(value: Any, folder: Path) -> list[Source]:
    """The images in a cell that holds none, one or a list. Paths are relative to `folder`."""
    listed = cells.parsed(value) or []
    return [_source(image, folder) for image in (listed if isinstance(listed, list) else [listed])]


def checked_bytes(source: Source) -> bytes:
    """The content of an image that will decode. Raises ValueError for any other."""
    name = f" ({source})" if isinstance(source, Path) else ""
    try:
        found = _content(source)
        _check(found)
    except UnidentifiedImageError as error:
        raise ValueError(f"cannot read an image{name}: it is in no format that Pillow knows") from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises the last for a broken PNG
        raise ValueError(f"cannot read an image{name}: {error}") from error
    return found


def _source(image: Any, folder: Path) -> Source:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image.get("image") or image.get("url")
    if not isinstance(image, bytes | str):
        raise ValueError("an image must be bytes or a path")
    if isinstance(image, bytes) or image.startswith("data:"):
        return image
    if image.startswith(("http://", "https://")):
        raise ValueError(f"images are not downloaded: save {image} and give its path, or set --images_key none")
    return folder / image.removeprefix("file://").replace("\\", "/")


def _content(source: Source) -> bytes:
    if isinstance(source, Path) and not source.is_file():
        raise ValueError("there is no such file")
    if isinstance(source, Path) and source.stat().st_size > limits.IMAGE_BYTES:
        raise ValueError(f"the file is larger than the limit of {limits.IMAGE_BYTES // 2**20} MB")
    return image_bytes(source)


def _check(content: bytes) -> None:
    too_large = ValueError(f"it has more pixels than the limit of {limits.IMAGE_PIXELS:,}: scale it down")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content))
    except Image.DecompressionBombError:
        raise too_large from None
    with image:
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise too_large
        if image.format == "PNG":
            image.verify()  # its checksums show any damage, with no decoding
        else:
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            image.load()
