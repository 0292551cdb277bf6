"""The host's side of tools, environments and agents: how the user's code is called, and what its results mean.

These functions are sent to the host by name, so this file imports nothing slow. Each is given a `handle`, under which
the host has loaded the user's function or class, or the `key` of an instance. What they return is plain data, since
the trainer cannot import the user's classes. They raise `Refusal` at a result that is of no use.
"""

import functools
import inspect
import io
import json
import os
import pickle
import random
import re
import socket
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lora_grpo.workers.conventions import Scores, as_scores, is_number
from lora_grpo.workers.faults import Fault, Refusal, words
from lora_grpo.workers.host import result_of
from lora_grpo.workers.user_files import instances, loaded

# Tools: plain functions, whose results become text.

Tool = Callable[..., Any]


@dataclass
class ToolResult:
    text: str  # what the model is told
    is_error: bool = False
    as_list: list[Any] | None = field(default=None, compare=False)  # TRL's rewards get a list as it is
    fault: Fault | None = field(default=None, compare=False)


def tool_error(message: str, fault: Fault | None = None) -> ToolResult:
    return ToolResult(as_text({"error": message}), is_error=True, fault=fault)


def call_tool(handle: int, arguments: dict[str, Any]) -> ToolResult:
    return _result(loaded[handle], arguments)


def _result(tool: Tool, arguments: dict[str, Any]) -> ToolResult:
    """An exception is a result too, since the model can learn from it."""
    try:
        value = result_of(tool, **arguments)
        as_list = json.loads(json.dumps(_plain(value))) if type(value) is list else None
        return ToolResult(as_text(value), as_list=as_list)
    except Refusal:
        raise
    except (Exception, SystemExit) as raised:  # the fault names the user's files, which are not for the model
        return tool_error(words(raised), Fault.of(raised))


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
    """What `get_json_schema` reads of a function, or of the one with this handle."""
    tool = loaded[tool] if isinstance(tool, int) else tool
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
    """The one function here that runs in the trainer."""
    from transformers.utils import get_json_schema

    def stand_in() -> None:
        pass

    for name, value in pickle.loads(outlined).items():
        setattr(stand_in, name, value)
    return get_json_schema(stand_in)


# Environments, in Gymnasium's text shape (it has `step`) or TRL's (its public methods are tools).


@dataclass
class EnvironmentSpec:
    """What the user's class offers."""

    handle: int
    name: str
    steps: bool  # Gymnasium's shape; otherwise TRL's
    has_reward: bool
    tools: dict[str, bytes]  # their outlines


@dataclass
class StepResult:
    observation: str | None  # None if the episode is over
    reward: float
    numbers: dict[str, float] = field(compare=False)  # of its `info`, which may hold a time


def describe_environment(handle: int, name: str) -> EnvironmentSpec:
    """The handle is that of a class, or of a function that makes an instance."""
    make = loaded[handle]
    if not _can_take(make):
        raise Refusal("needs arguments", "it is called with none, so give them defaults, or wrap it in a function")
    sample: Any = make if inspect.isclass(make) else make()
    if not _has(sample, "reset"):
        raise Refusal("is no environment", "it must be a class with a method reset, or a function that makes one")
    cls = sample if sample is make else type(sample)
    steps, closes = _has(sample, "step"), _closes(cls)
    ours = {"reset", "get_reward", "close"} if closes else {"reset", "get_reward"}
    methods = [] if steps else inspect.getmembers(cls, inspect.isfunction)
    outlines = {key: outline(one) for key, one in methods if not key.startswith("_") and key not in ours}
    spec = EnvironmentSpec(handle, name, steps, steps or _has(sample, "get_reward"), outlines)
    if closes and sample is not make:
        with suppress(Exception):  # it may expect a reset first
            result_of(sample.close)
    return spec


def reset(key: int, handle: int, row: dict[str, Any], seed: int) -> str:
    """Make an instance, and give its first observation, which may be empty."""
    with suppress(Exception):
        close(key)  # one that must begin again, after a call was interrupted
    instance = instances[key] = loaded[handle]()
    parameters = inspect.signature(instance.reset).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    arguments = {name: value for name, value in {"seed": seed, "row": row}.items() if name in parameters}
    if not _has(instance, "step"):
        arguments |= {name: value for name, value in row.items() if takes_any or name in parameters}
    elif takes_any:
        arguments["seed"] = seed
    result = result_of(instance.reset, **arguments)
    return _observed(*result) if isinstance(result, tuple) and len(result) == 2 else _observed(result, {})


