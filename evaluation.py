"""Held-out scores, during training and over saved checkpoints."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from statistics import fmean, stdev
from typing import TYPE_CHECKING

import ranks
from engine import Group, Sampling
from errors import notice

if TYPE_CHECKING:
    from metrics import Log
    from options import Options
    from prompts import Prompts
    from rollout import Rollout

_CHUNK = 128  # problems a rank at a time, which bounds the image features and the replies held
_Values = list[list[float]]  # a row for each problem, a value for each reply
# What a score must be read beside, and how each is shown: a low one may only mean that the replies were cut off.
_FACTS = {"response_len": ".1f", "truncated": ".1%", "left_out": ".0f", "reward_failures": ".1%"}


@dataclass
class Result:
    """One measure of one set. Replies that a reward does not apply to are left out of it."""

    name: str  # <set>/<measure>: a reward's name, `reward` for their weighted sum, `teacher_kl`, or one of `_FACTS`
    values: _Values
    n: int = 0  # replies a problem; by default, as many as the first row has

    @property
    def measure(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def heading(self) -> str:
        """Facts follow the scores of their set, so they do not name it again."""
        return self.measure if self.measure in _FACTS else self.name

    @property
    def mean(self) -> float:
        return fmean(map(fmean, self.values))

    @property
    def standard_error(self) -> float:
        """Over problems, since replies to one problem are not independent."""
        return stdev(map(fmean, self.values)) / math.sqrt(len(self.values)) if len(self.values) > 1 else math.nan

    def __str__(self) -> str:
        if self.measure in _FACTS:
            return format(self.mean, _FACTS[self.measure])
        if self.measure == "accuracy":
            return f"{self.mean:.1%} ± {self.standard_error:.1%}"
        return f"{self.mean:.3f} ± {self.standard_error:.3f}"

    def metrics(self, prefix: str) -> dict[str, float]:
        if self.measure in _FACTS:
            return {f"{prefix}/{self.name}": self.mean}
        n = self.n or len(self.values[0])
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


def evaluate(
    rollout: Rollout,
    sets: Sequence[Prompts],
    rewards: dict[str, float],
    stop_ids: tuple[int, ...],
    opts: Options,
    step: int,
    log: Log | None = None,
    teacher_kl: Callable[[Sequence[Group]], _Values] | None = None,
) -> list[Result]:
    """Score the engine's live weights. The seeds are the same at every step, so that steps compare well."""
    ranks.now_in(f"the evaluation of step {step}")
    n = opts.eval_n_samples
    as_in_training = Sampling(n, opts.generate_max_len, opts.temperature, opts.top_p, stop_ids, tuple(opts.stop))
    sampling = as_in_training if n > 1 else replace(as_in_training, temperature=0.0)
    results = []
    with log.held_out_replies(step) if log else nullcontext(lambda name, groups: None) as save:
        for prompts in sets:
            parts = dict(rewards)
            if not prompts.missing_answer:
                parts.setdefault("accuracy", 0.0)
            values: dict[str, _Values] = {name: [] for name in _measures(rewards)}
            facts: dict[str, _Values] = {name: [] for name in _FACTS}
            sample = ""
            for rows in _chunks(prompts, step):
                groups = rollout.finish(rollout.start(prompts, rows, sampling, parts, "eval", step))
                save(prompts.name, groups)
                _add_rewards(values, groups)
                for replies in (group.replies for group in groups):
                    facts["response_len"].append([reply.length for reply in replies])
                    facts["truncated"].append([not reply.finished for reply in replies])
                    facts["reward_failures"].append([reply.reward is None for reply in replies])
                sample = sample or _sample(groups[0])
                if teacher_kl:
                    if n == 1:  # KL is an expectation under sampling, which a greedy reply says little about
                        groups = rollout.finish(rollout.start(prompts, rows, as_in_training, {}, "eval", step))
                    values.setdefault("teacher_kl", []).extend(teacher_kl(groups))
            facts["left_out"] = [[prompts.left_out]]
            if not any(map(any, facts["reward_failures"])):
                del facts["reward_failures"]
            found = [Result(f"{prompts.name}/{name}", rows, n) for name, rows in (values | facts).items() if rows]
            scores = ", ".join(f"{result.heading} {result}" for result in found)
            where = "On training rows" if prompts.is_training_data else "Held out"
            notice(f"{where} at step {step}: {scores} on {len(prompts.indices)} problems\n{sample}")
            results += found
    return results


def _measures(rewards: Collection[str]) -> list[str]:
    """What the run trains on comes first. Whatever else its replies are scored by follows."""
    return list(rewards) if list(rewards) in ([], ["accuracy"]) else [*rewards, "reward"]


def _chunks(prompts: Prompts, step: int) -> Iterator[list[int]]:
    """A set's rows, some at a time, with its progress on the console."""
    total, size, began = len(prompts.indices), _CHUNK * ranks.size(), time.perf_counter()
    for done in range(0, total, size):
        left = timedelta(seconds=round((time.perf_counter() - began) * (total - done) / done)) if done else None
        estimate = "" if left is None else f"  about {left} left"
        notice(f"Evaluating {prompts.name} at step {step}: {done}/{total}{estimate}")
        yield prompts.indices[done : done + size]


def _add_rewards(values: dict[str, _Values], groups: Sequence[Group]) -> None:
    for group in groups:
        scores = [
            reply.rewards | ({"reward": reply.reward} if "reward" in values else {})
            for reply in group.replies
            if reply.reward is not None
        ]
        for name in dict.fromkeys(name for found in scores for name in found):
            values.setdefault(name, []).append([found[name] for found in scores if name in found])


def _sample(group: Group) -> str:
    """A problem with its first reply; of an episode, every turn."""
    prompt, reply = group.prompt, group.replies[0]
    asked = [message["content"] for message in prompt.messages if message["role"] == "user"]
    question = _short(asked[-1] if asked else prompt.text)
    gold = f" (gold: {prompt.answer})" if prompt.answer else ""
    if len(reply.messages) <= 1:
        return f"  {question} -> {_short(reply.text)}{gold}"
    lines = [f"  {question}{gold}"]
    for message in reply.messages:
        line = f"    {message['role']}: {_short(message.get('content') or '')}"
        for call in message.get("tool_calls", ()):
            line += f" calls {_short(json.dumps(call.get('function', call), ensure_ascii=False))}"
        lines.append(line)
    return "\n".join(lines)


def _short(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}")


def headline(results: Sequence[Result], set_name: str, rewards: Collection[str]) -> Result | None:
    """The one measure that says how well a set went: the run's reward, or without any, the teacher's KL."""
    measure = _measures(rewards)[-1] if rewards else "teacher_kl"
    return next((result for result in results if result.name == f"{set_name}/{measure}"), None)


def tags(prefix: str, results: Sequence[Result]) -> dict[str, float]:
    return {tag: value for result in results for tag, value in result.metrics(prefix).items()}


def table(results: dict[str, list[Result]]) -> str:
    """A line for each label, with standard errors."""
    names = {result.name: result.heading for row in results.values() for result in row}
    lines = [["", *names.values()]]
    for label, row in results.items():
        cells = {result.name: str(result) for result in row}
        lines.append([label, *(cells.get(name, "") for name in names)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ([cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)
