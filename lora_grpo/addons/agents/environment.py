"""One episode's environment, as the trainer sees it. The instance lives in the host.

If another call takes the host down, the instance is made again and given the same calls, and must answer the same.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from lora_grpo.addons.agents import instance
from lora_grpo.addons.agents.instance import Kind, Step
from lora_grpo.addons.agents.tools import Result
from lora_grpo.workers.faults import Fault
from lora_grpo.workers.process import Process
from lora_grpo.workers.workers import Failed, Workers

_keys = itertools.count()
_reseeding = asyncio.Lock()  # the host has one set of global generators


class Environment:
    def __init__(self, kind: Kind, workers: Workers, where: str, row: dict[str, Any], seed: int) -> None:
        self.kind, self.key = kind, next(_keys)
        self._workers, self._where, self._task = workers, where, (kind.thing, row, seed)
        self._history: list[tuple[str, Callable[..., Any], tuple[Any, ...], Any]] = []  # calls, with their results

    async def reset(self) -> str:
        return await self._call("reset", instance.reset, *self._task)

    async def seeded_reset(self) -> tuple[str, bool]:
        return await self._call("reset", instance.seeded_reset, *self._task)

    async def step(self, text: str) -> Step:
        return await self._call("step", instance.step, text)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Result:
        return await self._call(name, instance.call_tool, name, arguments)

    async def get_reward(self) -> float:
        return await self._call("get_reward", instance.get_reward)

    async def close(self, workers: Workers) -> None:
        try:
            if workers.holds(self):
                await workers.call(self._named("close"), self._where, instance.close, self.key, needs=[self])
        finally:
            workers.forget(self)

    async def rebuild(self, process: Process) -> None:
        for method, function, args, result in self._history:
            what = self._named(method)
            try:
                async with _reseeding if function is instance.seeded_reset else nullcontext():
                    again = await self._workers.run(process, what, self._where, function, self.key, *args)
            except Failed as failure:
                fault = replace(failure.fault, kind="restart")  # or a timeout would pass for the tool's own
                raise Failed(fault, f"after a restart, {what}", self._where) from None
            if again != result:
                raise Failed(Fault("answered differently"), f"after a restart, {what}", self._where)

    async def _call(self, method: str, function: Callable[..., Any], *args: Any) -> Any:
        result = await self._workers.call(self._named(method), self._where, function, self.key, *args, needs=[self])
        self._history.append((method, function, args, result))
        return result

    def _named(self, method: str) -> str:
        return f"environment {self.kind.name}.{method}"
