"""A run on machines that share no disk: the one that has the run's folder tells the others what is in it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo import ranks
from lora_grpo.cli import inherit, stored
from lora_grpo.runtime import files

if TYPE_CHECKING:
    from options import Options

_CHUNK_BYTES = 64 * 2**20


def with_options_of(sender: int, opts: Options) -> Options:
    """A machine without the run's folder has inherited nothing, so it takes the options of the rank `sender`.

    It keeps the files and folders that it was given, which may lie elsewhere there.
    """
    mine = opts.saved()
    theirs, defaults = ranks.broadcast(mine, sender), type(opts)().saved()
    own = {*inherit.OF_ONE_MACHINE, *(name for name in stored.PLACES if mine[name] != defaults[name])}
    taken = {name: value for name, value in theirs.items() if name not in own and value != mine[name]}
    return replace(opts, **type(opts)._checked(taken))


@contextmanager
def sent_by(sender: int, checkpoint: Any, names: Sequence[str], save_path: Path) -> Iterator[Any]:
    """The `ckpt.Checkpoint` of the rank `sender`, if it has one, on every rank.

    A machine that lacks it has a copy of its files of these `names` until the block ends.
    """
    wanted = ranks.broadcast(checkpoint, sender)
    lacks_it = wanted and not (checkpoint and checkpoint.state == wanted.state)
    if not any(ranks.gather(bool(lacks_it))):
        yield checkpoint
        return
    folder = save_path / f".received_{ranks.rank() - ranks.local_rank()}"
    writes = lacks_it and ranks.local_rank() == 0
    try:
        for name in names:
            _send(wanted.path / name, sender, folder / name if writes else None)
        ranks.barrier()
        yield replace(wanted, path=folder) if lacks_it else checkpoint
    finally:
        if writes:
            shutil.rmtree(folder, ignore_errors=True)


def _send(source: Path, sender: int, target: Path | None) -> None:
    chunks = _chunks(source) if ranks.rank() == sender else iter(())
    mode = "wb"
    while chunk := ranks.broadcast(next(chunks, b""), sender):
        if target:
            with files.writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open(mode) as file:
                    file.write(chunk)
        mode = "ab"


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
