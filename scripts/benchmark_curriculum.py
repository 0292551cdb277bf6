"""Samples and time to a held-out score, for each way of avoiding tied groups.

    python scripts/benchmark_curriculum.py [WAY ...] [--seeds 1 2 3]

The task is to write a number's digits backwards, after a short warm-up. A run ends when it reaches the score.
docs/reference/performance.md has the method and the figures.
"""

import argparse
import contextlib
import io
import itertools
import random
import sys
import tempfile
import time
import timeit
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from lora_grpo.addons.curriculum import Curriculum
from lora_grpo.records import Group, Sampling
from prompts import Order
from train_colocate import Options, Run, evaluate, grpo_step, start, train

_TARGET = 0.75  # held-out accuracy
_FIRST, _EVERY, _LAST = 40, 10, 150  # when to evaluate, in seconds of training
_FLAGS: dict[str, Any] = {"system_prompt": "Be brief.", "generate_max_len": 10, "save_steps": 0}
_WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "curriculum": {"curriculum": True},
    "dynamic_sampling": {"dynamic_sampling": True},
    "pairs": {"n_samples_per_prompt": 2, "rollout_batch_size": 32},
    "screening": {"rollout_batch_size": 16},
}
_SCREENING_REPLIES = 3


@dataclass
class _Point:
    """A run so far, at one of its evaluations."""

    seconds: float = 0.0
    replies: int = 0
    teaching: int = 0  # replies in groups that are not tied
    accuracy: float = 0.0


def _row(number: str) -> dict[str, str]:
    return {"question": f"Encode {number}", "answer": number[::-1]}


def _rows(digits: int, count: int, rng: random.Random) -> list[dict[str, str]]:
    numbers: dict[str, None] = {}
    while len(numbers) < count:
        numbers["".join(rng.sample("123456789", digits))] = None
    return [_row(number) for number in numbers]


def _sample_with_screening(run: Run, step: int, steps: int, version: int, metrics: dict[str, float]) -> list[Group]:
    """In place of `Rollout.sample`, after SPEED-RL: a few replies first, and the rest only where those differ."""
    rollout, opts = run.rollout, run.opts

    def sample(rows: list[int], replies: int) -> list[Group]:
        sampling = Sampling(replies, opts.generate_max_len, stop_ids=run.trainer.policy.base.stop_ids)
        return rollout.finish(rollout.start(run.task.train, rows, sampling, rollout.weights, (step, replies), version))

    groups = sample(rollout.take(opts.rollout_batch_size), _SCREENING_REPLIES)
    promising = [group for group in groups if not group.tied]
    rest = sample([group.prompt.index for group in promising], opts.n_samples_per_prompt - _SCREENING_REPLIES)
    for group, more in zip(promising, rest, strict=True):
        group.replies += more.replies
    rollout.latest[:] = groups
    return promising or groups[:1]


def _curve(opts: Options, screens: bool) -> list[_Point]:
    points: list[_Point] = []
    now = _Point()
    with start(opts) as run:
        if screens:
            run.rollout.sample = partial(_sample_with_screening, run)  # type: ignore[method-assign]
        for step in itertools.count(1):
            run.rollout.latest.clear()
            began = time.perf_counter()
            grpo_step(run, step, {})
            now.seconds += time.perf_counter() - began
            now.replies += sum(len(group.replies) for group in run.rollout.latest)
            now.teaching += sum(len(group.replies) for group in run.rollout.latest if not group.tied)
            if now.seconds >= _FIRST + _EVERY * len(points):
                evaluate(run, step)
                points.append(replace(now, accuracy=run.log.scores(step)["eval/data/accuracy/mean@1"]))
            if now.seconds >= _LAST or (points and points[-1].accuracy >= _TARGET):
                break
    return points


def _summary(points: list[_Point]) -> str:
    last = points[-1]
    return (
        f"{'reaches' if last.accuracy >= _TARGET else 'misses'} {_TARGET:.0%} in {last.seconds:.0f} s and "
        f"{last.replies:,} replies, of which {last.teaching / last.replies:.1%} teach. Scores: "
        + " ".join(f"{point.accuracy:.0%}" for point in points)
    )


def _cost_of_a_million_rows() -> float:
    """Seconds for what the curriculum adds to a step of 128 prompts: a draw, and its state for the checkpoint."""
    rows = list(range(1_000_000))
    order = Curriculum(Order(itertools.cycle(rows), len(rows), None), [rows], [0], {})
    return timeit.timeit(lambda: (order.take(128), order.state()), number=20) / 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ways", nargs="*", default=list(_WAYS), metavar="WAY", help=", ".join(_WAYS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    asked = parser.parse_args()
    if unknown := set(asked.ways) - set(_WAYS):
        parser.error(f"no such way: {', '.join(sorted(unknown))}")

    print(f"With a million rows, the curriculum adds {1000 * _cost_of_a_million_rows():.0f} ms to a step.", flush=True)
    rng = random.Random(0)
    short, middling, hopeless = _rows(2, 72, rng), _rows(4, 400, rng), _rows(8, 48, rng)
    easy = [_row(digit * length) for digit in "123456789" for length in range(1, 5)]
    warm_up: dict[str, Any] = {"mode": "sft", "prompt_data": short + middling[200:272], "lora_rank": 16}
    warm_up |= _FLAGS | {"actor_learning_rate": 5e-4, "max_steps": 22, "eval_steps": 0}
    task: dict[str, Any] = {"prompt_data": easy + middling[:16] + hopeless[:44], "eval_data": [middling[272:]]}
    task |= _FLAGS | {"actor_learning_rate": 5e-5, "max_steps": 1000}
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(io.StringIO()):
            warm = train(Options.given(**warm_up, save_path=f"{folder}/warm"))
        task["pretrained_lora_path"] = str(warm.adapter)
        for seed, way in itertools.product(asked.seeds, asked.ways):
            with contextlib.redirect_stdout(io.StringIO()):
                opts = Options.given(**task | _WAYS[way], seed=seed, save_path=f"{folder}/{way}{seed}")
                points = _curve(opts, screens=way == "screening")
            print(f"{way}, seed {seed}: {_summary(points)}", flush=True)


if __name__ == "__main__":
    main()
