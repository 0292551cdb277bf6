"""The sync check: that the engine samples from the trainer's weights, at start-up and then at every step.

SGLang answers "success" to names that it does not know and loads some adapters wrongly, and a run that samples from the
base model looks healthy. So only log-probs are believed. The gap is the mean distance between those that the engine
reports for its own tokens, and those that the trainer computes for them.

A small gap says nothing at start-up, since a fresh adapter changes nothing. So the check sends a probe: the adapter
with noise in B, large enough to move the trainer's log-probs well beyond rounding. The engine must move with them.
"""

import math
from dataclasses import dataclass, replace

import torch

import fsdp
from engine import Engine
from lora_grpo import adapters, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.errors import FP16_OVERFLOW, RunError, notice
from lora_grpo.records import Group, Prompt, Request, Sampling
from options import Options
from sync import Sync
from trainer import Trainer

# Many short, hot replies: few decoding steps, and unlikely tokens, whose log-probs move most.
_SAMPLING = Sampling(n=8, max_tokens=4, temperature=2.0)
_LONGER = 32  # tokens of a second round, for a projection that acts only after some, such as a recurrent layer's decay
_TRIES = 6  # of a round, each with a larger probe, until it shows
_MOST_GROWTH = 8  # of the probe from one try to the next; a huge one would saturate the model


@dataclass(frozen=True)
class _Limits:
    """Mean differences of log-probs, each well above what rounding gives in its dtype."""

    before_training: float  # the most between engine and trainer with the same weights
    visible: float  # the least that a probe must move
    first_probe: float  # how far the first one moves each weight
    lost_share: float  # of a probe's movement, the most by which the engine may miss it
    warn: float  # in the run
    stop: float


_FP32 = _Limits(before_training=0.005, visible=0.01, first_probe=0.002, lost_share=0.05, warn=0.002, stop=0.02)
_BF16 = _Limits(before_training=0.25, visible=0.05, first_probe=0.005, lost_share=0.3, warn=0.05, stop=0.3)
# The same limits as multiples of the gap at start-up, for models that round worse than most.
_VISIBLE_NOISES, _MISS_NOISES, _WARN_NOISES, _STOP_NOISES = 8, 2, 3, 10
_JUST_VISIBLE_NOISES = 4  # in the second round. An engine that ignores such a probe still misses it by too much
_FEW_TOKENS = 16  # a mean of fewer is noisy, so the limits widen


