"""A column's value to the gold answer: the end of a worked solution, or each of several right answers.

Whether a strange answer is a fault depends on who reads it: "proof" is no answer to `accuracy`, but may be to a user's
own reward. So `read` only describes it in the `Gold`, and the screening decides.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lora_grpo import escapes
from lora_grpo.data import cells
from lora_grpo.grading import answers

_LISTS_OF_ANSWERS = ("text", "aliases", "target")  # inside an object, as in SQuAD, TriviaQA and Search-R1
_STATEMENT = re.compile(r"\banswer(?: is\b| ?:)\s*[^\n]{1,80}$", re.IGNORECASE)
_ENDING = 200  # characters of a solution in which its last sentence is looked for
_PLACEHOLDER = re.compile(r"proof|not ?found|n/a|nan|tbd|todo|see (the )?(solution|above|below)", re.IGNORECASE)


@dataclass
class Gold:
    answer: str = ""
    alternatives: tuple[str, ...] = ()  # each right answer, where there are several
    note: str = ""  # what start-up says about answers that were read this way
    flaw: str = ""  # why `accuracy` would reward a wrong reply, although a user's own reward may not
    doubt: str = ""  # why no reward can tell what it means


DoubtAnswer = Callable[[str], Gold | None]  # a file format's own verdict on an answer, if it has one


def read(value: Any, doubt_answer: DoubtAnswer | None = None) -> Gold:
    """Raises ValueError for a value that is an answer to nobody."""
    nested = cells.parsed(value)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    elif isinstance(nested, list) and len(nested) == 1 and isinstance(nested[0], str):
        value = nested[0]
    elif nested == []:
        return Gold()
    elif isinstance(nested, list | dict):
        whole = value.strip() if isinstance(value, str) else json.dumps(value, default=str)
        return _of_several(nested, whole)

    text = json.dumps(value, default=str) if isinstance(value, list | dict) else cells.as_text(value).strip()
    if doubt_answer and (doubted := doubt_answer(text)):
        return doubted
    if re.fullmatch(r"#(N/A|[A-Z]+(/0)?[!?])", text):
        raise ValueError(f"the answer is a spreadsheet's error, {text}")
    # The working before a marked answer is never read. A control character at the answer's start has been stripped.
    typed, marked = cells.as_text(value), answers.marked(text)
    flaw = escapes.lost_backslash(typed[max(0, typed.rfind(marked or text) - 1) :])
    if _PLACEHOLDER.fullmatch(text):
        flaw = rf"{text!r} only stands in for an answer: write \boxed{{{text}}} if it is the answer itself"
    return Gold(_final(text, marked), flaw=flaw)


def _of_several(nested: Any, whole: str) -> Gold:
    """The answer stays the whole value, which a user's own reward may want to parse."""
    listed = nested
    if isinstance(nested, dict):
        listed = next((nested[key] for key in _LISTS_OF_ANSWERS if isinstance(nested.get(key), list)), [])
    if not listed or not all(isinstance(item, str | int | float) for item in listed):
        return Gold(whole)
    if not any(isinstance(item, str) for item in listed):  # roots, or a sorted list: half of it is not right
        return Gold(whole, note="A list of numbers is read as one answer, which a reply must give whole.")
    texts = filter(None, (str(item).strip() for item in listed))
    each = tuple(dict.fromkeys(_final(text, answers.marked(text)) for text in texts))
    note = "A list of answers is read as alternatives: a reply that gives any one of them is right."
    flaw = escapes.lost_backslash(" ".join(map(str, listed)))
    return Gold(whole, each, note, flaw) if each else Gold()


def _final(text: str, marked: str | None) -> str:
    """The answer that a worked solution marks or ends in; else all of it."""
    answer = marked
    if not answer and (statement := _STATEMENT.search(text[-_ENDING:])):
        answer = (answers.extract(f"The {statement[0]}") or "").rstrip(".")
    answer = answer or text
    formula = re.fullmatch(r"\$([^$]+)\$", answer)
    return formula[1].strip() if formula else answer
