"""What happens around the loop's steps: logging, evaluating and saving, in an order that any stop leaves whole."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ckpt
import evaluation
import ranks
from _lora_grpo.run import export, memory, resume
from _lora_grpo.run.rescue import Rescue
from engine import Group
from errors import notice
from metrics import Log
from options import Options
from probe import Probe
from prompts import Prompts
from rewards import Rewards
from rollout import Rollout
from sync import Sync
from trainer import Trainer


@dataclass
class Outcome:
    adapter: Path  # a plain PEFT folder
    scores: dict[str, float]  # of the last evaluation, by tag


@dataclass
class Run:
    opts: Options  # with every `auto` and default path filled in
    done: int  # steps that are trained, by an earlier launch too
    steps: int
    rollout: Rollout
    trainer: Trainer
    sync: Sync
    probe: Probe
    log: Log
    held_out: list[Prompts]
    rewards: Rewards
    rescue: Rescue = field(default_factory=Rescue)
    _scores: dict[str, list[evaluation.Result]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._launch = resume.launch(self.opts)
        self._tokenizer = export.tokenizer_files(self.trainer.policy.base, self.opts) if ranks.rank() == 0 else {}

    def steps_to_go(self) -> Iterator[int]:
        """The steps that are left, counted from 1. First comes the evaluation of step 0, or one that was cut short."""
        self.rewards.progress.global_step, self.rewards.progress.max_steps = self.done, self.steps
        if self._evaluation_is_due() and not self._logged_scores():
            self._evaluate_and_log()
        while not self._is_over():
            ranks.now_in(f"the sampling of step {self.done + 1}")
            yield self.done + 1

    def record(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None:
        """Log a finished step, and save and evaluate where that is due. Once it is logged, no stop loses the step."""
        self.done, began = step, time.perf_counter()
        self.rewards.progress.global_step = step
        snapshot = self._snapshot()
        metrics["time/step"] += time.perf_counter() - began
        tokens = sum(reply.length for group in groups for reply in group.replies)
        metrics["perf/tokens_per_s"] = tokens / metrics["time/step"]
        metrics["perf/memory_gb"] = memory.peak_gb()

        def log() -> None:
            self.log.replies(step, groups)
            self.log.write(step, metrics)
            self.log.progress(step, self.steps, metrics)

        self.rescue.keep(snapshot, log, self.opts)
        if self.opts.save_steps and step % self.opts.save_steps == 0:
            self.rescue.settle()
            self.rescue.save()
            ranks.barrier()
        if self._evaluation_is_due():
            self._evaluate_and_log()

    def finish(self) -> Outcome:
        """Save the final adapter, and sum the run up."""
        folder = Path(self.opts.save_path)
        if snapshot := self._snapshot()():
            with self.rescue.lock:
                ckpt.keep_earlier_final(self.opts, self.done)
                ckpt.write(snapshot, folder / ckpt.FINAL)
                self.rescue.forget()
        ranks.barrier()
        if self._scores:
            notice(f"\n{evaluation.table(self._scores)}\n")
        if self.opts.save_best and (best := ckpt.best(self.opts)):
            notice(f"Best:    {best.path} (step {best.step})")
        notice(f"Adapter: {folder / ckpt.FINAL}\nCurves:  tensorboard --logdir {folder / 'tensorboard'}")
        return Outcome(folder / ckpt.FINAL, self._logged_scores())

    def evaluate(self, step: int) -> list[evaluation.Result]:
        """Score the engine's live weights on the held-out sets."""
        return evaluation.evaluate(
            self.rollout,
            self.held_out,
            self.rewards.weights,
            self.trainer.policy.base.stop_ids,
            self.opts,
            step,
            log=self.log,
            teacher_kl=self.trainer.teacher_kl if self.opts.teacher else None,
        )

    def _is_over(self) -> bool:
        return self.done >= self.steps or self.rollout.exhausted()

    def _evaluation_is_due(self) -> bool:
        return bool(self.held_out) and (self.done % self.opts.eval_steps == 0 or self._is_over())

    def _logged_scores(self) -> dict[str, float]:
        row = ranks.gather(self.log.row(self.done))[0]
        return {tag: value for tag, value in row.items() if tag.startswith("eval/")}

    def _evaluate_and_log(self) -> None:
        step = self.done
        self.rescue.settle()
        with self.sync.current(step):
            self._scores[f"step {step}"] = results = self.evaluate(step)
        tags = evaluation.tags("eval", results)
        if step == 0 and self.opts.teacher:  # so that the curve of training begins at the untrained model
            tags["actor/teacher_kl"] = next(result.mean for result in results if result.measure == "teacher_kl")
        headline = evaluation.headline(results, self.held_out[0].name, self.rewards.weights)
        if self.opts.save_best and headline:
            self._save_if_best(headline)
        with self.rescue.lock:
            self.log.add(step, tags)  # last, since this marks the evaluation as done

    def _save_if_best(self, result: evaluation.Result) -> None:
        score = {"of": result.name, "rewards": self.rewards.weights, "value": result.mean}
        if not ranks.gather(ranks.rank() == 0 and self._beats_best(score))[0]:
            return
        if snapshot := self._snapshot(score=score)():
            with self.rescue.lock:
                ckpt.write(snapshot, Path(self.opts.save_path) / ckpt.BEST)
        ranks.barrier()

    def _beats_best(self, score: dict[str, Any]) -> bool:
        best = ckpt.best(self.opts)
        if not best:
            return True
        earlier = best.state["score"]
        same_measure = (earlier["of"], earlier["rewards"]) == (score["of"], score["rewards"])
        if not same_measure or (self.done == 0 and not self.opts.load_checkpoint):
            notice(f"{best.path} was chosen by another run or measure, and is now {self.log.set_aside(best.path)}")
            return True
        if score["of"].endswith("/teacher_kl"):
            return score["value"] < earlier["value"]
        return score["value"] > earlier["value"]

    def _snapshot(self, **more: Any) -> Callable[[], ckpt.Snapshot | None]:
        ranks.now_in(f"the saving of step {self.done}")
        self.rescue.settle()  # one travels at a time
        state = {"data": self.rollout.position()} | self._launch | more
        return ckpt.snapshot(self.trainer, self.sync, self.done, state, self._tokenizer)
