"""From logits to tokens.

Each reply has an RNG of its own, so it depends on neither its neighbours in the batch nor its rank. The random numbers
are made outside a decode step and handed in as `noise`, so that a CUDA graph holds no generator.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256  # tokens
_NUCLEUS_SIZES = (64, 2048)  # on a CPU: how many of the likeliest tokens to look at before sorting them all
# SplitMix64's constants, as signed numbers.
_STRIDE, *_MIXERS = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class RequestRng:
    """One reply's random numbers."""

    def __init__(self, seed: int, sample: int) -> None:
        seeds = np.random.SeedSequence([seed, sample])
        self.generator = np.random.default_rng(seeds)
        self.key = int(seeds.generate_state(1, np.uint64)[0]) >> 1
        self.used = 0  # tokens that were drawn and kept


def noise_width(model: Any) -> int:
    """The random numbers that one token takes: one for each block of the vocabulary, and one for each place in one."""
    return math.ceil(len(model.get_output_embeddings().weight) / _BLOCK) + _BLOCK


def noise(rngs: Sequence[RequestRng], steps: int, width: int, device: torch.device) -> Tensor:
    """[steps, rows, width] exponential numbers. A GPU makes its own, since it would wait for the host's."""
    if device.type != "cpu":
        return _hashed(rngs, steps, width, device)
    return torch.from_numpy(np.stack([rng.generator.standard_exponential((steps, width)) for rng in rngs], 1)).float()


def _hashed(rngs: Sequence[RequestRng], steps: int, width: int, device: torch.device) -> Tensor:
    """SplitMix64, whose n-th number needs no earlier rng."""
    keys, used = torch.tensor([(rng.key, rng.used) for rng in rngs]).to(device).T[..., None]
    x = keys + (used * width + torch.arange(steps * width, device=device).view(steps, 1, width)) * _STRIDE
    for shift, mixer in zip((30, 27), _MIXERS, strict=True):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * mixer
    uniform = (((x >> 12) & (2**52 - 1)).double() + 0.5) / 2**52
    return uniform.log().neg().float()


def tokens(logits: Tensor, noise: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob before `top_p` cuts any off, which is what the trainer computes.

    An exponential race picks a block of the vocabulary and then a token in it. That takes a few
    hundred random numbers, not one a token, and unlike a cumulative sum it shrugs off rounding.
    """
    if not temperature:
        logp = logits.float().log_softmax(-1)
        return logp.argmax(-1), logp.amax(-1)
    p = (logits.float() if temperature == 1 else logits.float() / temperature).softmax(-1)
    if top_p < 1:
        p.mul_(p >= _least_in_nucleus(p, top_p, _NUCLEUS_SIZES if p.is_cpu else ()))
    padding = -p.shape[1] % _BLOCK
    blocks = (F.pad(p, (0, padding)) if padding else p).view(len(p), -1, _BLOCK)
    between, within = noise.split([blocks.shape[1], _BLOCK], 1)
    block = (blocks.sum(-1) / between).argmax(-1)
    chosen = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    drawn = (chosen / within).argmax(-1).add(block, alpha=_BLOCK)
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
