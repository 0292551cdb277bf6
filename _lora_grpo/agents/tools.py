"""Python functions as tools: their schemas, and their results as text."""

import asyncio
import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

from transformers.utils import get_json_schema

from _lora_grpo.agents.calls import Call, Schema
from _lora_grpo.scoring.usercode import Raised, TimedOut, Workers
from errors import RunError, first_line

Tool = Callable[..., Any]


def schema(tool: Tool, flag: str) -> Schema:
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers raises kinds of its own, and a type hint may name what is not there
        raise RunError(
            f"{flag}: {first_line(error).rstrip('.!')}. A tool needs a type hint for each argument, and a docstring "
            "that describes each under `Args:`."
        ) from error


async def run(call: Call, tools: Mapping[str, Tool], workers: Workers, where: str) -> tuple[str, bool]:
    """What the model is told, and whether that is an error."""
    if call.error:
        return _error(call.error), True
    if call.name not in tools:
        return _error(f"there is no tool {call.name}; the tools are {', '.join(tools)}"), True
    arguments = copy.deepcopy(call.arguments)  # the episode's messages keep them
    try:
        result = await asyncio.wrap_future(workers.submit(call.name, where, tools[call.name], **arguments))
    except Raised as failure:  # its own message names the user's files, which are not for the model
        return _error(f"{type(failure.__cause__).__name__}: {failure.__cause__}"), True
    except TimedOut:
        return _error("the call took too long"), True
    return as_text(result, f"tool {call.name}", where), False


def as_text(value: Any, what: str, where: str) -> str:
    """A result or an observation, as the model reads it."""
    if isinstance(value, list) and value and all(_is_part(item) for item in value):
        if any(part["type"] != "text" for part in value):
            raise RunError(f"{what} returned an image on {where}, but only a row's own prompt may hold images")
        value = "".join(part["text"] for part in value)
    if isinstance(value, dict | list):
        try:
            value = json.dumps(value, ensure_ascii=False, default=str)
        except (TypeError, ValueError):  # keys that JSON lacks
            value = str(value)
    return str(value).encode(errors="replace").decode()  # no tokenizer takes a lone surrogate


def _is_part(item: Any) -> bool:
    """Whether it is a piece of a message's content, as TRL's tools may return."""
    return isinstance(item, dict) and item.get("type") in ("text", "image") and item.keys() == {"type", item["type"]}


def _error(message: str) -> str:
    return as_text({"error": message}, "", "")
