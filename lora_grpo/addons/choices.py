"""Multiple choice: the choices stand in the prompt with letters, and the gold answer may name one in four ways."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from lora_grpo.data import cells
from lora_grpo.data.columns import Columns, named
from lora_grpo.data.datafiles import Table
from lora_grpo.data.golds import Gold
from lora_grpo.errors import RunError

_BY_LABEL, _BY_TEXT, _FROM_0, _FROM_1 = "the choice's letter", "the choice's text", "an index from 0", "an index from 1"


@dataclass
class Choices:
    keys: list[str]  # one column of lists, or the columns A, B, C, ...
    reading: str = ""  # how the gold answers name a choice, which is the same throughout a file
    note: str = ""

    def of(self, row: dict[str, Any]) -> dict[str, str]:
        """The row's choices by their own labels, which are letters unless it gives others."""
        if len(self.keys) > 1:
            texts = {key.upper(): cells.as_text(cells.get(row, key)) for key in self.keys}
            return {label: text for label, text in texts.items() if text}
        return _labelled(cells.get(row, self.keys[0]))

    def gold(self, choices: dict[str, str], value: Any) -> Gold:
        """The letter and the text are both right. An index becomes the letter."""
        number = _number_named(choices, value, self.reading)
        if number is None:
            raise ValueError(
                f"the answer {value!r} is none of the choices; the file's other answers are {self.reading}"
            )
        letter, text = ascii_uppercase[number], list(choices.values())[number]
        if re.fullmatch(r"\W*[A-Za-z]?\W*", text):  # it would be taken for another choice's letter
            return Gold(letter)
        return Gold(text, (text, letter)) if self.reading == _BY_TEXT else Gold(letter, (letter, text))


def find(table: Table, columns: Columns, template_names: list[str]) -> Choices | None:
    """The table's choices, if the prompts are to show them and the answers refer to them."""
    if column := named(("choices", "options"), columns.every):
        keys = [column]
    else:
        keys = [key for letter in "ABCDE" if (key := named([letter], columns.every))]
        if len(keys) < 4:
            return None
    if template_names and not named([column], template_names):
        return None
    choices = Choices(keys)
    if not columns.gold:
        return choices if column.lower() == "choices" else None

    fits: Counter[str] = Counter()
    readings = (_BY_LABEL, _BY_TEXT, _FROM_0, _FROM_1) if column else (_BY_LABEL,)  # a, b, c, d may be operands
    for row in table.rows:
        listed, gold = choices.of(row), cells.get(row, columns.gold)
        fits.update(reading for reading in readings if _number_named(listed, gold, reading) is not None)
    if not fits:  # the column is something else, or the answers are free text
        return choices if template_names else None

    best = [reading for reading in readings if fits[reading] == max(fits.values())]
    choices.reading = best[0]
    choices.note = f"The choices stand in the prompt with letters, and each answer is read as {best[0]}."
    if len(best) > 1 and best[0] != _BY_LABEL:
        raise RunError(
            f"{table.source}: each answer in {columns.gold} could be {' or '.join(best)}, and no row shows which. "
            "Write the answers as letters, or name a column of letters with --label_key."
        )
    return choices


def lettered(choices: dict[str, str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices.values(), strict=False))


def are_in(question: str, choices: dict[str, str]) -> bool:
    """Whether the question lists its choices itself."""
    has_letters = re.search(r"\bA[.):]", question) and re.search(r"\bB[.):]", question)
    return bool(has_letters) and all(text in question for text in choices.values())


def _labelled(value: Any) -> dict[str, str]:
    """From a list, ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}. Anything else holds no choices."""
    value = cells.parsed(value)
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)  # a list of numbers in a CSV
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels, texts = value.get("label") or ascii_uppercase, value["text"]
    elif isinstance(value, dict) and all(len(str(label)) == 1 for label in value):
        labels = [label for label in value if value[label] is not None]
        texts = [value[label] for label in labels]
    elif isinstance(value, list):
        labels, texts = ascii_uppercase, value
    else:
        return {}
    if not 2 <= len(texts) <= len(ascii_uppercase) or not all(isinstance(text, str | int | float) for text in texts):
        return {}
    texts = [str(text).strip() for text in texts]
    own_letters = [
        re.match(rf"\(?{letter}[.):]\s*", text) for letter, text in zip(ascii_uppercase, texts, strict=False)
    ]
    if all(own_letters):  # "A) 21", as in AQuA
        texts = [found.string[found.end() :] for found in own_letters if found]
    return {str(label).upper(): text for label, text in zip(labels, texts, strict=False)}


def _number_named(choices: dict[str, str], value: Any, reading: str) -> int | None:
    """Which choice, from 0, the gold `value` names if it is read this way."""
    text = cells.as_text(value).strip()
    if reading == _BY_LABEL:
        names, text = list(choices), text.strip("().").upper()
    elif reading == _BY_TEXT:
        names = list(choices.values())
    else:
        first = 0 if reading == _FROM_0 else 1
        names, text = [str(first + number) for number in range(len(choices))], text.removesuffix(".0")
    return names.index(text) if text in names else None
