"""Units in one spelling, so that `km/h` is `kilometres per hour` and is not `km/s`. None is converted to another."""

import re

Unit = tuple[tuple[str, int], ...]  # names with their powers; empty for a bare number

# Each measure's symbol, and its other names in the singular. Any other word is a thing that is counted.
_MEASURES = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram kilo",
    "oz": "ounce",
    "lb": "pound",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "ms": "millisecond",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
}
_SYMBOLS = {name: symbol for symbol, names in _MEASURES.items() for name in (symbol, *names.split())}
_SHORTHANDS = {"mph": "mi/h", "kph": "km/h", "kmh": "km/h", "cc": "cm^3", "yr": "year", "yrs": "year", "deg": "degree"}
_POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWERS_AFTER = {"squared": 2, "²": 2, "cubed": 3, "³": 3}


def read(text: str) -> Unit:
    """The unit that follows a number. Words that only describe it are left out: `meters long`, `apples in all`."""
    text = re.sub(r"[a-z]+", lambda word: _SHORTHANDS.get(word[0], word[0]), text.lower())
    words = re.findall(r"[^\W\d²³]+|-?\d|[/²³]", text)
    factors: list[tuple[str, int]] = []
    power, name_is_due = 1, True
    for place, word in enumerate(words, 1):
        symbol = _SYMBOLS.get(word) or _SYMBOLS.get(word.removesuffix("s"))
        if word in ("/", "per"):
            power, name_is_due = -1, True
        elif word in _POWERS_BEFORE and place < len(words):
            power *= _POWERS_BEFORE[word]
        elif word in _POWERS_AFTER or word[-1].isdigit():
            factors[-1:] = [(name, own * (_POWERS_AFTER.get(word) or int(word))) for name, own in factors[-1:]]
        elif name_is_due or (symbol and word != "in"):
            factors.append((symbol or _singular(word), power))
            power, name_is_due = 1, False
        elif factors[-1][0] == _singular("degree") and word in ("celsius", "fahrenheit"):
            factors.append((word, 1))
    return tuple(factors)


def is_measure(unit: Unit) -> bool:
    return bool(unit) and unit[0][0] in _MEASURES


def agree(one: Unit, other: Unit) -> bool:
    """One may say less than the other, as `dollars` does beside `dollars per day`. But `km` is not `km/h`."""
    short, long = sorted((one, other), key=len)
    return long[: len(short)] == short and not (is_measure(short) and is_measure(long[len(short) :]))


def _singular(word: str) -> str:
    """A stem that `box` shares with `boxes`, and `penny` with `pennies`."""
    return word[:3] + word[3:].rstrip("eisy")
