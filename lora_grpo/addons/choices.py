"""Multiple choice: the choices stand in the prompt with letters, and the gold answer may name one in four ways.

Data sets give a letter, a choice's text, an index from 0 or an index from 1, and one row seldom shows which. So `find`
tries each reading on the whole table, takes the one that fits most rows, and stops the run at a tie. `prompts.py` calls
it for a table whose columns look like choices, and hands the result to the row parser.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from lora_grpo.data import cells
from lora_grpo.data.datafiles import Table
from lora_grpo.data.golds import Gold
from lora_grpo.errors import RunError

_BY_LABEL, _BY_TEXT, _FROM_0, _FROM_1 = "the choice's letter", "the choice's text", "an index from 0", "an index from 1"


@dataclass
class Choices:
    """A `rows.MultipleChoice`."""

    keys: list[str]  # one column of lists, or the columns A, B, C, ...
    reading: str = ""  # how the gold answers name a choice, which is the same throughout a file
    note: str = ""  # what start-up says of that

    def of(self, row: dict[str, Any]) -> dict[str, str]:
        """The row's choices by their own labels, which are letters unless it gives others."""
        if len(self.keys) > 1:
            texts = {key.upper(): cells.as_text(cells.get(row, key)) for key in self.keys}
            return {label: text for label, text in texts.items() if text}
        return _labelled(cells.get(row, self.keys[0]))

    def lettered(self, row: dict[str, Any]) -> str:
        return _lettered(self.of(row))

    def added_to(self, question: str, row: dict[str, Any]) -> str:
        """The question with the choices below it, unless it lists them itself."""
        choices = self.of(row)
        if not choices or _are_in(question, choices):
            return question
        return f"{question}\n{_lettered(choices)}"

    def resolved(self, gold: Gold, row: dict[str, Any]) -> Gold:
        """The letter and the text are both right. An index becomes the letter."""
        choices, value = self.of(row), gold.answer
        if not (self.reading and choices and value):
            return gold
        number = _number_named(choices, value, self.reading)
        if number is None:
            raise ValueError(
                f"the answer {value!r} is none of the choices; the file's other answers are {self.reading}"
            )
        letter, text = ascii_uppercase[number], list(choices.values())[number]
        if re.fullmatch(r"\W*[A-Za-z]?\W*", text):  # it would be taken for another choice's letter
            return Gold(letter)
        return Gold(text, (text, letter)) if self.reading == _BY_TEXT else Gold(letter, (letter, text))


def find(table: Table, keys: list[str], gold_key: str, is_in_template: bool) -> Choices | None:
    """The choices in the columns `keys`, if the gold answers refer to them or --prompt_template shows them."""
    choices = Choices(keys)
    if not gold_key:  # nothing to go by but the name, and `options` may be anything
        return choices if keys[0].lower() == "choices" else None

    fits: Counter[str] = Counter()
    readings = (_BY_LABEL, _BY_TEXT, _FROM_0, _FROM_1) if len(keys) == 1 else (_BY_LABEL,)  # a to d may be operands
    for row in table.rows:
        listed, gold = choices.of(row), cells.get(row, gold_key)
        fits.update(reading for reading in readings if _number_named(listed, gold, reading) is not None)
    if not fits:  # the column is something else, or the answers are free text
        return choices if is_in_template else None

    best = [reading for reading in readings if fits[reading] == max(fits.values())]
    choices.reading = best[0]
    choices.note = f"The choices stand in the prompt with letters, and each answer is read as {best[0]}."
    if len(best) > 1 and best[0] != _BY_LABEL:
        raise RunError(
            f"{table.source}: each answer in {gold_key} could be {' or '.join(best)}, and no row shows which. "
            "Write the answers as letters, or name a column of letters with --label_key."
        )
    return choices


def _lettered(choices: dict[str, str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices.values(), strict=False))


def _are_in(question: str, choices: dict[str, str]) -> bool:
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
