"""How answers are written: one spelling for each, and the exact value of those that are plain quantities.

Some of these patterns take more than linear time, so callers hand them at most `LONGEST` characters.
"""

import re
from dataclasses import dataclass
from fractions import Fraction

from lora_grpo.grading import units

LONGEST = 500  # characters of an answer

DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
POWER_OF_TEN = r"10 ?\^ ?(?:\{ ?[-+]?\d{1,3} ?\}|\( ?[-+]?\d{1,3} ?\)|[-+]?\d{1,3}\b)"
EXPONENT = rf"[eE][-+]?\d{{1,3}}\b| ?(?:\\times|\\cdot|[x×*·]) ?{POWER_OF_TEN}"
NUMBER = rf"(?:(?<![A-Za-z\d)])-)?\$?(?:{DECIMAL})(?:{EXPONENT})?(?:/\d+)?"
LINK = r"(?:[ ,;或和、]|\b(?:or|and|maybe|perhaps)\b)+"  # between the items of a list, or the guesses of a hedge
LIST = rf"{NUMBER}(?:{LINK}{NUMBER})*(?: (?i:hundred|thousand|million|billion)\b)?"
TIME = r"(\d{1,2}):([0-5]\d)(?::([0-5]\d))?(?: ?(?i:([ap])\.? ?m\b\.?))?"
DATE = r"\d{4}-\d\d?-\d\d?|\d{4}/\d\d?/\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
TEXT = r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox) ?\{((?:[^{}]|\{[^{}]*\})*+)\}"
MATH_WORD = r"(?:pi|sqrt|sin|cos|tan|log|ln|exp)(?![A-Za-z])"

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_ATTACHED = r"(?:[cmk]m|[km]g|ft|in|yd|mi|mph|ml|lbs?|oz|st|nd|rd|th)"  # any other letters there are a product: 4ab
_UNIT_NAME = rf" (?!{MATH_WORD}|(?:or|squared|cubed)\b)[A-Za-z]{{2,}}| [mgsLh]|{_ATTACHED}"
_UNIT_POWER = r"(?: ?\^ ?\{? ?(?:[23]|-[123]) ?\}?|[²³]| squared| cubed)?"
_UNIT = rf"(?: per)?(?:{_UNIT_NAME})\b{_UNIT_POWER}(?: ?/ ?[A-Za-z]+{_UNIT_POWER})?"
_CHINESE_UNIT = r"(?: ?(?![十百千万亿或和])[\u4e00-\u9fff]){1,4}"

