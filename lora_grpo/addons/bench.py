"""--mode bench: score the base and a run's checkpoints, and show some problems that training fixed or broke.

It needs nothing of its own but a loop: each adapter is loaded into the policy, sent to the engine, and given to the
same evaluator that training uses.
"""

from __future__ import annotations

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from lora_grpo import ranks
from lora_grpo.adapters import Adapter
from lora_grpo.errors import notice
from lora_grpo.logs import evaluation
from lora_grpo.records import Group, Reply

if TYPE_CHECKING:
    from ckpt import Checkpoint
    from train_colocate import Run

_BASE = "base"
_SHOWN = 3  # problems of each kind
_brief = reprlib.Repr()
_brief.maxstring = 200


@dataclass
class Attempt:
    """How some weights did on one problem."""

    problem: str
    score: float  # the mean over its replies
    reply: str  # the one whose score is nearest to that


def bench(run: Run, folders: Sequence[Path], read: Callable[[Path], Checkpoint | None]) -> None:
    """All ranks call this together, and only rank 0 need have the checkpoints' `folders`."""
    policy, evaluator, rewards = run.trainer.policy, run.evaluator, run.rollout.weights
    measure = "reward" if rewards and "accuracy" not in rewards else "accuracy"
    seen: dict[str, dict[str, dict[int, Attempt]]] = {}  # by label, set and row

    def note(label: str, name: str, groups: Sequence[Group]) -> None:
        seen.setdefault(label, defaultdict(dict))[name] |= attempts(groups, measure)

    for label, step, adapter in _adapters(run, folders, read):
        policy.load(adapter)  # a held-out loss is measured in the trainer
        run.sync.send(policy.adapter)
        results = evaluator.evaluate(step, label, [partial(note, label)])
        run.log.write(step, evaluation.tags(results, "bench") | run.rollout.spent("judge/eval_"))

    last = next(reversed(seen), _BASE)
    for name, before in seen.get(_BASE, {}).items() if last != _BASE else ():
        if before:
            notice(f"\nFrom the base to {last}, {name}/{measure} {between(before, seen[last][name])}")
    notice(f"\n{evaluation.table(evaluator.results)}")


def _adapters(
    run: Run, folders: Sequence[Path], read: Callable[[Path], Checkpoint | None]
) -> Iterator[tuple[str, int, Adapter]]:
    """Each with its label and its step. One at a time is in memory."""
    opts, policy = run.opts, run.trainer.policy
    if not (count := ranks.broadcast(len(folders))) and opts.pretrained_lora_path:
        yield opts.pretrained_lora_path, 0, policy.snapshot()
    elif not count or not (opts.checkpoint or opts.bench_latest):
        yield _BASE, 0, policy.bare()
    for number in range(count):
        # Only now, since a live run may have replaced it meanwhile, or rotated it away.
        checkpoint = read(folders[number]) if folders else None
        if found := ranks.broadcast(checkpoint and (checkpoint.path.name, checkpoint.step, checkpoint.adapter())):
            name, step, adapter = found
            yield f"step {step} ({name})", step, policy.sharded(adapter)


def attempts(groups: Sequence[Group], measure: str) -> dict[int, Attempt]:
    """By row. `measure` is `accuracy` or `reward`, and a problem that has no such score is left out."""

    def score(reply: Reply) -> float | None:
        return reply.reward if measure == "reward" or not reply.is_scorable else reply.rewards.get(measure)

    found = {}
    for group in groups:
        prompt = group.prompt
        if scored := [(value, reply.text) for reply in group.replies if (value := score(reply)) is not None]:
            mean = fmean(value for value, _ in scored)
            typical = min((abs(value - mean), place) for place, (value, _) in enumerate(scored))[1]
            asked = [message["content"] for message in prompt.messages if message["role"] == "user"] or [prompt.text]
            gold = f" (gold: {_brief.repr(prompt.answer)})" if prompt.answer else ""
            found[prompt.index] = Attempt(_brief.repr(asked[-1]) + gold, mean, _brief.repr(scored[typical][1]))
    return found


def between(before: dict[int, Attempt], after: dict[int, Attempt]) -> str:
    """The problems whose scores moved most, in each direction."""
    pairs = [(before[row], after[row]) for row in before if row in after]
    pairs.sort(key=lambda pair: -abs(pair[1].score - pair[0].score))
    fixed = [(old, new) for old, new in pairs if new.score > old.score]
    broken = [(old, new) for old, new in pairs if new.score < old.score]
    lines = [f"rose on {len(fixed)} of {len(pairs)} problems, and fell on {len(broken)}."]
    for heading, some in (("Fixed", fixed), ("Broken", broken)):
        for old, new in some[:_SHOWN]:
            lines.append(f"{heading}: {old.problem}")
            lines += [f"  before {old.score:.2f}  {old.reply}", f"  after  {new.score:.2f}  {new.reply}"]
    return "\n".join(lines)
