"""The last finished step, kept where rank 0 can save it whatever else is going on.

When a run must end, its ranks may be in a collective, in a long kernel, between two of a step's
updates, or dead. So nothing is asked of them then: after every step they give rank 0 a snapshot,
and any thread of rank 0 can write that alone.
"""

import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import ckpt
import errors
from errors import RunError, notice
from options import Options


class Rescue:
    def __init__(self) -> None:
        # Held while a step's files are written, so that the run ends before them or after them.
        self.lock = threading.RLock()
        self._unsaved: tuple[ckpt.Snapshot, Options] | None = None

    def keep(self, snapshot: ckpt.Snapshot | None, opts: Options) -> None:
        self._unsaved = (snapshot, opts) if snapshot else None

    def save(self) -> Path | None:
        """Write the step that is kept, if there is one, as a periodic checkpoint."""
        with self.lock:
            if not self._unsaved:
                return None
            snapshot, opts = self._unsaved
            path = ckpt.periodic_path(opts, snapshot.step)
            try:
                ckpt.write(snapshot, path, keep=opts.max_ckpt_num)
            except RunError:
                self._unsaved = None  # a second try would only repeat the message
                raise
            self._unsaved = None
            return path

    def save_and_tell(self) -> None:
        """For a run that is ending: this raises nothing that would hide the reason."""
        with self.lock, suppress(OSError):  # the terminal may be gone
            try:
                if path := self.save():
                    notice(f"Saved the last finished step in {path}. --load_checkpoint continues from it.")
            except RunError as error:
                notice(f"The last finished step is not saved: {error}")

    def end_process(self, reason: str, status: int) -> NoReturn:
        """Save, say why, and exit. Any thread may call this."""
        self.lock.acquire()  # for good: the main thread may still be running, and must write nothing more
        try:
            self.save_and_tell()
            errors.report(reason)
        finally:
            errors.exit_now(status)
