"""Columns that no prompt shows. One that holds a part of the question would leave the model to guess."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from lora_grpo.data import cells, columns
from lora_grpo.data.rows import Example, Reader
from lora_grpo.errors import RunError

if TYPE_CHECKING:
    from options import Options

_CONTEXTS = ("body", "context", "passage", "paragraph", "article", "input", "instruction", "story", "table")
_WORKING = re.compile(r"solution|answer|rational|reason|explan|cot|thought|response|output|completion|source|title")
_SENTENCE = re.compile(r"(?:\b[^\W\d]{2,20}\b[^A-Za-z]{1,20}){5}")
_PICTURE = re.compile(r"data:image/|[^\n]{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_COMPARED = 200  # characters of a cell that are looked for in the prompt


class Unused:
    def __init__(self, reader: Reader, first_row: dict[str, Any], opts: Options) -> None:
        self._reader, self._opts = reader, opts
        shown_elsewhere = (reader.columns.system, reader.columns.tools)
        self._names = [name for name in reader.unused_columns(first_row) if name not in shown_elsewhere]
        self.notes: dict[str, str] = {}  # on each column that only may be needed

    def check(self, row: dict[str, Any], example: Example, where: str) -> None:
        """Stop where an image or a context would be left out, unless a flag says that it is meant."""
        for name in self._names:
            if not example.images and self._opts.images_key.lower() != "none" and _holds_image(row.get(name)):
                raise RunError(
                    f"{where}: the column {name} holds an image that the model would never see. "
                    f"Set --images_key {name}, or --images_key none to leave it out."
                )
            if self._opts.prompt_template or name in self.notes or not _seems_needed(name, row.get(name), example):
                continue
            asked = [columns.named([key], self._reader.columns.every) or key for key in self._reader.asked_columns()]
            question = " ".join(f"{{{key}}}" for key in asked)
            joined = f"--prompt_template '{{{name}}} {question}'"
            if name.strip().lower() in _CONTEXTS:
                raise RunError(
                    f"{where}: the model would never see the column {name}. Join it to the question with {joined}, "
                    f"or leave it out with --prompt_template '{question}'."
                )
            self.notes[name] = f"The column {name} is unused. If the question needs it, join them with {joined}."


def _holds_image(value: Any) -> bool:
    value = cells.parsed(value)
    if isinstance(value, list):
        return bool(value) and _holds_image(value[0])
    if isinstance(value, dict):
        return isinstance(value.get("bytes"), bytes) or _holds_image(value.get("path"))
    return isinstance(value, str) and bool(_PICTURE.match(value))


def _seems_needed(name: str, value: Any, example: Example) -> bool:
    """Whether a cell looks like a part of the question, by its name or as a sentence, and is not in the prompt."""
    name = name.strip().lower()
    if name == "messages" or _WORKING.search(name) or value in ([], {}) or isinstance(value, bytes):
        return False
    text = " ".join(cells.as_text(value)[:_COMPARED].split())
    is_sentence = not isinstance(value, dict) and _SENTENCE.search(text + " ")
    lists_choices = name in ("choices", "options") and not isinstance(value, dict)
    if not (is_sentence or lists_choices or name in _CONTEXTS):
        return False
    return not any(text in " ".join(message["content"].split()) for message in example.messages)
