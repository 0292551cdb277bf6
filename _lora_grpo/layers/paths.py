"""The two ways through a model, and the one place that asks which of them a model takes.

The planner, the trainer and the built-in engine are each handed a path, and ask nothing more.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

import logprobs
from _lora_grpo.builtin.plain_batch import PlainBatch
from _lora_grpo.builtin.shared_batch import SharedBatch
from _lora_grpo.layers import patches, segments
from errors import RunError

if TYPE_CHECKING:
    from engine import Sampling
    from models import Base
    from packing import Pass
    from prompts import Prompt


class SharedPath:
    """Every token is computed once, however many replies or prompts it stands before."""

    mixes_prompts = True  # a pass may hold several
    packs_weights = True  # nothing but a linear layer's own forward reads its weight

    def __init__(self, base: Base) -> None:
        self._base = base

    def prepare(self, model: Any) -> None:
        patches.share(model)

    def beginning(self, prompt: Prompt) -> list[tuple[int, ...]]:
        """The blocks of tokens that it can share with other prompts."""
        return segments.blocks(prompt, self._base.image_token)

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        """What a pass computes for one prompt and its replies, given their count and their lengths."""
        return prompt + total

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        return logprobs.of_pass(model, self._base.images, batch, temperature, entropy)

    def batch(self, model: Any, prompts: Sequence[Prompt], sampling: Sampling, episodes: bool) -> SharedBatch:
        """The built-in engine's caches."""
        return SharedBatch(model, self._base, prompts, sampling)


class PlainPath:
    """The model's own forward, with a padded row for each reply. It is exact for any causal model."""

    mixes_prompts = False
    packs_weights = False

    def __init__(self, base: Base) -> None:
        self._base = base

    def prepare(self, model: Any) -> None:
        pass

    def beginning(self, prompt: Prompt) -> list[tuple[int, ...]]:
        return []

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        return replies * (prompt + longest)

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        self._refuse_images([group.prompt for group in batch.groups])
        return logprobs.plain(model, batch, temperature, entropy)

    def batch(self, model: Any, prompts: Sequence[Prompt], sampling: Sampling, episodes: bool) -> PlainBatch:
        self._refuse_images(prompts)
        return PlainBatch(model, prompts, sampling, episodes)

    def _refuse_images(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            if prompt.images:
                raise RunError(
                    f"{prompt.where} has an image, but {self._base.name} is on the plain path, which reads none"
                )


Path = SharedPath | PlainPath


def of(base: Base) -> Path:
    """Ask once the weights are loaded, since loading them holds the proof."""
    return SharedPath(base) if base.shares_prompts else PlainPath(base)
