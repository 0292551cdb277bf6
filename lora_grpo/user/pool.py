"""Hosts that come back after they were ended, and several of them for calls that each need a main thread."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from lora_grpo.errors import RunError
from lora_grpo.user.faults import Fault
from lora_grpo.user.process import Process

_MOST_HOSTS = 4  # each holds its own copy of sympy, or of the user's files

Load = tuple[str, Callable[..., None], tuple[Any, ...]]  # its name in an error, a function, and its arguments


class Host:
    """A process that has made every call in `loads`, which may grow. When it ends, the next takes its place."""

    def __init__(self, loads: list[Load]) -> None:
        self.process: Process | None = None
        self._loads, self._loaded = loads, 0
        self._starting, self._alone = asyncio.Lock(), asyncio.Lock()

    async def live_process(self) -> Process:
        async with self._starting:
            if not (self.process and self.process.is_alive):
                self.process, self._loaded = Process(), 0
                await self.process.connect()
            for what, function, args in self._loads[self._loaded :]:
                await ask(self.process, what, function, args)
                self._loaded += 1
            return self.process

    @asynccontextmanager
    async def turn(self, is_suspect: bool) -> AsyncIterator[None]:
        """Suspects go first, one at a time, so that the next crash has one cause."""
        async with self._alone:
            if is_suspect:
                yield
                return
        yield


class Pool:
    def __init__(self, loads: list[Load]) -> None:
        self.hosts = [Host(loads) for _ in range(min(_MOST_HOSTS, os.cpu_count() or 1))]
        self._free: asyncio.LifoQueue[Host] = asyncio.LifoQueue()  # so that no more start than are needed at once
        for host in reversed(self.hosts):
            self._free.put_nowait(host)

    @asynccontextmanager
    async def free_host(self) -> AsyncIterator[Host]:
        host = await self._free.get()
        try:
            yield host
        finally:
            self._free.put_nowait(host)

    async def close(self) -> None:
        await asyncio.gather(*(host.process.close() for host in self.hosts if host.process))


async def ask(process: Process, what: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """A call that no run can do without, and that has no time limit."""
    outcome = await process.run(function, args, math.inf, on_main=True)
    if isinstance(outcome, Fault):
        raise RunError(outcome.message(what, ""))
    return outcome
