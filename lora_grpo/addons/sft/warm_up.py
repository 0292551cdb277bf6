"""The supervised warm-up of `--mode sft`: a step's rows with their own replies, and minus the log-prob as the loss.

An SFT example is a group of one, whose tokens all have the advantage 1. From there on it takes the way of a sampled
one: the same passes, trainer and checkpoints. `examples.py` makes its tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lora_grpo.addons.sft.examples import SftExamples
from lora_grpo.data.dataset import Prompts
from lora_grpo.model.paths import Pass
from lora_grpo.records import Group

if TYPE_CHECKING:
    from options import Options


def options(opts: Options) -> Options:
    """Whatever RL's flags say, a step is one update on the plain mean over its tokens."""
    plain: dict[str, Any] = dict(loss_agg_mode="token-mean", mask_truncated=False, use_kl_loss=False, temperature=1.0)
    return replace(opts, train_batch_size=None, max_epochs=1, sync_interval=1, **plain)


def pass_loss(logp: Tensor, entropy: Tensor, batch: Pass, opts: Options) -> tuple[Tensor, dict[str, Tensor]]:
    """In place of `grpo.pass_loss`. The weights add up to 1 over the update, so this is a mean."""
    return -(logp * batch.weight).sum(), {"actor/nll": -logp, "actor/entropy": entropy}


class WarmUp:
    """All ranks call its methods together."""

    def __init__(self, trainer: Any, plan: Callable[..., Any], prompts: Prompts, opts: Options) -> None:
        """`plan` is `packing.plan`."""
        self._plan = plan
        self._trainer, self._prompts, self._opts = trainer, prompts, opts
        self._examples = SftExamples(trainer.policy.base, opts)

    def train(self, rows: list[int], step: int, rate: float, metrics: dict[str, float]) -> list[Group]:
        """One update on these rows. It gives them as groups, for the log."""
        groups = [self._examples.group(self._prompts, row) for row in rows]
        if not groups:
            return []
        for _, reply in (sequence for group in groups for sequence in group.sequences()):
            reply.advantage, reply.token_advantages = 1.0, [1.0] * reply.length
        (update,) = self._plan(groups, self._trainer.policy.base, self._opts)
        for batch in update:
            batch.old = batch.sampled  # or the trainer would compute it, and compare it with an engine's
        metrics["rollout/response_len"] = fmean(group.replies[0].episode_length for group in groups)
        metrics |= self._trainer.train([update], pass_loss, step, rate)
        return groups

    def nll(self, held_out: Prompts, rows: list[int]) -> list[list[float]]:
        """The loss of each of these rows that has a reply to learn."""
        groups = [self._examples.group(held_out, row) for row in rows if self._examples.has_reply(held_out, row)]
        if not groups:
            return []
        logp, _ = self._trainer.score(groups, 1.0, self._trainer.policy.adapter)
        return [[-own.mean().item()] for own in logp.split([group.replies[0].episode_length for group in groups])]
