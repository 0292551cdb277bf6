"""Evaluations' scores, problem by problem, and what can be said of the difference between two of them.

Two models find mostly the same problems hard. So the difference is taken on each problem first, and its mean has a far
smaller error than the two scores' own errors suggest. The logs do not say whether a set was also trained on,
so the page calls none "held out".
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

from lora_grpo.addons.report import runs
from lora_grpo.addons.report.runs import Line, LoggedGroup, LoggedRun

_Z = NormalDist().inv_cdf(0.975)  # of a 95% interval
_MOST_BYTES = 2**30  # of evaluations that are read for a run
_SCORING = "reward_pretrain judge_model judge_prompt brevity_chars overlong_buffer environment agent".split()  # noqa: SIM905


@dataclass
class Problem:
    place: LoggedGroup
    identity: str | None  # earlier releases wrote none
    wording: int  # a hash of its number, its prompt and its gold answer, which then stands in
    values: dict[str, list[float | None]]  # by measure, one for each reply
    lost: list[bool]  # for each reply, whether it failed or is to blame


@dataclass
class Evaluation:
    """Of one set at one step."""

    step: int
    problems: list[Problem]
    scores: dict[str, dict[int, float]]  # by measure, and by the place in `problems` of those that it applies to


@dataclass
class ScoredSet:
    """One set, over a run's evaluations."""

    name: str
    first: Evaluation
    last: Evaluation
    errors: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))  # by measure and step


def files(run: LoggedRun) -> dict[int, Path]:
    """The evaluations that are read."""
    return runs.within(run.files("evaluations"), _MOST_BYTES)


def scored_sets(run: LoggedRun) -> list[ScoredSet]:
    """Of each set's evaluations, the first and the last stay in memory, and of the others only the errors."""
    found: dict[str, ScoredSet] = {}
    for step, file in files(run).items():
        sets = defaultdict(list)
        for group in runs.scan(file):
            if "set" in group.first:  # else an error ended the evaluation, and these are its last replies
                sets[str(group.first["set"])].append(_problem(group))
        for name, problems in sets.items():
            evaluation = Evaluation(step, problems, _scores(problems))
            series = found.setdefault(name, ScoredSet(name, evaluation, evaluation))
            series.last = evaluation
            for measure, scores in evaluation.scores.items():
                if len(scores) > 1:
                    series.errors[measure][step] = stdev(scores.values()) / math.sqrt(len(scores))
    # With no reward, as in a warm-up on rows without gold answers, `reward` is a sum of nothing.
    return [series for series in found.values() if {*series.first.scores, *series.last.scores} != {"reward"}]


def _problem(group: LoggedGroup) -> Problem:
    first, found = group.first, list(map(_measures, group.replies))
    values = {name: [one.get(name) for one in found] for name in dict.fromkeys(name for one in found for name in one)}
    wording = hash((first["prompt_index"], first["prompt"], str(first.get("answer"))))
    return Problem(group.place(), first.get("problem"), wording, values, list(map(_is_lost, group.replies)))


def _measures(reply: Line) -> dict[str, float]:
    return reply["rewards"] if _is_lost(reply) else reply["rewards"] | {"reward": reply["reward"]}


def _is_lost(reply: Line) -> bool:
    return reply["reward"] is None or bool(reply.get("error"))


def _scores(problems: Sequence[Problem]) -> dict[str, dict[int, float]]:
    """As the run itself scores them: a lost reply counts as 0, or as the lowest of its problem, or else of the set."""
    scores = {}
    for name in dict.fromkeys(["reward", *(name for problem in problems for name in problem.values)]):
        rows = [problem.values.get(name, [None] * len(problem.lost)) for problem in problems]
        lowest = min((value for row in rows for value in row if value is not None), default=0.0)
        means = {}
        for number, (problem, row) in enumerate(zip(problems, rows, strict=True)):
            own = [value for value in row if value is not None]
            lost = sum(is_lost and value is None for is_lost, value in zip(problem.lost, row, strict=True))
            if "/" not in name:  # a reward's parts leave lost replies out
                own += [min(0.0, *(own or [lowest]))] * lost
            if own:
                means[number] = fmean(own)
        if means:
            scores[name] = means
    return scores


def measure_of(run: LoggedRun, series: ScoredSet) -> str:
    """Accuracy, but the weighted sum in a run that trains on other rewards alone."""
    names = [str(spec).partition("=")[0] for spec in run.options.get("rewards", ())]
    trained = "accuracy" in names or not names
    return "accuracy" if trained and "accuracy" in series.last.scores else "reward"


def pairs(one: Evaluation, other: Evaluation) -> list[tuple[int, int]]:
    """The places of the problems that both have. A row that stands twice in a set is paired twice."""
    by_identity = all(problem.identity for problem in (*one.problems, *other.problems))

    def places(evaluation: Evaluation) -> dict[tuple[object, int], int]:
        found: dict[tuple[object, int], int] = {}
        seen = Counter[object]()
        for place, problem in enumerate(evaluation.problems):
            key = problem.identity if by_identity else problem.wording
            found[key, seen[key]] = place
            seen[key] += 1
        return found

    theirs = places(other)
    return [(place, theirs[key]) for key, place in places(one).items() if key in theirs]


