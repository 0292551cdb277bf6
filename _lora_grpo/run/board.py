"""TensorBoard's event file. torch's own writer works in a thread, which answers a full disk with a traceback."""

import textwrap
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from _lora_grpo.run import files


class Board:
    def __init__(self, folder: Path, first_step: int | None) -> None:
        """What earlier launches logged from `first_step` on is hidden."""
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"  # TensorBoard reads them in order of name
        with files.writing(folder):
            folder.mkdir(exist_ok=True)
        self._append(Event(step=first_step, file_version="brain.Event:2"))
        if first_step is not None:
            self._append(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._append(*(Event(step=step, summary=summary.scalar(tag, value)) for tag, value in values.items()))

    def text(self, step: int, tag: str, text: str) -> None:
        block = textwrap.indent(text, "    ", lambda line: True)  # one Markdown code block, whatever it contains
        block = block.encode(errors="replace").decode()
        self._append(Event(step=step, summary=summary.text(tag, block)))

    def options(self, step: int, options: dict[str, Any]) -> None:
        """Under Text, to read, and under HParams, to compare runs."""
        self.text(step, "options", "\n".join(f"{name}: {value!r}" for name, value in options.items()))
        plain = {name: value if isinstance(value, int | float) else ascii(value) for name, value in options.items()}
        self._append(Event(step=step, summary=hparams_pb(plain)))

    def _append(self, *events: Event) -> None:
        with files.writing(self._path), self._path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())
