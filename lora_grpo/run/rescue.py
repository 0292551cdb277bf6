"""The last finished step, kept where rank 0 can save it whatever else is going on.

When a run must end, its ranks may be in a collective, in a long kernel, between two of a step's
updates, or dead. So nothing is asked of them then: after every step they send rank 0 a snapshot,
and any thread of rank 0 can write that alone. It travels while the next step samples. A step is
logged only once its snapshot has arrived, so a step that is logged is never lost.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from lora_grpo import errors
from lora_grpo.errors import RunError, notice

_T = TypeVar("_T")
_ARRIVAL_SECONDS = 15  # that a run which is ending waits for a snapshot on its way; torchrun allows 30 in all


class Rescue:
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
