"""What the page says, section by section. The console's summary takes its sentences from here too."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from lora_grpo.addons.report import curves, excerpts, runs, scores, suspects
from lora_grpo.addons.report.excerpts import Excerpts, GroupOutline, Json
from lora_grpo.addons.report.runs import LoggedRun
from lora_grpo.addons.report.scores import Difference, ScoredSet, counted
from lora_grpo.logs.trajectories import shortened

# Bytes of the page. With plotly's 4.7 MB, 2.4 of images and 2 of curves at most, it stays under 20.
_TRAINING, _EVALUATIONS, _CHANGES, _BETWEEN, _SUSPECTS = 4_500_000, 1_750_000, 1_400_000, 1_000_000, 750_000
_STEPS_SHOWN, _EVALUATIONS_SHOWN, _SUSPECTS_SHOWN = 200, 25, 100
_MOST_READ = 2**31  # bytes of training replies
_WINDOW = 10  # steps of a mean
_LEARNED = {"rollout/reward": "reward", "actor/nll": "nll", "actor/teacher_kl": "teacher KL"}
_NO_FLAGS = ("save_path", "ckpt_path", "origin", "load_checkpoint", "wandb_run_name")  # no part of the experiment


def of(every: Sequence[LoggedRun]) -> Json:
    """The page of the first run, beside the others."""
    run, scored = every[0], [scores.scored_sets(one) for one in every]
    source = Excerpts(run)
    searches: dict[str | None, suspects.Search] = defaultdict(suspects.Search)  # by set; None is the training data
    files = runs.within(run.training_files(), _MOST_READ)
    training = _steps("training", files, _STEPS_SHOWN, _TRAINING, source, searches)
    evaluations = _steps("evaluation", scores.files(run), _EVALUATIONS_SHOWN, _EVALUATIONS, source, searches)
    charts, left_out = curves.charts(every, scored)
    page: Json = {
        "runs": [{"name": one.name, "about": _about(one)} for one in every],
        "progress": _progress(run),
        "charts": charts,
        "steps": [*training, *evaluations],
        "changes": list(_changes(run, scored[0], source)),
        "between": list(_between(every, scored, source)),
        "flags": _flags(every),
        "suspects": _suspects(searches, source),
        "sampled": [*_sampled(run, training, len(files), evaluations), *left_out],
        "prefix": run.options.get("reply_prefix", ""),
    }
    lists = [page["suspects"]["groups"], *(one["moves"] for one in (*page["changes"], *page["between"]))]
    source.keep_images(excerpts.in_turns(*lists, *(step["groups"] for step in reversed(page["steps"]))))
    return page | {"images": source.images}


def _about(run: LoggedRun) -> str:
    model, planned = Path(str(run.options.get("pretrain"))).name, run.options.get("max_steps") or 0
    if run.last_step < planned:
        return f"{model}, {run.last_step:,} of {planned:,} steps"
    return f"{model}, {counted(run.last_step, 'step')}"


def _progress(run: LoggedRun) -> list[str]:
    """What the run learns from, at its start and at its end."""
    lines = []
    for tag, name in _LEARNED.items():
        if tag == "rollout/reward" and run.options.get("curriculum"):
            lines.append("Training reward is not summed up, since --curriculum chooses prompts by it")
            continue
        values = [row[tag] for row in run.metrics if row["step"] and isinstance(row.get(tag), int | float)]
        if len(values) == 1:
            lines.append(f"Training {name}: {values[0]:.3f} in its one step")
        elif values:
            count = min(_WINDOW, len(values) // 4 or 1)
            steps = f"{count} steps" if count > 1 else "step"
            first, last = fmean(values[:count]), fmean(values[-count:])
            lines.append(f"Training {name}: {first:.3f} in the first {steps}, {last:.3f} in the last")
    return lines


def _steps(
    kind: str,
    files: dict[int, Path],
    most: int,
    room: int,
    source: Excerpts,
    searches: dict[str | None, suspects.Search],
) -> list[Json]:
    """Read each file for suspect rows, and take groups from `most` of them. What one step leaves goes to the next."""
    wanted, steps = set(runs.spaced(list(files), most)), []
    owed = 0.0
    for step, file in reversed(files.items()):
        outlines = defaultdict(list)
        for group in runs.scan(file):
            searches[None if kind == "training" else str(group.first.get("set", ""))].add(step, group)
            if step in wanted:
                outline = GroupOutline.of(group)
                outlines[outline.set].append(outline)
        if not outlines:
            continue
        owed += room / len(wanted)
        if owed > 0:  # else a step before it has taken more than its share, as very long replies may
            groups = source.groups(excerpts.in_turns(*map(excerpts.telling_first, outlines.values())), int(owed))
            shown = {"kind": kind, "step": step, "of": sum(map(len, outlines.values())), "groups": groups}
            steps.append(shown | {"isSample": file.parent.name == "samples"})
            owed -= excerpts.size(shown)
    return steps[::-1]


def _sampled(run: LoggedRun, training: list[Json], read: int, evaluations: list[Json]) -> Iterator[str]:
    """What the page holds of the run's replies."""

    def held(steps: list[Json], files: int, noun: str) -> str:
        shown, there = sum(len(step["groups"]) for step in steps), sum(step["of"] for step in steps)
        if (shown, len(steps)) == (there, files):
            return f"all {counted(there, noun)} that the run kept, from {counted(files, 'step')}."
        return (
            f"{shown:,} of the {counted(there, noun)} of {len(steps):,} evenly spaced steps, out of {files:,} steps "
            "with replies. In a step, those whose rewards differ most, the worst, the failed and the best come first."
        )

    files = run.training_files()
    if not files:
        yield "The run kept no training replies. With --save_trajectories it keeps all."
    else:
        yield f"Training: {held(training, len(files), 'group')}"
    if any(step["isSample"] for step in training):
        yield (
            "Without --save_trajectories a run keeps only a few telling groups of its first steps and of every tenth "
            "after them. They are no fair sample: the curves are of all replies."
        )
    if read < len(files):
        yield f"Suspect rows were looked for in {read:,} evenly spaced steps of the {len(files):,}."
    if evaluations:
        count = len(run.files("evaluations"))
        yield f"Evaluations: {held(evaluations, count, 'problem')} Scores and verdicts are of every problem."
    yield "A long text is shown without its middle, and says so."


