"""From logits to tokens."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_grpo.records import Sampling

_BLOCK = 256  # tokens
_NUCLEUS_SIZES = (64, 2048)  # how many of the likeliest tokens to look at before sorting them all


def tokens(logits: Tensor, generators: Sequence[np.random.Generator], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob.

    An exponential race picks a block of the vocabulary and then a token in it. That takes a few
    hundred random numbers, not one a token, and unlike a cumulative sum it shrugs off rounding.
    """
    if not sampling.temperature:
        logp = logits.float().log_softmax(-1)
        return logp.argmax(-1), logp.amax(-1)
    p = (logits.float() if sampling.temperature == 1 else logits.float() / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        p.mul_(p >= _least_in_nucleus(p, sampling.top_p))
    padding = -p.shape[1] % _BLOCK
    blocks = (F.pad(p, (0, padding)) if padding else p).view(len(p), -1, _BLOCK)
    times = np.stack([generator.standard_exponential(blocks.shape[1] + _BLOCK) for generator in generators])
    between, within = torch.from_numpy(times).to(p.device, p.dtype).split([blocks.shape[1], _BLOCK], 1)
    block = (blocks.sum(-1) / between).argmax(-1)
    drawn = block * _BLOCK + (blocks[torch.arange(len(p), device=p.device), block] / within).argmax(-1)
    return drawn, p.gather(1, drawn[:, None])[:, 0].log()


def _least_in_nucleus(p: Tensor, top_p: float, sizes: Sequence[int] = _NUCLEUS_SIZES) -> Tensor:
    """[rows, 1]: the probability of the last token that the nucleus needs. Most rows need few tokens."""
    size = min(sizes[0], p.shape[1]) if sizes else p.shape[1]
    likeliest = p.topk(size).values
    reached = likeliest.cumsum(-1)
    least = likeliest.gather(1, (reached[:, :-1] < top_p).sum(-1, keepdim=True))
    if size < p.shape[1] and (short := reached[:, -1] < top_p).any():
        least[short] = _least_in_nucleus(p[short], top_p, sizes[1:])
    return least
