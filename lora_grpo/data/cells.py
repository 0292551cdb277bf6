"""Values out of a row: by name or dotted path, and lists and objects that a file holds as text."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

_LOOKS_NESTED = re.compile(r"""\[\s*[{"']|\{\s*["']|\[\]$""")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_NUMPY_STRINGS = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})+\]")  # Python would join them into one
_LONGEST_LITERAL = 1_000_000  # characters; Python's parser takes hundreds of bytes for each


def get(row: Any, key: str) -> Any:
    """`row[key]`, in any letter case, or None. Dots reach into nested fields."""
    row = parsed(row)
    if not (key and isinstance(row, dict)):
        return None
    if key in row:
        return row[key]
    names = {str(name).strip().lower(): name for name in row}
    if key.lower() in names:
        return row[names[key.lower()]]
    head, _, rest = key.lower().partition(".")
    return get(row[names[head]], key[len(head) + 1 :]) if head in names and rest else None


def parsed(value: Any) -> Any:
    """A CSV cell can hold a list or an object only as JSON, or as pandas prints it."""
    if not (isinstance(value, str) and _LOOKS_NESTED.match(value)):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if _NUMPY_STRINGS.fullmatch(value):
                return [ast.literal_eval(item) for item in re.findall(_QUOTED, value)]
            return ast.literal_eval(value.replace("}\n {", "}, {"))  # NumPy prints no commas
    return value


def as_text(value: Any) -> str:
    """A null is empty, and so is NaN, which is pandas' null. Lists and objects become JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
