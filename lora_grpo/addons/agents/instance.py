"""The host's side of an environment: the user's class, in Gymnasium's text shape or TRL's, and its instances."""

import inspect
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lora_grpo.addons.agents import tools
from lora_grpo.workers.conventions import is_number
from lora_grpo.workers.faults import Refusal
from lora_grpo.workers.host import result_of
from lora_grpo.workers.user_files import instances, things


@dataclass
class Kind:
    """What the class offers."""

    thing: int
    name: str
    steps: bool  # Gymnasium's shape; otherwise TRL's
    has_reward: bool
    tools: dict[str, bytes]  # their outlines


@dataclass
class Step:
    observation: str | None  # None if the episode is over
    reward: float
    numbers: dict[str, float] = field(compare=False)  # of its `info`, which may hold a time


def describe(thing: int, name: str) -> Kind:
    """`thing` is a class, or a function that makes an instance."""
    make = things[thing]
    if not _can_take(make):
        raise Refusal("needs arguments", "it is called with none, so give them defaults, or wrap it in a function")
    sample: Any = make if inspect.isclass(make) else make()
    if not _has(sample, "reset"):
        raise Refusal("is no environment", "it must be a class with a method reset, or a function that makes one")
    cls = sample if sample is make else type(sample)
    steps, closes = _has(sample, "step"), _closes(cls)
    ours = {"reset", "get_reward", "close"} if closes else {"reset", "get_reward"}
    methods = [] if steps else inspect.getmembers(cls, inspect.isfunction)
    outlines = {key: tools.outline(one) for key, one in methods if not key.startswith("_") and key not in ours}
    kind = Kind(thing, name, steps, steps or _has(sample, "get_reward"), outlines)
    if closes and sample is not make:
        with suppress(Exception):  # it may expect a reset first
            result_of(sample.close)
    return kind


def reset(key: int, thing: int, row: dict[str, Any], seed: int) -> str:
    """Make an instance, and give its first observation, which may be empty."""
    with suppress(Exception):
        close(key)  # one that must begin again, after half a call
    instance = instances[key] = things[thing]()
    parameters = inspect.signature(instance.reset).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    arguments = {name: value for name, value in {"seed": seed, "row": row}.items() if name in parameters}
    if not _has(instance, "step"):
        arguments |= {name: value for name, value in row.items() if takes_any or name in parameters}
    elif takes_any:
        arguments["seed"] = seed
    result = result_of(instance.reset, **arguments)
    return _observed(*result) if isinstance(result, tuple) and len(result) == 2 else _observed(result, {})


def seeded_reset(key: int, thing: int, row: dict[str, Any], seed: int) -> tuple[str, bool]:
    """`reset` with the global generators seeded. Also gives whether it drew from them."""
    import numpy as np

    def generators() -> tuple[Any, ...]:
        _, state, *position = np.random.get_state()
        return random.getstate(), np.asarray(state).tobytes(), position

    random.seed(seed)
    np.random.seed(seed)
    seeded = generators()
    return reset(key, thing, row, seed), generators() != seeded


def step(key: int, text: str) -> Step:
    result = result_of(instances[key].step, text)
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise Refusal(f"returned {result!r:.200}", "it must return (observation, reward, terminated, truncated, info)")
    observation, reward, terminated, truncated, info = result
    entries = info.items() if isinstance(info, Mapping) else ()
    numbers = {"success" if key == "is_success" else str(key): float(one) for key, one in entries if is_number(one)}
    return Step(None if terminated or truncated else _observed(observation, info), _number(reward), numbers)


def call_tool(key: int, name: str, arguments: dict[str, Any]) -> tools.Result:
    return tools.result(getattr(instances[key], name), arguments)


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
    texts = [tools.as_text(part) for part in parts if part is not None]
    return "\n".join(text for text in texts if text)


def _number(reward: Any) -> float:
    if not is_number(reward):
        raise Refusal(f"gave the reward {reward!r:.200}", "it must be a finite number")
    return float(reward)


def _closes(cls: Any) -> bool:
    return _has(cls, "close") and _can_take(cls.close, "self")  # with arguments, it is a tool


def _has(owner: Any, method: str) -> bool:
    return callable(getattr(owner, method, None))


def _can_take(function: tools.Tool, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True