class Move(NamedTuple):
    """A problem in two evaluations, with its score in each."""

    old: Problem
    before: float
    new: Problem
    after: float


@dataclass
class Difference:
    """From one evaluation to another, on the problems that both have scored."""

    measure: str
    moves: list[Move]

    @classmethod
    def of(cls, before: Evaluation, after: Evaluation, measure: str) -> Difference:
        old, new = before.scores.get(measure, {}), after.scores.get(measure, {})
        both = [(a, b) for a, b in pairs(before, after) if a in old and b in new]
        return cls(measure, [Move(before.problems[a], old[a], after.problems[b], new[b]) for a, b in both])

    def __post_init__(self) -> None:
        self.before, self.after = [move.before for move in self.moves], [move.after for move in self.moves]

    @property
    def is_binary(self) -> bool:
        """Whether each problem is right or wrong."""
        return self.measure == "accuracy" and {*self.before, *self.after} <= {0, 1}

    def scores(self) -> tuple[str, str]:
        return shown(fmean(self.before), self.measure), shown(fmean(self.after), self.measure)

    def in_numbers(self) -> str:
        low, high = interval(self.before, self.after)
        mean = fmean(self.after) - fmean(self.before)
        if self.measure == "accuracy":
            return f"{100 * mean:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
        return f"{mean:+.3f} (95% interval {low:+.3f} to {high:+.3f})"

    @property
    def sign(self) -> int:
        """1 for a clear rise, -1 for a clear fall, and else 0."""
        low, high = interval(self.before, self.after)
        return (low > 0) - (high < 0)

    def verdict(self, better: str, worse: str) -> str:
        problems = counted(len(self.moves), "problem")
        if not self.sign:
            return f"no clear difference on {problems}"
        return f"{better if self.sign > 0 else worse}, judged on {problems}"

    def caveats(self) -> list[str]:
        move = self.moves[0]
        is_alike = (len(move.old.lost) == 1) == (len(move.new.lost) == 1)
        return [] if is_alike else ["one side's replies are greedy and the other's sampled (--eval_n_samples)"]


def interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of `after - before`, which errs on the wide side.

    Student's interval raises too many false alarms where few problems differ: it calls four wins and no loss clear,
    which one pair of equal runs in eight shows. So its error is taken with two more problems, one won and one lost by
    the whole range of the scores, as Bonett and Price do for proportions. Scores move in steps, so half of the largest
    step of the mean is added too.
    """
    differences = [new - old for old, new in zip(before, after, strict=True)]
    count, mean = len(differences), fmean(differences)
    span = max(*before, *after) - min(*before, *after) or 1.0
    error = stdev([*differences, span, -span]) / math.sqrt(count)
    margin = _student(count + 1) * error + span / (2 * count)
    return mean - margin, mean + margin


def _student(freedom: int) -> float:
    """The quantile of Student's t that matches `_Z`, by the Cornish-Fisher expansion."""
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


def against(
    run: LoggedRun, ours: ScoredSet, other: LoggedRun, sets: Sequence[ScoredSet]
) -> tuple[ScoredSet, Difference] | str:
    """From the other run's last evaluation on the same problems to ours; or why the two cannot be paired.

    A set is known by its rows, whatever its name.
    """
    if not sets:
        return f"{other.name} has no scored evaluation"
    shared = [(len(pairs(ours.last, theirs.last)), theirs) for theirs in sets]
    same = [theirs for count, theirs in shared if count == len(ours.last.problems) == len(theirs.last.problems)]
    if not same:
        count, theirs = max(shared, key=lambda found: (found[0], found[1].name == ours.name))
        why = f"{count:,} of these {len(ours.last.problems):,} are among its {len(theirs.last.problems):,}"
        if not (ours.last.problems[0].identity and theirs.last.problems[0].identity):
            why += ", going by their prompts, since an earlier release wrote no more"
        return f"{other.name} has other evaluation rows: {why}"
    theirs = same[0]
    measures = [measure_of(run, ours), *sorted(ours.last.scores, key=lambda name: (name == "accuracy", "/" in name))]
    if run.options.get("rewards") != other.options.get("rewards"):  # then the sums mean other things
        measures = [name for name in measures if name != "reward"]
    for measure in measures:
        if (difference := Difference.of(theirs.last, ours.last, measure)).moves:
            return theirs, difference
    return f"{other.name} was scored by other rewards"


def other_scoring(run: LoggedRun, other: LoggedRun) -> list[str]:
    """The flags and files that differ, of those that may change what a reward means."""
    both = [name for name in _SCORING if name in run.options and name in other.options]
    found = [f"--{name}" for name in both if run.options[name] != other.options[name]]
    ours, theirs = run.options.get("files", {}), other.options.get("files", {})
    scoring = str([run.options.get(name) for name in ("rewards", *_SCORING)])
    return found + [file for file, digest in ours.items() if file in scoring and theirs.get(file, digest) != digest]


def shown(score: float, measure: str) -> str:
    return f"{score:.1%}" if measure.rpartition("/")[2] == "accuracy" else f"{score:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
