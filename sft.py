"""The supervised warm-up of `--mode sft`: a step's rows with their own replies, and minus the log-prob as the loss.

A worked reply is a group of one, whose tokens all have the advantage 1. From there on it takes the way of a sampled
one: the same passes, trainer and checkpoints. `lora_grpo/agents/worked.py` makes its tokens.
"""

from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

import packing
from lora_grpo.agents.worked import Worked
from lora_grpo.data.prompts import Prompts
from lora_grpo.layers.passes import Pass
from lora_grpo.records import Group
from options import Options
from trainer import Trainer


def options(opts: Options) -> Options:
    """Whatever RL's flags say, a step is one update on the plain mean over its tokens."""
    plain: dict[str, Any] = dict(loss_agg_mode="token-mean", mask_truncated=False, use_kl_loss=False, temperature=1.0)
    return replace(opts, train_batch_size=None, max_epochs=1, sync_interval=1, **plain)


def pass_loss(logp: Tensor, entropy: Tensor, batch: Pass, opts: Options) -> tuple[Tensor, dict[str, Tensor]]:
    return -(logp * batch.weight).sum(), {"actor/nll": -logp, "actor/entropy": entropy}


class WarmUp:
    """All ranks call its methods together."""

    def __init__(self, trainer: Trainer, prompts: Prompts, opts: Options) -> None:
        self._trainer, self._prompts, self._opts = trainer, prompts, opts
        self._worked = Worked(trainer.policy.base, opts)

    def train(self, rows: list[int], step: int, rate: float, metrics: dict[str, float]) -> list[Group]:
        """One update on these rows. It gives them as groups, for the log."""
        groups = [self._worked.group(self._prompts, row) for row in rows]
        if not groups:
            return []
        for _, reply in (sequence for group in groups for sequence in group.sequences()):
            reply.advantage, reply.token_advantages = 1.0, [1.0] * reply.length
        (update,) = packing.plan(groups, self._trainer.policy.base, self._opts)
        for batch in update:
            batch.old = batch.sampled  # or the trainer would compute it, and compare it with an engine's
        metrics["rollout/response_len"] = fmean(group.replies[0].episode_length for group in groups)
        metrics |= self._trainer.train([update], pass_loss, step, rate)
        return groups

    def nll(self, held_out: Prompts, rows: list[int]) -> list[list[float]]:
        """The loss of each of these rows that has a worked reply."""
        groups = [self._worked.group(held_out, row) for row in rows if self._worked.has_reply(held_out, row)]
        if not groups:
            return []
        logp, _ = self._trainer.score(groups, 1.0, self._trainer.policy.adapter)
        return [[-own.mean().item()] for own in logp.split([group.replies[0].episode_length for group in groups])]
