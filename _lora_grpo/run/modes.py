"""What is done with a finished run: --mode bench and --mode export."""

from pathlib import Path

import ckpt
import evaluation
import models
import ranks
import startup
from errors import notice
from options import Options


def bench(opts: Options) -> None:
    """Score the base model and the run's checkpoints."""
    with startup.start(opts) as run:
        policy, saved = run.trainer.policy, ckpt.find(run.opts)
        scores: dict[str, list[evaluation.Result]] = {}
        for checkpoint in saved[-1:] if opts.bench_latest else [None, *saved]:
            if checkpoint:
                run.sync.send(policy.sharded(checkpoint.adapter()))
            else:  # a rewritten base needs its first adapter to be the base model again
                run.sync.send(policy.start if policy.start and policy.settings.rewrites_base else policy.switched_off())
            step = checkpoint.step if checkpoint else 0
            scores[f"step {step} ({checkpoint.path.name})" if checkpoint else "base"] = results = run.evaluate(step)
            run.log.write(step, evaluation.tags("bench", results))
        notice(f"\n{evaluation.table(scores)}")


def export(opts: Options) -> None:
    """Merge the newest checkpoint into the base model."""
    ranks.start()
    if ranks.rank() == 0:
        checkpoint, folder = startup.newest_checkpoint(startup.with_paths(opts)), Path(opts.save_path) / "merged"
        ckpt.export(models.describe(opts), checkpoint, folder)
        notice(f"Merged {checkpoint.path} into {folder}")