class Probe:
    """All ranks call each method together. Both raise a RunError if the engine has other weights."""

    def __init__(self, trainer: Trainer, engine: Engine, sync: Sync, opts: Options) -> None:
        self._trainer, self._engine, self._sync, self._opts = trainer, engine, sync, opts
        self._limits = _FP32 if engine.exact else _BF16
        self._noise = 0.0  # the gap between engine and trainer when both have the same weights
        self._warned = False

    def prove(self, prompt: Prompt) -> None:
        """Move one kind of projection at a time, and require every server to move as the trainer does.

        This leaves the last probe in the engine, so a sync must follow.
        """
        policy = self._trainer.policy
        self._sync.before_training()  # with sleep on, what is checked is a woken engine
        self._noise, _ = self._compare(prompt, policy.adapter, _SAMPLING)
        self._check_finite(self._noise, "before any training")
        if not self._noise <= self._limits.before_training:
            raise RunError(
                f"the engine does not have the trainer's weights: before any training, their log-probs differ by "
                f"{self._noise:.3g}. It serves another model than {policy.base.name}, or lost part of it in a sync."
            )
        # The built-in engine refuses unknown names itself, so one probe of all layers will do.
        for kind in dict.fromkeys(map(adapters.kind, policy.layers)) if self._engine.external else [""]:
            self._check_kind(prompt, kind)
        notice(f"Sync proved: the engine follows a probe adapter (log-prob gap {self._noise:.1g}).")

    def _check_kind(self, prompt: Prompt, kind: str) -> None:
        """`kind` is a projection's name, such as q_proj, or empty for all adapted layers at once."""
        gap, moved, visible = self._probe(prompt, kind, _SAMPLING, _VISIBLE_NOISES)
        if not moved >= visible:
            longer = replace(_SAMPLING, max_tokens=max(_SAMPLING.max_tokens, min(_LONGER, self._opts.generate_max_len)))
            gap, moved, visible = self._probe(prompt, kind, longer, _JUST_VISIBLE_NOISES)
        if not moved >= visible:
            raise RunError(
                f"the sync of {kind or 'the adapter'} cannot be proved: no probe moved the log-probs by {visible:.2g}, "
                "which rounding would not hide. Leave it out of --target_modules, or use --dtype fp32."
            )
        if not gap <= _MISS_NOISES * self._noise + self._limits.lost_share * moved:
            other = "merged" if self._opts.sync_method == "adapter" else "adapter"
            raise RunError(
                f"the sync is broken for {kind or 'the adapted layers'}: a probe adapter moved the trainer's "
                f"log-probs by {moved:.3g}, and the engine's are {gap:.3g} away from them (rounding explains "
                f"{self._noise:.1g}). The engine does not know the names that it is sent, or applies them "
                f"wrongly. Try --sync_method {other} or --engine_type builtin."
            )

    def _probe(self, prompt: Prompt, kind: str, sampling: Sampling, noises: float) -> tuple[float, float, float]:
        """Grow a probe until it shows. Gives the engine's gap, how far the log-probs moved, and how far they had to."""
        visible, size = max(noises * self._noise, self._limits.visible), self._limits.first_probe
        for _ in range(_TRIES):
            gap, moved = self._compare(prompt, self._nudged(kind, size), sampling)
            if moved >= visible:
                break
            size *= min(_MOST_GROWTH, 2 * visible / (moved + 1e-9)) if math.isfinite(moved) else 1 / _MOST_GROWTH
        return gap, moved, visible

    def _check_finite(self, gap: float, when: str) -> None:
        if not math.isfinite(gap) and self._trainer.policy.base.dtype == torch.float16:
            raise RunError(f"{when}, the log-probs are not finite: {FP16_OVERFLOW}")

    def _nudged(self, kind: str, size: float) -> Adapter:
        """The real adapter, with noise in B that moves each weight of one kind by about `size`."""
        policy, generator = self._trainer.policy, torch.Generator().manual_seed(0)
        adapter = dict(policy.adapter)
        for layer in policy.layers:
            if kind in ("", adapters.kind(layer)):
                name = f"{layer}.lora_B.weight"
                a, b = fsdp.whole(adapter[f"{layer}.lora_A.weight"]), adapter[name].detach()
                if not a.any():  # as in a layer that a stored adapter has switched off
                    a = torch.randn(a.shape, generator=generator) / math.sqrt(a.shape[1])
                    adapter |= policy.sharded({f"{layer}.lora_A.weight": a})
                gain = policy.scale * a.square().sum(0).mean().sqrt().item()
                noise = torch.randn(b.shape, generator=generator) * size / gain
                adapter[name] = b + policy.sharded({name: noise})[name]
        return adapter

    def _compare(self, prompt: Prompt, adapter: Adapter, sampling: Sampling) -> tuple[float, float]:
        """How far the worst server is from the trainer under `adapter`, and how far that is from the real one."""
        real = self._trainer.policy.adapter
        self._sync.send(adapter)
        requests = [Request(prompt, 0, server) for server in range(self._engine.servers)]
        self._engine.submit(requests, sampling)
        mine = [request.replies.result() for request in requests]
        groups = [Group(prompt, replies) for theirs in ranks.gather(mine) for replies in theirs]
        logp, _ = self._trainer.score(groups, sampling.temperature, adapter)
        before = logp if adapter is real else self._trainer.score(groups, sampling.temperature, real)[0]
        gaps = (logp - _reported(groups)).abs().view(len(groups), -1).mean(1)
        return gaps.max().item(), (logp - before).abs().mean().item()

    def watch(self, groups: list[Group], metrics: dict[str, float], step: int) -> None:
        """After a step's training: warn when the gap grows, and stop when it means the wrong weights.

        The trainer has usually measured it already, on the log-probs that the loss needs anyway.
        """
        opts = self._opts
        if "sync/logprob_gap" not in metrics:
            # Every group was tied or stale, so score one reply under the version that it names.
            sampled = [(group, reply) for group in groups for reply in group.replies if reply.ids]
            if not sampled:  # no agent called the model
                return
            group, reply = sampled[step * len(groups[0].replies) % len(sampled)]
            sample = [replace(group, replies=[reply])]
            logp, entropy = self._trainer.score(sample, opts.temperature, self._sync.adapters[group.version])
            metrics["sync/logprob_gap"] = (logp - _reported(sample)).abs().mean().item()
            metrics.setdefault("actor/entropy", entropy.mean().item())
            tokens = len(logp)
        else:
            tokens = sum(reply.episode_length for group in groups for reply in group.replies)
        gap = metrics["sync/logprob_gap"]
        self._check_finite(gap, f"at step {step}")
        warn, stop = self._limits.warn, self._limits.stop
        cause = "Check the engine's log for a failed sync, and that nothing else changes its weights."
        if not self._engine.exact:
            warn, stop = max(warn, _WARN_NOISES * self._noise), max(stop, _STOP_NOISES * self._noise)
        # A low temperature enlarges every difference of logits.
        slack = max(1, 1 / opts.temperature) * max(1, (_FEW_TOKENS / tokens) ** 0.5)
        if not gap <= stop * slack:
            raise RunError(
                f"at step {step} the engine samples from the wrong weights: sync/logprob_gap is {gap:.3g}. {cause}"
            )
        if gap > warn * slack and not self._warned:
            self._warned = True
            notice(f"Warning: sync/logprob_gap has grown from {self._noise:.1g} to {gap:.2g}. {cause}")


def _reported(groups: list[Group]) -> torch.Tensor:
    """The engine's log-probs, in the order of `Trainer.score`."""
    replies = (reply for group in groups for _, reply in group.sequences())
    return torch.tensor([logp for reply in replies for logp in reply.written(reply.logprobs)])
