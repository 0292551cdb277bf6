"""Load the user's code and call it, so that no call can hang a run, end it in silence, or take another down."""

import asyncio
import io
import marshal
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import cloudpickle

from lora_grpo import loop
from lora_grpo.errors import RunError
from lora_grpo.user import files
from lora_grpo.user.faults import Fault, words
from lora_grpo.user.host import NeedsMainThread
from lora_grpo.user.process import Interrupted, Process, Unreturned

Code = str | Callable[..., Any]  # FILE.py:NAME, or the function or class itself


class Failed(Exception):
    """A call gave nothing of use. That costs its reply, and not the run."""

    def __init__(self, fault: Fault, what: str, where: str) -> None:
        super().__init__(fault.message(what, where))
        self.fault, self.traceback = fault, fault.traceback


class Unfinished(Failed):
    """It overran --reward_timeout, or crashed its process."""


class Kept(Protocol):
    """Something that lives in the host from call to call."""

    key: int

    async def rebuild(self, process: Process) -> None:
        """Make it again in a process that lacks it, with `Workers.run`."""


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        """cloudpickle drops the name of a function's file, which a traceback needs."""
        if isinstance(part, CodeType):
            return marshal.loads, (marshal.dumps(part),)
        return super().reducer_override(part)


class _Host:
    """What has been loaded, and a process that holds it. A rank has one, so that a file's globals exist once."""

    def __init__(self) -> None:
        self.users: set[Workers] = set()
        self.process: Process | None = None
        self.needs_main_thread: set[str] = set()
        self.alone = asyncio.Lock()  # held by a suspect
        self._loads: list[tuple[str, Callable[..., None], tuple[Any, ...]]] = []
        self._starting = asyncio.Lock()
        self._pickles = io.BytesIO()
        self._pickler = _Pickler(self._pickles)

    async def live_process(self) -> Process:
        async with self._starting:
            if not self.users:
                raise RunError("the run is ending")
            if not (self.process and self.process.is_alive):
                self.process = Process()
                await self.process.connect()
                for load in self._loads:
                    await self._load_in(self.process, *load)
            return self.process

    async def load(self, what: str, function: Callable[..., None], *args: Any) -> int:
        await self._load_in(await self.live_process(), what, function, args)
        self._loads.append((what, function, args))
        return len(self._loads) - 1

    async def close(self) -> None:
        if self.process:
            await self.process.close()

    def pickled(self, thing: Any) -> bytes:
        start = self._pickles.tell()
        self._pickler.dump(thing)
        return self._pickles.getvalue()[start:]

    async def _load_in(self, process: Process, what: str, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        try:
            outcome = await process.run(function, args, math.inf, on_main=True)
        except (Unreturned, Interrupted) as error:
            raise RunError(f"{what} ended its process") from error
        if isinstance(outcome, Fault):
            raise RunError(outcome.message(what, ""))


class Workers:
    """At most `count` calls at once, each for at most `timeout` seconds. Time spent waiting does not count."""

    _shared: _Host | None = None

    def __init__(self, count: int, timeout: float) -> None:
        self._slots, self._timeout = asyncio.Semaphore(count), timeout
        self._is_stopped = False

    @cached_property
    def _host(self) -> _Host:
        Workers._shared = Workers._shared or _Host()
        Workers._shared.users.add(self)
        return Workers._shared

    def load(self, code: Code, flag: str) -> int:
        """Load a function or a class, and give its place in the host's `files.things`."""
        if isinstance(code, str):
            path, _, name = code.rpartition(":")
            if not path.endswith(".py"):
                raise RunError(f"{flag} {code}: write FILE.py:NAME")
            file, script = Path(path).expanduser().resolve(), sys.modules["__main__"]
            if not file.is_file():
                raise RunError(f"{flag}: there is no file {path}")
            if file != Path(getattr(script, "__file__", "")).resolve():  # running it again would start a second run
                return loop.run(self._host.load(f"{flag}: {path}", files.load_named, file, name))
            code = getattr(script, name, code)
        if not callable(code):
            raise RunError(f"{flag}: {code!r} is not a function or a class")
        try:
            data = self._host.pickled(code)
        except Exception as error:
            raise RunError(
                f"{flag}: {name_of(code)} cannot be sent to the process that runs it ({words(error)}). Make that "
                "object inside it, or move it to a file of its own."
            ) from error
        return loop.run(self._host.load(f"{flag}: loading {name_of(code)}", files.load_pickled, data))

    def ask(self, flag: str, function: Callable[..., Any], *args: Any) -> Any:
        """Have the host look at what was loaded."""

        async def asked() -> Any:
            return await (await self._host.live_process()).run(function, args, math.inf, on_main=True)

        outcome = loop.run(asked())
        if isinstance(outcome, Fault):
            raise RunError(outcome.message(flag, ""))
        return outcome

    async def call(
        self, what: str, where: str, function: Callable[..., Any], *args: Any, needs: Sequence[Kept] = ()
    ) -> Any:
        """`function(*args)` in the host. Its errors name `what` ("reward judge") and `where` (the row)."""
        is_suspect = False
        async with self._slots:
            while not self._is_stopped:
                if not is_suspect:
                    async with self._host.alone:
                        pass  # suspects go first, one at a time, so that the next crash has one cause
                async with self._host.alone if is_suspect else nullcontext():
                    if self._is_stopped:
                        break
                    process = await self._host.live_process()
                    try:
                        for one in needs:
                            if one.key not in process.kept:
                                process.kept.add(one.key)
                                await one.rebuild(process)
                        return await self.run(process, what, where, function, *args)
                    except Interrupted as interrupted:
                        is_suspect |= interrupted.is_suspect
                        process.kept -= {one.key for one in needs}  # half a call may have changed them
        raise RunError(f"{what} was not called on {where}: the run is ending")

    async def run(self, process: Process, what: str, where: str, function: Callable[..., Any], *args: Any) -> Any:
        """One try."""
        try:
            outcome = await process.run(function, args, self._timeout, what in self._host.needs_main_thread)
        except Unreturned as error:
            raise Unfinished(error.args[0], what, where) from None
        if outcome is NeedsMainThread:
            self._host.needs_main_thread.add(what)
            raise Interrupted
        if isinstance(outcome, Fault):
            if outcome.ends_run:
                raise RunError(outcome.message(what, where))
            raise Failed(outcome, what, where)
        return outcome

    def holds(self, one: Kept) -> bool:
        process = self._host.process
        return bool(process and process.is_alive and one.key in process.kept)

    def forget(self, one: Kept) -> None:
        if process := self._host.process:
            process.kept.discard(one.key)
            process.end_if_spent()

    def stop(self) -> None:
        """Fail the calls that wait, and all later ones."""
        self._is_stopped = True

    def close(self) -> None:
        """The host ends with the last to leave."""
        self.stop()
        if Workers._shared and self in Workers._shared.users:
            self._host.users.remove(self)
            if not self._host.users:
                Workers._shared = None
                loop.run(self._host.close())


def name_of(code: Code) -> str:
    if isinstance(code, str):
        return code.rpartition(":")[2]
    function = getattr(code, "func", code)  # of a functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")