def seeded_reset(key: int, handle: int, row: dict[str, Any], seed: int) -> tuple[str, bool]:
    """`reset` with the global generators seeded. Also gives whether it drew from them."""
    import numpy as np

    def generators() -> tuple[Any, ...]:
        _, state, *position = np.random.get_state()
        return random.getstate(), np.asarray(state).tobytes(), position

    random.seed(seed)
    np.random.seed(seed)
    seeded = generators()
    return reset(key, handle, row, seed), generators() != seeded


def step(key: int, text: str) -> StepResult:
    result = result_of(instances[key].step, text)
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise Refusal(f"returned {result!r:.200}", "it must return (observation, reward, terminated, truncated, info)")
    observation, reward, terminated, truncated, info = result
    entries = info.items() if isinstance(info, Mapping) else ()
    numbers = {"success" if key == "is_success" else str(key): float(one) for key, one in entries if is_number(one)}
    return StepResult(None if terminated or truncated else _observed(observation, info), _number(reward), numbers)


def call_method(key: int, name: str, arguments: dict[str, Any]) -> ToolResult:
    return _result(getattr(instances[key], name), arguments)


def get_reward(key: int) -> float:
    reward = result_of(instances[key].get_reward)
    return 0.0 if reward is None else _number(reward)


def close(key: int) -> None:
    instance = instances.pop(key, None)
    if _closes(type(instance)):
        result_of(instance.close)


def _observed(observation: Any, info: Any) -> str:
    """GEM's games keep their board in `info`."""
    info = info if isinstance(info, Mapping) else {}
    parts = [info.get("prefix"), observation, info.get("suffix")]
    texts = [as_text(part) for part in parts if part is not None]
    return "\n".join(text for text in texts if text)


def _number(reward: Any) -> float:
    if not is_number(reward):
        raise Refusal(f"gave the reward {reward!r:.200}", "it must be a finite number")
    return float(reward)


def _closes(cls: Any) -> bool:
    return _has(cls, "close") and _can_take(cls.close, "self")  # with arguments, it is a tool


def _has(owner: Any, method: str) -> bool:
    return callable(getattr(owner, method, None))


def _can_take(function: Tool, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


# Agents. Episodes share this process, and a request's key says which of them it is trained in. An agent that keeps its
# key in a global, or in `os.environ`, would send another episode's. So what each writes to a socket is watched for one.

KEY_PREFIX = "sk-episode-"  # in OpenAI's shape, which is kept out of tracebacks
_OFFERED = ("row", "messages", "base_url", "api_key", "seed")
_SENT_KEY = re.compile(rb"Bearer (%s[0-9a-f]+)\r" % KEY_PREFIX.encode())
_HEADERS_BYTES = 8192
_OWN_CLIENT = (
    "episodes run side by side in one process, so their calls would be trained under each other's rewards. Make the "
    "client inside the function, from its `api_key`, and give a program its key with `env=`"
)
_sent: ContextVar[set[str]] = ContextVar("sent")  # the keys that the episode of this thread or task has sent


def agent_parameters(handle: int) -> list[str]:
    """Those of our arguments that it takes."""
    signature = inspect.signature(loaded[handle])
    takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
    names = [name for name in _OFFERED if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError:
        raise Refusal(f"takes {signature}", f"but an agent is given only {', '.join(_OFFERED)}, by name") from None
    return names


def play_agent(handle: int, arguments: dict[str, Any]) -> str | Scores | None:
    """One episode: its final answer, its reward, or neither."""
    _watch_sockets()
    token = _sent.set(sent := set[str]())
    try:
        result = result_of(loaded[handle], **arguments)
    finally:  # a wrong key is also why it may have raised
        _sent.reset(token)
        _check_keys(sent, arguments.get("api_key"))
    if result is None:
        return None
    if isinstance(result, str):
        return as_text(result)
    if isinstance(result, Mapping) or is_number(result):
        return as_scores(result, {})
    advice = "it must return its answer as text, its reward as a finite number or a dict with a score, or None"
    raise Refusal(f"returned {result!r:.100}", advice)


def _check_keys(sent: set[str], own: str | None) -> None:
    if sent - {own}:
        raise Refusal("sent the api_key of another episode", _OWN_CLIENT, ends_run=True)
    if not sent and own in os.environ.values():  # a program or a thread has made its calls, with whichever key it found
        raise Refusal("put its api_key into os.environ", _OWN_CLIENT, ends_run=True)


@functools.cache
def _watch_sockets() -> None:
    """This changes the host alone, which ends with the run."""

    def watched(send: Callable[..., Any]) -> Callable[..., Any]:
        def noting(connection: socket.socket, data: Any, *more: Any) -> Any:
            if key := _SENT_KEY.search(bytes(memoryview(data)[:_HEADERS_BYTES])):
                _sent.get(set()).add(key[1].decode())
            return send(connection, data, *more)

        return noting

    for name in ("send", "sendall"):
        setattr(socket.socket, name, watched(getattr(socket.socket, name)))