def _changes(run: LoggedRun, sets: Sequence[ScoredSet], source: Excerpts) -> Iterator[Json]:
    """For each set, from its first evaluation to its last."""
    for series in sets:
        measure, first, last = scores.measure_of(run, series), series.first, series.last
        title, difference = f"{series.name}/{measure}", Difference.of(first, last, measure)
        if first is last or not difference.moves:
            score = scores.shown(fmean(last.scores[measure].values()), measure)
            why = "its only evaluation" if first is last else f"on other problems than at step {first.step}"
            yield {"title": title, "scores": f"{score} at step {last.step}, {why}", "moves": []}
            continue
        before, after = difference.scores()
        yield _comparison(difference, source.moves(difference, source, _CHANGES // len(sets))) | {
            "title": title,
            "scores": f"{before} at step {first.step}, {after} at step {last.step}",
            "verdict": difference.verdict("better than before", "worse than before"),
            "sides": [f"step {first.step}", f"step {last.step}"],
            "labels": ["wrong to right", "right to wrong"] if difference.is_binary else ["rose", "fell"],
        }


def _between(every: Sequence[LoggedRun], scored: Sequence[Sequence[ScoredSet]], source: Excerpts) -> Iterator[Json]:
    """For each other run and each set of ours, from its last evaluation to our last."""
    run, ours = every[0], scored[0]
    for other, sets in zip(every[1:], scored[1:], strict=True):
        if not ours:
            yield {"title": f"Against {other.name}", "unpaired": f"{run.name} has no scored evaluation", "moves": []}
        for series in ours:
            found = scores.against(run, series, other, sets)
            if isinstance(found, str):
                yield {"title": f"Against {other.name}, {series.name}", "unpaired": found, "moves": []}
                continue
            theirs, difference = found
            before, after = difference.scores()
            room = _BETWEEN // (len(ours) * len(every[1:]))
            unlike = scores.other_scoring(run, other) if difference.measure != "accuracy" else []
            caveats = [f"{', '.join(unlike)} changed, so the two may not be scored alike"] if unlike else []
            yield _comparison(difference, source.moves(difference, Excerpts(other), room), caveats) | {
                "title": f"Against {other.name}, {series.name}/{difference.measure}",
                "scores": f"{after} here at step {series.last.step}, {before} there at step {theirs.last.step}",
                "verdict": difference.verdict(f"{run.name} is better", f"{other.name} is better"),
                "sides": [other.name, run.name],
                "labels": [f"{'right only' if difference.is_binary else 'higher'} {at}" for at in ("here", "there")],
            }


def _comparison(difference: Difference, moves: list[Json], caveats: Sequence[str] = ()) -> Json:
    return {
        "difference": difference.in_numbers(),
        "caveat": "; ".join([*caveats, *difference.caveats()]),
        "sign": difference.sign,
        "rose": sum(move.after > move.before for move in difference.moves),
        "fell": sum(move.after < move.before for move in difference.moves),
        "moves": moves,
    }


def _flags(every: Sequence[LoggedRun]) -> list[list[str]]:
    """A row for each flag, file or library that differs: its name, and each run's value.

    A flag that a run's release did not have differs from none.
    """
    tables = []
    for run in every:
        table = {f"--{name}": value for name, value in run.options.items() if name not in _NO_FLAGS}
        table |= {f"digest of {name}": value for name, value in table.pop("--files", {}).items()}
        table |= {f"version of {name}": value for name, value in table.pop("--versions", {}).items()}
        tables.append(table)
    rows = []
    for name in dict.fromkeys(name for table in tables for name in table):
        values = [table[name] for table in tables if name in table]
        if any(value != values[0] for value in values):
            rows.append([name, *(_flag(table[name]) if name in table else "(not recorded)" for table in tables)])
    return rows


def _flag(value: object) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else value
    return shortened(text if isinstance(text, str) else json.dumps(text), 500) or "(none)"


def _suspects(searches: dict[str | None, suspects.Search], source: Excerpts) -> Json:
    """Those on which the replies agree best come first."""
    found = [(name, suspect) for name, search in searches.items() for suspect in search.found()]
    found.sort(key=lambda one: (-one[1].agreed[1] / one[1].replies, -one[1].replies, -one[1].step))

    def shown() -> Iterator[Json]:
        for name, suspect in found[:_SUSPECTS_SHOWN]:
            answer, count = suspect.agreed
            finding = {"agreed": answer, "votes": f"{count} of {suspect.replies}", "step": suspect.step, "set": name}
            yield from (group | finding for group in source.groups([suspect.place], _SUSPECTS // _SUSPECTS_SHOWN))

    return {
        "count": len(found),
        "checked": sum(search.checked - search.passed_over for search in searches.values()),
        "rule": f"at least {suspects.AGREEMENT:.0%} of its newest {suspects.LEAST_REPLIES} or more replies",
        "groups": excerpts.fitting(shown(), _SUSPECTS),
    }
