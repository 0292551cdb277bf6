"""From hidden states to log-probs, a slice of the vocabulary at a time: logits are never held whole.

For 16,000 tokens and Qwen's vocabulary they would take 10 GB in fp32, and as much again for their gradient. A running
softmax, as in FlashAttention, needs only one slice at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lora_grpo.model import matmul

_CPU_LOGITS, _GPU_LOGITS = 2**20, 2**27  # at a time
_TILE = 256  # a slice's width is a multiple of this, or the tensor cores would run at a fraction of their rate
# No token counts as less likely than exp(-50) times the likeliest. No sum can tell, and at a low temperature
# the others would be subnormal numbers, which a CPU multiplies many times slower.
_FAINTEST = -50.0


@dataclass(frozen=True)
class Head:
    """The frozen output layer, and what the model does to the logits after it."""

    linear: Any
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "Head":
        """What the config announces. The equivalence check compares that with what the model does."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def finished(self, raw: Tensor) -> Tensor:
        """The model's logits, in fp32, from the output layer's."""
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finished(self.linear(hidden))

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        """Of each row's target, and the row's entropy (NaN, unless asked for). Both have their true gradient."""
        return _LogProbs.apply(hidden, targets, self, temperature, entropy)

    def slices(self, hidden: Tensor, temperature: float) -> Iterator[tuple[int, Tensor, Tensor, Tensor | None]]:
        """The first token of a slice, its rows of the weight, its logits over the temperature, and the cap's slope."""
        weight, bias = self.linear.weight, self.linear.bias
        width = max(2, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS) // len(hidden) // _TILE) * _TILE
        for first in range(0, len(weight), width):
            rows = weight[first : first + width]
            logits = self.finished(matmul.linear(hidden, rows, None if bias is None else bias[first : first + width]))
            slope = 1 - (logits / self.cap).square() if self.cap else None
            yield first, rows, logits.div_(temperature), slope


class _LogProbs(torch.autograd.Function):
    """The head is frozen, so a log-prob's gradient is known in the forward pass, and no logits need be kept.

    The entropy's gradient makes the logits again, and only if the loss has used the entropy.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: Head, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        # A running softmax. Each sum is of exp(logit - top) times something.
        top, chosen = hidden.new_full((2, len(hidden), 1), -torch.inf, dtype=torch.float32)
        total = torch.zeros_like(top)
        of_logits = torch.full_like(top, 0.0 if with_entropy else torch.nan)
        of_rows = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        for first, rows, logits, slope in head.slices(hidden, temperature):
            at = targets[:, None] - first
            chosen = logits.gather(1, at.clamp(0, len(rows) - 1)).where(at >= 0, chosen)
            earlier, top = top, top.maximum(logits.amax(1, keepdim=True))
            fade, e = (earlier - top).exp(), (logits - top).clamp_(min=_FAINTEST).exp_()
            total = total * fade + e.sum(1, keepdim=True)
            if with_entropy:
                of_logits = of_logits * fade + logits.mul_(e).sum(1, keepdim=True)
            if of_rows is not None:
                of_rows.mul_(fade).add_(_through(e, slope, rows))
        normaliser, mean_logit = top + total.log(), of_logits / total
        if of_rows is not None:
            # d logp / d hidden = the target's row - the mean row under the softmax, over the temperature
            own = head.linear.weight[targets]
            if head.cap:
                own = own * (1 - (chosen * temperature / head.cap).square())
            direction = ((own - of_rows / total) * (head.scale / temperature)).to(hidden.dtype)
            ctx.save_for_backward(direction, hidden, normaliser, mean_logit)
            ctx.head, ctx.temperature = head, temperature
            ctx.set_materialize_grads(False)
        return (chosen - normaliser)[:, 0], (normaliser - mean_logit)[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        (direction, hidden, normaliser, mean_logit), (of_logp, of_entropy) = ctx.saved_tensors, grads
        grad = torch.zeros_like(hidden, dtype=torch.float32) if of_logp is None else of_logp[:, None] * direction
        if of_entropy is not None:
            factor = of_entropy[:, None] * (ctx.head.scale / ctx.temperature)
            for _, rows, logits, slope in ctx.head.slices(hidden, ctx.temperature):
                # d entropy / d logit = p * (the mean logit - this logit)
                p = (logits - normaliser).clamp_(min=_FAINTEST).exp_()
                grad += factor * _through(p * (mean_logit - logits), slope, rows)
        return grad.to(hidden.dtype), None, None, None, None


def _through(of_logits: Tensor, slope: Tensor | None, rows: Tensor) -> Tensor:
    """A gradient at a slice of the logits, taken back to the hidden states."""
    return matmul.linear((of_logits if slope is None else of_logits * slope).to(rows.dtype), rows.T)
