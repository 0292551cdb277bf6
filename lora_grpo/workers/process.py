"""A host as the trainer sees it: its calls, their clocks, and its end.

Many calls share one interpreter, so the hard part is whom to blame. The host sends a beat while its event loop is free.
When the beats cease, only the call whose thread uses the processor is charged for the time. An overdue call is first
told to stop; if it cannot, the process is killed, and its other calls raise `Interrupted` and are made again.

`Process` is one such process. A `RestartingHost` starts the next, and a `HostPool` has several for calls that each
need a main thread.
"""

import asyncio
import itertools
import math
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from lora_grpo import event_loop
from lora_grpo.errors import RunError
from lora_grpo.workers import host, user_files
from lora_grpo.workers.faults import Fault, user_line

_TICK_SECONDS = 0.25
_PATIENCE_SECONDS = 2  # for a host to answer, or to exit
_START = f"import sys; sys.path.insert(0, {str(user_files.OURS)!r}); from {host.__name__} import main; main()"
# A host that is stuck cannot notice that the trainer has gone. This can, and it ends the host's children too.
_GUARD = 'read line; rm -rf "$0"; kill -KILL 0'


class Interrupted(Exception):
    """The process ended under a call, which should be made again. A suspect may have been the cause."""

    def __init__(self, is_suspect: bool = False) -> None:
        self.is_suspect = is_suspect


Waiting = Callable[[], bool]  # whether a call waits for the trainer, which does not count against its time


def never() -> bool:
    return False


@dataclass(eq=False)
class _SentCall:
    seconds: float  # that it may take
    is_waiting: Waiting
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    thread: tuple[int, int] | None = None  # Python's number and the system's, once it has begun
    used: float = 0.0
    clock: float = field(default_factory=time.monotonic)  # up to when its time has been counted
    is_overdue: bool = False
    line: asyncio.Future[str] = field(default_factory=asyncio.Future)  # where it was, when it was told to stop


