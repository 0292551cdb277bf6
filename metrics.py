"""What a run records: the console, metrics.jsonl, TensorBoard, W&B and trajectories. Rank 0 writes it all."""

import fcntl
import importlib.metadata
import json
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

import ranks
from engine import Group
from errors import RunError, first_line, notice
from options import Options

_LIBRARIES = ("torch", "transformers", "peft", "datasets", "sglang", "math-verify", "lora-grpo")


@contextmanager
def timed(metrics: dict[str, float], tag: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    metrics[tag] = time.perf_counter() - began


def logged_rows(folder: Path) -> list[dict[str, float]]:
    """The rows of a run's metrics.jsonl, without one that a crash cut short."""
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


class Log:
    def __init__(self, opts: Options, first_step: int | None) -> None:
        """What an earlier launch logged from `first_step` on is dropped, since those steps will be run again."""
        self._opts, self._folder, self._writes = opts, Path(opts.save_path), ranks.rank() == 0
        self._durations: list[float] = []
        self._wandb: Any = None
        if not self._writes:
            return
        if first_step is not None:
            self._keep([row for row in logged_rows(self._folder) if row["step"] < first_step])
            for file in self._folder.glob("trajectories/step*.jsonl"):
                if file.stem[4:].isdigit() and int(file.stem[4:]) >= first_step:
                    file.unlink()
            _replace(self._folder / "options.json", json.dumps(asdict(opts) | {"versions": _versions()}, indent=1))
        self._board = SummaryWriter(str(self._folder / "tensorboard"), purge_step=first_step)
        if opts.use_wandb:
            self._start_wandb(resumes=first_step != 0)

    def _start_wandb(self, resumes: bool) -> None:
        import wandb

        saved_id = self._folder / "wandb_id"
        try:
            self._wandb = wandb.init(
                project=self._opts.wandb_project,
                name=self._opts.wandb_run_name or None,
                id=saved_id.read_text() if resumes and saved_id.exists() else None,
                resume="allow",
                dir=self._folder,
                config=asdict(self._opts),
            )
        except wandb.Error as error:
            raise RunError(f"--use_wandb: {first_line(error)}") from error
        saved_id.write_text(self._wandb.id)
        self._wandb.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume

    def _keep(self, rows: list[dict[str, float]]) -> None:
        _replace(self._folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if not (self._writes and metrics):
            return
        row = {"step": step} | metrics
        if self._opts.mode == "bench":  # a second bench takes the place of the first
            self._keep([old for old in logged_rows(self._folder) if (old["step"], old.keys()) != (step, row.keys())])
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        for tag, value in metrics.items():
            self._board.add_scalar(tag, value, step)
        self._board.flush()
        if self._wandb:
            self._wandb.log(row)

    def progress(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self._durations = [*self._durations[-4:], metrics["time/step"]]
        left = timedelta(seconds=round(sum(self._durations) / len(self._durations) * (steps - step)))
        notice(
            f"step {step}/{steps}  reward {metrics['rollout/reward']:.3f}"
            f"  length {metrics['rollout/response_len']:.1f}"
            f"  tied {metrics['rollout/tied_groups']:.0%}  gap {metrics['sync/logprob_gap']:.0e}  "
            f"{metrics['time/step']:.1f} s  about {left} left"
        )

    def replies(self, step: int, groups: Sequence[Group]) -> None:
        if not self._writes:
            return
        for number, group in enumerate(groups[:3]):
            text = f"{group.prompt.text}\n[gold] {group.prompt.answer}"
            for pick in (max, min):
                reply = pick(group.replies, key=lambda reply: reply.reward)
                text += f"\n\n[reward {reply.reward:g}: {reply.rewards}]\n{reply.text}"
            # Indented, all of it is one Markdown code block, whatever a reply contains.
            self._board.add_text(f"samples/{number}", textwrap.indent(text, "    ", lambda line: True), step)
        if self._opts.save_trajectories:
            (self._folder / "trajectories").mkdir(exist_ok=True)
            lines = "".join(json.dumps(row) + "\n" for group in groups for row in _trajectories(group))
            _replace(self._folder / "trajectories" / f"step{step}.jsonl", lines)

    def close(self) -> None:
        if self._writes:
            self._board.close()
        if self._wandb:
            self._wandb.finish()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make the run's folder, and keep a second training run out of it while this one lives."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error}") from error
    with lock:
        try:
            if ranks.rank() == 0:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise RunError(f"another run is training in {folder}: choose another --save_path") from error
        except OSError:
            pass  # some network file systems have no locks
        yield


def _trajectories(group: Group) -> Iterator[dict[str, Any]]:
    prompt = group.prompt
    for reply in group.replies:
        yield {
            "prompt_index": prompt.index,
            "prompt": prompt.text,
            "answer": prompt.answer,
            "response": reply.text,
            "prompt_ids": prompt.ids,
            "response_ids": reply.ids,
            "logprobs": reply.logprobs,
            "finished": reply.finished,
            "weight_version": group.version,
            "rewards": reply.rewards,
            "reward": reply.reward,
            "advantage": reply.advantage,
        }


def _replace(file: Path, text: str) -> None:
    partial = file.with_name(f".{file.name}")
    partial.write_text(text)
    partial.replace(file)


def _versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions
