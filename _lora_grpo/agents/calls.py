"""The tool calls in one turn of the policy, read in the model's own format."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import parse_response

from errors import first_line

Message = dict[str, Any]
Schema = dict[str, Any]

_MOST_DEPTH = 50  # a model that repeats `[` must not overflow the stack of whatever copies or saves its call


@dataclass
class Call:
    name: str = "unknown"
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str = ""  # why it does not parse


@dataclass
class Turn:
    content: str  # without the calls that parse
    calls: list[Call] = field(default_factory=list)

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        functions = [{"name": call.name, "arguments": call.arguments} for call in self.calls if not call.error]
        if functions:
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message


@dataclass(frozen=True)
class Format:
    """One family's way to write a call, for tokenizers that do not describe theirs."""

    call: str  # a pattern with the group `body`, and `name` if that stands outside the body
    parse: Callable[[re.Match[str], Sequence[Schema]], Call]
    thought: tuple[str, str] = ("<think>", "</think>")

    def read(self, text: str, before: str, schemas: Sequence[Schema]) -> Turn:
        """`before` is the chat up to the turn, in which the template may have opened a thought."""
        opens, closes = self.thought
        start = 0
        if before.rstrip().endswith(opens):
            start = text.find(closes) if closes in text else len(text)
        thought = rf"{re.escape(opens)}.*?(?:{re.escape(closes)}|\Z)"
        calls, kept, kept_from = [], [], 0
        for match in re.compile(f"{thought}|{self.call}", re.DOTALL).finditer(text, start):
            if match["body"] is None:
                continue
            try:
                calls.append(self.parse(match, schemas))
            except (ValueError, RecursionError) as error:
                calls.append(_broken(error))
            else:
                kept.append(text[kept_from : match.start()])
                kept_from = match.end()
        content = "".join(kept) + text[kept_from:]
        return Turn(content.strip() if kept else content, calls)


def read_described(template: dict[str, Any], text: str, before: str, schemas: Sequence[Schema]) -> Turn:
    """By a tokenizer's `response_template`. `text` ends with its stop token. One broken call spoils the turn's all."""
    try:
        message = parse_response(text, template, prefix=before, tools=list(schemas))
        calls = [_from_object(call.get("function", call)) for call in message.get("tool_calls", [])]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return Turn(text, [_broken(error)])
    return Turn(message.get("content", ""), calls)


def _broken(error: Exception) -> Call:
    return Call(error=f"the call does not parse: {first_line(error)}")


def _from_object(call: Any) -> Call:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("it must be an object with a name and arguments")
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):  # as in OpenAI's API
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    if _depth(arguments) > _MOST_DEPTH:
        raise ValueError(f"its arguments nest more than {_MOST_DEPTH} deep")
    return Call(call["name"], arguments)


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _json(match: re.Match[str], schemas: Sequence[Schema]) -> Call:
    return _from_object(json.loads(match["body"], strict=False))  # models write real newlines in strings


def _json_or_xml(match: re.Match[str], schemas: Sequence[Schema]) -> Call:
    body = match["body"].strip()
    if not body.startswith("<function="):
        return _json(match, schemas)
    function = re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", body, re.DOTALL)
    if not function:
        raise ValueError("it must end with </function>")
    name, inside = function.groups()
    parameter = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
    if parameter.sub("", inside).strip():
        raise ValueError("each argument must stand between <parameter=NAME> and </parameter>")
    return _from_texts(name, parameter.findall(inside), schemas)


def _glm(match: re.Match[str], schemas: Sequence[Schema]) -> Call:
    argument = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
    name = argument.sub("", match["body"]).strip()
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError("it must be a name, then <arg_key> and <arg_value> for each argument")
    return _from_texts(name, argument.findall(match["body"]), schemas)


def _from_texts(name: str, arguments: list[tuple[str, str]], schemas: Sequence[Schema]) -> Call:
    declared = {}
    for schema in schemas:
        if schema["function"]["name"] == name:
            declared = schema["function"]["parameters"]["properties"]
    typed = {key: _typed(value, declared.get(key, {})) for key, value in arguments}
    return _from_object({"name": name, "arguments": typed})


def _typed(value: str, declared: Schema) -> Any:
    """XML has only text, so the tool's schema says whether `7` is a number."""
    if declared.get("nullable") and value in ("None", "null"):
        return None
    if "string" in declared.get("type", "string"):
        return value
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false"}.get(value, value))
    return value


def _named_json(match: re.Match[str], schemas: Sequence[Schema]) -> Call:
    return _from_object({"name": match["name"], "arguments": json.loads(match["body"], strict=False)})


def _gemma(match: re.Match[str], schemas: Sequence[Schema]) -> Call:
    """JSON, but for bare keys and a token in place of the quote."""
    pieces = match["body"].split('<|"|>')
    pieces[0::2] = [re.sub(r"([{,]\s*)([\w-]+)\s*:", r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[1::2] = [json.dumps(piece) for piece in pieces[1::2]]
    return _from_object({"name": match["name"], "arguments": json.loads("".join(pieces))})


# Hermes JSON (Qwen2.5, Qwen3, SmolLM3) and XML (Qwen3.5, Qwen3-Coder) stand between the same tags.
TAGGED = Format(r"<tool_call>(?P<body>.*?)(?:</tool_call>|\Z)", _json_or_xml)
LLAMA = Format(r'\A\s*(?:<\|python_tag\|>)?\s*(?P<body>\{\s*"(?:name|type)".*"parameters".*)', _json)
HARMONY = Format(
    r"to=functions\.(?P<name>[\w.-]+)[^{]{0,80}?<\|message\|>(?P<body>.*?)(?:<\|call\|>|<\|end\|>|\Z)",
    _named_json,
    ("<|channel|>analysis<|message|>", "<|end|>"),
)
GEMMA = Format(
    r"<\|tool_call>call:(?P<name>[\w.-]+)(?P<body>.*?)(?:<tool_call\|>|\Z)",
    _gemma,
    ("<|channel>thought", "<channel|>"),
)
GLM = Format(TAGGED.call, _glm)
MISTRAL = Format(
    r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\](?P<body>.*?)(?=\[TOOL_CALLS\]|\Z)", _named_json, ("[THINK]", "[/THINK]")
)
FORMATS = (TAGGED, LLAMA, HARMONY, GEMMA, GLM, MISTRAL)
