"""The objective: from rewards to an advantage for each token, and from a pass's log-probs to its loss.

With the default flags, for token t of reply i in a group:

    A_i    = (reward_i - mean of the group) / deviation of the group          `advantages`
    r_t    = policy now / policy at the start of the step
    w_t    = min(2, policy at the start of the step / engine)
    loss_t = -w_t * min(r_t * A_i, clip(r_t, 0.8, 1.2) * A_i)                 `loss`
    loss   = the mean of loss_t over all tokens of the update                 `token_weights`, `pass_loss`

That is GRPO (Shao et al. 2024) with three departures. The mean is over tokens, as in DAPO. The KL penalty is off unless
asked for. And w_t, truncated importance sampling, corrects for the engine's rounding and for stale weights.

A tensor has one entry for each token that the policy wrote, reply after reply, so there is no padding and no mask.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lora_grpo.model.paths import Pass
from lora_grpo.records import Group, Reply
from options import Options

_MAX_IMPORTANCE = 2.0  # the cap on w_t
_MAX_LOG_RATIO = 20.0  # keeps exp() finite
_EPSILON = 1e-6  # beside a standard deviation


def assign_advantages(groups: Sequence[Group], opts: Options) -> None:
    """Give each reply its advantage, and each of its tokens one too."""
    for group in groups:
        scored = [(reply, reply.reward) for reply in group.replies if reply.reward is not None]  # a reward can fail
        values = advantages([reward for _, reward in scored], opts.advantage_estimator)
        for (reply, _), value in zip(scored, values, strict=True):
            reply.advantage = value
    replies = [reply for group in groups for reply in group.replies]
    if opts.advantage_estimator == "reinforce_baseline":
        _whiten([reply for reply in replies if reply.reward is not None])
    replies += _branches(replies)
    for reply in replies:
        reply.token_advantages = [reply.advantage] * reply.length  # the place for a bonus that differs by token


def advantages(rewards: Sequence[float], estimator: str = "group_norm") -> list[float]:
    """How much better each reply of one group did than the others."""
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)  # exactly: a mean's rounding error over 1e-6 would be a signal
    values = torch.tensor(rewards, dtype=torch.float64)
    centred = values - values.mean()
    if estimator == "group_norm":
        return (centred / (values.std() + _EPSILON)).tolist()
    if estimator == "rloo":  # the reward minus the mean of the others (Ahmadian et al. 2024)
        return (centred * len(values) / (len(values) - 1)).tolist()
    return centred.tolist()  # Dr. GRPO (Liu et al. 2025), and the first part of REINFORCE++


def _whiten(replies: Sequence[Reply]) -> None:
    """REINFORCE++ (Hu et al. 2025): mean 0 and deviation 1 over all tokens of the step."""
    if not replies:  # a small step may lose them all
        return
    values, lengths = torch.tensor([(one.advantage, one.episode_length) for one in replies], dtype=torch.float64).T
    centred = values - (values * lengths).sum() / lengths.sum()
    deviation = ((centred.square() * lengths).sum() / lengths.sum()).sqrt()
    for reply, value in zip(replies, (centred / (deviation + _EPSILON)).tolist(), strict=True):
        reply.advantage = value


def _branches(replies: Sequence[Reply]) -> list[Reply]:
    """An episode counts once in its baseline. Its further sequences, if it has any, share its advantage."""
    for reply in replies:
        for _, branch in reply.branches:
            branch.advantage = reply.advantage
    return [branch for reply in replies for _, branch in reply.branches]


def is_masked(reply: Reply, opts: Options) -> bool:
    """Whether a reply is left out of the loss, and of its divisor too."""
    is_filtered = opts.mask_truncated and not reply.finished  # DAPO's overlong filtering (Yu et al. 2025)
    return is_filtered or reply.reward is None


def has_gradient(reply: Reply, opts: Options) -> bool:
    """Whether any term of the loss can move this reply. One that has none skips the trainer, but counts in the mean."""
    return any(reply.token_advantages) or bool(opts.use_kl_loss or opts.teacher or opts.entropy_coef)


def token_weights(lengths: Sequence[int], mode: str, max_length: int = 1) -> list[float]:
    """What one token of each reply counts in the mean over a whole update. `mode` is --loss_agg_mode.

    Since these are fixed for the update, the losses of its passes and of its ranks simply add up.
    """
    if mode == "token-mean":  # DAPO: every token counts alike
        total = sum(lengths)
        return [1 / total for _ in lengths]
    if mode == "seq-mean-token-sum-norm":  # Dr. GRPO: a constant, so that no length is favoured
        return [1 / (len(lengths) * max_length) for _ in lengths]
    return [1 / (len(lengths) * length) for length in lengths]  # the GRPO paper: every reply counts alike


def pass_loss(logp: Tensor, entropy: Tensor, batch: Pass, opts: Options) -> tuple[Tensor, dict[str, Tensor]]:
    """One pass's share of its update's loss, and per-token values whose means are logged under their tags.

    `logp` and `entropy` have their gradient. A pass may hold only a piece of a group, so a term that compares replies
    must ask `packing.plan` for `whole_groups`.
    """
    assert batch.old is not None
    advantage, logged = batch.advantage, {"actor/entropy": entropy}
    if opts.teacher:  # on-policy distillation (Agarwal et al. 2024), with the reverse KL at the sampled token
        logged["actor/teacher_kl"] = batch.old - batch.column("teacher")
        advantage = advantage - opts.teacher_coef * logged["actor/teacher_kl"]
    losses, more = loss(logp, batch.old, batch.sampled, batch.reference, advantage, batch.lengths, opts)
    if opts.entropy_coef:
        losses = losses - opts.entropy_coef * entropy
    return (losses * batch.weight).sum(), logged | more


def loss(
    logp: Tensor,  # the policy now, with its gradient
    old: Tensor,  # the policy at the start of the step
    sampled: Tensor,  # what the engine reported
    reference: Tensor | None,  # the policy of step 0, if there is a KL penalty
    advantage: Tensor,
    lengths: list[int],  # tokens of each reply
    opts: Options,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's policy loss and KL penalty, and what to log of them."""
    log_ratio = logp - old
    if opts.use_gspo:  # one ratio a reply, the geometric mean of its tokens' (Zheng et al. 2025)
        log_ratio = torch.cat([reply.mean().expand_as(reply) for reply in log_ratio.split(lengths)])
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    highest = 1 + (opts.eps_clip_high or opts.eps_clip)
    if opts.policy_loss == "cispo":  # the ratio is a capped weight, so no token loses its gradient (MiniMax 2025)
        gain = ratio.detach().clamp(max=highest) * advantage * logp
        clipped = ratio > highest
    else:  # PPO (Schulman et al. 2017)
        gain_if_clipped = ratio.clamp(1 - opts.eps_clip, highest) * advantage
        gain = torch.minimum(ratio * advantage, gain_if_clipped)
        clipped = gain_if_clipped < ratio * advantage
    importance = (old - sampled).exp().clamp(max=_MAX_IMPORTANCE)
    losses, logged = -importance * gain, {"actor/clip_frac": clipped.float()}
    if reference is not None:  # the estimators of KL(policy || reference) are from Schulman 2020
        d = (reference - logp).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        logged["actor/kl"] = d.expm1() - d if opts.kl_estimator == "k3" else d.square() / 2
        losses = losses + opts.init_kl_coef * logged["actor/kl"]
    return losses, logged


def learning_rate(step: int, steps: int, opts: Options) -> float:
    """The rate of every update of `step`, counted from 1: a linear warm-up, and then constant or a cosine."""
    warmup = math.ceil(round(opts.lr_warmup_ratio * steps, 9))
    if step <= warmup:
        return opts.actor_learning_rate * step / warmup
    if opts.lr_scheduler == "cosine":
        return opts.actor_learning_rate * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
    return opts.actor_learning_rate
