"""What a run records: the console, metrics.jsonl, TensorBoard, W&B and its replies. Rank 0 writes it all.

metrics.jsonl has one row a step, and is the record that a resume trusts: a step whose row has its held-out scores is
not evaluated again. A launch that trains steps again moves their old rows and replies to `set_aside/` first.
"""

from __future__ import annotations

import importlib.metadata
import json
import textwrap
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from lora_grpo import ranks
from lora_grpo.cli import stored
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.logs import trajectories
from lora_grpo.records import Group
from lora_grpo.runtime import files, memory
from lora_grpo.runtime.files import Archive, turn_at

if TYPE_CHECKING:
    from options import Options


class TensorBoard:
    def __init__(self, folder: Path, first_step: int | None) -> None:
        """What earlier launches logged from `first_step` on is hidden."""
        self._folder = folder
        with files.writing(folder):
            self._writer = SummaryWriter(str(folder), purge_step=first_step)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        with files.writing(self._folder):
            for tag, value in values.items():
                self._writer.add_scalar(tag, value, step)
            self._writer.flush()  # a run that is stopped closes nothing

    def text(self, step: int, tag: str, text: str) -> None:
        block = textwrap.indent(text, "    ", lambda line: True)  # one Markdown code block, whatever it contains
        with files.writing(self._folder):
            self._writer.add_text(tag, block.encode(errors="replace").decode(), step)

    def options(self, step: int, options: dict[str, Any]) -> None:
        """Under Text, to read, and under HParams, to compare runs. `add_hparams` would start a run of its own."""
        self.text(step, "options", "\n".join(f"{name}: {value!r}" for name, value in options.items()))
        plain = {name: value if isinstance(value, int | float) else ascii(value) for name, value in options.items()}
        self._writer._get_file_writer().add_summary(hparams_pb(plain), step)

    def close(self) -> None:
        with suppress(OSError):  # the run has failed on it already
            self._writer.close()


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


Row = dict[str, float]

WINDOW = 10  # steps of the running mean
_LEARNED = {"rollout/reward": "reward", "actor/nll": "nll", "actor/teacher_kl": "teacher KL"}
_MISHAPS = {  # shown only if there were any
    "rollout/reward_failures": "failed {:.0%}",
    "rollout/forfeited": "forfeited {:.0%}",
    "actor/skipped_updates": "skipped updates {:.0f} (fp16)",
}
_FACTS = {
    "rollout/response_len": "length {:.1f}",
    "rollout/turns": "turns {:.1f}",
    "rollout/truncated": "cut {:.0%}",
    "rollout/tied_groups": "tied {:.0%}",
    "actor/entropy": "entropy {:.2f}",
    "sync/logprob_gap": "gap {:.0e}",
    "time/step": "{:.1f} s",
}


def step_line(rows: Sequence[Row], steps: int, has_rewards: bool) -> str:
    """For the last of the newest rows of metrics.jsonl."""
    row = rows[-1]
    shown = row.keys() - (() if has_rewards else ("rollout/reward", "rollout/tied_groups"))
    cells = [f"step {row['step']}/{steps}"]
    for tag, name in _LEARNED.items():
        if tag in shown:
            cells.append(f"{name} {row[tag]:.3f} (mean {fmean(one[tag] for one in rows if tag in one):.3f})")
        if tag == "rollout/reward" and len(parts := _rewards(row)) > 1:
            cells += [f"{part} {value:.2f}" for part, value in parts.items()]
    cells += [form.format(row[tag]) for tag, form in _MISHAPS.items() if row.get(tag)]
    cells += [form.format(row[tag]) for tag, form in _FACTS.items() if tag in shown]
    seconds = fmean(one["time/step"] for one in rows[-5:]) * (steps - row["step"])
    return "  ".join([*cells, f"about {timedelta(seconds=round(seconds))} left"])


def _rewards(row: Row) -> Row:
    """Each reward's mean. The parts that one returns as a dict are left to the curves."""
    found = {}
    for tag, value in row.items():
        name = tag.removeprefix("rollout/reward_").replace("environment/success", "success")
        if "/" not in name and name not in ("step", "std", "failures"):
            found[name] = value
    return found


