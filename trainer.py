"""The trainer: passes forward and backward through the policy, and the optimizer.

It knows nothing of the objective. The loop in `train_colocate.py` asks it for log-probs and hands it a loss.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

import fsdp
import grpo
import lora
import packing
import ranks
from _lora_grpo.layers import paths
from _lora_grpo.run import memory
from distil import Teacher
from engine import Group
from errors import RunError
from lora import Adapter
from options import Options
from packing import Pass, Update
from policy_model import Policy


class Trainer:
    def __init__(self, policy: Policy, opts: Options) -> None:
        self.policy, self._opts, self._path = policy, opts, paths.of(policy.base)
        self.optimizer = torch.optim.AdamW(policy.adapter.values(), betas=(0.9, 0.95), weight_decay=opts.l2, fused=True)
        self._teacher = Teacher(policy, opts) if opts.teacher else None
        self._step = 0
        self._sums: Counter[str] = Counter()  # over this rank's tokens of the step; they stay on the device
        self._norms: list[float] = []

    @contextmanager
    def training(self, updates: Sequence[Update], step: int, steps: int, metrics: dict[str, float]) -> Iterator[None]:
        """Around the updates of one step. Their metrics are added to `metrics` at the end."""
        self._step, self._sums, self._norms = step, Counter(), []
        ranks.now_in(f"the training of step {step}")
        torch.manual_seed(hash((self._opts.seed, step, ranks.rank())) % 2**63)  # dropout repeats after a resume
        self.optimizer.param_groups[0]["lr"] = metrics["actor/lr"] = grpo.learning_rate(step, steps, self._opts)
        self._move_moments(ranks.device())
        with self._weights_gathered_once(updates):
            yield
        self._move_moments(torch.device("cpu"))
        self.policy.set_dropout(False)
        metrics.update(self._means())

    @contextmanager
    def _weights_gathered_once(self, updates: Sequence[Update]) -> Iterator[None]:
        """Where there is room. The plain path's logits are too large to count on any."""
        blocks, passes = lora.blocks(self.policy.model), [batch for update in updates for batch in update]
        if ranks.size() > 1 and passes and self.policy.base.shares_prompts:
            tokens = max(sum(len(segment.ids) for segment in batch.segments) for batch in passes)
            if memory.fits_whole_base(blocks, tokens, self._opts.gradient_checkpointing):
                with fsdp.kept_whole(blocks):
                    yield
                torch.cuda.empty_cache()  # the engine may need that room
                return
        yield

    def score_passes(self, groups: Sequence[Group], updates: Sequence[Update]) -> None:
        """Fill in the old, reference and teacher's log-probs, as far as the loss needs them. Dropout is on after it."""
        opts, policy = self._opts, self.policy
        updates = [update for update in updates if update]
        # The first update meets the weights of the step's start, so `forward` gives it `old` for free.
        for update in updates if opts.lora_dropout else updates[1:]:
            for batch in update:
                if opts.old_from_engine:
                    batch.old = batch.sampled
                else:
                    self._set_old(batch, self._logprobs(batch))
        if updates and opts.old_from_engine and opts.lora_dropout:  # no other pass can be compared with the engine
            self._compare_with_engine(updates[0][0], self._logprobs(updates[0][0]))
        if opts.use_kl_loss:
            with policy.using(policy.start or policy.switched_off()):
                for batch in (batch for update in updates for batch in update):
                    batch.reference = self._logprobs(batch)
        if self._teacher:
            self._teacher.score(groups)
        policy.set_dropout(True)

    def forward(self, batch: Pass) -> tuple[Tensor, Tensor]:
        """The log-prob and the entropy at each token that the policy wrote, with their gradients."""
        logp, entropy = self._path.logprobs(self.policy.model, batch, self._opts.temperature, entropy=True)
        if batch.old is None:
            self._set_old(batch, logp.detach())
        return logp, entropy

    def backward(self, batch: Pass, loss: Tensor, logged: dict[str, Tensor]) -> None:
        """Add one pass to the gradient. `logged` holds values for each token, whose means become metrics."""
        (loss * ranks.size()).backward()  # FSDP2 averages over ranks, and we want their sum
        if not batch.is_filler:
            self._add(loss=loss, **logged)
            self._sums["tokens"] += sum(batch.lengths)

    def apply(self) -> None:
        """One update. With no gradient, the weights and the moments stay as they are."""
        norm = torch.nn.utils.clip_grad_norm_(self.policy.adapter.values(), self._opts.max_norm, foreach=True)
        self._norms.append(fsdp.whole(norm).item())
        if not math.isfinite(self._norms[-1]):
            raise RunError(
                f"the gradient of step {self._step} is {self._norms[-1]}: lower --actor_learning_rate, "
                "or try --dtype fp32"
            )
        if self._norms[-1] > 0:
            self.optimizer.step()
        self.optimizer.zero_grad()

    def score(self, groups: Sequence[Group], temperature: float, adapter: Adapter) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies under `adapter`, reply after reply, on every rank."""
        policy = self.policy
        with policy.using(adapter):
            logp, entropy = torch.cat(packing.scored(policy.model, policy.base, groups, temperature, self._opts), 1)
        return logp, entropy

    def teacher_kl(self, groups: Sequence[Group]) -> list[list[float]]:
        """For each reply, the mean over its tokens of the engine's log-prob minus the teacher's."""
        assert self._teacher
        self._teacher.score(groups)
        return [
            [(sum(reply.written(reply.logprobs)) - sum(reply.teacher_logprobs)) / reply.length for reply in replies]
            for group in groups
            if (replies := [reply for reply in group.replies if reply.ids])
        ]

    @torch.no_grad()
    def _logprobs(self, batch: Pass) -> Tensor:
        return self._path.logprobs(self.policy.model, batch, self._opts.temperature, entropy=False)[0]

    def _set_old(self, batch: Pass, old: Tensor) -> None:
        """Where the engine had these very weights, `old` also shows how far it is from the trainer."""
        batch.old = old
        self._compare_with_engine(batch, old)

    def _compare_with_engine(self, batch: Pass, old: Tensor) -> None:
        if not batch.is_filler:
            fresh = batch.by_token([g.version == self._step - 1 for g in batch.groups for _ in g.replies])
            self._add(gap=(old - batch.sampled).abs() * fresh, fresh=fresh)

    def _add(self, **values: Tensor) -> None:
        self._sums.update({tag: value.detach().sum() for tag, value in values.items()})

    def _means(self) -> dict[str, float]:
        total: Counter[str] = Counter()
        for theirs in ranks.gather({tag: float(value) for tag, value in self._sums.items()}):
            total.update(theirs)
        loss, tokens, gap, fresh = (total.pop(name, 0) for name in ("loss", "tokens", "gap", "fresh"))
        means = {
            "actor/loss": loss / len(self._norms),
            "actor/grad_norm": sum(self._norms) / len(self._norms),
            "actor/clip_frac": 0.0,
        }
        means |= {tag: value / tokens for tag, value in total.items()}
        if fresh:
            means["sync/logprob_gap"] = gap / fresh
        return means

    def _move_moments(self, device: torch.device) -> None:
        if self._opts.adam_offload:
            for state in self.optimizer.state.values():
                state.update({name: state[name].to(device, non_blocking=True) for name in ("exp_avg", "exp_avg_sq")})
            ranks.wait_for_device()

    def step(self, groups: list[Group], step: int, steps: int) -> dict[str, float]:
        """A released name: all updates of a step in one call, from each reply's `advantage`."""
        for reply in (reply for group in groups for reply in group.replies):
            reply.token_advantages = [reply.advantage] * reply.length
        updates = packing.plan(groups, self.policy.base, self._opts)
        metrics: dict[str, float] = {}
        with self.training(updates, step, steps, metrics):
            self.score_passes(groups, updates)
            for update in updates * self._opts.max_epochs:
                for batch in update:
                    self.backward(batch, *grpo.pass_loss(*self.forward(batch), batch, self._opts))
                self.apply()
        return metrics
