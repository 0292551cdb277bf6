"""Writes that a crash cannot leave half done, and that fail with one message."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from safetensors import SafetensorError

from errors import RunError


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


@contextmanager
def whole_folder(path: Path, hidden_name: str) -> Iterator[Path]:
    """A folder that takes the place of `path` once the block has ended well, and all of it is on the disk."""
    partial = path.with_name(hidden_name)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(path):
            partial.mkdir(parents=True)
            yield partial
            _put_in_place(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def versions_of(folder: Path) -> list[Path]:
    """What there is of a `whole_folder`, oldest first. A crash while replacing one leaves it as `.replaced`."""
    return [path for path in (_replaced(folder), folder) if path.exists()]


def remove_folder(path: Path, hidden_name: str) -> None:
    """Hidden first, so that a crash leaves no half of it in sight."""
    with writing(path):
        shutil.rmtree(path.rename(path.with_name(hidden_name)))


def _replaced(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.replaced")


def _put_in_place(partial: Path, path: Path) -> None:
    for file in partial.glob("*.safetensors"):
        file.chmod(partial.stat().st_mode & 0o666)  # safetensors would let only their owner read them
    for file in [*partial.iterdir(), partial]:
        _flush(file)
    if path.exists():
        shutil.rmtree(_replaced(path), ignore_errors=True)
        path.rename(_replaced(path))
    partial.rename(path)
    _flush(path.parent)
    shutil.rmtree(_replaced(path), ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
