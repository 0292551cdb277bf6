"""A user's environment class, in Gymnasium's text shape or TRL's, behind one set of methods."""

import asyncio
import copy
import inspect
import math
from functools import partial
from typing import Any

from _lora_grpo.agents import tools
from _lora_grpo.agents.tools import Tool
from _lora_grpo.scoring import usercode
from _lora_grpo.scoring.usercode import Workers
from errors import RunError


class Kind:
    """What the class offers."""

    def __init__(self, spec: str) -> None:
        self.cls = cls = usercode.load(spec, "--environment")
        if not (inspect.isclass(cls) and callable(getattr(cls, "reset", None))):
            raise RunError(f"--environment {spec} must be a class with a method reset")
        self.name: str = cls.__name__
        self.steps = callable(getattr(cls, "step", None))  # Gymnasium's shape; otherwise TRL's
        self.has_reward = self.steps or callable(getattr(cls, "get_reward", None))
        close = getattr(cls, "close", None)
        self.closes = callable(close) and _can_take(close, "self")  # with arguments, it is a tool
        if not _can_take(cls):
            raise RunError(f"--environment {spec}: it is made with no arguments, so give them defaults, or subclass it")
        self.tools: dict[str, Tool] = {}
        if not self.steps:
            ours = {"reset", "get_reward", "close"} if self.closes else {"reset", "get_reward"}
            methods = inspect.getmembers(cls, inspect.isfunction)
            self.tools = {name: method for name, method in methods if not name.startswith("_") and name not in ours}

    def reset_arguments(self, row: dict[str, Any], seed: int) -> dict[str, Any]:
        """Those of the seed, the row and its columns that `reset` asks for."""
        parameters = inspect.signature(self.cls.reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        row = copy.deepcopy(row)  # episodes share nothing
        named = {name: value for name, value in {"seed": seed, "row": row}.items() if name in parameters}
        if self.steps:
            return named | {"seed": seed} if takes_any else named
        return named | {name: value for name, value in row.items() if takes_any or name in parameters}


class Environment:
    """One episode's instance. Whatever it raises is a `RunError` that names the row and the user's line."""

    def __init__(self, kind: Kind, workers: Workers, where: str) -> None:
        self._kind, self._workers, self._where = kind, workers, where
        self._steps_reward = 0.0
        self.instance: Any = None

    @property
    def tools(self) -> dict[str, Tool]:
        return {name: getattr(self.instance, name) for name in self._kind.tools}

    async def start(self, row: dict[str, Any], seed: int) -> str:
        """Make and reset it. The first observation may be empty."""
        await self._call("__init__", self._make)
        observation = await self._call("reset", partial(self.instance.reset, **self._kind.reset_arguments(row, seed)))
        if isinstance(observation, tuple) and len(observation) == 2:
            observation = observation[0]
        return "" if observation is None else tools.as_text(observation, self._named("reset"), self._where)

    async def step(self, text: str) -> str | None:
        """The next observation, or None if the episode is over."""
        result = await self._call("step", partial(self.instance.step, text))
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise RunError(
                f"{self._named('step')} returned {result!r:.200} on {self._where}; it must return "
                "(observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, _ = result
        self._steps_reward += self._number(reward, "step")
        if terminated or truncated:
            return None
        return "" if observation is None else tools.as_text(observation, self._named("step"), self._where)

    async def reward(self, is_over: bool) -> float:
        """What the episode has earned so far. `get_reward` is asked once, at the end."""
        if self._kind.steps or not is_over:
            return self._steps_reward
        reward = await self._call("get_reward", self.instance.get_reward)
        return 0.0 if reward is None else self._number(reward, "get_reward")

    async def close(self, workers: Workers) -> None:
        instance, self.instance = self.instance, None
        if instance is not None and self._kind.closes:
            await asyncio.wrap_future(workers.submit(self._named("close"), self._where, instance.close))

    def _make(self) -> None:
        self.instance = self._kind.cls()

    async def _call(self, method: str, function: Tool) -> Any:
        return await asyncio.wrap_future(self._workers.submit(self._named(method), self._where, function))

    def _named(self, method: str) -> str:
        return f"environment {self._kind.name}.{method}"

    def _number(self, reward: Any, method: str) -> float:
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise RunError(
                f"{self._named(method)} gave the reward {reward!r:.200} on {self._where}; it must be a finite number"
            )
        return float(reward)


def _can_take(function: Tool, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True
