"""The objective, as pure functions of tensors.

GRPO (Shao et al. 2024) with two departures: the default mean is over tokens, as in DAPO, and each
token is weighted by how much likelier the trainer finds it than the engine did, which corrects
for the engine's rounding and for stale weights. Replies lie end to end, so there is no padding
and no mask: a tensor has one entry a token.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from options import Options

_MAX_IMPORTANCE = 2.0
_MAX_LOG_RATIO = 20.0  # keeps exp() finite


def advantages(rewards: Sequence[float], estimator: str = "group_norm") -> list[float]:
    """How much better each reply of one group did than the others."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)  # exactly: a mean's rounding error over 1e-6 would be a signal
    values = torch.tensor(rewards, dtype=torch.float64)
    centred = values - values.mean()
    if estimator == "group_mean":
        return centred.tolist()
    return (centred / (values.std() + 1e-6)).tolist()


def token_weights(lengths: Sequence[int], mode: str) -> list[float]:
    """What one token of each reply counts in the mean over a whole update."""
    if mode == "token-mean":
        return [1 / sum(lengths)] * len(lengths)
    return [1 / (len(lengths) * length) for length in lengths]


def loss(
    logp: Tensor,  # the policy now, with its gradient
    old: Tensor,  # the policy at the start of the step
    sampled: Tensor,  # what the engine reported
    reference: Tensor | None,  # the policy of step 0, if there is a KL penalty
    advantage: Tensor,
    lengths: list[int],  # tokens of each reply
    opts: Options,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's loss, and per-token values whose means are logged under their tags."""
    log_ratio = logp - old
    if opts.use_gspo:  # one ratio a reply: the geometric mean of its tokens'
        log_ratio = torch.cat([reply.mean().expand_as(reply) for reply in log_ratio.split(lengths)])
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - opts.eps_clip, 1 + (opts.eps_clip_high or opts.eps_clip))
    importance = (old - sampled).exp().clamp(max=_MAX_IMPORTANCE)
    losses = -importance * torch.minimum(ratio * advantage, clipped * advantage)
    logged = {"actor/clip_frac": (clipped * advantage < ratio * advantage).float()}
    if reference is not None:
        d = (reference - logp).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        logged["actor/kl"] = d.expm1() - d if opts.kl_estimator == "k3" else d.square() / 2
        losses = losses + opts.init_kl_coef * logged["actor/kl"]
    return losses, logged


def learning_rate(step: int, steps: int, opts: Options) -> float:
    """The rate of every update of `step`, counted from 1."""
    warmup = math.ceil(round(opts.lr_warmup_ratio * steps, 9))
    if step <= warmup:
        return opts.actor_learning_rate * step / warmup
    if opts.lr_scheduler == "cosine":
        return opts.actor_learning_rate * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
    return opts.actor_learning_rate
