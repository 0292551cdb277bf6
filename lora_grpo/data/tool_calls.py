"""The tool calls in one turn of the policy, read in the model's own format.

A `Format` finds the calls in a turn and parses each; `FORMATS`, at the end, has one for each family. `typed` then gives
the arguments the types that the tool's schema names, however the model spelt them. The text is a model's, so it may be
anything: a call that cannot be read becomes a `Call` with an `error` for the model, and never an exception.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import parse_response

from lora_grpo.errors import first_line
from lora_grpo.grading import thinking
from lora_grpo.grading.thinking import ThinkingMarkup
from lora_grpo.records import Message

Schema = dict[str, Any]

_MOST_DEPTH = 50  # a model that repeats `[` must not overflow the stack of whatever copies or saves its call
_JSON = json.JSONDecoder(strict=False)  # models write real newlines in strings


@dataclass
class Call:
    name: str = "unknown"
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str = ""  # why it cannot be run

    @property
    def parses(self) -> bool:
        """It may still have arguments of the wrong types."""
        return bool(self.arguments) or not self.error


@dataclass
class ParsedMessage:
    """One turn of the policy, as it is read."""

    content: str  # without the calls that parse
    calls: list[Call] = field(default_factory=list)

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        functions = [{"name": call.name, "arguments": call.arguments} for call in self.calls if call.parses]
        if functions:
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message


Parsed = tuple[list[Call], int]  # and where in the text they end


@dataclass(frozen=True)
class Format:
    """One family's way to write a call. Its parser finds the call's end, since a value may spell the closing tag."""

    opening: str  # a pattern, with the group `name` if that stands before the arguments
    parse: Callable[[re.Match[str], Sequence[Schema]], Parsed]
    closing: str = ""  # a pattern; the end of the turn does as well
    thought: ThinkingMarkup = thinking.THINK  # a call within a thought is not read

    def read(self, text: str, before: str, schemas: Sequence[Schema]) -> ParsedMessage:
        """`before` is the chat up to the turn, in which the template may have opened a thought."""
        opens, closes = self.thought.opens, self.thought.closes
        position = 0
        if before.rstrip().endswith(opens):
            position = text.find(closes) if closes in text else len(text)
        thought = rf"(?P<thought>{re.escape(opens)}.*?(?:{re.escape(closes)}|\Z))"
        opening = re.compile(f"{thought}|{self.opening}", re.DOTALL)
        closing = re.compile(rf"(.*?)(?:{self.closing}|\Z)", re.DOTALL)
        calls, kept, kept_from = [], [], 0
        while match := opening.search(text, position):
            position = match.end()
            if match["thought"]:
                continue
            try:
                found, position = self.parse(match, schemas)
                rest, end = _up_to(closing, text, position)
                if rest.strip():
                    raise ValueError(f"{rest.strip()[:20]!r} has no place in it")
            except (ValueError, RecursionError) as error:
                calls.append(_broken(error))
                position = max(_up_to(closing, text, position)[1], match.start() + 1)
            else:
                calls += found
                kept.append(text[kept_from : match.start()])
                position = kept_from = end
        content = "".join(kept) + text[kept_from:]
        return ParsedMessage(content.strip() if kept else content, calls)


def read_described(template: dict[str, Any], text: str, before: str, schemas: Sequence[Schema]) -> ParsedMessage:
    """By a tokenizer's `response_template`. `text` ends with its stop token. One broken call spoils the turn's all."""
    try:
        message = parse_response(text, template, prefix=before)
        calls = [_from_object(call, schemas) for call in message.get("tool_calls", [])]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return ParsedMessage(text, [_broken(error)])
    return ParsedMessage(message.get("content", ""), calls)


def _up_to(pattern: re.Pattern[str], text: str, position: int) -> tuple[str, int]:
    """The first group and the end of a pattern that matches anywhere."""
    match = pattern.match(text, position)
    assert match
    return match[1], match.end()


def _broken(error: Exception) -> Call:
    return Call(error=f"the call does not parse: {first_line(error)}")


def _from_object(call: Any, schemas: Sequence[Schema], are_texts: bool = False) -> Call:
    """A call from its JSON object. With arguments of the wrong types it still parses, but has an `error`."""
    if isinstance(call, dict) and isinstance(call.get("function"), dict):  # as in OpenAI's API
        call = call["function"]
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("it must be an object with a name and arguments")
    name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):  # as in OpenAI's API
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    functions = {schema["function"]["name"]: schema["function"] for schema in schemas}
    try:
        result = Call(name, typed(arguments, functions.get(name, {}).get("parameters", {}), are_texts))
    except ValueError as error:
        result = Call(name, arguments, str(error))
    if _depth(result.arguments) > _MOST_DEPTH:
        raise ValueError(f"its arguments nest more than {_MOST_DEPTH} deep")
    return result


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


# Arguments, in the types of their schema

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
    """The likeliest reading of a value that fits some member of its schema. Raises `ValueError` if none does."""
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


# Each family's syntax


def _json(match: re.Match[str], schemas: Sequence[Schema]) -> Parsed:
    """An object, a list of them, or several with `;` between."""
    first, end = _JSON.raw_decode(match.string, match.end())
    objects = first if isinstance(first, list) and first else [first]
    while joint := re.compile(r"\s*+[;,]?\s*+(?=\{)").match(match.string, end):
        another, end = _JSON.raw_decode(match.string, joint.end())
        objects.append(another)
    return [_from_object(call, schemas) for call in objects], end


def _named_json(match: re.Match[str], schemas: Sequence[Schema]) -> Parsed:
    arguments, end = _JSON.raw_decode(match.string, match.end())
    return [_from_object({"name": match["name"], "arguments": arguments}, schemas)], end


def _texts(match: re.Match[str], argument: str, schemas: Sequence[Schema]) -> Parsed:
    """The arguments that follow an opening. The pattern `argument` has a group for the key and one for the value."""
    arguments, end = {}, match.end()
    while found := re.compile(argument, re.DOTALL).match(match.string, end):
        arguments[found[1]], end = found[2], found.end()
    return [_from_object({"name": match["name"], "arguments": arguments}, schemas, are_texts=True)], end


# A value ends at the closing tag that the next tag follows. It never runs on into another argument or call.
_XML_ARGUMENT = (
    r"\s*<parameter=([^>\n]+)>\n?((?:(?!\n<parameter=|<tool_call>\s*<function=).)*?)\n?</parameter>"
    r"(?=\s*(?:<parameter=|</function>))"
)
_GLM_ARGUMENT = (
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))"
)


def _json_or_xml(match: re.Match[str], schemas: Sequence[Schema]) -> Parsed:
    if not match["name"]:
        return _json(match, schemas)
    calls, end = _texts(match, _XML_ARGUMENT, schemas)
    if closed := re.compile(r"\s*</function>").match(match.string, end):
        return calls, closed.end()
    raise ValueError("each argument must stand between <parameter=NAME> and </parameter>, and then </function>")


def _glm(match: re.Match[str], schemas: Sequence[Schema]) -> Parsed:
    if not match["name"]:
        raise ValueError("it must be a name, then <arg_key> and <arg_value> for each argument")
    return _texts(match, _GLM_ARGUMENT, schemas)


_GEMMA_TEXT = r'<\|"\|>(?P<text>.*?)<\|"\|>'
_GEMMA_BODY = re.compile(rf"((?:{_GEMMA_TEXT}|(?!<tool_call\|>).)*+)", re.DOTALL)
_GEMMA_PIECE = re.compile(
    rf'{_GEMMA_TEXT}|"(?:\\.|[^"\\])*+"?|(?P<constant>None|True|False)'
    r'|(?P<joint>[{,])\s*+(?P<key>[^][{}":]{1,200}+(?::[^][{}",]{0,200})?):',  # "red pens", "Oslo, Norway", "12:30"
    re.DOTALL,
)


def _gemma(match: re.Match[str], schemas: Sequence[Schema]) -> Parsed:
    """JSON, but for bare keys, Python's constants and a token in place of the quote."""

    def as_json(piece: re.Match[str]) -> str:
        if piece["key"]:
            return f"{piece['joint']}{json.dumps(piece['key'].strip())}:"
        if piece["constant"]:
            return piece[0].lower().replace("none", "null")
        return piece[0] if piece["text"] is None else json.dumps(piece["text"])

    body, end = _up_to(_GEMMA_BODY, match.string, match.end())
    arguments = _JSON.decode(_GEMMA_PIECE.sub(as_json, body))
    return [_from_object({"name": match["name"], "arguments": arguments}, schemas)], end


