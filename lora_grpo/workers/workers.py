"""Load the user's code and call it, so that no call can hang a run, end it in silence, or take another down.

`Workers.call` returns a result or raises `Failed`, whatever happens to the host meanwhile. If the host ends under a
call that is not to blame, the call is made again in the next, once all that it needs there has been rebuilt.
"""

import asyncio
import io
import marshal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import cloudpickle

from lora_grpo import event_loop
from lora_grpo.errors import RunError
from lora_grpo.workers import user_files
from lora_grpo.workers.faults import Fault, words
from lora_grpo.workers.host import NeedsMainThread
from lora_grpo.workers.process import HostPool, Interrupted, Load, Process, Waiting, ask, never

Code = str | Callable[..., Any]  # FILE.py:NAME, MODULE:NAME, or the function or class itself


class Failed(Exception):
    """A call gave nothing of use. That costs its reply, and not the run."""

    def __init__(self, fault: Fault, what: str, where: str) -> None:
        super().__init__(fault.message(what, where))
        self.fault, self.traceback = fault, fault.traceback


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


class _SharedHost:
    """A rank's `Workers` have one host between them, so that a file's globals exist once."""

    def __init__(self) -> None:
        self.users: set[Workers] = set()  # those that have loaded something
        self.loads: list[Load] = []
        self.pool = HostPool(self.loads)  # the others start only for calls that need a main thread
        self.host = self.pool.hosts[0]
        self.needs_main_thread: set[str] = set()
        self._pickles = io.BytesIO()
        self._pickler = _Pickler(self._pickles)

    def pickled(self, code: Any) -> bytes:
        start = self._pickles.tell()
        self._pickler.dump(code)
        return self._pickles.getvalue()[start:]


class Workers:
    """At most `count` calls at once, each for at most `timeout` seconds. Time spent waiting does not count."""

    _shared = _SharedHost()

    def __init__(self, count: int, timeout: float) -> None:
        self._slots, self._timeout = asyncio.Semaphore(count), timeout
        self._is_stopped = False

    def load(self, code: Code, flag: str) -> int:
        """Load a function or a class, and give its handle."""
        self._shared.users.add(self)
        self._shared.loads.append(self._how_to_load(code, flag))
        event_loop.run(self._shared.host.live_process())
        return len(self._shared.loads) - 1

    def _how_to_load(self, code: Code, flag: str) -> Load:
        if isinstance(code, str):
            path, _, name = code.rpartition(":")
            if not path.endswith(".py"):
                if not all(part.isidentifier() for part in path.split(".")):
                    raise RunError(f"{flag} {code}: write FILE.py:NAME or MODULE:NAME")
                return f"{flag}: {path}", user_files.load_imported, (path, name)
            file, script = Path(path).expanduser().resolve(), sys.modules["__main__"]
            if not file.is_file():
                raise RunError(f"{flag}: there is no file {path}")
            if file != Path(getattr(script, "__file__", "")).resolve():  # running it again would start a second run
                return f"{flag}: {path}", user_files.load_named, (file, name)
            code = getattr(script, name, code)
        if not callable(code):
            raise RunError(f"{flag}: {code!r} is not a function or a class")
        try:
            return f"{flag}: loading {name_of(code)}", user_files.load_pickled, (self._shared.pickled(code),)
        except Exception as error:
            raise RunError(
                f"{flag}: {name_of(code)} cannot be sent to the process that runs it ({words(error)}). Make that "
                "object inside it, or move it to a file of its own."
            ) from error

    def ask(self, flag: str, function: Callable[..., Any], *args: Any) -> Any:
        """Have the host look at what was loaded."""
        process = event_loop.run(self._shared.host.live_process())
        return event_loop.run(ask(process, flag, function, args))

    async def call(
        self,
        what: str,
        where: str,
        function: Callable[..., Any],
        *args: Any,
        needs: Sequence[Kept] = (),
        is_waiting: Waiting = never,
    ) -> Any:
        """`function(*args)` in the host. Its errors name `what` ("reward judge") and `where` (the row).

        `needs` must be alive in the host that it runs in. While `is_waiting()`, its time does not count.
        """
        shared, is_suspect = self._shared, False
        async with self._slots:
            while True:
                any_will_do = what in shared.needs_main_thread and not needs
                chosen = shared.pool.free_host() if any_will_do else nullcontext(shared.host)
                async with chosen as host, host.turn(is_suspect):
                    if self._is_stopped:
                        raise RunError(f"{what} was not called on {where}: the run is ending")
                    process = await host.live_process()
                    try:
                        for one in needs:
                            if one.key not in process.kept:
                                process.kept.add(one.key)
                                await one.rebuild(process)
                        return await self.run(process, what, where, function, *args, is_waiting=is_waiting)
                    except Interrupted as interrupted:
                        is_suspect |= interrupted.is_suspect
                        process.kept -= {one.key for one in needs}  # half a call may have changed them

    async def run(
        self,
        process: Process,
        what: str,
        where: str,
        function: Callable[..., Any],
        *args: Any,
        is_waiting: Waiting = never,
    ) -> Any:
        """One try."""
        outcome = await process.run(function, args, self._timeout, what in self._shared.needs_main_thread, is_waiting)
        if outcome is NeedsMainThread:
            self._shared.needs_main_thread.add(what)
            raise Interrupted
        if isinstance(outcome, Fault):
            if outcome.ends_run:
                raise RunError(outcome.message(what, where))
            raise Failed(outcome, what, where)
        return outcome

    def holds(self, one: Kept) -> bool:
        process = self._shared.host.process
        return bool(process and process.is_alive and one.key in process.kept)

    def forget(self, one: Kept) -> None:
        """It is no longer a reason to keep its host alive."""
        if process := self._shared.host.process:
            process.kept.discard(one.key)
            process.end_if_spent()

    def stop(self) -> None:
        """Fail the calls that wait, and all later ones."""
        self._is_stopped = True

    def close(self) -> None:
        """The hosts end with the last to leave."""
        self.stop()
        shared = self._shared
        shared.users.discard(self)
        if not shared.users:
            Workers._shared = _SharedHost()
            event_loop.run(shared.pool.close())


def name_of(code: Code) -> str:
    if isinstance(code, str):
        return code.rpartition(":")[2]
    function = getattr(code, "func", code)  # of a functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")