# In order: (pattern, replacement).
_SPELLINGS = [
    (r"\\\\", "\0"),  # the end of a matrix's row is set aside, so that no rule takes half of it
    (TEXT, r" \1 "),
    (TEXT, r" \1 "),  # one within another
    (r"(?<=[A-Za-z\d)])\*\*(?=[A-Za-z\d(-])|(?<=[\d)]) \*\* (?=[\d(])", "^"),  # a power; other stars are bold type
    (r"\^ ?\{? ?\\circ ?\}?|°|\\degree|\\?[$%€£¥]|\*\*|`|\\[!()\[\]]|\\(?:left|right|displaystyle)\b", ""),
    (r"\^\(([^()]*)\)", r"^{\1}"),
    (r"\^(-?\d\d+|-\d)", r"^{\1}"),
    (r"√ ?(\d+)", r"\\sqrt{\1}"),
    (r"(?:√|\\?(?<![A-Za-z])sqrt) ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"π|(?<![\\A-Za-z])pi(?![A-Za-z])", r"\\pi "),
    (r"±", r"\\pm "),
    (r"(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3}\b)", ""),  # a space between thousands
    (r"\\[,;: ]|\\q?quad\b|~", " "),
    (r"(?<=[\d}]) +\( *((?!or\b)[A-Za-z]{2,}(?: [A-Za-z]+)*) *\)\.?\s*$", r" \1"),  # 15 (meters)
    (r"\s+", " "),
    (r"(?:[.。 ]|(?<=[^\W\d]{2})!+)+$", ""),  # after a number, ! is a factorial
    (r"\0", r"\\\\"),
]
_PLAIN_SIGNS = str.maketrans("\u2212\u2013０１２３４５６７８９（）：", "--0123456789():")


def plain_signs(text: str) -> str:
    """Typographic minus signs and full-width digits as a keyboard has them. This is safe on text of any length."""
    return text.translate(_PLAIN_SIGNS).replace("{,}", ",")


def clean(text: str) -> str:
    """One spelling: no currency, degrees or decoration, and LaTeX for what a programmer would type."""
    text = plain_signs(text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def split_unit(text: str) -> tuple[str, units.Unit]:
    """A clean formula, and the unit that it ends in."""
    match = re.search(rf"(?= )(?:{_UNIT}){{1,3}}$", text)
    return (text[: match.start()], units.read(match[0])) if match else (text, ())


def measure(text: str) -> str:
    """The measure that the rest of a sentence opens with, if any: `km/h` in `km/h, so`, but not `in` in `in all`."""
    text = re.sub(r" (?:an|each|every) (?=hour|minute|second)", " per ", " " + clean(text))
    match = re.match(rf"(?! in\b)(?: square| cubic)?{_UNIT}(?:(?= per ){_UNIT})?", text)
    return match[0] if match and units.is_measure(units.read(match[0])) else ""


def has_prose(text: str) -> bool:
    """Whether there are words outside LaTeX's own commands and braces."""
    bare = re.sub(rf"{TEXT}|\\(?:begin|end|operatorname) ?\{{\w+\}}|\\[A-Za-z]+", " ", text)
    return bool(re.search(rf"(?<![A-Za-z])(?!{MATH_WORD})[A-Za-z]{{2}}|[\u0400-\u04ff\u3040-\u9fff]", bare))


@dataclass
class Quantity:
    value: Fraction
    unit: units.Unit
    last_place: Fraction  # of a decimal with six significant digits or more, which may have been cut; else 0


_QUANTITY = re.compile(
    rf"""(?P<sign>[-+]?)[ ]?
    (?: (?P<whole>\d*) [ ]? \\[dt]?frac [ ]? \{{[ ]?(?P<top>\d+)[ ]?\}} [ ]? \{{[ ]?(?P<bottom>\d+)[ ]?\}}
      | (?P<power>(?-x:{POWER_OF_TEN}))
      | (?P<number>{DECIMAL}) (?P<exponent>(?-x:{EXPONENT}))? (?:[ ]?/[ ]?(?P<divisor>\d+))? )
    (?P<unit>(?-x:(?:{_UNIT}){{0,3}}|{_CHINESE_UNIT}))""",
    re.VERBOSE,
)


def quantity(text: str) -> Quantity | None:
    """The value of a clean number, fraction, mixed number or power of ten, with its unit."""
    match = _QUANTITY.fullmatch(re.sub(r"(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", text))
    if not match or int(match["bottom"] or match["divisor"] or 1) == 0:
        return None
    if match["top"]:
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    else:
        value = Fraction((match["number"] or "1").replace(",", "")) / int(match["divisor"] or 1)
    scale, unit = Fraction(1), match["unit"]
    if exponent := match["power"] or match["exponent"]:
        scale = Fraction(10) ** int(re.findall(r"[-+]?\d+", exponent)[-1])
    word, _, rest = unit.strip().lower().partition(" ")
    if word in _SCALES:
        scale, unit = scale * _SCALES[word], rest
    whole, _, decimals = (match["number"] or "").replace(",", "").partition(".")
    may_be_cut = decimals and not match["divisor"] and len((whole + decimals).lstrip("0")) >= 6
    last_place = scale / 10 ** len(decimals) if may_be_cut else Fraction(0)
    return Quantity(scale * (-value if match["sign"] == "-" else value), units.read(unit), last_place)
