"""The charts of the page: one for each tag that says what a run learned, with a line for each run."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from lora_grpo.addons.report.runs import LoggedRun, spaced
from lora_grpo.addons.report.scores import ScoredSet

Point = tuple[int, float]

_MOST_CHARTS = 36  # of evaluations and of rewards' parts, which a run may have any number of
_MOST_POINTS, _POINTS_A_LINE = 100_000, 2000
_TRAINING = {  # in the page's order. The rewards' parts follow the first three
    "rollout/reward": "reward",
    "actor/nll": "nll",
    "actor/teacher_kl": "teacher KL",
    "rollout/response_len": "length in tokens",
    "rollout/truncated": "replies cut off",
    "actor/entropy": "entropy",
    "rollout/tied_groups": "tied groups",
    "rollout/reward_failures": "failures",
    "rollout/forfeited": "forfeited",
    "rollout/turns": "turns",
    "rollout/tool_errors": "tool errors",
    "actor/grad_norm": "gradient norm",
}
_SHARES = ("accuracy", "truncated", "tied_groups", "reward_failures", "forfeited")  # tags that end so are percentages
_SCORE = re.compile(r"(eval/.+)/mean@\d+")
_FACT = re.compile(r"eval/.+/(response_len|truncated|reward_failures)")
_PART = re.compile(r"rollout/reward([_/])(?!std$)(.+)(?<!/none)")


def charts(runs: Sequence[LoggedRun], scored: Sequence[Sequence[ScoredSet]]) -> tuple[list[dict[str, Any]], list[str]]:
    """The charts, and notes on what they leave out. `scored` holds each run's sets, for the scores' errors."""
    points = [_points(run) for run in runs]
    errors = [
        {f"eval/{one.name}/{measure}": steps for one in sets for measure, steps in one.errors.items()}
        for sets in scored
    ]
    tags = sorted(dict.fromkeys(tag for own in points for tag in own), key=_place)
    surplus = [tag for tag in tags if tag not in _TRAINING][_MOST_CHARTS:]
    tags = [tag for tag in tags if tag not in surplus]
    most = min(_POINTS_A_LINE, _MOST_POINTS // max(1, len(tags) * len(runs)))
    found = [
        {
            "tag": tag,
            "title": _title(tag),
            "kind": "evaluation" if _is_evaluation(tag) else "training",
            "percent": tag.endswith(_SHARES),
            "lines": [
                _line(tag, own.get(tag, []), own_errors.get(tag, {}), most)
                for own, own_errors in zip(points, errors, strict=True)
            ],
        }
        for tag in tags
    ]
    notes = [f"{len(surplus):,} more curves are left out. TensorBoard has them."] if surplus else []
    if any(len(own.get(tag, ())) > most for own in points for tag in tags):
        notes.append("On a long curve, a point is the mean of several steps, and not every evaluation has one.")
    return found, notes


def _points(run: LoggedRun) -> dict[str, list[Point]]:
    """By tag, with a score's `mean@n` left off, so that runs with other n share a chart."""
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for row in run.metrics:
        for tag, value in row.items():
            score = _SCORE.fullmatch(tag)
            is_shown = score or tag in _TRAINING or _FACT.fullmatch(tag) or _PART.fullmatch(tag)
            if is_shown and isinstance(value, int | float):
                found[score[1] if score else tag][row["step"]] = value
    parts = [tag for tag in found if _PART.fullmatch(tag) and tag not in _TRAINING]
    if len(parts) == 1 and found[parts[0]] == found.get("rollout/reward"):  # the only reward is the sum
        del found[parts[0]]
    return {tag: list(values.items()) for tag, values in found.items()}


def _is_evaluation(tag: str) -> bool:
    return tag.startswith("eval/")


def _place(tag: str) -> float:
    """Evaluations' scores come first, and their lengths, cuts and failures last."""
    if _is_evaluation(tag):
        return len(_TRAINING) if _FACT.fullmatch(tag) else -1
    return list(_TRAINING).index(tag) if tag in _TRAINING else 2.5


def _title(tag: str) -> str:
    if tag in _TRAINING:
        return _TRAINING[tag]
    if part := _PART.fullmatch(tag):
        return f"reward on {part[2]}" if part[1] == "/" else f"reward: {part[2]}"
    return f"evaluation: {tag.removeprefix('eval/')}"


def _line(tag: str, points: list[Point], errors: dict[int, float], most: int) -> dict[str, Any]:
    """Of too many points, an evaluation's are thinned. The others become means, each at the last of its steps."""
    if _is_evaluation(tag):
        points = spaced(points, most)
    elif (width := math.ceil(len(points) / most)) > 1:
        spans = [points[start : start + width] for start in range(0, len(points), width)]
        points = [(span[-1][0], fmean(value for _, value in span)) for span in spans]
    return {
        "steps": [step for step, _ in points],
        "values": [float(f"{value:.5g}") for _, value in points],
        "errors": [float(f"{errors[step]:.4g}") if step in errors else None for step, _ in points] if errors else [],
    }
