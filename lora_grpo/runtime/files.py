"""Files of a run: atomic writes, locks, and the archive `set_aside/`.

A file or a folder is written under a hidden name, flushed and renamed, so a crash leaves the old one or the new one.
Each folder lists the files that we put there, and only those are ever deleted: what a user has added moves aside.
Any failure to write is one message.
"""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from safetensors import SafetensorError

from lora_grpo import ranks
from lora_grpo.errors import RunError, notice

_LIST = ".written"  # in each folder that we make: the files that we put there
_CARD = "README.md"  # it is listed with its digest, since once a user has edited it, it is theirs


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write to {path}: {error}") from error


@contextmanager
def whole_file(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` once the block has ended well."""
    partial = path.with_name(f".{path.name}")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        try:
            with partial.open("w") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def replace(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text)


@contextmanager
def whole_folder(path: Path, unlisted: str) -> Iterator[Path]:
    """A folder that takes the place of `path` once the block has ended well, and all of it is on the disk.

    What others have put in the old folder moves to the new one. `unlisted` is a pattern for our own files in a
    folder that does not list them.
    """
    partial = _hidden(path, "new")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(path):
            partial.mkdir(parents=True)
            yield partial
            _put_in_place(partial, path, unlisted)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_all(folder: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def versions_of(folder: Path) -> list[Path]:
    """What there is of a `whole_folder`, oldest first. A crash while replacing one leaves it as `.replaced`."""
    return [path for path in (_replaced(folder), folder) if path.exists()]


def copy_folder(source: Path, path: Path, unlisted: str) -> None:
    """Our own files of a `whole_folder`, as another."""
    others = {entry.name for entry in _of_others(source, unlisted)}
    with whole_folder(path, unlisted) as partial:
        shutil.copytree(source, partial, ignore=lambda *_: others | {_LIST}, dirs_exist_ok=True)


def remove_folder(path: Path, unlisted: str, heir: Path | None = None) -> None:
    """What others have put there moves to `heir` first. The rest is hidden, so a crash leaves no half in sight."""
    heir = heir or path.with_name(f"kept_from_{path.name}")
    with writing(path):
        for entry in _of_others(path, unlisted):
            heir.mkdir(exist_ok=True)
            name = entry.name
            while os.path.lexists(heir / name):
                name = f"kept_{name}"
            entry.rename(heir / name)
            notice(f"{heir / name} is not the run's own file, and is kept as it was.")
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(_hidden(path, "removed"), ignore_errors=True)
            shutil.rmtree(path.rename(_hidden(path, "removed")))


def _hidden(path: Path, state: str) -> Path:
    """Each kind of folder has its own, since export may run beside training. The next clears what a crash left."""
    return path.with_name(f".partial_{state}_{path.name.split('.')[0].split('_')[0]}")


def _of_others(folder: Path, unlisted: str) -> list[Path]:
    if not (folder / _LIST).exists():
        return [entry for entry in folder.iterdir() if not re.fullmatch(unlisted, entry.name)]
    ours = [_LIST, *(folder / _LIST).read_text().splitlines()]
    return [entry for entry in folder.iterdir() if entry.name not in ours and _as_listed(entry) not in ours]


def _as_listed(entry: Path) -> str:
    is_card = entry.name == _CARD and entry.is_file()
    return f"{_CARD} {hashlib.sha256(entry.read_bytes()).hexdigest()[:16]}" if is_card else entry.name


def _replaced(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.replaced")


def _put_in_place(partial: Path, path: Path, unlisted: str) -> None:
    for file in partial.glob("*.safetensors"):
        file.chmod(partial.stat().st_mode & 0o666)  # safetensors would let only their owner read them
    names = sorted(map(_as_listed, partial.iterdir()))
    (partial / _LIST).write_text("\n".join(names))
    for file in [*partial.rglob("*"), partial]:
        _flush(file)
    old = _replaced(path)
    if path.exists():
        if old.exists():
            remove_folder(old, unlisted, heir=path)
        path.rename(old)
    partial.rename(path)
    _flush(path.parent)
    if old.exists():
        remove_folder(old, unlisted, heir=path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def claim(folder: Path, flag: str = "--save_path") -> Iterator[None]:
    """Make the run's folder, and keep a second training run out of it while this one lives."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    with lock:
        if ranks.rank() == 0 and not _take(lock):
            raise RunError(f"another run is training in {folder}: choose another {flag}")
        yield


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Wait until no other process is changing this file or folder."""
    with writing(path):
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


class Archive:
    """A folder under `set_aside/` for what a launch would otherwise overwrite. It is made when first needed."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.folder: Path | None = None

    def move(self, path: Path) -> Path:
        """One of the run's files or folders."""
        target = self.place_for(path)
        with writing(target):
            return path.rename(target)

    def place_for(self, path: Path) -> Path:
        parent = self._run / "set_aside"
        with writing(parent):
            if not self.folder:
                parent.mkdir(exist_ok=True)
                self.folder = parent / Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent)).name
                self.folder.chmod(parent.stat().st_mode)
            target = self.folder / path.relative_to(self._run)
            target.parent.mkdir(exist_ok=True)
        return target
