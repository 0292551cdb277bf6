"""Columns that no prompt shows. One that holds a part of the question would leave the model to guess."""

import os
import re
from pathlib import Path
from typing import Any

from lora_grpo.data import cells, columns
from lora_grpo.data.rows import Reader
from lora_grpo.errors import RunError
from lora_grpo.records import Prompt

_CONTEXTS = ("body", "context", "passage", "paragraph", "article", "input", "instruction", "story", "table")
_PICTURE = re.compile(r"data:image/|[^\n]{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_COMPARED = 200  # characters of a cell that are looked for in the prompt


def check(reader: Reader, prompt: Prompt) -> None:
    """An image or a context is a stop, unless a flag leaves it out."""
    may_lack_image = not prompt.images and reader.opts.images_key.lower() != "none"
    for name in reader.unused_columns:
        if name in (reader.columns.system, reader.columns.tools):
            continue
        if may_lack_image and _holds_image(prompt.row.get(name), reader.table.folder):
            raise RunError(
                f"{prompt.where}: the column {name} holds an image that the model would never see. "
                f"Set --images_key {name}, or --images_key none to leave it out."
            )
        if name.strip().lower() in _CONTEXTS and not reader.opts.prompt_template and _is_unseen(name, prompt):
            asked = (columns.named([key], reader.columns.every) or key for key in reader.asked_columns)
            question = " ".join(f"{{{key}}}" for key in asked)
            raise RunError(
                f"{prompt.where}: the model would never see the column {name}. Join it to the question with "
                f"--prompt_template '{{{name}}} {question}', or leave it out with --prompt_template '{question}'."
            )


def _holds_image(value: Any, folder: Path) -> bool:
    value = cells.parsed(value)
    if isinstance(value, list):
        return bool(value) and _holds_image(value[0], folder)
    if isinstance(value, dict):
        return isinstance(value.get("bytes"), bytes) or _holds_image(value.get("path"), folder)
    if not (isinstance(value, str) and _PICTURE.match(value)):
        return False
    return " " not in value or os.path.isfile(folder / value)  # a sentence or a command may end in a file's name


def _is_unseen(name: str, prompt: Prompt) -> bool:
    value = prompt.row.get(name)
    if value in ([], {}, "[]", "{}") or isinstance(value, bytes):
        return False
    text = " ".join(cells.as_text(value)[:_COMPARED].split())
    return not any(text in " ".join(message["content"].split()) for message in prompt.messages)
