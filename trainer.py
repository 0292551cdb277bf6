"""The update loop: passes forward and backward through the policy, and the optimizer.

    score the passes under the old and the reference policy, as far as the loss needs that
    for each update:
        for each of its passes:  log-probs -> loss -> backward     the gradients add up
        clip, and take one step of AdamW

It knows nothing of the objective or of an engine: it is handed passes and a loss. It keeps no second model either. The
reference policy is the same base under another adapter, and the first update's own forward passes give its old
log-probs, so a step of one update with no KL penalty runs each token forward once.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

import fsdp
import lora
import packing
from engine import Group
from lora_grpo import progress, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.errors import FP16_OVERFLOW, RunError
from lora_grpo.model import paths
from lora_grpo.model.sharded import Policy
from lora_grpo.runtime import memory
from lora_grpo.runtime.loss_scale import LossScale
from lora_grpo.runtime.memory_estimate import Sizes, shards_base
from options import Options
from packing import Pass, Update

# From a pass's log-probs and entropies to its share of the loss, and per-token values whose means are logged.
Loss = Callable[[Tensor, Tensor, Pass, Options], tuple[Tensor, dict[str, Tensor]]]


class Trainer:
    """It owns the optimizer of the policy's adapter. All ranks call each of its methods together."""

    def __init__(self, policy: Policy, opts: Options) -> None:
        self.policy, self._opts, self._path = policy, opts, paths.of(policy.base)
        self.optimizer = torch.optim.AdamW(policy.adapter.values(), betas=(0.9, 0.95), weight_decay=opts.l2, fused=True)
        self.loss_scale = LossScale() if policy.base.dtype == torch.float16 else None
        self._step = 0
        self._sums: Counter[str] = Counter()  # over this rank's tokens of the step; they stay on the device

    def train(self, updates: Sequence[Update], loss: Loss, step: int, rate: float) -> dict[str, float]:
        """All updates of one step, --max_epochs times over at the learning rate `rate`, and their metrics."""
        ranks.now_in(f"the training of step {step}")
        self._step, self._sums, norms = step, Counter(), []
        torch.manual_seed(hash((self._opts.seed, step, ranks.rank())) % 2**63)  # dropout repeats after a resume
        self.optimizer.param_groups[0]["lr"] = rate
        if self.policy.offload:
            self.policy.offload.come_back()
        with self._moments_on_device(), self._base_gathered_once(updates):
            self._score_before_training([update for update in updates if update])
            with self.policy.dropping_out():
                for update in [*updates] * self._opts.max_epochs:
                    for batch in progress.counted(update, "passes"):
                        self.backward(batch, loss)
                    norms.append(self.apply())
        return {"actor/lr": rate} | self._means(norms)

    def backward(self, batch: Pass, loss: Loss) -> None:
        """Add one pass to the gradient."""
        logp, entropy = self._path.logprobs(self.policy.model, batch, self._opts.temperature, entropy=True)
        if batch.old is None:  # no update has moved the weights yet
            batch.old = self._compared_with_engine(batch, logp.detach())
        value, logged = loss(logp, entropy, batch, self._opts)
        scale = self.loss_scale.value if self.loss_scale else 1
        (value * (scale * ranks.size())).backward()  # FSDP2 averages over ranks, and we want their sum
        if not batch.is_filler:
            self._add(loss=value, **logged)
            self._sums["tokens"] += sum(batch.lengths)

    def apply(self) -> float:
        """Clip the gradient, take one step of AdamW, and give the norm. With no gradient, nothing moves.

        In fp16 the loss was scaled up, so that small gradients survive. If one overflowed, the update is skipped and
        the scale comes down.
        """
        weights, scale = self.policy.adapter.values(), self.loss_scale
        if scale and (grads := [fsdp.local(weight.grad) for weight in weights if weight.grad is not None]):
            torch._foreach_div_(grads, scale.value)
        norm = fsdp.whole(torch.nn.utils.clip_grad_norm_(weights, self._opts.max_norm, foreach=True)).item()
        if not math.isfinite(norm):
            if not scale:
                raise RunError(
                    f"the gradient of step {self._step} is {norm}: lower --actor_learning_rate, or try --dtype fp32"
                )
            if not all(ranks.gather(math.isfinite(self._sums["loss"]))):  # no scale mends the forward pass
                raise RunError(f"the loss of step {self._step} is not finite: {FP16_OVERFLOW}")
            scale.overflowed(self._step)
            norm = 0.0  # the update is skipped
        if norm > 0:
            self.optimizer.step()
            if scale:
                scale.held()
        self.optimizer.zero_grad()
        return norm

    def require_an_update(self) -> None:
        """At the end of a run, which may have been too short for the loss scale to come down."""
        if self.loss_scale and self.loss_scale.skipped and not self.optimizer.state:
            raise RunError("every update overflowed fp16, so nothing was learned: run more steps, or use --dtype fp32")

    def score(self, groups: Sequence[Group], temperature: float, adapter: Adapter) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies under `adapter`, with no gradient and no dropout. Every rank gets all of them.

        They have an entry for each token that the policy wrote, in the order of `Group.sequences`.
        """
        policy = self.policy
        with policy.using(adapter):
            logp, entropy = torch.cat(packing.scored(policy.model, policy.base, groups, temperature, self._opts), 1)
        return logp, entropy

    def _score_before_training(self, updates: Sequence[Update]) -> None:
        """Fill in the old and the reference's log-probs, as far as the loss needs them."""
        opts, policy = self._opts, self.policy
        # Without dropout, the first update's own forward passes give it `old`.
        for batch in _passes(updates if opts.lora_dropout else updates[1:]):
            if batch.old is not None:
                continue
            is_needed_as_check = batch is updates[0][0]  # or nothing would be compared with the engine
            if is_needed_as_check or not opts.old_from_engine:
                batch.old = self._compared_with_engine(batch, self._logprobs(batch))
            if opts.old_from_engine:
                batch.old = batch.sampled
        if opts.use_kl_loss:
            with policy.using(policy.start or policy.switched_off()):
                for batch in _passes(updates):
                    batch.reference = self._logprobs(batch)

    @torch.no_grad()
    def _logprobs(self, batch: Pass) -> Tensor:
        return self._path.logprobs(self.policy.model, batch, self._opts.temperature, entropy=False)[0]

    def _compared_with_engine(self, batch: Pass, old: Tensor) -> Tensor:
        """Where the engine had these very weights, `old` also shows how far it is from the trainer."""
        if not batch.is_filler:
            fresh = batch.by_token([g.version == self._step - 1 for g in batch.groups for _ in g.replies])
            self._add(gap=(old - batch.sampled).abs() * fresh, fresh=fresh)
        return old

    def _add(self, **values: Tensor) -> None:
        """Nothing is read back here, since that would make the host wait for the device at every pass."""
        self._sums.update({tag: value.detach().sum() for tag, value in values.items()})

    def _means(self, norms: list[float]) -> dict[str, float]:
        """The step's metrics over all ranks: the loss and the norm by update, and the rest by token."""
        total: Counter[str] = Counter()
        for theirs in ranks.gather({tag: float(value) for tag, value in self._sums.items()}):
            total.update(theirs)
        loss, tokens, gap, fresh = (total.pop(name, 0) for name in ("loss", "tokens", "gap", "fresh"))
        means = {"actor/loss": loss / len(norms), "actor/grad_norm": sum(norms) / len(norms), "actor/clip_frac": 0.0}
        means |= {tag: value / tokens for tag, value in total.items()}
        if fresh:
            means["sync/logprob_gap"] = gap / fresh
        if self.loss_scale:
            means |= {"actor/loss_scale": self.loss_scale.value, "actor/skipped_updates": self.loss_scale.skipped}
        return means

    @cached_property
    def _sizes(self) -> Sizes:
        skeleton = self.policy.base.skeleton()
        return Sizes.of(self.policy.base, skeleton, lora.blocks(skeleton), self.policy.layers, self._opts.lora_rank)

    @contextmanager
    def _base_gathered_once(self, updates: Sequence[Update]) -> Iterator[None]:
        """Where there is room, keep the frozen base unsharded for the step, so that no pass gathers it again.

        The plain path's logits are too large to count on any room.
        """
        policy, passes = self.policy, _passes(updates)
        is_worth_asking = ranks.size() > 1 and passes and not policy.base.fallback_reason and shards_base(self._opts)
        if is_worth_asking and memory.fits_whole_base(self._sizes, passes, self._opts.gradient_checkpointing):
            with fsdp.kept_whole(policy.blocks):
                yield
            torch.cuda.empty_cache()  # the engine may need that room
        else:
            yield

    @contextmanager
    def _moments_on_device(self) -> Iterator[None]:
        """With --adam_offload, AdamW's moments wait in host memory between steps."""
        self._move_moments(ranks.device())
        yield
        self._move_moments(torch.device("cpu"))

    def _move_moments(self, device: torch.device) -> None:
        if self._opts.adam_offload:
            for state in self.optimizer.state.values():
                state.update({name: state[name].to(device, non_blocking=True) for name in ("exp_avg", "exp_avg_sq")})
            ranks.wait_for_device()


def _passes(updates: Sequence[Update]) -> list[Pass]:
    return [batch for update in updates for batch in update]
