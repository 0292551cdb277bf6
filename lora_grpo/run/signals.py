"""Ending a run from outside: SIGTERM, Ctrl-C, a closed terminal, or the death of torchrun.

Python runs a signal's handler in the main thread, which may not come back from a collective or a
kernel for minutes. It also writes the signal's number to a pipe at once, so a thread reads that.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lora_grpo import errors

End = Callable[[str, int], object]  # saves, and ends the process with a reason and a status

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A second Ctrl-C ends the run at once, and torchrun passes it on as SIGTERM. But one Ctrl-C can arrive twice, and
# torchrun also sends SIGTERM as soon as another rank has obeyed it. A signal within these seconds is such an echo.
_ECHO_SECONDS: dict[int, float] = {signal.SIGINT: 0.1, signal.SIGTERM: 1.0}
_POLL_SECONDS = 0.2
_QUIT = 0  # no signal has this number


@contextmanager
def watched(end: End) -> Iterator[None]:
    """Within this block, a thread calls `end` when the run is told to stop."""
    if threading.current_thread() is not threading.main_thread():
        yield  # the signals are someone else's
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    earlier_writer = signal.set_wakeup_fd(writer)
    taken = {number: signal.signal(number, lambda number, frame: None) for number in _SIGNALS if _is_ours(number)}
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    watcher = threading.Thread(target=_watch, args=(reader, set(taken), launcher, end), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        os.write(writer, bytes([_QUIT]))
        watcher.join()
        signal.set_wakeup_fd(earlier_writer)
        for number, handler in taken.items():
            signal.signal(number, handler)
        os.close(reader)
        os.close(writer)


def _is_ours(number: int) -> bool:
    """A program that calls `train()` keeps its own handlers, and a notebook its KeyboardInterrupt."""
    if signal.getsignal(number) is signal.default_int_handler:
        return errors.owns_process() or "RANK" in os.environ
    return signal.getsignal(number) is signal.SIG_DFL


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
