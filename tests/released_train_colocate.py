"""GRPO on a LoRA adapter: FSDP2 trains, and an engine on the same devices samples.

    torchrun --nproc-per-node 8 train_colocate.py --lora_rank 64 [flags]     (--help lists them)

Each step samples a group of replies for each prompt, scores them, and moves the adapter towards
those that beat their group. `grpo.py` has the objective, and says where it departs from the paper.
"""

import cli
from errors import notice, reported_once

if __name__ == "__main__":  # before the slow imports, so that --help and a wrong flag answer at once
    with reported_once():
        _options = cli.parse()

from pathlib import Path

import ckpt
import evaluation
import models
import ranks
import startup
from metrics import timed
from options import Options


def train(opts: Options) -> None:
    with startup.start(opts) as run:
        opts, rollout, trainer, sync, log = run.opts, run.rollout, run.trainer, run.sync, run.log
        scores: dict[str, list[evaluation.Result]] = {}

        def evaluate(step: int) -> dict[str, float]:
            with sync.current(step):
                scores[f"step {step}"] = results = run.evaluate(step)
            return evaluation.tags("eval", results)

        if run.held_out and run.done == 0:
            log.write(0, evaluate(0))
        step = run.done
        while step < run.steps and not rollout.exhausted():
            step += 1
            metrics: dict[str, float] = {}
            with timed(metrics, "time/step"):
                groups, sampled = rollout.collect(step, run.steps, sync.version)  # sample, score, compare
                metrics |= sampled
                with timed(metrics, "time/train"):
                    sync.before_training()
                    metrics |= trainer.step(groups, step, run.steps)
                    run.probe.watch(groups, metrics, step)  # did the engine have the weights that it claims?
                with timed(metrics, "time/sync"):
                    metrics |= sync.after_training(step)

            log.progress(step, run.steps, metrics)
            if run.held_out and (step % opts.eval_steps == 0 or step == run.steps or rollout.exhausted()):
                metrics |= evaluate(step)
            log.replies(step, groups)
            log.write(step, metrics)
            if opts.save_steps and step % opts.save_steps == 0:
                ckpt.save(trainer, sync, rollout.position(), step, opts)

        final = ckpt.save(trainer, sync, rollout.position(), step, opts, final=True)
        if scores:
            notice(f"\n{evaluation.table(scores)}\n")
        notice(f"Adapter: {final}\nCurves:  tensorboard --logdir {Path(opts.save_path) / 'tensorboard'}")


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


def main(opts: Options) -> None:
    {"train": train, "bench": bench, "export": export}[opts.mode](opts)


if __name__ == "__main__":
    with reported_once():
        main(_options)
        ranks.stop()
