"""The host's side of an agent: the user's function, its arguments and its result."""

import inspect
from collections.abc import Mapping
from typing import Any

from lora_grpo.agents import tools
from lora_grpo.grading.conventions import Scores, as_scores, is_number
from lora_grpo.user.faults import Refusal
from lora_grpo.user.files import things
from lora_grpo.user.host import result_of

_OFFERED = ("row", "messages", "base_url", "api_key", "seed")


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
    result = result_of(things[thing], **arguments)
    if result is None:
        return None
    if isinstance(result, str):
        return tools.as_text(result)
    if isinstance(result, Mapping) or is_number(result):
        return as_scores(result, {})
    advice = "it must return its answer as text, its reward as a finite number or a dict with a score, or None"
    raise Refusal(f"returned {result!r:.100}", advice)
