"""Locks between processes: one training run in a folder at a time, and one writer of a file that modes share."""

import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from lora_grpo import ranks
from lora_grpo.errors import RunError
from lora_grpo.run import files


@contextmanager
def claim(folder: Path, flag: str = "--save_path") -> Iterator[None]:
    """Make the run's folder, and keep a second training run out of it while this one lives."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    with lock:
        if ranks.rank() == 0 and not _take(lock):
            raise RunError(f"another run is training in {folder}: choose another {flag}")
        yield


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Wait until no other process is changing this file or folder."""
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f".{path.name}.lock").open("w")
    with lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def require_writable(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        raise RunError(f"{flag}: cannot write to {folder}: {error}") from error


def _take(lock: TextIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some network file systems have no locks
    return True
