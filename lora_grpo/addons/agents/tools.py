"""Python functions as tools: their schemas, and their results as text. All but `schema` runs in the host."""

import inspect
import io
import json
import pickle
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lora_grpo.workers import user_files
from lora_grpo.workers.faults import Fault, Refusal, words
from lora_grpo.workers.host import result_of

Tool = Callable[..., Any]


@dataclass
class Result:
    text: str  # what the model is told
    is_error: bool = False
    as_list: list[Any] | None = field(default=None, compare=False)  # TRL's rewards get a list as it is
    fault: Fault | None = field(default=None, compare=False)


def error(message: str, fault: Fault | None = None) -> Result:
    return Result(as_text({"error": message}), is_error=True, fault=fault)


def call(thing: int, arguments: dict[str, Any]) -> Result:
    return result(user_files.things[thing], arguments)


def result(tool: Tool, arguments: dict[str, Any]) -> Result:
    try:
        value = result_of(tool, **arguments)
        return Result(as_text(value), as_list=json.loads(json.dumps(_plain(value))) if type(value) is list else None)
    except Refusal:
        raise
    except (Exception, SystemExit) as raised:  # the fault names the user's files, which are not for the model
        return error(words(raised), Fault.of(raised))


def as_text(value: Any) -> str:
    """A result or an observation, as the model reads it."""
    plain = _plain(value)
    if isinstance(plain, list) and plain and all(_is_part(item, "text") for item in plain):
        text = "".join(part["text"] for part in plain)
    elif isinstance(plain, dict | list):
        text = json.dumps(plain, ensure_ascii=False)
    else:
        text = str(plain if isinstance(plain, tuple) else value)
    return text.encode(errors="replace").decode()  # no tokenizer takes a lone surrogate


def _plain(value: Any) -> Any:
    """With nothing in it but what JSON has, and tuples."""
    if hasattr(value, "getbands") or _is_part(value, "image"):  # PIL's
        raise Refusal("returned an image", "only a row's own prompt may hold images", ends_run=True)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and tensors
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key) if not isinstance(key, tuple) else str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_plain(one) for one in value]
    if isinstance(value, tuple):
        return tuple(_plain(one) for one in value)
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _is_part(item: Any, kind: str) -> bool:
    """Whether it is a piece of a message's content, as TRL's tools may return."""
    return isinstance(item, dict) and item.keys() == {"type", kind} and item["type"] == kind


# transformers writes the schemas, and imports torch to do so. So the trainer does that, from a tool's outline.


class _OutlinePickler(pickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        """The trainer cannot import the user's classes. In a schema, each is just an object."""
        if getattr(part, "__module__", "builtins").partition(".")[0] in sys.stdlib_module_names:
            return NotImplemented
        return type, (getattr(part, "__name__", "object"), (), {})


def outline(tool: Tool | int) -> bytes:
    """What `get_json_schema` reads of a function, or of the thing at this place."""
    tool = user_files.things[tool] if isinstance(tool, int) else tool
    parameters = [
        one.replace(
            annotation=one.empty if one.annotation is one.empty else object,
            default=one.empty if one.default is one.empty else None,
        )
        for one in inspect.signature(tool).parameters.values()
    ]
    attributes = {
        "__name__": getattr(tool, "__name__", "operation"),
        "__doc__": inspect.getdoc(tool),
        "__annotations__": typing.get_type_hints(tool),
        "__signature__": inspect.Signature(parameters),
    }
    file = io.BytesIO()
    _OutlinePickler(file).dump(attributes)
    return file.getvalue()


def schema(outlined: bytes) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    def stand_in() -> None:
        pass

    for name, value in pickle.loads(outlined).items():
        setattr(stand_in, name, value)
    return get_json_schema(stand_in)
