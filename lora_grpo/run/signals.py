"""Ending a run from outside: SIGTERM, Ctrl-C, a closed terminal, or the death of torchrun.

Python runs a signal's handler in the main thread, which may not come back from a collective or a
kernel for minutes. It also writes the signal's number to a pipe at once, so a thread reads that.
"""

import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lora_grpo import errors

End = Callable[[str, int], object]  # saves, and ends the process with a reason and a status

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A second Ctrl-C ends the run at once, and torchrun passes it on as SIGTERM. But one Ctrl-C can arrive twice, and
# torchrun also sends SIGTERM as soon as another rank has obeyed it. A signal within these seconds is such an echo.
_ECHO_SECONDS: dict[int, float] = {signal.SIGINT: 0.1, signal.SIGTERM: 1.0}
_POLL_SECONDS = 0.2
_QUIT = 0  # no signal has this number

_taken: dict[int, Any] = {}  # the signals that we handle now, with their earlier handlers
_forking = threading.local()


@contextmanager
def watched(end: End) -> Iterator[None]:
    """Within this block, a thread calls `end` when the run is told to stop."""
    if threading.current_thread() is not threading.main_thread() or _taken:
        yield  # the signals are someone else's
        return
    _shield_forks()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    earlier_writer = signal.set_wakeup_fd(writer)
    for number in filter(_is_ours, _SIGNALS):
        _taken[number] = signal.signal(number, lambda number, frame: None)
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    watcher = threading.Thread(target=_watch, args=(reader, set(_taken), launcher, end), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        os.write(writer, bytes([_QUIT]))
        watcher.join()
        _give_back(earlier_writer)
        os.close(reader)
        os.close(writer)


def _is_ours(number: int) -> bool:
    """A program that calls `train()` keeps its own handlers, and a notebook its KeyboardInterrupt."""
    if signal.getsignal(number) is signal.default_int_handler:
        return errors.owns_process() or "RANK" in os.environ
    return signal.getsignal(number) is signal.SIG_DFL


def _give_back(earlier_writer: int) -> None:
    signal.set_wakeup_fd(earlier_writer)
    while _taken:
        signal.signal(*_taken.popitem())


def _watch(pipe: int, ours: set[int], launcher: int | None, end: End) -> None:
    while True:
        number = os.read(pipe, 1)[0] if select.select([pipe], [], [], _POLL_SECONDS)[0] else None
        if number == _QUIT:
            return
        if launcher and os.getppid() != launcher:  # its ranks would train on unseen, and keep the restart out
            end("error: torchrun has ended, so its ranks do too", 1)
        if number in ours:
            if number == signal.SIGINT:
                threading.Thread(target=_exit_on_second_interrupt, args=(pipe,), daemon=True).start()
            rank = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
            end(f"Stopped by {signal.Signals(number).name}{rank}.", 128 + number)


def _exit_on_second_interrupt(pipe: int) -> None:
    first = time.monotonic()
    while True:
        number = os.read(pipe, 1)[0]
        if number in _ECHO_SECONDS and time.monotonic() - first > _ECHO_SECONDS[number]:
            os._exit(128 + signal.SIGINT)


@functools.cache
def _shield_forks() -> None:
    """A library's process pool inherits our handlers and our pipe, and ends its workers with SIGTERM.

    The signals wait during a fork, until the child has let go of both.
    """

    def hold() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def release_child() -> None:
        if _taken:
            _give_back(-1)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release_child)
