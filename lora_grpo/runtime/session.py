"""What surrounds a run: its ranks, its folder, the signals that stop it, and the parts that must be closed.

`train_colocate.start` opens one `Session`, and hands it each part that holds a process, a socket or a file. However
the run ends, the last finished step is saved first, and then those parts are closed in reverse order.
"""

from __future__ import annotations

import importlib.util
import secrets
import time
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from lora_grpo import progress, ranks
from lora_grpo.errors import RunError, notice
from lora_grpo.runtime import emergency, files, hardware, heartbeat
from lora_grpo.runtime.emergency import EmergencyCheckpoint

if TYPE_CHECKING:
    from options import Options

_T = TypeVar("_T")


class Session:
    """A context. If a signal or an error ends it, the step that `emergency` holds is saved first."""

    def __init__(self, opts: Options) -> None:
        self.opts, self.emergency, self._stack = opts, EmergencyCheckpoint(), ExitStack()
        self._has_folder = False

    def __enter__(self) -> Self:
        if self.opts.use_wandb and not importlib.util.find_spec("wandb"):
            raise RunError("--use_wandb needs the client: pip install wandb")
        with ExitStack() as self._stack:
            self._stack.callback(progress.hide)
            ranks.now_in("start-up")
            self._stack.enter_context(emergency.watched(self.emergency.end_process))
            ranks.start()
            self._stack.enter_context(heartbeat.beating(self.emergency.end_process))
            self.opts = with_paths(self.opts)
            if Path(self.opts.save_path).exists():  # another run may still be writing there
                self._claim_folder()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._stack:
            if error[0]:
                self.emergency.save_and_tell()

    def enter(self, context: AbstractContextManager[_T]) -> _T:
        """Leave it at the end."""
        return self._stack.enter_context(context)

    def own(self, part: _T) -> _T:
        """Call its `close` at the end."""
        self._stack.enter_context(closing(part))  # type: ignore[type-var]
        return part

    def begin(self, opts: Options) -> None:
        """Once the options have been checked, so that a mistake leaves no new folder behind."""
        self._stack.enter_context(hardware.tuned_for_device(opts))
        hardware.name_idle_flags(opts)
        engine = opts.engine_type if opts.samples else "no"
        precision = f"4 bits and {opts.dtype}" if opts.load_in_4bit else opts.dtype
        notice(f"{opts.pretrain} in {precision} on {ranks.size()} x {ranks.device().type}, {engine} engine")
        self._claim_folder()
        files.require_writable(Path(opts.save_path), "--save_path")
        if opts.trains and ranks.rank() == 0:
            files.require_writable(Path(opts.ckpt_path), "--ckpt_path")
            if not Path(opts.ckpt_path).samefile(opts.save_path):
                self.enter(files.claim(Path(opts.ckpt_path), "--ckpt_path"))

    def _claim_folder(self) -> None:
        if self.opts.trains and not self._has_folder:
            self._stack.enter_context(files.claim(Path(self.opts.save_path)))
            self._has_folder = True


def with_paths(opts: Options) -> Options:
    save_path = opts.save_path or ranks.gather(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")[0]
    return replace(opts, save_path=save_path, ckpt_path=opts.ckpt_path or save_path)
