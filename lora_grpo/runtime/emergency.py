"""The emergency checkpoint: the last finished step, kept where rank 0 can save it whatever else is going on.

When a run must end, its ranks may be in a collective, in a long kernel, between two of a step's updates, or dead. So
nothing is asked of them then. After every step they send rank 0 a snapshot, which travels while the next step samples,
and any thread of rank 0 can write that alone. A step is logged only once its snapshot has arrived, so a step that is
logged is never lost.

The end may be SIGTERM, Ctrl-C, a closed terminal, or the death of torchrun. Python runs a signal's handler in the main
thread, which may not come back for minutes. But it also writes the signal's number to a pipe at once, and a thread
reads that.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from lora_grpo import errors
from lora_grpo.errors import RunError, notice

_T = TypeVar("_T")
_ARRIVAL_SECONDS = 15  # that a run which is ending waits for a snapshot on its way; torchrun allows 30 in all


class EmergencyCheckpoint:
    def __init__(self) -> None:
        # Held while a step's files are written, so that the run ends before them or after them.
        self.lock = threading.RLock()
        self._unsaved: Callable[[], Path] | None = None  # writes the step that is kept
        self._arrivals: list[Future[None]] = []  # at most one

    def keep(self, snapshot: Callable[[], _T | None], write: Callable[[_T], Path], log: Callable[[], None]) -> None:
        """In the background: wait for a step's snapshot, then keep it and call `log`."""
        self.settle()
        arrival: Future[None] = Future()

        def receive() -> None:
            try:
                arrived = snapshot()
                with self.lock:
                    self._unsaved = partial(write, arrived) if arrived else None
                    log()
                arrival.set_result(None)
            except Exception as error:
                arrival.set_exception(error)

        self._arrivals = [arrival]
        threading.Thread(target=receive, name="snapshot", daemon=True).start()

    def settle(self) -> None:
        """Wait until the last step is kept and logged."""
        for arrival in self._arrivals:
            arrival.result()

    def forget(self) -> None:
        """The step that is kept has been saved by other means."""
        self._unsaved = None

    def save(self) -> Path | None:
        """Write the step that is kept, if there is one, as a periodic checkpoint."""
        with self.lock:
            if not self._unsaved:
                return None
            try:
                path = self._unsaved()
            except RunError:
                self.forget()  # a second try would only repeat the message
                raise
            self.forget()
            return path

    def save_and_tell(self) -> None:
        """For a run that is ending: this raises nothing that would hide the reason."""
        wait(self._arrivals, _ARRIVAL_SECONDS)
        with self.lock:
            self._save_and_tell()

    def end_process(self, reason: str, status: int) -> NoReturn:
        """Save, say why, and exit. Any thread may call this."""
        wait(self._arrivals, _ARRIVAL_SECONDS)
        self.lock.acquire()  # for good: the main thread may still be running, and must write nothing more
        try:
            self._save_and_tell()
            errors.report(reason)
        finally:
            errors.exit_now(status)

    def _save_and_tell(self) -> None:
        with suppress(OSError):  # the terminal may be gone
            try:
                if path := self.save():
                    notice(f"Saved the last finished step in {path}. --load_checkpoint continues from it.")
            except RunError as error:
                notice(f"The last finished step is not saved: {error}")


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
