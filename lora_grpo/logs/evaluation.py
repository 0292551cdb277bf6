"""Held-out scores, during training and over saved checkpoints.

The measures of an evaluation: their tags, and their table.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from lora_grpo import ranks
from lora_grpo.adapters import Adapter
from lora_grpo.addons import bench
from lora_grpo.addons.distillation import Teacher
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import notice
from lora_grpo.logs import trajectories
from lora_grpo.logs.log import Log, logged_rows
from lora_grpo.model.sharded import Policy
from lora_grpo.records import Group, Reply, Sampling
from lora_grpo.runtime import resume, saved

if TYPE_CHECKING:
    from options import Options

Values = list[list[float]]  # a row for each problem, a value for each reply
# What a score must be read beside, and how each is shown: a low one may only mean that the replies were cut off.
FACTS = {"response_len": ".1f", "truncated": ".1%", "left_out": ".0f", "reward_failures": ".1%"}


@dataclass
class Result:
    """One measure of one set. Replies that a reward does not apply to are left out of it."""

    of: str  # the set
    measure: str  # a reward or a part of one, `reward` for their weighted sum, `teacher_kl`, `nll`, or a fact
    values: Values
    n: int  # replies a problem
    is_fact: bool = False  # one of `FACTS`, and not a reward of that name

    @property
    def name(self) -> str:
        return f"{self.of}/{self.measure}"

    @property
    def heading(self) -> str:
        """Facts follow the scores of their set, so they do not name it again."""
        return self.measure if self.is_fact else self.name

    @property
    def mean(self) -> float:
        return fmean(map(fmean, self.values))

    @property
    def standard_error(self) -> float:
        """Over problems, since replies to one problem are not independent."""
        return stdev(map(fmean, self.values)) / math.sqrt(len(self.values)) if len(self.values) > 1 else math.nan

    def __str__(self) -> str:
        if self.is_fact:
            return format(self.mean, FACTS[self.measure])
        if self.measure == "accuracy":
            return f"{self.mean:.1%} ± {self.standard_error:.1%}"
        return f"{self.mean:.3f} ± {self.standard_error:.3f}"

    def metrics(self, prefix: str) -> dict[str, float]:
        if self.is_fact:
            return {f"{prefix}/{self.name}": self.mean}
        n = self.n
        found = {f"mean@{n}": self.mean}
        choices = {2**power for power in range(1, n.bit_length())} | {n}
        for k in sorted(choices - {1}) if self.measure != "teacher_kl" else ():
            found[f"best@{k}"] = fmean(best_of(row, min(k, len(row))) for row in self.values)
            found[f"worst@{k}"] = -fmean(best_of([-value for value in row], min(k, len(row))) for row in self.values)
            if self.measure == "accuracy":
                found[f"pass@{k}"] = found[f"best@{k}"]  # the same thing, for values of 0 and 1
        return {f"{prefix}/{self.name}/{tag}": value + 0.0 for tag, value in found.items()}  # no negative zero


def best_of(values: Sequence[float], k: int) -> float:
    """The mean, over every way to choose k of the values, of the largest chosen."""
    times_largest = (math.comb(below, k - 1) for below in range(len(values)))
    total = sum(value * times for value, times in zip(sorted(values), times_largest, strict=True))
    return total / math.comb(len(values), k)


def table(results: dict[str, list[Result]]) -> str:
    """A line for each label, with standard errors."""
    names = {(result.of, result.heading): result.heading for row in results.values() for result in row}
    lines = [["", *names.values()]]
    for label, row in results.items():
        cells = {(result.of, result.heading): str(result) for result in row}
        lines.append([label, *(cells.get(name, "") for name in names)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ([cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


_CHUNK = 128  # problems a rank at a time, which bounds the image features and the replies held
Sample = Callable[[Prompts, list[int], Sampling, dict[str, float], int], list[Group]]  # `Rollout.held_out`
Save = Callable[[str, Sequence[Group]], None]  # see `Log.held_out_replies`
_BASE = "base"
_LOSSES = ("nll", "teacher_kl")  # measures of which less is better
_CLEAR = 2  # standard errors


class Evaluator:
    """All ranks call its methods together."""

    def __init__(
        self,
        sets: Sequence[Prompts],
        sample: Sample,
        rewards: dict[str, float],
        stop_ids: tuple[int, ...],
        teacher: Teacher | None,
        log: Log,
        opts: Options,
    ) -> None:
        self.sets, self._sample, self._rewards, self._teacher = sets, sample, rewards, teacher
        self._log, self._opts = log, opts
        self._as_in_training = Sampling(
            opts.eval_n_samples, opts.generate_max_len, opts.temperature, opts.top_p, stop_ids, tuple(opts.stop)
        )
        # What the run trains on comes first, and their sum where that says more.
        self._measures = list(rewards) if list(rewards) in ([], ["accuracy"]) else [*rewards, "reward"]
        self._judged_by = "reward" if rewards and "accuracy" not in rewards else "accuracy"  # what was fixed or broken
        self._results: dict[str, list[Result]] = {}
        self.nll: Callable[[Prompts, list[int]], Values] | None = None  # a warm-up's loss on some rows
        self._newest: dict[int, dict[str, float]] = {}  # the tags of the last evaluation, by its step
        self._attempts: dict[tuple[str, str], dict[int, bench.Attempt]] = {}  # in bench, by label and set

    def evaluate(self, step: int, label: str) -> list[Result]:
        """Score the engine's live weights. The seeds are the same at every step, so that steps compare well."""
        ranks.now_in(f"the evaluation of step {step}")
        with self._log.held_out_replies(step) as save:
            self._results[label] = [result for data in self.sets for result in self._score(data, step, label, save)]
        self._newest = {step: self.tags(self._results[label], step)}
        return self._results[label]

    def tags(self, results: Sequence[Result], step: int) -> dict[str, float]:
        prefix = "bench" if self._opts.mode == "bench" else "eval"
        tags = {tag: value for result in results for tag, value in result.metrics(prefix).items()}
        if prefix == "eval" and step == 0 and self._teacher:  # so that the curve begins at the untrained model
            tags["actor/teacher_kl"] = next(result.mean for result in results if result.measure == "teacher_kl")
        return tags

    def before_and_after(self, step: int) -> dict[str, tuple[float | None, float]]:
        """For each held-out tag of this step's evaluation, logged yet or not, its value at step 0 and now."""
        held_out = tuple(f"eval/{data.name}/" for data in self.sets if not data.is_training_data)
        before, after = (self._newest.get(one) or self._log.scores(one) for one in (0, step))
        return {tag: (before.get(tag), value) for tag, value in after.items() if tag.startswith(held_out)}

    def if_best(self, results: Sequence[Result], step: int) -> dict[str, Any] | None:
        """The first set's reward, or without any its loss or KL, if it beats that of the best checkpoint."""
        main = self._main(results)
        score = {"of": main.name, "rewards": self._rewards, "value": main.mean} if main else None
        is_best = ranks.rank() == 0 and main and score and self._beats_best(score, step, main.measure not in _LOSSES)
        return score if ranks.gather(is_best)[0] else None

    def warn_of_a_fall(self, step: int) -> None:
        """The last words of a run whose final adapter is clearly worse than an earlier one."""
        results = self._results.get(f"step {step}", ())
        if not (main := self._main(results)):
            return
        tag, sign = f"eval/{main.name}/mean@{main.n}", -1 if main.measure in _LOSSES else 1
        rows = [row for row in logged_rows(Path(self._opts.save_path)) if tag in row]
        best = max(rows, key=lambda row: sign * row[tag], default=None)
        then = best and self._main(self._results.get(f"step {best['step']}", ())) or main  # an earlier launch's is gone
        noise = math.hypot(main.standard_error, then.standard_error)
        if best and sign * (best[tag] - main.mean) > (0 if math.isnan(noise) else _CLEAR * noise):
            kept = "" if self._opts.save_best else ", and --save_best would keep the best step"
            notice(
                f"\nWarning: the held-out {main.name} {'fell' if sign > 0 else 'rose'} from {best[tag]:.3f} at step "
                f"{best['step']} to {main.mean:.3f}, so this adapter is worse than that step's. A lower "
                f"--actor_learning_rate may help{kept}."
            )

    def _main(self, results: Sequence[Result]) -> Result | None:
        """What the run is judged by: the first set's reward, or without any its loss or KL."""
        scores = [result for result in results if not result.is_fact]
        has_reward = any(result.measure in self._rewards for result in scores)  # an agent may return none
        measure = self._measures[-1] if has_reward else "nll" if self.nll else "teacher_kl"
        return next((one for one in scores if (one.of, one.measure) == (self.sets[0].name, measure)), None)

    def sum_up(self) -> None:
        opts, folder = self._opts, Path(self._opts.save_path)
        self._tell_changes()
        if self._results:
            notice(f"\n{table(self._results)}")
        if opts.trains:
            best = saved.best(opts) if opts.save_best else None
            notice(f"\nBest:    {best.path} (step {best.step})" if best else "")
            notice(f"Adapter: {folder / saved.FINAL}\nCurves:  tensorboard --logdir {folder / 'tensorboard'}")

    def _tell_changes(self) -> None:
        """From the base to the last checkpoint that bench has scored."""
        last = next(reversed(self._results), "")
        for data in self.sets:
            if last != _BASE and (before := self._attempts.get((_BASE, data.name))):
                found = bench.between(before, self._attempts[last, data.name])
                notice(f"\nFrom the base to {last}, {data.name}/{self._judged_by} {found}")

    def _score(self, data: Prompts, step: int, label: str, save: Save) -> list[Result]:
        n = self._opts.eval_n_samples
        sampling = self._as_in_training if n > 1 else replace(self._as_in_training, temperature=0.0)
        parts = dict(self._rewards)
        if not data.missing_answer:
            parts.setdefault("accuracy", 0.0)
        values: dict[str, Values] = {name: [] for name in self._measures}
        facts: dict[str, Values] = {name: [] for name in FACTS}
        example, scores = "", list[list[_Scores]]()
        for rows in _chunks(data, step):
            groups = self._sample(data, rows, sampling, parts, step)
            save(data.name, groups)
            example = example or trajectories.in_brief(groups[0])
            if self._opts.mode == "bench":
                self._attempts.setdefault((label, data.name), {}).update(bench.attempts(groups, self._judged_by))
            for group in groups:
                scores.append([_Scores.of(reply, "reward" in values) for reply in group.replies])
                facts["response_len"].append([reply.episode_length for reply in group.replies])
                facts["truncated"].append([not reply.finished for reply in group.replies])
                facts["reward_failures"].append([reply.reward is None for reply in group.replies])
            if self._teacher:  # KL is an expectation under sampling, which a greedy reply says little about
                sampled = groups if n > 1 else self._sample(data, rows, self._as_in_training, {}, step)
                values.setdefault("teacher_kl", []).extend(self._teacher.kl(sampled))
            if self.nll:
                values.setdefault("nll", []).extend(self.nll(data, rows))
        values = _by_measure(scores, values, [*parts, "reward"])
        facts["left_out"] = [[data.left_out]]
        if not any(map(any, facts["reward_failures"])):
            del facts["reward_failures"]
        results = [Result(data.name, name, rows, n) for name, rows in values.items() if rows]
        results += [Result(data.name, name, rows, n, is_fact=True) for name, rows in facts.items() if rows]
        summary = ", ".join(f"{result.heading} {result}" for result in results)
        where = "On training rows" if data.is_training_data else "Held out"
        notice(f"{where} at step {step}: {summary} on {len(data.indices)} problems\n{example}")
        return results

    def _beats_best(self, score: dict[str, Any], step: int, high_is_good: bool) -> bool:
        best = saved.best(self._opts)
        if not best:
            return True
        earlier = best.state["score"]
        same_measure = (earlier["of"], earlier["rewards"]) == (score["of"], score["rewards"])
        if not same_measure or (step == 0 and not self._opts.load_checkpoint):
            notice(f"{best.path} was chosen by another run or measure, and is now {self._log.archive.move(best.path)}")
            return True
        return score["value"] > earlier["value"] if high_is_good else score["value"] < earlier["value"]


