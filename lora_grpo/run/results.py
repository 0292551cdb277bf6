"""The measures of an evaluation: their tags, and their table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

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
