"""Where curves are shown: TensorBoard, and Weights & Biases."""

import textwrap
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from lora_grpo.errors import RunError, first_line
from lora_grpo.run import files


class Board:
    """TensorBoard's event file. torch's own writer works in a thread, which answers a full disk with a traceback."""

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


class Wandb:
    def __init__(self, folder: Path, options: dict[str, Any], resumes: bool) -> None:
        import wandb

        saved_id = folder / "wandb_id"
        try:
            self._run = wandb.init(
                project=options["wandb_project"],
                name=options["wandb_run_name"] or None,
                id=saved_id.read_text() if resumes and saved_id.exists() else None,
                resume="allow",
                mode="offline" if options["use_wandb"] == "offline" else None,
                dir=folder,
                config=options,
            )
        except wandb.Error as error:
            raise RunError(f"--use_wandb: {first_line(error)}") from error
        files.replace(saved_id, self._run.id)
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step} | values)

    def close(self) -> None:
        self._run.finish()