class Process:
    def __init__(self) -> None:
        self.is_alive = True
        self.kept: set[int] = set()  # the environments that live in it
        folder = tempfile.mkdtemp(prefix="lora-grpo-")
        self._stacks = Path(folder, "stacks")
        self._stacks.touch()
        self._calls: dict[int, _SentCall] = {}  # those that were given up too, until they end
        self._numbers = itertools.count(1)
        self._has_beaten = False
        self._stops = 0  # that the host has carried out
        # A process group of their own, since Ctrl-C would otherwise pass for a failed call.
        self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD, folder], stdin=subprocess.PIPE, process_group=0)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _START, str(theirs.fileno()), self._stacks, *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        event_loop.start(self._listen(reader))
        event_loop.start(self._keep_time())

    async def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        seconds: float,
        on_main: bool,
        is_waiting: Waiting = never,
    ) -> Any:
        """What `function(*args)` gives in the host, or a `Fault`: it raised, overran, or ended the process."""
        if not self.is_alive:
            raise Interrupted
        number, request = next(self._numbers), cloudpickle.dumps((function, args))
        self._writer.write(host.framed((number, "main" if on_main else "thread", request)))
        call = self._calls[number] = _SentCall(seconds, is_waiting)
        try:
            return await call.outcome
        finally:
            self.end_if_spent()

    def end_if_spent(self) -> None:
        """A call that could not be stopped may keep a core busy, so it goes as soon as nothing else is lost with it."""
        if self._calls and not self.kept and all(call.outcome.done() for call in self._calls.values()):
            self._end()

    async def close(self) -> None:
        """Let it exit by itself, which flushes the user's files, unless calls are under way."""
        if self.is_alive and not self._calls:
            self._writer.write_eof()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while self._child.poll() is None and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
        self._end()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(host.HEADER))
                number, news, value = pickle.loads(await reader.readexactly(size))
                call = self._calls.get(number)
                if news == "beat":
                    self._has_beaten = True
                elif call and news == "began":
                    call.thread, call.clock, call.used = value, time.monotonic(), 0.0
                elif call and news == "stopping":
                    call.line.set_result(value)
                    self._stops += 1
                elif call:
                    del self._calls[number]
                    if not call.is_overdue:
                        call.outcome.set_result(value)
                    elif not call.line.done():
                        call.line.set_result("")

    async def _keep_time(self) -> None:
        """At each tick, see whether the host lives and beats, and count the tick against its calls."""
        heard = time.monotonic()
        while self.is_alive:
            self._has_beaten = False
            await asyncio.sleep(_TICK_SECONDS)
            if self._child.poll() is not None:
                return self._crashed()
            is_silent = not self._has_beaten and any(not call.is_overdue for call in self._calls.values())
            if not is_silent:
                heard = time.monotonic()
            if time.monotonic() - heard > _PATIENCE_SECONDS and any(one.outcome.done() for one in self._calls.values()):
                return self._end()  # a call that was given up is holding the others up
            self._charge(await self._busiest() if is_silent else None)

    def _charge(self, holder: _SentCall | None) -> None:
        """While one call holds the interpreter, the others' clocks stand still. So do those of calls that queue."""
        begun = [call for call in self._calls.values() if call.thread and not call.is_overdue]
        charged = {holder} if holder else set(begun or self._calls.values())
        for number, call in self._calls.items():
            seconds, call.clock = time.monotonic() - call.clock, time.monotonic()
            if call not in charged or call.is_overdue or call.is_waiting():
                continue
            call.used += seconds
            if call.used < call.seconds:
                continue
            if not (self._has_beaten or holder or len(self._calls) == 1):  # any of them may hold the others up
                return self._end(suspects=True)
            call.is_overdue = True
            event_loop.start(self._give_up(number, call))

    async def _busiest(self) -> _SentCall | None:
        """The call whose thread uses the processor, if one does."""
        calls = {call.thread[1]: call for call in self._calls.values() if call.thread}
        with suppress(psutil.Error):
            before = self._processor_seconds()
            await asyncio.sleep(_TICK_SECONDS)
            used = {thread: seconds - before.get(thread, 0) for thread, seconds in self._processor_seconds().items()}
            busiest = max(used, key=used.__getitem__)
            if used[busiest] > _TICK_SECONDS / 10:
                return calls.get(busiest)
        return None

    def _processor_seconds(self) -> dict[int, float]:
        return {one.id: one.user_time + one.system_time for one in psutil.Process(self._child.pid).threads()}

    async def _give_up(self, number: int, call: _SentCall) -> None:
        """Stop an overdue call, or else kill the process. Either way its fault names the line that it was at."""
        self._writer.write(host.framed((number, "stop", None)))
        stops = None
        while stops != self._stops and not call.line.done():  # among many busy threads, each stop takes a while
            stops = self._stops
            await asyncio.wait([call.line], timeout=_PATIENCE_SECONDS)
        if call.line.done():
            line = call.line.result()
            await asyncio.sleep(_TICK_SECONDS)  # in which it may end
        else:
            line = await self._line_of_stuck(call.thread[0]) if call.thread else ""
            self._end()
        did = f"did not return within {call.seconds:g} s (--reward_timeout)"
        call.outcome.set_result(Fault(did, line, kind="timeout"))

    async def _line_of_stuck(self, thread: int) -> str:
        with suppress(OSError):  # it may have ended meanwhile
            self._child.send_signal(signal.SIGUSR2)
            await asyncio.sleep(_TICK_SECONDS)
            stack = self._stacks.read_text().rpartition(f"{thread:016x}")[2].partition("\n\n")[0]
            return user_line(re.findall(r'File "(.*)", line (\d+)', stack))
        return ""

    def _crashed(self) -> None:
        """A call that was alone is to blame. Several are all suspects."""
        begun = [call for call in self._calls.values() if call.thread] or list(self._calls.values())
        if len(begun) == 1 and not begun[0].is_overdue:
            fault = Fault(f"ended its process with status {self._child.returncode}", kind="crash")
            begun[0].outcome.set_result(fault)
        self._end(suspects=True)

    def _end(self, suspects: bool = False) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        self._child.kill()
        self._guard.communicate(b"\n")
        self._child.wait()
        self._writer.close()
        for call in self._calls.values():
            if not (call.is_overdue or call.outcome.done()):
                call.outcome.set_exception(Interrupted(suspects))
        self._calls.clear()


_MOST_HOSTS = 4  # each holds its own copy of sympy, or of the user's files

Load = tuple[str, Callable[..., None], tuple[Any, ...]]  # its name in an error, a function, and its arguments


class RestartingHost:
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


class HostPool:
    """Hosts with the same loads. Each starts when it is first needed."""

    def __init__(self, loads: list[Load]) -> None:
        self.hosts = [RestartingHost(loads) for _ in range(min(_MOST_HOSTS, os.cpu_count() or 1))]
        # Last in, first out, so that no more start than are needed at once.
        self._free: asyncio.LifoQueue[RestartingHost] = asyncio.LifoQueue()
        for one in reversed(self.hosts):
            self._free.put_nowait(one)

    @asynccontextmanager
    async def free_host(self) -> AsyncIterator[RestartingHost]:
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