_NAME = r"(?P<name>[\w.-]++)"
_LLAMA_CALL = r'(?=(?:\[\s*)?\{\s*"(?:name|type|parameters|arguments)")(?=.*"name")(?=.*"(?:parameters|arguments)")'

# Hermes JSON (Qwen2.5, Qwen3, SmolLM3) and XML (Qwen3.5, Qwen3-Coder) stand between the same tags.
TAGGED = Format(rf"<tool_call>\s*(?:<function={_NAME}>)?", _json_or_xml, "</tool_call>")
LLAMA = Format(rf"<\|python_tag\|>\s*(?=[\[{{])|\A\s*+{_LLAMA_CALL}", _json)
HARMONY = Format(
    rf"to=functions\.{_NAME}[^{{]{{0,80}}?<\|message\|>\s*",
    _named_json,
    r"<\|call\|>|<\|end\|>",
    thinking.HARMONY,
)
GEMMA = Format(rf"<\|tool_call>call:{_NAME}", _gemma, r"<tool_call\|>", thinking.GEMMA)
GLM = Format(rf"<tool_call>\s*{_NAME}?", _glm, "</tool_call>")
MISTRAL = Format(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]\s*", _named_json, thought=thinking.MISTRAL)
FORMATS = (TAGGED, LLAMA, HARMONY, GEMMA, GLM, MISTRAL)
