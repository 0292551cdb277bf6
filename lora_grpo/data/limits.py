"""How large a row and an image may be. Past these, data is refused before any more is spent on it."""

from typing import Any

ROW_BYTES = 64 * 2**20  # a prompt of a million tokens takes 4 MB; tests of code and photographs take more
ROW_DEPTH = 64  # a tool's schema nests about 10 deep
IMAGE_PIXELS = 80_000_000  # above a full-frame camera's, and below where Pillow suspects an attack
IMAGE_BYTES = 256 * 2**20  # of a file: that many pixels, not compressed

TOO_DEEP = f"the row nests lists and objects deeper than the limit of {ROW_DEPTH}"

_ITEM_BYTES = 8


def check_row(row: Any) -> None:
    """Raise ValueError past a limit. A character counts as a byte."""
    size, level = 0, [row]
    for _ in range(ROW_DEPTH):
        below = []
        for container in level:
            size += _ITEM_BYTES * len(container)
            for item in container.values() if isinstance(container, dict) else container:
                if isinstance(item, (str, bytes)):
                    size += len(item)
                elif isinstance(item, (dict, list, tuple)):
                    below.append(item)
                if size > ROW_BYTES:
                    raise ValueError(f"the row is larger than the limit of {ROW_BYTES // 2**20} MB")
        if not below:
            return
        level = below
    raise ValueError(TOO_DEEP)
