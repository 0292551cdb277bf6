"""Whether two answers mean the same. Text, JSON, choices, times and numbers are settled here, exactly and at once.

Only formulas go to math-verify, in child processes, since only a process can be stopped in the middle of 9^9^9^9.
"""

import functools
import importlib.util
import json
import logging
import os
import re
from dataclasses import replace
from fractions import Fraction
from typing import Any

from lora_grpo import event_loop
from lora_grpo.errors import RunError
from lora_grpo.grading import notation, units
from lora_grpo.grading.notation import LONGEST, Quantity
from lora_grpo.workers.process import HostPool

_TIME_LIMIT = 5  # seconds for one comparison
_SIX_DIGITS = 2e-6  # relative error
_LETTER = r"(?<![A-Za-z\\])[A-J](?![A-Za-z])"
_LABEL = r"\(([A-J])\)[.:]? ?|([A-J])(?:\) ?|: |\. (?![a-z]+$|[A-Z]\.))"  # not E. coli, nor J. K. Rowling
_FLOAT_NOISE = Fraction(1, 10**14)  # relative error


def same_text(answer: str, gold: str) -> bool:
    """The same but for letter case, spacing and decoration, or the same JSON."""
    if answer.strip() == gold.strip():
        return True
    if max(len(answer), len(gold)) > LONGEST:
        return False
    if (wanted := _json(gold)) is not None:
        return _json(answer) == wanted
    answer, gold = (re.sub(r"(?<!\d) | (?!\d)", "", notation.clean(text)).casefold() for text in (answer, gold))
    return answer.strip('"“”') == gold.strip('"“”') != ""  # a space between digits stays: 1 8 is not 18


def equal(answer: str, gold: str) -> bool:
    """Safe to call on any text, from any thread but the event loop's."""
    if same_text(answer, gold):
        return True
    if max(len(answer), len(gold)) > LONGEST or _json(gold) is not None:
        return False
    answer, gold = notation.clean(answer), notation.clean(gold)
    if choice := re.fullmatch(r"\(?([A-J])\)?", gold):
        return chosen_letter(answer) == choice[1]
    given_letter, given_value = option(answer)
    letter, value = option(gold)
    if letter and re.fullmatch(r"(?:[A-Za-z]{3,} )*\(?[A-Ja-j]\)?", answer) and chosen_letter(answer):
        return chosen_letter(answer) == letter
    if letter or given_letter:
        return not (letter and given_letter and letter != given_letter) and equal(given_value, value)
    if time := re.fullmatch(notation.TIME, gold):  # math-verify would take it for a ratio, and a date for a sum
        return _same_time(re.fullmatch(notation.TIME, answer), time)
    if re.fullmatch(notation.DATE, gold) or re.fullmatch(notation.DATE, answer):
        return re.sub(r"\b0", "", answer) == re.sub(r"\b0", "", gold)
    if wanted := notation.quantity(gold):
        if given := notation.quantity(re.sub(r"^[a-zA-Z]\w? ?= ?|^[^a-zA-Z,;=]+= ?", "", answer)):  # x = 18, 9 + 9 = 18
            return _same_quantity(given, wanted)
        if re.fullmatch(notation.LIST, answer) or not re.search(r"[\d\\]", answer) or not is_installed():
            return False
    elif re.fullmatch(r"[^\W\d]{2,}(?: [^\W\d]+)*", gold):  # words, which sympy would read as a product
        return False
    (answer, given_unit), (gold, unit) = _as_formula(answer), _as_formula(gold)
    return units.agree(given_unit, unit) and verify(answer, gold)


def option(text: str) -> tuple[str, str]:
    """The letter and the value of clean text such as `(B) 6`. Other text is all value, as is `(A) or (B)`."""
    match = re.fullmatch(rf"(?:{_LABEL})([^ ,^_=].*)", text)
    if not match or re.search(rf"(?<![\w^_])\(?[A-J](?:\)|[.:] )|^(?:or|and)\b|\b(?:or|and) {_LETTER}$", match[3]):
        return "", text
    return match[1] or match[2], match[3]


def chosen_letter(text: str) -> str | None:
    """The one option that text such as `(b)`, `option B` or `D: A triangle` picks."""
    if label := re.match(r"\(?([A-J])(?:[.):] |\)$)", text):
        another = rf"\b(?:or|and) \(?{_LETTER}(?! [a-z])|(?<= )\(?[A-J][.):] "
        return None if re.search(another, text[label.end() - 1 :]) else label[1]
    text = re.sub(r"^[AI] (?!or\b|and\b|is\b)(?=[a-z]{2})", "", text)  # an article, or the writer
    letters = re.findall(_LETTER, text.upper() if len(text) <= 3 else text)
    return letters[0] if len(letters) == 1 and not re.search(r"\bnot\b", text) else None


def _json(text: str) -> Any:
    """An object, or a list that is no interval, in a form that compares by value; None for other text."""
    text = re.sub(r"^```\w*|```$", "", text.strip()).strip()
    if not (text.startswith(("{", "[")) and '"' in text):
        return None
    try:  # numbers are tagged, since in Python true equals 1
        return json.loads(text, parse_int=lambda n: ("number", int(n)), parse_float=lambda n: ("number", float(n)))
    except (ValueError, RecursionError):
        return None


def _same_time(given: re.Match[str] | None, wanted: re.Match[str]) -> bool:
    if not given:
        return False
    clocks = {tuple(int(part or 0) for part in time.groups()[:3]) for time in (given, wanted)}
    meridiems = {time[4].lower() for time in (given, wanted) if time[4]}
    return len(clocks) == 1 and len(meridiems) <= 1


def _same_quantity(given: Quantity, wanted: Quantity) -> bool:
    if not units.agree(given.unit, wanted.unit):
        return False
    return given.value == wanted.value or _stands_for(given, wanted) or _stands_for(wanted, given)


def _stands_for(short: Quantity, long: Quantity) -> bool:
    """Whether one is the other, cut or rounded: 0.333333 for 1/3, or 0.3 for a float's 0.30000000000000004."""
    if 10**6 % long.value.denominator == 0:  # it ends within six places, so it can be written out
        return False
    gap = abs(short.value - long.value)
    is_cut = short.value.denominator > 1 and gap < short.last_place
    return is_cut or (long.last_place > 0 and gap < _FLOAT_NOISE * abs(long.value))


def _as_formula(text: str) -> tuple[str, units.Unit]:
    """Spell out what math-verify would misread or drop, and take the unit off."""
    text = re.sub(r"(?<=\d)[eE]([-+]?\d{1,3})\b", r" \\times 10^{\1}", text)
    text = re.sub(r" ?,? \b(?:and|or)\b ", ", ", text) if not re.search(r"[<>]|\\[lg]e", text) else text
    text, unit = notation.split_unit(text)
    return re.sub(r"^((?:[a-z] ?= ?)?)\\pm ?([^,+-]+)$", r"\1\2, \1-\2", text), unit


def verify(answer: str, gold: str) -> bool:
    """Whether two pieces of LaTeX mean the same. One that takes too long to compare is wrong."""
    if not is_installed():
        raise RunError(f"the gold answer {gold} is a formula, which needs one more package: pip install math-verify")
    return event_loop.run(_verify(answer, gold))


@functools.cache
def is_installed() -> bool:
    return bool(importlib.util.find_spec("math_verify"))


async def _verify(answer: str, gold: str) -> bool:
    async with _graders().free_host() as host:
        process = await host.live_process()
        return await process.run(_compare, (answer, gold), _TIME_LIMIT, on_main=True) is True


@functools.cache
def _graders() -> HostPool:
    return HostPool([("the grader of formulas", _prepare, ())])


os.register_at_fork(after_in_child=_graders.cache_clear)  # they answer to the parent

# The rest runs in the children.


def _prepare() -> None:
    logging.disable()  # math-verify warns that it has no time limit of its own
    _read(r"\sqrt{2}")  # the first parse is slow, and must not count against an answer


def _read(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Its own list of units would read 4ab as 4.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    latex = LatexExtractionConfig(normalization_config=normalization)
    return parse(f"${text}$", [latex], "no_fallback", "first_match", parsing_timeout=None)


def _compare(answer: str, gold: str) -> bool:
    import math_verify

    if re.search(r"\\(?:cong|sim|parallel|perp)\b", answer + gold):
        return False  # it would take \angle 1 \cong \angle 3 for its last number
    try:
        given, wanted = _read(answer), _read(gold)
        return bool(math_verify.verify(wanted, given, timeout_seconds=None)) and not _differ(given[0], wanted[0])
    except Exception:  # sympy raises many kinds on nonsense
        return False


def _differ(given: Any, wanted: Any) -> bool:
    """What math-verify lets pass: it takes all tiny numbers for 0."""
    import sympy

    if isinstance(given, sympy.MatrixBase | sympy.Tuple) and type(given) is type(wanted):
        return any(_differ(*pair) for pair in zip(given, wanted, strict=False))
    if not all(isinstance(one, sympy.Expr) and one.is_number and one.is_finite for one in (given, wanted)):
        return False
    if given == wanted or not abs(wanted.evalf()) < 1:
        return False
    return bool(abs((given - wanted).evalf(30)) > _SIX_DIGITS * abs(wanted.evalf(30)))
