"""GRPO on a LoRA adapter: FSDP2 trains, and an engine on the same devices samples.

    torchrun --nproc-per-node 8 train_colocate.py --lora_rank 64 [flags]     (--help lists them)

Each step samples a group of replies for each prompt, scores them, and moves the adapter towards
those that beat their group. `grpo.py` has the objective, and says where it departs from the paper.
"""

import _lora_grpo  # noqa: F401  (first, so that a user's own cli.py or rewards.py cannot take the place of ours)
import cli
from errors import reported_once

if __name__ == "__main__":  # before the slow imports, so that --help and a wrong flag answer at once
    with reported_once():
        _options = cli.parse()

import grpo
import packing
import ranks
import startup
from _lora_grpo.run import modes
from metrics import timed
from options import Options


def train(opts: Options) -> startup.Outcome:
    """Train to the end, and return the adapter's folder and the last held-out scores."""
    with startup.start(opts) as run:
        opts, rollout, trainer, sync = run.opts, run.rollout, run.trainer, run.sync
        for step in run.steps_to_go():
            metrics: dict[str, float] = {}
            with timed(metrics, "time/step"):
                groups, sampled = rollout.sample(step, run.steps, sync.version)  # replies, with their rewards
                metrics |= sampled
                grpo.assign_advantages(groups, opts)  # one for each token
                with timed(metrics, "time/train"):
                    sync.before_training()
                    updates = packing.plan(groups, trainer.policy.base, opts)  # this rank's passes of each update
                    with trainer.training(updates, step, run.steps, metrics):
                        trainer.score_passes(groups, updates)  # old, reference and teacher's log-probs, as needed
                        for update in updates * opts.max_epochs:
                            for batch in update:
                                logp, entropy = trainer.forward(batch)
                                loss, logged = grpo.pass_loss(logp, entropy, batch, opts)
                                trainer.backward(batch, loss, logged)
                                del logp, entropy, loss, logged  # a spent graph would fragment the next pass's memory
                            trainer.apply()  # clip the gradient, and take one step of AdamW
                    run.probe.watch(groups, metrics, step)  # did the engine have the weights that it claims?
                with timed(metrics, "time/sync"):
                    metrics |= sync.after_training(step)
            run.record(step, groups, metrics)  # log, and evaluate and save where that is due
        return run.finish()


def bench(opts: Options) -> None:
    """Score the base model and the run's checkpoints."""
    modes.bench(opts)


def export(opts: Options) -> None:
    """Merge a checkpoint into the base model."""
    modes.export(opts)


def main(opts: Options) -> None:
    {"train": train, "bench": bench, "export": export}[opts.mode](opts)


if __name__ == "__main__":
    with reported_once():
        main(_options)
        ranks.stop()
