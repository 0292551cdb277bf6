"""A step's line on the console."""

from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean

Row = dict[str, float]

WINDOW = 10  # steps of the running mean
_LEARNED = {"rollout/reward": "reward", "actor/nll": "nll", "actor/teacher_kl": "teacher KL"}
_MISHAPS = {  # shown only if there were any
    "rollout/reward_failures": "failed {:.0%}",
    "rollout/forfeited": "forfeited {:.0%}",
    "actor/skipped_updates": "skipped updates {:.0f} (fp16)",
}
_FACTS = {
    "rollout/response_len": "length {:.1f}",
    "rollout/turns": "turns {:.1f}",
    "rollout/truncated": "cut {:.0%}",
    "rollout/tied_groups": "tied {:.0%}",
    "actor/entropy": "entropy {:.2f}",
    "sync/logprob_gap": "gap {:.0e}",
    "time/step": "{:.1f} s",
}


def step_line(rows: Sequence[Row], steps: int, has_rewards: bool) -> str:
    """For the last of the newest rows of metrics.jsonl."""
    row = rows[-1]
    shown = row.keys() - (() if has_rewards else ("rollout/reward", "rollout/tied_groups"))
    cells = [f"step {row['step']}/{steps}"]
    for tag, name in _LEARNED.items():
        if tag in shown:
            cells.append(f"{name} {row[tag]:.3f} (mean {fmean(one[tag] for one in rows if tag in one):.3f})")
        if tag == "rollout/reward" and len(parts := _rewards(row)) > 1:
            cells += [f"{part} {value:.2f}" for part, value in parts.items()]
    cells += [form.format(row[tag]) for tag, form in _MISHAPS.items() if row.get(tag)]
    cells += [form.format(row[tag]) for tag, form in _FACTS.items() if tag in shown]
    seconds = fmean(one["time/step"] for one in rows[-5:]) * (steps - row["step"])
    return "  ".join([*cells, f"about {timedelta(seconds=round(seconds))} left"])


def _rewards(row: Row) -> Row:
    """Each reward's mean. The parts that one returns as a dict are left to the curves."""
    found = {}
    for tag, value in row.items():
        name = tag.removeprefix("rollout/reward_").replace("environment/success", "success")
        if "/" not in name and name not in ("step", "std", "failures"):
            found[name] = value
    return found
