"""An environment as the trainer sees it: a stand-in for an instance that lives in the host.

The host may be killed at any time, because some other call is stuck in it. So the stand-in keeps its calls and their
results. In the next host the instance is made again and given the same calls, and must answer the same.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from lora_grpo.addons.agents import hosted
from lora_grpo.addons.agents.hosted import EnvironmentSpec, StepResult, ToolResult
from lora_grpo.workers.faults import Fault
from lora_grpo.workers.process import Process
from lora_grpo.workers.workers import Failed, Workers

_TRIES = 3  # at a reset that shows whether resets draw from the global generators

_keys = itertools.count()
_reseeding = asyncio.Lock()  # the host has one set of global generators


class HostedEnvironment:
    """One episode's instance. Its methods raise `Failed`. To `Workers` it is something `Kept`."""

    def __init__(self, spec: EnvironmentSpec, workers: Workers, where: str, row: dict[str, Any], seed: int) -> None:
        self._spec, self.key = spec, next(_keys)
        self._workers, self._where, self._task = workers, where, (spec.handle, row, seed)
        self._history: list[tuple[str, Callable[..., Any], tuple[Any, ...], Any]] = []  # calls, with their results

    async def reset(self) -> str:
        return await self._call("reset", hosted.reset, *self._task)

    async def seeded_reset(self) -> tuple[str, bool]:
        return await self._call("reset", hosted.seeded_reset, *self._task)

    async def step(self, text: str) -> StepResult:
        return await self._call("step", hosted.step, text)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self._call(name, hosted.call_method, name, arguments)

    async def get_reward(self) -> float:
        return await self._call("get_reward", hosted.get_reward)

    async def close(self, workers: Workers) -> None:
        try:
            if workers.holds(self):
                await workers.call(self._named("close"), self._where, hosted.close, self.key, needs=[self])
        finally:
            workers.forget(self)

    async def rebuild(self, process: Process) -> None:
        """Replay every call so far on a new instance."""
        for method, function, args, result in self._history:
            what = self._named(method)
            try:
                async with _reseeding if function is hosted.seeded_reset else nullcontext():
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
        return f"environment {self._spec.name}.{method}"


class Resets:
    """Starts a batch's environments so that the episodes of a group face the same task.

    Many environments draw their task from Python's or NumPy's global generator: TRL's have no seed, and GEM's seed
    those. Such resets go one at a time, each from its group's seed. Others go side by side.
    """

    def __init__(self) -> None:
        self._draws_globally = False
        self._generators_in_use = asyncio.Lock()

    async def start_all(self, environments: Sequence[HostedEnvironment]) -> list[str | Failed]:
        """The first observation of each, or why it has none."""
        starts: list[str | Failed] = []
        async with self._generators_in_use:
            for environment in environments:
                try:
                    observation, drew = await environment.seeded_reset()
                    self._draws_globally |= drew
                    starts.append(observation)
                except Failed as failure:
                    starts.append(failure)
                if not self._draws_globally and (isinstance(starts[-1], str) or len(starts) == _TRIES):
                    break
        rest = [environment.reset() for environment in environments[len(starts) :]]
        for start in await asyncio.gather(*rest, return_exceptions=True):  # all end, so that all can be closed
            if not isinstance(start, str | Failed):
                raise start
            starts.append(start)
        return starts

    async def wait_for_generators(self) -> None:
        """Episodes that are under way might draw from them too, and shift a reset's numbers."""
        if self._draws_globally:
            async with self._generators_in_use:
                pass
