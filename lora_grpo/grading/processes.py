"""Calls on the main thread of a child process, for work that a thread can neither do nor be stopped in.

The child is this file, run as a script. It ends by itself when a call overruns or its parent goes.
"""

import faulthandler
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

_MOST_CHILDREN = 4  # each holds its own copy of sympy, or of a user's file


class ChildEnded(Exception):
    """The child gave no result: its time ran out, or it crashed."""


class NotStarted(Exception):
    """A new child ended before it was ready."""


class Pool:
    """Children are started as they are needed, and kept. Functions, arguments and results travel by pickle."""

    def __init__(self, prepare: Callable[[], Any] | None = None) -> None:
        """Each child first calls `prepare`, which no time limit counts."""
        self._prepare = prepare
        self._idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()
        self.slots = threading.Semaphore(min(_MOST_CHILDREN, os.cpu_count() or 1))  # a caller holds one

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._start()
        result = child.call(seconds, function, args)
        self._idle.put(child)
        return result

    def _start(self) -> "_Child":
        child = _Child()
        try:
            if self._prepare:
                child.call(None, self._prepare, ())
        except ChildEnded as error:
            raise NotStarted from error
        return child


class _Child:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or Ctrl-C would end it, and that would pass for a wrong answer
            )
        self._pipe.send(sys.path)

    def call(self, seconds: float | None, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            self._pipe.send((seconds, function, args))
            return self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise ChildEnded(f"its process ended with status {self._process.wait()}") from error


def _serve(pipe: Connection) -> None:
    with open(os.devnull, "w") as nowhere, suppress(EOFError, ConnectionError):
        sys.path[:] = pipe.recv()
        while True:
            seconds, function, args = pipe.recv()
            if seconds:  # this timer runs in C, so it ends the process inside an endless multiplication too
                faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            result = function(*args)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(result)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
