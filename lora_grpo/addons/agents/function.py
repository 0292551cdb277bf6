"""The host's side of an agent: the user's function, its arguments and its result.

Episodes share this process, and a request's key says which of them it is trained in. An agent that keeps its key in
a global, or in `os.environ`, would send another episode's. So what each episode writes to a socket is watched for one.
"""

import functools
import inspect
import os
import re
import socket
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from lora_grpo.addons.agents import tools
from lora_grpo.workers.conventions import Scores, as_scores, is_number
from lora_grpo.workers.faults import Refusal
from lora_grpo.workers.host import result_of
from lora_grpo.workers.user_files import things

KEY_PREFIX = "sk-episode-"  # in OpenAI's shape, which is kept out of tracebacks
_OFFERED = ("row", "messages", "base_url", "api_key", "seed")
_SENT_KEY = re.compile(rb"Bearer (%s[0-9a-f]+)\r" % KEY_PREFIX.encode())
_HEADERS_BYTES = 8192
_OWN_CLIENT = (
    "episodes run side by side in one process, so their calls would be trained under each other's rewards. Make the "
    "client inside the function, from its `api_key`, and give a program its key with `env=`"
)
_sent: ContextVar[set[str]] = ContextVar("sent")  # the keys that the episode of this thread or task has sent


def parameters(thing: int) -> list[str]:
    """Those of our arguments that it takes."""
    signature = inspect.signature(things[thing])
    takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
    names = [name for name in _OFFERED if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError:
        raise Refusal(f"takes {signature}", f"but an agent is given only {', '.join(_OFFERED)}, by name") from None
    return names


def play(thing: int, arguments: dict[str, Any]) -> str | Scores | None:
    """One episode: its final answer, its reward, or neither."""
    _watch_sockets()
    token = _sent.set(sent := set[str]())
    try:
        result = result_of(things[thing], **arguments)
    finally:  # a wrong key is also why it may have raised
        _sent.reset(token)
        _check_keys(sent, arguments.get("api_key"))
    if result is None:
        return None
    if isinstance(result, str):
        return tools.as_text(result)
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
    def watched(send: Callable[..., Any]) -> Callable[..., Any]:
        def noting(connection: socket.socket, data: Any, *more: Any) -> Any:
            if key := _SENT_KEY.search(bytes(memoryview(data)[:_HEADERS_BYTES])):
                _sent.get(set()).add(key[1].decode())
            return send(connection, data, *more)

        return noting

    for name in ("send", "sendall"):
        setattr(socket.socket, name, watched(getattr(socket.socket, name)))
