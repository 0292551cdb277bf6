"""The host's main program. It runs each call in a thread, and awaits `async` ones on the main thread's event loop.

A call that sets a signal handler is made again on the main thread. One whose time is up gets an exception raised in
its thread. The clocks are the trainer's (see `process`), since a host that is stuck could not read its own.

It is told (number, "thread" or "main", a pickled function with its arguments) and (number, "stop", None).
It says (number, "began", its thread), (number, "ended", outcome), (number, "stopping", the user's line) and "beat".
"""

import asyncio
import atexit
import ctypes
import faulthandler
import gc
import inspect
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lora_grpo.event_loop import allow_sockets
from lora_grpo.workers import user_files
from lora_grpo.workers.faults import Fault, user_line

_BEAT_SECONDS = 0.05
_SOCKETS = 16384  # hundreds of agents, each with its calls or its pipes
HEADER = 8  # bytes, which hold a message's length


def framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(HEADER) + data


class NeedsMainThread(BaseException):
    """It passes the `except Exception` with which many rewards would score Python's refusal of a handler as 0."""


class _Stopped(BaseException):
    """Raised in a call whose time is up."""


@dataclass
class _RunningCall:
    thread: int = field(default_factory=threading.get_ident)
    awaitable: Any = None
    awaited: Future[Any] | None = None
    set_a_handler: bool = False


_loop: asyncio.AbstractEventLoop  # one for all calls, since a client or a lock in a user's file belongs to one loop
_current = threading.local()
_set_handler = signal.signal


def result_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of the user's, plain or `async`."""
    result = function(*args, **kwargs)
    if not inspect.isawaitable(result):
        return result
    if threading.current_thread() is threading.main_thread():
        return _loop.run_until_complete(result)
    _current.call.awaitable = result
    coroutine = asyncio.wait_for(result, timeout=None)  # which a future, say, is not
    _current.call.awaited = asyncio.run_coroutine_threadsafe(coroutine, _loop)
    return _current.call.awaited.result()


def _watched_signal(number: Any, handler: Any) -> Any:
    """Only a main thread may set a handler, as math-verify does for its time limits."""
    if hasattr(_current, "call") and threading.current_thread() is not threading.main_thread():
        _current.call.set_a_handler = True
        raise NeedsMainThread
    return _set_handler(number, handler)


class _HostMain:
    def __init__(self, socket: int) -> None:
        os.set_inheritable(socket, False)
        self._reader, self._writer = os.fdopen(socket, "rb"), os.fdopen(os.dup(socket), "wb")
        self._writing, self._stopping = threading.Lock(), threading.Lock()
        self._calls: dict[int, _RunningCall] = {}
        self._for_main: asyncio.Queue[Any] = asyncio.Queue()
        self._for_threads: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        beating = _loop.create_task(self._beat())
        while request := self._next_for_main():
            self._send(request[0], "ended", self._outcome(*request))
        beating.cancel()
        _loop.run_until_complete(asyncio.sleep(0))

    def _next_for_main(self) -> Any:
        """The event loop runs meanwhile, and rests during the call, which may start a loop of its own."""
        waiting = _loop.create_task(self._for_main.get())
        waiting.add_done_callback(lambda _: _loop.stop())
        while not waiting.done():
            with suppress(SystemExit, KeyboardInterrupt):  # from a task of the user's, whose caller gets it too
                _loop.run_forever()
        return waiting.result()

    async def _beat(self) -> None:
        """The beats cease while a call holds the interpreter or the event loop."""
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            if self._calls:
                self._send(0, "beat", None)

    def _listen(self) -> None:
        """Hand out the trainer's orders. A thread is started only when all others are busy."""
        try:
            while header := self._reader.read(HEADER):
                number, order, request = pickle.loads(self._reader.read(int.from_bytes(header)))
                if order == "stop":
                    self._stop(number)
                elif order == "main":
                    _loop.call_soon_threadsafe(self._for_main.put_nowait, (number, request))
                else:
                    self._for_threads.put((number, request))
                    if not self._idle_threads.acquire(blocking=False):
                        threading.Thread(target=self._work, daemon=True).start()
        except ConnectionError:
            pass
        finally:
            _loop.call_soon_threadsafe(self._for_main.put_nowait, None)

    def _work(self) -> None:
        while True:
            number, request = self._for_threads.get()
            outcome = self._outcome(number, request)
            self._idle_threads.release()  # before the next call can come, so that one worker means one thread
            self._send(number, "ended", outcome)

    def _outcome(self, number: int, request: bytes) -> Any:
        """Make a call in this thread. Gives its result, a `Fault`, or the class `NeedsMainThread`."""
        call = _current.call = _RunningCall()
        self._send(number, "began", (call.thread, threading.get_native_id()))
        try:
            try:
                self._calls[number] = call
                function, args = pickle.loads(request)
                outcome = function(*args)
            finally:
                with self._stopping:
                    self._calls.pop(number, None)
        except BaseException as error:  # sys.exit() too
            outcome = Fault.of(error)
        return NeedsMainThread if call.set_a_handler else outcome  # a bare `except` may have made a score of it

    def _stop(self, number: int) -> None:
        """This ends a loop in Python and any `await`, but not a call into C."""
        with self._stopping:
            if call := self._calls.pop(number, None):
                gc.disable()  # in Python 3.11, a collection in here can free the other thread's frame under us
                frame = getattr(call.awaitable, "cr_frame", None) or sys._current_frames()[call.thread]
                stack = [(one.f_code.co_filename, line) for one, line in traceback.walk_stack(frame)]
                gc.enable()
                self._send(number, "stopping", user_line(stack))
                if call.awaited and not getattr(call.awaitable, "cr_running", False):
                    call.awaited.cancel()
                else:
                    thread = threading.main_thread().ident if call.awaited else call.thread
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread or 0), ctypes.py_object(_Stopped))

    def _send(self, *message: Any) -> None:
        data = framed(message)
        with self._writing, suppress(ConnectionError):
            self._writer.write(data)
            self._writer.flush()


def _keep_loopback_from_proxies() -> None:
    """An agent's client, or its program's, would send its chats and its key to $HTTP_PROXY."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if listed != "*":
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{listed},127.0.0.1".lstrip(",")))


def main() -> None:
    global _loop
    socket, stacks, *path = sys.argv[1:]
    user_files.aliases = Path(stacks).parent
    sys.argv[1:], sys.path[:] = [], [*path, str(user_files.aliases), str(user_files.OURS)]
    atexit.register(user_files.unload)  # first, so that it runs after the user's own
    _keep_loopback_from_proxies()
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # the Agents SDK would send every episode to OpenAI
    allow_sockets(_SOCKETS)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, os.open(stacks, os.O_WRONLY))  # in C, so it needs no turn of the interpreter
    signal.signal = _watched_signal  # type: ignore[assignment]
    _loop = asyncio.new_event_loop()
    asyncio.set_event_loop(_loop)
    _HostMain(int(socket)).serve()
