"""Held-out scores, during training and over saved checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import ranks
from engine import Sampling
from errors import notice
from options import Options
from prompts import Prompts
from rollout import Rollout

_CHUNK = 128  # problems a rank at a time, which bounds the image features held


@dataclass
class Result:
    """One measure of one set: a row of values for each problem, a value for each reply."""

    name: str  # <set>/accuracy or <set>/reward
    values: list[list[float]]

    @property
    def mean(self) -> float:
        return fmean(map(fmean, self.values))

    @property
    def standard_error(self) -> float:
        """Over problems, since replies to one problem are not independent."""
        return stdev(map(fmean, self.values)) / math.sqrt(len(self.values)) if len(self.values) > 1 else math.nan

    def __str__(self) -> str:
        if self.name.endswith("/accuracy"):
            return f"{self.mean:.1%} ± {self.standard_error:.1%}"
        return f"{self.mean:.3f} ± {self.standard_error:.3f}"

    def metrics(self, prefix: str) -> dict[str, float]:
        n = len(self.values[0])
        found = {f"mean@{n}": self.mean}
        for k in sorted({2**power for power in range(1, n.bit_length())} | {n} - {1}):
            found[f"best@{k}"] = fmean(best_of(row, k) for row in self.values)
            found[f"worst@{k}"] = fmean(-best_of([-value for value in row], k) for row in self.values)
            if self.name.endswith("/accuracy"):
                found[f"pass@{k}"] = found[f"best@{k}"]  # the same thing, for values of 0 and 1
        return {f"{prefix}/{self.name}/{tag}": value + 0.0 for tag, value in found.items()}


def best_of(values: Sequence[float], k: int) -> float:
    """The mean, over every way to choose k of the values, of the largest chosen."""
    return sum(value * math.comb(below, k - 1) for below, value in enumerate(sorted(values))) / math.comb(
        len(values), k
    )


def evaluate(
    rollout: Rollout,
    sets: Sequence[Prompts],
    rewards: dict[str, float],
    stop_ids: tuple[int, ...],
    opts: Options,
    step: int,
) -> list[Result]:
    """Score the engine's live weights. The seeds are the same at every step, so that steps compare well."""
    n, results = opts.eval_n_samples, []
    sampling = Sampling(n, opts.generate_max_len, opts.temperature if n > 1 else 0.0, opts.top_p, stop_ids)
    for prompts in sets:
        parts = rewards if prompts.missing_answer else {"accuracy": 0.0} | rewards
        replies, size = [], _CHUNK * ranks.size()
        for first in range(0, len(prompts.indices), size):
            groups = rollout.finish(
                rollout.start(prompts, prompts.indices[first : first + size], sampling, parts, "eval", step)
            )
            replies += [group.replies for group in groups]
        found = []
        if "accuracy" in parts:
            found.append(Result(f"{prompts.name}/accuracy", [[r.rewards["accuracy"] for r in row] for row in replies]))
        if list(rewards) != ["accuracy"]:
            found.append(Result(f"{prompts.name}/reward", [[reply.reward for reply in row] for row in replies]))
        scores = ", ".join(f"{result.name} {result}" for result in found)
        question, gold = prompts.question(prompts.indices[0]), prompts[prompts.indices[0]].answer
        notice(f"Held out at step {step}: {scores} on {len(replies)} problems")
        notice(f"  {_short(question)} -> {_short(replies[0][0].text)}" + f" (gold: {gold})" * bool(gold))
        results += found
    return results


def tags(prefix: str, results: Sequence[Result]) -> dict[str, float]:
    return {tag: value for result in results for tag, value in result.metrics(prefix).items()}


def _short(text: str) -> str:
    return repr(text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}")


def table(results: dict[str, list[Result]]) -> str:
    """A line for each label, with standard errors."""
    lines = [["", *(result.name for result in next(iter(results.values())))]]
    lines += [[label, *map(str, row)] for label, row in results.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in lines
    )