_OF_REPLIES = ("trajectories", "samples", "evaluations")  # folders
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
    def __init__(self, opts: Options, first_step: int, lock: AbstractContextManager[Any], writes: bool = True) -> None:
        """Training sets aside what was logged from `first_step` on, since it runs those steps again.

        A stop waits for `lock`, and so leaves no row half written.
        """
        self._opts, self._folder, self._lock = opts, Path(opts.save_path), lock
        self._writes = writes and ranks.rank() == 0
        self._archive = Archive(self._folder)
        self._newest: deque[Row] = deque(maxlen=WINDOW)
        self._wandb: Wandb | None = None
        if not self._writes:
            return
        is_training = opts.trains
        self._tensorboard = TensorBoard(self._folder / "tensorboard", first_step if is_training else None)
        if is_training:
            with self._editing():
                self._set_aside_from(first_step)
            self._newest.extend(row for row in logged_rows(self._folder) if "time/step" in row)
            launch = stored.launch(opts)
            record = launch.pop("options") | launch | {"versions": _versions()}
            files.replace(self._folder / "options.json", json.dumps(record, indent=1))
            self._tensorboard.options(first_step, opts.saved())
        if opts.use_wandb:
            self._wandb = Wandb(self._folder, opts.saved(), resumes=first_step > 0 or not is_training)

    def entry(self, step: int, steps: int, groups: Sequence[Group], metrics: Row) -> Callable[[], None]:
        """A function that logs a finished step, from any thread. All ranks call this together."""
        tokens = sum(sequence.length for group in groups for _, sequence in group.sequences())
        metrics = metrics | {"perf/tokens_per_s": tokens / metrics["time/step"], "perf/memory_gb": memory.peak_gb()}

        def log() -> None:
            if self._writes:
                self._replies(step, groups)
                self.write(step, metrics)
                self._newest.append({"step": step} | metrics)
                notice(step_line(list(self._newest), steps, has_rewards=not self._opts.teacher_alone))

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
        beside_training = not self._opts.trains and (self._folder / "options.json").exists()
        stem = f"bench_step{step}" if beside_training else f"step{step}"  # the run's own files stay
        with files.whole_file(self._folder / "evaluations" / f"{stem}.jsonl") as file:
            rows = trajectories.Rows(self._folder)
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
        if self._writes:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.close()

    def _replies(self, step: int, groups: Sequence[Group]) -> None:
        for number, group in enumerate(groups[:3]):
            self._tensorboard.text(step, f"samples/{number}", trajectories.best_and_worst(group))
        if self._opts.save_trajectories:
            self._write_replies(self._folder / "trajectories" / f"step{step}.jsonl", groups)
        elif sample := trajectories.sample(groups, step):
            self._write_replies(self._folder / "samples" / f"step{step}.jsonl", sample)

    def _write_replies(self, path: Path, groups: Sequence[Group]) -> None:
        with files.whole_file(path) as file:
            file.writelines(map(_line, trajectories.Rows(self._folder).of(groups)))

    def _set_aside_from(self, first_step: int) -> None:
        rows = logged_rows(self._folder)
        if later := [row for row in rows if row["step"] >= first_step]:
            files.replace(self._archive.place_for(self._folder / "metrics.jsonl"), "".join(map(_line, later)))
        for file in [file for name in _OF_REPLIES for file in self._folder.glob(f"{name}/step*.jsonl")]:
            number = file.stem.removeprefix("step")
            if number.isdecimal() and int(number) >= first_step:
                self._archive.move(file)
        self._rewrite([row for row in rows if row["step"] < first_step])
        if self._archive.folder:
            notice(f"What was logged from step {first_step} on has moved to {self._archive.folder}")

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """For any change to metrics.jsonl, which a bench may write beside the run."""
        with self._lock, turn_at(self._folder / "metrics.jsonl"):
            yield

    def _rewrite(self, rows: list[Row]) -> None:
        files.replace(self._folder / "metrics.jsonl", "".join(map(_line, rows)))

    def _plot(self, step: int, metrics: Row) -> None:
        self._tensorboard.scalars(step, metrics)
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
