"""A call's arguments in the types that the tool's schema names, however the model spelt them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


def typed(arguments: dict[str, Any], parameters: Schema, are_texts: bool) -> dict[str, Any]:
    """Raises a `ValueError` for the model to read. `are_texts` says that the format has no types, as in XML."""
    result = {}
    for key, value in arguments.items():
        schema = parameters.get("properties", {}).get(key, {})
        try:
            result[key] = _converted(value, schema, are_texts)
        except ValueError:
            if value is None and key not in parameters.get("required", ()):
                continue  # the tool's default holds
            wanted = {name: part for name, part in schema.items() if name != "description"}
            raise ValueError(f"argument {key} must fit {json.dumps(wanted)}") from None
    return result


def _converted(value: Any, schema: Schema, is_text: bool = False) -> Any:
    options = _options(schema)
    if isinstance(value, str) and all(option["type"] == "string" for option in options):
        return value
    readings = _readings(value, is_text)
    pairs = [(reading, option) for reading in readings for option in options]
    pairs.sort(key=lambda pair: pair[0] not in pair[1].get("enum", [pair[0]]))  # "5" is 5 for Literal["all"] | int
    for reading, option in pairs:
        with suppress(ValueError):
            return _fitted(reading, option)
    if any(option["type"] == "object" and "additionalProperties" not in option for option in options):
        return value  # transformers calls any class an object: a Path, a date, an Enum
    raise ValueError


def _options(schema: Schema) -> list[Schema]:
    """A union's members, each with one type."""
    if not isinstance(schema, dict):  # JSON Schema allows true and false in its place
        return [{"type": "any"}]
    if "anyOf" in schema:
        options = [option for member in schema["anyOf"] for option in _options(member)]
    else:
        names = schema.get("type", "any")
        options = [schema | {"type": name} for name in ([names] if isinstance(names, str) else names)]
    return [*options, {"type": "null"}] if schema.get("nullable") else options


def _readings(value: Any, is_text: bool) -> list[Any]:
    """What the model may have meant, the likeliest first."""
    if value is None:
        return [None]
    if not isinstance(value, str):
        whole = [int(value)] if isinstance(value, float) and value.is_integer() else []
        switch = [bool(value)] if value in (0, 1) else []
        return [value, *whole, *switch, json.dumps(value, ensure_ascii=False)]
    try:
        meant = _literal(value.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):  # the last two for deep nesting
        return [value]
    first, *others = _readings(meant, False)
    loses_digits = type(meant) in (int, float) and str(meant) != value.strip()  # 007, 1.50
    return [first, value, *others] if is_text and not loses_digits else [value, first, *others]


def _literal(text: str) -> Any:
    """The number, constant, list or object that text spells. Templates write JSON's spelling or Python's."""
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    if text.lower() in ("true", "false") or text in ("null", "None"):
        return {"true": True, "false": False}.get(text.lower())
    if re.fullmatch(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?", text):
        return float(text)
    if not text.startswith(("[", "{")):
        raise ValueError
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text)))


def _fitted(value: Any, option: Schema) -> Any:
    if type(value) not in _TYPES.get(option["type"], (type(value),)):
        raise ValueError
    if isinstance(value, list):
        schemas = option.get("prefixItems") or [option.get("items", {})] * len(value)
        return [_converted(item, schema) for item, schema in zip(value, schemas, strict=True)]
    if isinstance(value, dict):
        named, other = option.get("properties", {}), option.get("additionalProperties", {})
        return {key: _converted(item, named.get(key, other)) for key, item in value.items()}
    return value
