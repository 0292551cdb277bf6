"""What a run records: the console, metrics.jsonl, TensorBoard, W&B and its replies. Rank 0 writes it all."""

import importlib.metadata
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import ranks
from _lora_grpo.run import files
from _lora_grpo.run.board import Board
from _lora_grpo.run.lock import claim as claim
from engine import Group, Reply
from errors import RunError, first_line, notice
from options import Options

_LIBRARIES = ("torch", "transformers", "peft", "datasets", "sglang", "math-verify", "lora-grpo")
_Row = dict[str, float]


@contextmanager
def timed(metrics: dict[str, float], tag: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    metrics[tag] = time.perf_counter() - began


def logged_rows(folder: Path) -> list[_Row]:
    """The rows of a run's metrics.jsonl, without any that a crash cut short."""
    file, rows = folder / "metrics.jsonl", []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class Log:
    def __init__(self, opts: Options, first_step: int | None) -> None:
        """What an earlier launch logged from `first_step` on is set aside, since those steps will be run again."""
        self._opts, self._folder, self._writes = opts, Path(opts.save_path), ranks.rank() == 0
        self._durations: list[float] = []
        self._wandb: Any = None
        self._aside: Path | None = None
        if not self._writes:
            return
        self._board = Board(self._folder / "tensorboard", first_step)
        if first_step is not None:
            self._set_aside_from(first_step)
            _replace(self._folder / "options.json", json.dumps(asdict(opts) | {"versions": _versions()}, indent=1))
            self._board.options(first_step, asdict(opts))
        if opts.use_wandb:
            self._start_wandb(resumes=first_step != 0)

    def write(self, step: int, metrics: _Row) -> None:
        """A new row."""
        if not (self._writes and metrics):
            return
        row = {"step": step} | metrics
        if self._opts.mode == "bench":  # a second bench takes the place of the first
            self._rewrite([old for old in logged_rows(self._folder) if (old["step"], old.keys()) != (step, row.keys())])
        path = self._folder / "metrics.jsonl"
        with files.writing(path), path.open("a") as file:
            file.write(_line(row))
        self._plot(step, metrics)

    def add(self, step: int, metrics: _Row) -> None:
        """More for the row of a step."""
        if not self._writes:
            return
        rows = logged_rows(self._folder)
        if row := _training_row(rows, step):
            row |= metrics
            self._plot(step, metrics)
            self._rewrite(rows)
        else:
            self.write(step, metrics)

    def row(self, step: int) -> _Row:
        """What is logged for a step, as rank 0 sees it."""
        return _training_row(logged_rows(self._folder), step) if self._writes else {}

    def progress(self, step: int, steps: int, metrics: _Row) -> None:
        self._durations = [*self._durations[-4:], metrics["time/step"]]
        left = timedelta(seconds=round(sum(self._durations) / len(self._durations) * (steps - step)))
        has_rewards = self._opts.rewards or self._opts.environment or not self._opts.teacher
        cells = [f"step {step}/{steps}"]
        if has_rewards:
            cells.append(f"reward {metrics['rollout/reward']:.3f}")
        if "actor/teacher_kl" in metrics:
            cells.append(f"teacher KL {metrics['actor/teacher_kl']:.3f}")
        cells.append(f"length {metrics['rollout/response_len']:.1f}")
        if has_rewards:
            cells.append(f"tied {metrics['rollout/tied_groups']:.0%}")
        cells += [f"gap {metrics['sync/logprob_gap']:.0e}", f"{metrics['time/step']:.1f} s", f"about {left} left"]
        notice("  ".join(cells))

    def replies(self, step: int, groups: Sequence[Group]) -> None:
        if not self._writes:
            return
        for number, group in enumerate(groups[:3]):
            text = f"{group.prompt.text}\n[gold] {group.prompt.answer}"
            scored = [reply for reply in group.replies if reply.reward is not None]
            for pick in (max, min) if scored else ():
                reply = pick(scored, key=lambda reply: reply.reward or 0.0)
                text += f"\n\n[reward {reply.reward:g}: {reply.rewards}]\n{_transcript(reply)}"
            self._board.text(step, f"samples/{number}", text)
        if self._opts.save_trajectories:
            with files.whole_file(self._folder / "trajectories" / f"step{step}.jsonl") as file:
                file.writelines(_line(row) for group in groups for row in _trajectories(group))

    @contextmanager
    def held_out_replies(self, step: int) -> Iterator[Callable[[str, Sequence[Group]], None]]:
        """A function that takes a set's name and some of its groups. Their file appears when the block ends."""
        if not self._writes:
            yield lambda name, groups: None
            return
        beside_training = self._opts.mode == "bench" and (self._folder / "options.json").exists()
        stem = f"bench_step{step}" if beside_training else f"step{step}"  # the run's own files stay
        with files.whole_file(self._folder / "evaluations" / f"{stem}.jsonl") as file:

            def save(name: str, groups: Sequence[Group]) -> None:
                file.writelines(_line({"set": name} | row) for group in groups for row in _trajectories(group))

            yield save

    def set_aside(self, path: Path) -> Path:
        """Move one of the run's files or folders to where nothing will overwrite it."""
        target = self._place_aside(path)
        with files.writing(target):
            return path.rename(target)

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()

    def _set_aside_from(self, first_step: int) -> None:
        rows = logged_rows(self._folder)
        if later := [row for row in rows if row["step"] >= first_step]:
            _replace(self._place_aside(self._folder / "metrics.jsonl"), "".join(map(_line, later)))
        for file in [*self._folder.glob("trajectories/step*.jsonl"), *self._folder.glob("evaluations/step*.jsonl")]:
            number = file.stem.removeprefix("step")
            if number.isdecimal() and int(number) >= first_step:
                self.set_aside(file)
        self._rewrite([row for row in rows if row["step"] < first_step])
        if self._aside:
            notice(f"What was logged from step {first_step} on has moved to {self._aside}")

    def _place_aside(self, path: Path) -> Path:
        parent = self._folder / "set_aside"
        with files.writing(parent):
            if not self._aside:
                parent.mkdir(exist_ok=True)
                self._aside = parent / Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent)).name
                self._aside.chmod(parent.stat().st_mode)
            target = self._aside / path.relative_to(self._folder)
            target.parent.mkdir(exist_ok=True)
        return target

    def _rewrite(self, rows: list[_Row]) -> None:
        _replace(self._folder / "metrics.jsonl", "".join(map(_line, rows)))

    def _plot(self, step: int, metrics: _Row) -> None:
        self._board.scalars(step, metrics)
        if self._wandb:
            self._wandb.log({"step": step} | metrics)

    def _start_wandb(self, resumes: bool) -> None:
        import wandb

        saved_id = self._folder / "wandb_id"
        try:
            self._wandb = wandb.init(
                project=self._opts.wandb_project,
                name=self._opts.wandb_run_name or None,
                id=saved_id.read_text() if resumes and saved_id.exists() else None,
                resume="allow",
                mode="offline" if self._opts.use_wandb == "offline" else None,
                dir=self._folder,
                config=asdict(self._opts),
            )
        except wandb.Error as error:
            raise RunError(f"--use_wandb: {first_line(error)}") from error
        _replace(saved_id, self._wandb.id)
        self._wandb.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume


def _training_row(rows: list[_Row], step: int) -> _Row:
    """Bench logs under the same steps, in rows of its own."""
    found = (row for row in rows if row["step"] == step and not any(tag.startswith("bench/") for tag in row))
    return next(found, {})


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"


def _transcript(reply: Reply) -> str:
    if len(reply.messages) <= 1:
        return reply.text
    lines = []
    for message in reply.messages:
        calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
        lines.append(" ".join([f"[{message['role']}]", str(message.get("content") or ""), *calls]))
    return "\n".join(lines)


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
            "mask": reply.mask,
            "messages": reply.messages,
            "finished": reply.finished,
            "weight_version": group.version,
            "rewards": reply.rewards,
            "reward": reply.reward,
            "advantage": reply.advantage,
        }


def _replace(path: Path, text: str) -> None:
    with files.whole_file(path) as file:
        file.write(text)


def _versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions
