"""Find the one answer that a reply gives, and decide whether it equals the gold answer.

Numbers, choice letters and words are compared here. Anything else goes to math-verify in a child
process (this file, run as a script), which the kernel ends when a comparison takes too long.
"""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from errors import RunError

_TIME_LIMIT = 5  # seconds for one comparison
_LONGEST = 500  # characters of an answer; this bounds the work of every pattern below

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = rf"(?:(?<![\w)])-)?\$?(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}}\b)?(?:/\d+)?"
_SCALE = r"(?: (?i:hundred|thousand|million|billion)\b)?"
_LIST = rf"{_NUMBER}(?:(?:[ ,;]|\b(?:or|and|maybe|perhaps)\b)+{_NUMBER})*{_SCALE}"  # a hedge is one wrong answer
_LATEX = r"(?:(?:-?[\d.]++ ?|-)?\\(?:[dt]?frac|sqrt|pi)(?: ?\{(?:[^{}]|\{[^{}]*+\})*+\}|\d)*+ ?)++"
_STATED = r"(?i)(?<!this )\banswer(?:\*\*)?(?: is\b:?| ?[:=])"
_TEXT = r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}"
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_MATH_WORDS = r"(?:pi|sqrt|sin|cos|tan|log|ln|or|squared|cubed)\b"
_ATTACHED = r"(?:[cmk]m|[km]g|ft|in|yd|mi|mph|ml|lbs?|oz|st|nd|rd|th)"  # any other letters there are a product: 4ab
_UNIT = rf"(?: (?!{_MATH_WORDS})[A-Za-z]{{2,}}| [mgsLh]|{_ATTACHED})\b(?:/[a-z]+)?(?: ?\^ ?\{{? ?[23] ?\}}?|[²³])?"


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{}`, if there is one and it closes."""
    starts = [match.end() for match in re.finditer(r"\\boxed ?\{", text)]
    if starts:
        depth, tail = 1, text[starts[-1] : starts[-1] + _LONGEST]
        for brace in re.finditer(r"\\.|[{}]", tail):
            depth += {"{": 1, "}": -1}.get(brace.group(), 0)
            if depth == 0:
                return tail[: brace.start()].strip()
    return None


def marked(text: str) -> str | None:
    """The answer that `text` marks as final: its last box, `<answer>` tag or `#### 18` line."""
    if (box := last_box(text)) is not None:
        return box
    if "</answer>" in text and "<answer>" in (before := text.rpartition("</answer>")[0]):
        return before.rpartition("<answer>")[2].strip()[:_LONGEST]
    if "####" in text:
        line, _, rest = text.rpartition("####")[2].strip().partition("\n")
        if not rest or _quantity(_clean(line[:_LONGEST])):  # else a Markdown heading
            return line.strip()[:_LONGEST]
    return None


def extract(response: str) -> str | None:
    """The single answer of a reply: the marked one, else the stated one, else its last number."""
    if (answer := marked(response)) is not None:
        return answer or None
    text = response.rpartition("</think>")[2].replace("\u2212", "-").replace("\u2013", "-").strip()
    first, *statements = (part.strip("* \n")[:_LONGEST] for part in re.split(_STATED, text))
    if choice := re.fullmatch(r"\(?([A-J])[.)] (?:(?!\b[A-J]\b).){1,60}", (statements or [first])[-1]):  # B. Paris
        return choice.group(1)
    clauses = [re.split(r"\.\s|\n|,? (?:since|because|as|which)\b", part)[0].strip() for part in statements[-5:]]
    if clauses := [clause for clause in clauses if re.search(r"\d", clause)] or list(filter(None, clauses)):
        if _is_formula(clauses[-1]) or not re.search(r"\d", clauses[-1]):
            return clauses[-1]
        return _first_or_last_number(clauses[-1].rpartition("=")[2], 0)
    if 0 < len(text) <= 40 and "\n" not in text and (_is_formula(text) or not re.search(r"\d", text)):
        return text if _is_formula(text) or len(text.split()) == 1 else None  # nothing but an answer
    return _first_or_last_number(_around_last_digit(text), -1)


def _around_last_digit(text: str) -> str:
    digit = re.search(r"\d", text[::-1])
    return text[: len(text) - digit.start() + 20][-_LONGEST:] if digit else ""


def _first_or_last_number(text: str, which: int) -> str | None:
    numbers = re.findall(f"{_LATEX}|{_LIST}", re.sub(r"(?<=[a-z])\^\{?[23]\b", "", text.replace("{,}", ",")))
    return numbers[which].strip() if numbers else None


def _is_formula(text: str) -> bool:
    """Mathematics beyond a plain number, with no prose around it."""
    words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", re.sub(_TEXT, "", text))
    return not words and bool(re.search(r"\\[a-z]|[√π^]|\d[a-z]", text))


