"""What is done with a model besides training it: --mode bench and --mode export."""

from collections.abc import Iterator
from pathlib import Path

import ckpt
import evaluation
import models
import ranks
import startup
from _lora_grpo.run import resume
from _lora_grpo.run.export import merge
from errors import notice
from lora import Adapter
from options import Options
from policy_model import Policy


def bench(opts: Options) -> None:
    """Score the base model and the run's checkpoints, or the one that --checkpoint names."""
    with startup.start(opts) as run:
        policy = run.trainer.policy
        scores: dict[str, list[evaluation.Result]] = {}
        for label, step, adapter in _contestants(policy, run.opts):
            policy.load(adapter)  # the teacher's KL is measured in the trainer
            run.sync.send(policy.adapter)
            scores[label] = results = run.evaluate(step)
            run.log.write(step, evaluation.tags("bench", results))
        notice(f"\n{evaluation.table(scores)}")


def _contestants(policy: Policy, opts: Options) -> Iterator[tuple[str, int, Adapter]]:
    """Each adapter to score, with its label and its step. One at a time is in memory."""
    saved = [] if opts.checkpoint else ckpt.find(opts)
    if opts.checkpoint or (opts.bench_latest and saved):
        saved = [resume.chosen(opts)]
    elif not saved and opts.pretrained_lora_path:
        yield opts.pretrained_lora_path, 0, policy.snapshot()
    else:  # a rewritten base needs its first adapter to be the base model again
        yield "base", 0, policy.start if policy.start and policy.settings.rewrites_base else policy.switched_off()
        best = ckpt.best(opts)
        if best and best.step not in {0, *(checkpoint.step for checkpoint in saved)}:
            saved = sorted([best, *saved], key=lambda checkpoint: checkpoint.step)
    for checkpoint in saved:
        label = f"step {checkpoint.step} ({checkpoint.path.name})"
        yield label, checkpoint.step, policy.sharded(checkpoint.adapter())


def export(opts: Options) -> None:
    """Merge the newest checkpoint, or the one that --checkpoint names, into the base model."""
    ranks.start()
    opts = startup.with_paths(opts)
    if ranks.rank() == 0:
        checkpoint, folder = resume.chosen(opts), Path(opts.save_path) / "merged"
        merge(models.describe(opts), checkpoint, opts, folder)
        notice(f"Merged {checkpoint.path} into {folder}")
