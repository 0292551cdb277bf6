"""Load a user's rewards, tools and environments, and call them so that none can hang a run or end it in silence.

Calls run in threads, and `async` ones on one event loop. Python lets only a main thread set a signal
handler, as math-verify does for its time limits. A function that tries to is moved to child processes.
"""

import asyncio
import functools
import inspect
import pickle
import queue
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from _lora_grpo import imports
from _lora_grpo.scoring import processes
from errors import RunError


class Raised(RunError):
    """The user's code raised. `__cause__` is what it raised."""


class TimedOut(RunError):
    """The user's code did not return within --reward_timeout."""


@dataclass
class _Loaded:
    """What a spec named, and how a child process finds it again."""

    thing: Any
    file: Path
    name: str
    needs_main_thread: bool = False


_loaded: list[_Loaded] = []


def load(spec: str, flag: str) -> Any:
    """The function or class that `FILE.py:NAME` names. A file runs once, however many specs name it."""
    path, _, name = spec.rpartition(":")
    if not path.endswith(".py"):
        raise RunError(f"{flag} {spec}: write FILE.py:NAME")
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise RunError(f"{flag}: there is no file {path}")
    _watch_signal_handlers()
    try:
        module = imports.import_file(file)
    except (Exception, SystemExit) as error:
        raise RunError(f"{flag}: importing {path} raised {error!r}{_user_line(error)}") from error
    thing = getattr(module, name, None)
    if not callable(thing):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise RunError(f"{flag}: {path} has no function or class {name} (it has {', '.join(own) or 'none'})")
    _loaded.append(_Loaded(thing, file, name))
    return thing


def _user_line(error: BaseException) -> str:
    """The last line of the user's own files that the error came through."""
    line, trace = getattr(error, "user_line", ""), error.__traceback__
    while trace:
        file = trace.tb_frame.f_code.co_filename
        if imports.is_users(file):
            line = f" ({file}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return line


@dataclass
class _Call:
    what: str
    where: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    future: Future[Any] = field(default_factory=Future)
    awaited: Future[Any] | None = None  # its task on the event loop
    set_a_handler: bool = False


class Workers:
    """At most `count` calls at once, each for at most `timeout` seconds. Time spent waiting does not count."""

    def __init__(self, count: int, timeout: float) -> None:
        self._count, self._timeout = count, min(timeout, threading.TIMEOUT_MAX / 2)
        self._waiting: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._unstarted = threading.Semaphore(count)
        self._closed = False

    def submit(self, what: str, where: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """The result to come, or `Raised` or `TimedOut`. They name `what` ("reward judge") and `where` (the row)."""
        call = _Call(what, where, function, args, kwargs)
        if self._closed:
            call.future.set_exception(RunError(f"{what} was not called on {where}: the run is ending"))
            return call.future
        self._waiting.put(call)
        if self._unstarted.acquire(blocking=False):
            self._start_worker()
        return call.future

    def close(self) -> None:
        """Fail the calls that wait, and let the threads go. It does not wait for the calls that run."""
        self._closed = True
        for _ in range(self._count):
            self._waiting.put(None)

    def _start_worker(self) -> None:
        threading.Thread(target=self._work, name="user code", daemon=True).start()  # exit must not wait for it

    def _work(self) -> None:
        while call := self._waiting.get():
            if not call.future.set_running_or_notify_cancel():
                continue
            try:
                if self._closed:
                    raise RunError("the run is ending")
                settle = functools.partial(call.future.set_result, self._run(call))
            except BaseException as error:  # sys.exit() too
                failure = Raised(f"{call.what} raised {error!r} on {call.where}{_user_line(error)}")
                failure.__cause__ = error
                settle = functools.partial(call.future.set_exception, failure)
            try:
                settle()
            except InvalidStateError:
                return  # it came too late, and another thread has taken this one's place

    def _run(self, call: _Call) -> Any:
        loaded = next((one for one in _loaded if one.thing is call.function and not inspect.isclass(one.thing)), None)
        if not (loaded and loaded.needs_main_thread):
            try:
                result = self._timed(call, _in_this_thread, call)
                if not call.set_a_handler:  # a bare `except` may have turned the refusal into a score
                    return result
            except BaseException:
                if not call.set_a_handler:
                    raise
        if not loaded:
            raise ValueError(
                "only a plain function may set a signal handler here, since a method runs in a thread; "
                "give math-verify parsing_timeout=None and timeout_seconds=None"
            )
        loaded.needs_main_thread = True
        request = (loaded.file, loaded.name, call.args, call.kwargs)
        with _children.slots:
            # The child's own limit comes later than ours, so that the message is about the time.
            result, error = self._timed(call, _children.call, self._timeout + 1, _in_child, *request)
        if error:
            raise error
        return result

    def _timed(self, call: _Call, function: Callable[..., Any], *args: Any) -> Any:
        timer = threading.Timer(self._timeout, self._give_up, [call])
        timer.daemon = True
        timer.start()
        try:
            return function(*args)
        finally:
            timer.cancel()

    def _give_up(self, call: _Call) -> None:
        """A thread cannot be stopped, so it is left behind and replaced."""
        message = f"{call.what} did not return within {self._timeout:g} s on {call.where} (--reward_timeout)"
        try:
            call.future.set_exception(TimedOut(message))
        except InvalidStateError:
            return  # it has just returned
        if call.awaited:
            call.awaited.cancel()
        self._start_worker()


def _in_this_thread(call: _Call) -> Any:
    _current.set(call)
    result = call.function(*call.args, **call.kwargs)
    if inspect.isawaitable(result):
        call.awaited = asyncio.run_coroutine_threadsafe(_outcome(result), _event_loop())
        result, error = call.awaited.result()
        if error:
            raise error
    return result


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """An error is returned, since a SystemExit that reached the event loop would stop it."""
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


_loop_lock = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since an HTTP client or a lock that a user's file holds belongs to one loop."""
    with _loop_lock:
        return _start_event_loop()


@functools.cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # from a task that the user's code started; its awaiter gets it too
                loop.run_forever()

    threading.Thread(target=run, name="user code's event loop", daemon=True).start()
    return loop


# Functions that need a main thread

_current: ContextVar[_Call | None] = ContextVar("call", default=None)
_children = processes.Pool()


class _NeedsMainThread(BaseException):
    """It passes the `except Exception` with which many rewards would score Python's refusal as 0."""


@functools.cache
def _watch_signal_handlers() -> None:
    """Have `signal.signal` tell us about the calls of ours in which it could only fail."""
    set_handler = signal.signal

    @functools.wraps(set_handler)
    def watched(signalnum: Any, handler: Any) -> Any:
        call = _current.get()
        if call and threading.current_thread() is not threading.main_thread():
            call.set_a_handler = True
            raise _NeedsMainThread
        return set_handler(signalnum, handler)

    signal.signal = watched


def _in_child(file: Path, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, BaseException | None]:
    try:
        result = getattr(imports.import_file(file), name)(*args, **kwargs)
        if inspect.isawaitable(result):
            result = _loop_of_child().run_until_complete(result)
        return result, None
    except BaseException as error:
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RuntimeError(repr(error))
        copy.user_line = _user_line(error)  # a traceback does not travel
        return None, copy


_loop_of_child = functools.cache(asyncio.new_event_loop)