def equal(answer: str, gold: str) -> bool:
    """Whether two answers mean the same. Safe to call from any thread, on any text."""
    if answer.strip() == gold.strip():
        return True
    if max(len(answer), len(gold)) > _LONGEST:
        return False
    answer, gold = _clean(answer), _clean(gold)
    if answer.replace(" ", "").casefold() == gold.replace(" ", "").casefold() and not re.search(r"\d \d", answer):
        return True
    if choice := re.fullmatch(r"\(?([A-J])\)?", gold):
        letters = re.findall(r"\b[A-J]\b", answer.upper() if len(answer) <= 3 else answer)
        return letters == [choice.group(1)]
    if wanted := _quantity(gold):
        if given := _quantity(re.sub(r"^[a-zA-Z]\w? ?= ?", "", answer)):
            return _same_value(given[0], wanted[0]) and (given[1] == wanted[1] or not (given[1] and wanted[1]))
        if re.fullmatch(_LIST, answer) or not re.search(r"[\d\\]", answer):
            return False
    elif re.fullmatch(r"[^\W\d]{2,}(?: [^\W\d]+)*", gold):  # words, which sympy would read as a product
        return False
    return _ask_grader(*(re.sub(rf"(?= )(?:{_UNIT}){{1,3}}$", "", text) for text in (answer, gold)))


def _same_value(value: Fraction, wanted: Fraction) -> bool:
    """Six significant digits may stand for a fraction that has no end: 0.333333 for 1/3."""
    endless = max(value.denominator, wanted.denominator) > 10**5
    return value == wanted or (endless and abs(value - wanted) * 10**6 <= 2 * abs(wanted))


def _clean(text: str) -> str:
    text = re.sub(_TEXT, r" \1 ", text.replace("\u2212", "-").replace("\u2013", "-").replace("{,}", ","))
    text = re.sub(r"\^ ?\{? ?\\circ ?\}?|°|\\degree|\\?[$%€£]|\*\*|\\[!()\[\]]|\\left\b|\\right\b", "", text)
    text = re.sub(r"√ ?(\d+)", r"\\sqrt{\1}", text).replace("π", r"\pi ")
    text = re.sub(r"(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3}\b)", "", text)
    return " ".join(re.sub(r"\\[,; ]", " ", text).split()).rstrip(".!").strip()


def _quantity(text: str) -> tuple[Fraction, str] | None:
    """The value of a plain number, a fraction or a mixed number, and its unit if it has one."""
    text = re.sub(r"(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", text)
    fraction = r"(\d*) ?\\[dt]?frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}"
    plain = rf"((?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)(?: ?/ ?(\d+))?"
    if not (match := re.fullmatch(rf"([-+]?) ?(?:{fraction}|{plain})((?:{_UNIT}){{0,3}})", text)):
        return None
    sign, whole, top, bottom, number, divisor, unit = match.groups()
    if int(bottom or divisor or 1) == 0:
        return None
    value = int(whole or 0) + Fraction(int(top), int(bottom)) if top else Fraction(number.replace(",", ""))
    words = re.findall(r"[a-z]+", unit.lower())
    value *= _SCALES[words.pop(0)] if words and words[0] in _SCALES else 1
    return value / int(divisor or 1) * (-1 if sign == "-" else 1), "".join(words[:1]).removesuffix("s")


_idle: "queue.SimpleQueue[subprocess.Popen[str]]" = queue.SimpleQueue()
_slots = threading.Semaphore(min(4, os.cpu_count() or 1))


def _ask_grader(answer: str, gold: str) -> bool:
    with _slots:
        try:
            grader = _idle.get_nowait()
        except queue.Empty:
            grader = _start_grader()
        assert grader.stdin and grader.stdout
        print(json.dumps([answer, gold]), file=grader.stdin, flush=True)
        if verdict := grader.stdout.readline():
            _idle.put(grader)
        else:
            grader.communicate()  # its time ran out; the next caller starts another
        return verdict == "True\n"


def _start_grader() -> "subprocess.Popen[str]":
    pipe = subprocess.PIPE
    grader = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
    if not (grader.stdout and grader.stdout.readline()):
        raise RunError("the grader did not start: check that `python -c 'import math_verify'` works")
    return grader


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its own list of units would read 4ab as 4.
    latex = LatexExtractionConfig(
        normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
    )

    def read(text: str) -> list[object]:
        return parse(f"${text}$", [latex], "no_fallback", "first_match", parsing_timeout=None)

    read(r"\sqrt{2}")  # the first parse is slow, and must not count against an answer
    print("ready", flush=True)
    for line in sys.stdin:
        answer, gold = json.loads(line)
        signal.alarm(_TIME_LIMIT)  # unhandled, so it ends this process even inside C code
        verdict = False
        with suppress(Exception):
            # math-verify takes symbols such as \angle 1 \cong \angle 3 for their last number.
            if not re.search(r"\\(?:cong|sim|parallel|perp)\b", answer + gold):
                verdict = verify(read(gold), read(answer), timeout_seconds=None)
        signal.alarm(0)
        print(verdict, flush=True)


if __name__ == "__main__":
    _serve()
