"""Held-out scores: sampling them, and their tags and table.

A measure has a value for each reply to each problem. Its mean and its standard error are taken over problems, since
replies to one problem are not independent. Every evaluation uses the same seeds, so two steps differ only by their
weights. Beside the scores stand some facts, such as the share of replies that were cut off, without which a score
misleads.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from lora_grpo import ranks
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import notice
from lora_grpo.logs import trajectories
from lora_grpo.logs.log import Log, logged_rows
from lora_grpo.records import Group, Reply, Sampling

if TYPE_CHECKING:
    from options import Options

_CHUNK = 128  # problems a rank at a time, which bounds the image features and the replies held
_CLEAR = 2  # standard errors
Values = list[list[float]]  # a row for each problem, a value for each reply
# What a score must be read beside, and how each is shown: a low one may only mean that the replies were cut off.
FACTS = {"response_len": ".1f", "truncated": ".1%", "left_out": ".0f", "reward_failures": ".1%"}


Sample = Callable[[Prompts, list[int], Sampling, dict[str, float], int], list[Group]]  # `Rollout.held_out`
# A measure that is no reward, on some rows of a set. It is also given a function for their replies as training
# samples them, which costs a second round if the evaluation's own are greedy.
HeldOutLoss = Callable[[Prompts, list[int], Callable[[], list[Group]]], Values]
Observer = Callable[[str, Sequence[Group]], None]  # is given a set's name and some of its groups


@dataclass
class Result:
    """One measure of one set. Replies that a reward does not apply to are left out of it."""

    of: str  # the set
    measure: str  # a reward or a part of one, `reward` for their weighted sum, a loss, or a fact
    values: Values
    n: int  # replies a problem
    is_fact: bool = False  # one of `FACTS`, and not a reward of that name
    is_loss: bool = False  # less is better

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
        for k in sorted(choices - {1}) if not self.is_loss else ():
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


class Evaluator:
    """All ranks call its methods together."""

    def __init__(
        self,
        sets: Sequence[Prompts],
        sample: Sample,
        rewards: dict[str, float],
        stop_ids: tuple[int, ...],
        losses: Mapping[str, HeldOutLoss],
        log: Log,
        opts: Options,
    ) -> None:
        """`rewards` has the run's weights, by name."""
        self.sets, self._sample, self._rewards, self._losses = sets, sample, rewards, losses
        self._log, self._folder = log, Path(opts.save_path)
        self._as_in_training = Sampling(
            opts.eval_n_samples, opts.generate_max_len, opts.temperature, opts.top_p, stop_ids, tuple(opts.stop)
        )
        # What the run trains on comes first, and their sum where that says more.
        self._measures = list(rewards) if list(rewards) in ([], ["accuracy"]) else [*rewards, "reward"]
        self.results: dict[str, list[Result]] = {}  # of this launch, by label

    def with_loss(self, name: str, loss: HeldOutLoss) -> Evaluator:
        """One that measures this too."""
        other = copy.copy(self)
        other._losses = {**self._losses, name: loss}
        return other

    def evaluate(self, step: int, label: str = "", observers: Sequence[Observer] = ()) -> list[Result]:
        """Score the engine's live weights. `label` names them in the table, by default by their step."""
        ranks.now_in(f"the evaluation of step {step}")
        with self._log.held_out_replies(step) as save:
            results = [result for data in self.sets for result in self._score(data, step, [save, *observers])]
        self.results[label or f"step {step}"] = results
        return results

    def before_and_after(self, step: int) -> dict[str, tuple[float | None, float]]:
        """For each held-out tag of this step's evaluation, logged yet or not, its value at step 0 and now."""
        held_out = tuple(f"eval/{data.name}/" for data in self.sets if not data.is_training_data)
        before, after = (tags(self.results.get(f"step {one}", ())) or self._log.scores(one) for one in (0, step))
        return {tag: (before.get(tag), value) for tag, value in after.items() if tag.startswith(held_out)}

    def main(self, step: int) -> Result | None:
        """What a step of this launch is judged by: the first set's reward, or without any, its loss."""
        results = self.results.get(f"step {step}", ())
        scores = {one.measure: one for one in results if one.of == self.sets[0].name and not one.is_fact}
        if scores.keys() & self._rewards:  # an agent may return none
            return scores.get(self._measures[-1])
        return next((one for one in scores.values() if one.is_loss), None)

    def fall(self, step: int) -> str:
        """What to say if this step is clearly worse than an earlier one, of any launch; else nothing."""
        if not (main := self.main(step)):
            return ""
        tag, sign = f"eval/{main.name}/mean@{main.n}", -1 if main.is_loss else 1
        rows: list[Any] = [row for row in logged_rows(self._folder) if tag in row]
        if not (best := max(rows, key=lambda row: sign * row[tag], default=None)):
            return ""
        then = self.main(best["step"]) or main  # an earlier launch's error is not logged
        noise = math.hypot(main.standard_error, then.standard_error)
        if sign * (best[tag] - main.mean) <= (0 if math.isnan(noise) else _CLEAR * noise):
            return ""
        return (
            f"the held-out {main.name} {'rose' if main.is_loss else 'fell'} from {best[tag]:.3f} at step "
            f"{best['step']} to {main.mean:.3f}, so this adapter is worse than that step's"
        )

    def _score(self, data: Prompts, step: int, observers: Sequence[Observer]) -> list[Result]:
        n = self._as_in_training.n
        sampling = self._as_in_training if n > 1 else replace(self._as_in_training, temperature=0.0)
        parts = dict(self._rewards)
        if not data.missing_answer:
            parts.setdefault("accuracy", 0.0)  # it is shown, whether or not the run trains on it
        scores: list[list[_Scores]] = []
        losses: dict[str, Values] = {name: [] for name in self._losses}
        facts: dict[str, Values] = {name: [] for name in FACTS}
        example = ""
        for rows in _chunks(data, step):
            groups = self._sample(data, rows, sampling, parts, step)
            for observe in observers:
                observe(data.name, groups)
            example = example or trajectories.in_brief(groups[0])
            for group in groups:
                scores.append([_Scores.of(reply, "reward" in self._measures) for reply in group.replies])
                facts["response_len"].append([reply.episode_length for reply in group.replies])
                facts["truncated"].append([not reply.finished for reply in group.replies])
                facts["reward_failures"].append([reply.reward is None for reply in group.replies])
            sampled = groups.copy if n > 1 else partial(self._sample, data, rows, self._as_in_training, {}, step)
            for name, loss in self._losses.items():
                losses[name] += loss(data, rows, sampled)
        facts["left_out"] = [[data.left_out]]
        if not any(map(any, facts["reward_failures"])):
            del facts["reward_failures"]

        values = _by_measure(scores, self._measures, [*parts, "reward"])
        results = [Result(data.name, name, rows, n) for name, rows in values.items() if rows]
        results += [Result(data.name, name, rows, n, is_loss=True) for name, rows in losses.items() if rows]
        results += [Result(data.name, name, rows, n, is_fact=True) for name, rows in facts.items() if rows]
        summary = ", ".join(f"{result.heading} {result}" for result in results)
        where = "On training rows" if data.is_training_data else "Held out"
        notice(f"{where} at step {step}: {summary} on {len(data.indices)} problems\n{example}")
        return results


def tags(results: Sequence[Result], prefix: str = "eval") -> dict[str, float]:
    return {tag: value for result in results for tag, value in result.metrics(prefix).items()}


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


def _by_measure(problems: list[list[_Scores]], first: list[str], rewards: list[str]) -> dict[str, Values]:
    """A lost reply counts as 0 or as the lowest of its problem, or else of the set, if that is less.

    Left out, it would let weights that fail on the hard problems beat those that try them.
    """
    values: dict[str, Values] = {name: [] for name in first}
    for name in dict.fromkeys(name for problem in problems for reply in problem for name in reply.found):
        rows = [[reply.found[name] for reply in problem if name in reply.found] for problem in problems]
        lowest = min(value for row in rows for value in row)
        for row, problem in zip(rows, problems, strict=True) if name in rewards else ():
            row += [min(0.0, *(row or [lowest]))] * sum(reply.is_lost and name not in reply.found for reply in problem)
        values[name] = [row for row in rows if row]
    if all(reply.is_lost for problem in problems for reply in problem):
        values |= {name: [[0.0] * len(one) for one in problems] for name in rewards if values.get(name) == []}
    return values
