"""The pictures in docs/. A learning curve: python scripts/plots.py FILE RUN_FOLDER..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

_Rows = list[dict[str, float]]


def _learning_curve(runs: list[Path], file: str) -> None:
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for number, run in enumerate(runs):
        rows: _Rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        seed, colour = json.loads((run / "options.json").read_text())["seed"], f"C{number}"
        rewards = [(row["step"], row["rollout/reward"]) for row in rows if "rollout/reward" in row]
        scores = [(row["step"], value) for row in rows for tag, value in row.items() if "accuracy/mean" in tag]
        axes.plot(*zip(*rewards, strict=True), color=colour, label=f"seed {seed}")
        axes.plot(*zip(*scores, strict=True), "o", color=colour, clip_on=False)
    axes.set(xlabel="step", ylim=(0, 1), title="Training reward (lines) and held-out accuracy (dots)")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file, dpi=110)


def _timelines(runs: list[_Rows], file: str) -> None:
    """Where each stage's time went, from the time/ tags of a synchronous run and of one that samples a step ahead."""
    figure, panels = plt.subplots(2, figsize=(8, 3.2), sharex=True, layout="constrained")
    for ahead, (axes, rows) in enumerate(zip(panels, runs, strict=True)):
        starts = [sum(row["time/step"] for row in rows[:step]) for step in range(len(rows))]
        for step, row in enumerate(rows):
            handed_over, trained_from = starts[max(0, step - ahead)], starts[step] + row["time/wait"]
            # The first batches are handed over together, so they share the engine's lane.
            sharing, place = (ahead + 1, step) if step <= ahead else (1, 0)
            for bottom, height, left, width in (
                (0.6 + 0.8 * place / sharing, 0.8 / sharing, handed_over, row["time/rollout"]),
                (-0.4, 0.8, trained_from, row["time/train"]),
            ):
                bar = axes.barh(bottom, width, height, left=left, align="edge", color=f"C{step}")
                axes.bar_label(bar, [step + 1], label_type="center")
            axes.barh(0, row["time/sync"], left=trained_from + row["time/train"], color="black")
        axes.set(yticks=[0, 1], yticklabels=["trainer", "SGLang"], title=f"--max_staleness {ahead}")
    panels[1].set_xlabel("seconds (numbers are steps; black is a sync)")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    _learning_curve([Path(run) for run in sys.argv[2:]], sys.argv[1])