def _chunks(data: Prompts, step: int) -> Iterator[list[int]]:
    """A set's rows, some at a time, with its progress on the console."""
    total, size, began = len(data.indices), _CHUNK * ranks.size(), time.perf_counter()
    for done in range(0, total, size):
        left = timedelta(seconds=round((time.perf_counter() - began) * (total - done) / done)) if done else None
        estimate = "" if left is None else f"  about {left} left"
        notice(f"Evaluating {data.name} at step {step}: {done}/{total}{estimate}")
        yield data.indices[done : done + size]


@dataclass
class _Scores:
    """Of one reply."""

    found: dict[str, float]
    is_lost: bool  # it failed, or is to blame

    @classmethod
    def of(cls, reply: Reply, with_sum: bool) -> _Scores:
        total = {"reward": reply.reward} if with_sum and reply.is_scorable and reply.reward is not None else {}
        return cls(reply.rewards | total, not reply.is_scorable)


def _by_measure(problems: list[list[_Scores]], others: dict[str, Values], rewards: list[str]) -> dict[str, Values]:
    """A lost reply counts as 0 or as the lowest of its problem, or else of the set, if that is less.

    Left out, it would let weights that fail on the hard problems beat those that try them.
    """
    values = dict(others)
    for name in dict.fromkeys(name for problem in problems for reply in problem for name in reply.found):
        rows = [[reply.found[name] for reply in problem if name in reply.found] for problem in problems]
        lowest = min(value for row in rows for value in row)
        for row, problem in zip(rows, problems, strict=True) if name in rewards else ():
            row += [min(0.0, *(row or [lowest]))] * sum(reply.is_lost and name not in reply.found for reply in problem)
        values[name] = [row for row in rows if row]
    if all(reply.is_lost for problem in problems for reply in problem):
        values |= {name: [[0.0] * len(one) for one in problems] for name in rewards if values.get(name) == []}
    return values


def contestants(policy: Policy, opts: Options) -> Iterator[tuple[str, int, Adapter]]:
    """Each adapter that bench scores, with its label and its step. Rank 0 reads them, one at a time."""
    folders = _to_bench(opts) if ranks.rank() == 0 else []
    if not (count := ranks.broadcast(len(folders))) and opts.pretrained_lora_path:
        yield opts.pretrained_lora_path, 0, policy.snapshot()
    elif not count or not (opts.checkpoint or opts.bench_latest):
        yield _BASE, 0, policy.bare()
    for number in range(count):
        # Only now, since a live run may have replaced it meanwhile, or rotated it away.
        checkpoint = saved.read(folders[number]) if folders else None
        if found := ranks.broadcast(checkpoint and (checkpoint.path.name, checkpoint.step, checkpoint.adapter())):
            name, step, adapter = found
            yield f"step {step} ({name})", step, policy.sharded(adapter)


def _to_bench(opts: Options) -> list[Path]:
    found = [] if opts.checkpoint else saved.find(opts)
    if opts.checkpoint or (opts.bench_latest and found):
        return [resume.chosen(opts).path]
    best = saved.best(opts)
    if best and best.step not in {0, *(checkpoint.step for checkpoint in found)}:
        found = sorted([best, *found], key=lambda checkpoint: checkpoint.step)
    return [checkpoint.path for checkpoint in found]
