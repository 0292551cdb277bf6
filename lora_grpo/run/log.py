"""What a run records: the console, metrics.jsonl, TensorBoard, W&B and its replies. Rank 0 writes it all."""

from __future__ import annotations

import importlib.metadata
import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo import ranks
from lora_grpo.errors import RunError, notice
from lora_grpo.flags import stored
from lora_grpo.records import Group
from lora_grpo.run import console, files, memory, trajectories
from lora_grpo.run.aside import Aside
from lora_grpo.run.board import Board, Wandb
from lora_grpo.run.console import Row
from lora_grpo.run.lock import turn_at

if TYPE_CHECKING:
    from options import Options

_LIBRARIES = ("torch", "transformers", "peft", "datasets", "sglang", "math-verify", "lora-grpo")


@contextmanager
def timed(metrics: Row, tag: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    metrics[tag] = time.perf_counter() - began


def logged_rows(folder: Path) -> list[Row]:
    """The rows of a run's metrics.jsonl, without any that a crash cut short."""
    file, rows = folder / "metrics.jsonl", []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def is_of_bench(row: Row) -> bool:
    """Bench logs under the same steps as training, in rows of its own."""
    return any(tag.startswith("bench/") for tag in row)


class Log:
    def __init__(self, opts: Options, first_step: int, lock: AbstractContextManager[Any]) -> None:
        """Training sets aside what was logged from `first_step` on, since it runs those steps again.

        A stop waits for `lock`, and so leaves no row half written.
        """
        self._opts, self._folder, self._lock = opts, Path(opts.save_path), lock
        self._writes = ranks.rank() == 0 and opts.mode != "chat"
        self.aside = Aside(self._folder)
        self._newest: deque[Row] = deque(maxlen=console.WINDOW)
        self._wandb: Wandb | None = None
        if not self._writes:
            return
        is_training = opts.trains
        self._board = Board(self._folder / "tensorboard", first_step if is_training else None)
        if is_training:
            with self._editing():
                self._set_aside_from(first_step)
            self._newest.extend(row for row in logged_rows(self._folder) if "time/step" in row)
            launch = stored.launch(opts)
            record = launch.pop("options") | launch | {"versions": _versions()}
            files.replace(self._folder / "options.json", json.dumps(record, indent=1))
            self._board.options(first_step, opts.saved())
        if opts.use_wandb:
            self._wandb = Wandb(self._folder, opts.saved(), resumes=first_step > 0 or not is_training)

    def entry(self, step: int, steps: int, groups: Sequence[Group], metrics: Row, note: str = "") -> Callable[[], None]:
        """A function that logs a finished step and prints `note`, from any thread. All ranks call this together."""
        tokens = sum(sequence.length for group in groups for _, sequence in group.sequences())
        metrics = metrics | {"perf/tokens_per_s": tokens / metrics["time/step"], "perf/memory_gb": memory.peak_gb()}

        def log() -> None:
            if self._writes:
                self._replies(step, groups)
                self.write(step, metrics)
                self._newest.append({"step": step} | metrics)
                notice(console.step_line(list(self._newest), steps, has_rewards=not self._opts.teacher_alone))
                if note:
                    notice(note)

        return log

    def write(self, step: int, metrics: Row) -> None:
        """A new row."""
        if not (self._writes and metrics):
            return
        row, path = {"step": step} | metrics, self._folder / "metrics.jsonl"
        with self._editing():
            earlier = logged_rows(self._folder) if is_of_bench(row) else []
            kept = [old for old in earlier if (old["step"], _score_tags(old)) != (step, _score_tags(row))]
            if kept != earlier:  # a second bench takes the place of the first
                self._rewrite(kept)
            with files.writing(path), path.open("ab+") as file:
                file.seek(max(0, file.tell() - 1))
                was_cut = file.read(1) not in (b"", b"\n")  # by a crash
                file.write(b"\n" * was_cut + _line(row).encode())
            self._plot(step, metrics)

    def add(self, step: int, metrics: Row) -> None:
        """More for the row of a step."""
        if not self._writes:
            return
        with self._editing():
            rows = logged_rows(self._folder)
            if row := _training_row(rows, step):
                row |= metrics
                self._plot(step, metrics)
                return self._rewrite(rows)
        self.write(step, metrics)

    def scores(self, step: int) -> Row:
        """The evaluation that is logged for a step. All ranks call this together."""
        row = ranks.gather(_training_row(logged_rows(self._folder), step) if self._writes else {})[0]
        return {tag: value for tag, value in row.items() if tag.startswith("eval/")}

    @contextmanager
    def held_out_replies(self, step: int) -> Iterator[Callable[[str, Sequence[Group]], None]]:
        """A function that takes a set's name and some of its groups. Their file appears when the block ends."""
        if not self._writes:
            yield lambda name, groups: None
            return
        beside_training = self._opts.mode == "bench" and (self._folder / "options.json").exists()
        stem = f"bench_step{step}" if beside_training else f"step{step}"  # the run's own files stay
        with files.whole_file(self._folder / "evaluations" / f"{stem}.jsonl") as file:
            rows = trajectories.Rows()
            yield lambda name, groups: file.writelines(_line({"set": name} | row) for row in rows.of(groups))

    @contextmanager
    def keeping(self, file: str, groups: list[Group]) -> Iterator[None]:
        """If an error ends the block, write the `groups` that it has added by then: they show what went wrong."""
        groups.clear()
        try:
            yield
        except Exception:
            if self._writes and groups:
                with suppress(RunError):  # which would hide the reason
                    self._write_replies(self._folder / file, groups)
                    notice(f"The last replies are in {self._folder / file}")
            raise

    def close(self) -> None:
        if self._wandb:
            self._wandb.close()

    def _replies(self, step: int, groups: Sequence[Group]) -> None:
        for number, group in enumerate(groups[:3]):
            self._board.text(step, f"samples/{number}", trajectories.best_and_worst(group))
        if self._opts.save_trajectories:
            self._write_replies(self._folder / "trajectories" / f"step{step}.jsonl", groups)

    def _write_replies(self, path: Path, groups: Sequence[Group]) -> None:
        with files.whole_file(path) as file:
            file.writelines(map(_line, trajectories.Rows().of(groups)))

    def _set_aside_from(self, first_step: int) -> None:
        rows = logged_rows(self._folder)
        if later := [row for row in rows if row["step"] >= first_step]:
            files.replace(self.aside.place_for(self._folder / "metrics.jsonl"), "".join(map(_line, later)))
        for file in [*self._folder.glob("trajectories/step*.jsonl"), *self._folder.glob("evaluations/step*.jsonl")]:
            number = file.stem.removeprefix("step")
            if number.isdecimal() and int(number) >= first_step:
                self.aside.move(file)
        self._rewrite([row for row in rows if row["step"] < first_step])
        if self.aside.folder:
            notice(f"What was logged from step {first_step} on has moved to {self.aside.folder}")

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """For any change to metrics.jsonl, which a bench may write beside the run."""
        with self._lock, turn_at(self._folder / "metrics.jsonl"):
            yield

    def _rewrite(self, rows: list[Row]) -> None:
        files.replace(self._folder / "metrics.jsonl", "".join(map(_line, rows)))

    def _plot(self, step: int, metrics: Row) -> None:
        self._board.scalars(step, metrics)
        if self._wandb:
            self._wandb.scalars(step, metrics)


def _training_row(rows: list[Row], step: int) -> Row:
    return next((row for row in rows if row["step"] == step and not is_of_bench(row)), {})


def _score_tags(row: Row) -> set[str]:
    return {tag for tag in row if "@" in tag}


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"


def _versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions
