"""The two ways through a model, and the choice between them.

The planner and the trainer are each handed a path, and ask nothing more.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lora_grpo import ranks
from lora_grpo.errors import RunError, notice
from lora_grpo.layers import logprobs, proof, segments, sharing
from lora_grpo.layers.models import Base
from lora_grpo.layers.passes import Pass
from lora_grpo.records import Prompt


class SharedPath:
    """Every token is computed once, however many replies or prompts it stands before."""

    mixes_prompts = True  # a pass may hold several

    def __init__(self, base: Base) -> None:
        self._base = base

    def beginning(self, prompt: Prompt) -> list[tuple[int, ...]]:
        """The blocks of tokens that it can share with other prompts."""
        return segments.blocks(prompt, self._base.image_token)

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        """What a pass computes for one prompt and its replies, given their count and their lengths."""
        return prompt + total

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        return logprobs.of_pass(model, self._base.images, batch, temperature, entropy)


class PlainPath:
    """The model's own forward, with a padded row for each reply. It is exact for any causal model."""

    mixes_prompts = False

    def __init__(self, base: Base) -> None:
        self._base = base

    def beginning(self, prompt: Prompt) -> list[tuple[int, ...]]:
        return []

    def tokens(self, prompt: int, replies: int, total: int, longest: int) -> int:
        return replies * (prompt + longest)

    def logprobs(self, model: Any, batch: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        self.refuse_images([group.prompt for group in batch.groups])
        return logprobs.plain(model, batch, temperature, entropy)

    def refuse_images(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            if prompt.images:
                raise RunError(
                    f"{prompt.where} has an image, but {self._base.name} is on the plain path, which reads none"
                )


Path = SharedPath | PlainPath


def choose(model: Any, blocks: Any, base: Base) -> None:
    """Try the shared path on rank 0, which has the weights, and set every rank's model up for what it finds."""
    base.why_plain = ranks.gather(proof.why_not(model, blocks, ranks.device()) if ranks.rank() == 0 else "")[0]
    if base.why_plain:
        notice(f"{base.name} takes the plain path, which shares no prompt: {base.why_plain}.")
    else:
        sharing.share(model)


def of(base: Base) -> Path:
    return PlainPath(base) if base.why_plain else SharedPath(base)
