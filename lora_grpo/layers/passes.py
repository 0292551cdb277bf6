"""A pass: replies that go through the model together, with their per-token values as tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lora_grpo import ranks
from lora_grpo.layers import segments
from lora_grpo.layers.segments import Segment
from lora_grpo.records import Group, Reply


@dataclass(eq=False)
class Pass:
    """Replies that go through the model together. Each tensor has one entry for each token that the policy wrote."""

    groups: list[Group]  # whole groups, or pieces of them
    image_token: int | None = None
    numbers: list[int] = field(default_factory=list)  # each reply's place among all that were planned
    weights: list[float] = field(default_factory=list)  # what a token of each reply counts in its update's mean
    is_filler: bool = False  # it only keeps this rank in step with the others
    old: Tensor | None = None  # log-probs of the policy at the start of the step; the trainer fills these two
    reference: Tensor | None = None  # and of the policy of step 0
    read_as: dict[int, list[int]] = field(default_factory=dict)  # a target that is scored as any of these tokens

    @cached_property
    def replies(self) -> list[Reply]:
        return [reply for group in self.groups for reply in group.replies]

    @cached_property
    def lengths(self) -> list[int]:
        return [reply.length for reply in self.replies]

    @cached_property
    def reply_segments(self) -> list[Segment]:
        """The last of each reply, which descends from its prompt's."""
        prompts = segments.of_prompts([group.prompt for group in self.groups], self.image_token)
        pairs = zip(prompts, self.groups, strict=True)
        return [last for prompt, group in pairs for last in segments.of_replies(group.replies, prompt)]

    @cached_property
    def segments(self) -> list[Segment]:
        """All tokens of the pass, each once, with every segment after the one that it continues."""
        return [segment for segment in segments.still_needed(self.reply_segments) if segment.ids]

    @cached_property
    def target(self) -> Tensor:
        return _end_to_end((reply.written(reply.ids) for reply in self.replies), torch.long)

    @cached_property
    def advantage(self) -> Tensor:
        return _end_to_end(reply.token_advantages for reply in self.replies)

    @cached_property
    def weight(self) -> Tensor:
        return self.by_token(self.weights)

    @cached_property
    def sampled(self) -> Tensor:
        """The log-probs that the engine reported."""
        return _end_to_end(reply.written(reply.logprobs) for reply in self.replies)

    @property
    def teacher(self) -> Tensor:
        return self.column("teacher")

    def column(self, name: str) -> Tensor:
        """What the replies hold in `columns[name]`."""
        if self.is_filler:
            return self.sampled
        return _end_to_end(reply.columns[name] for reply in self.replies)

    def by_token(self, values: Sequence[float]) -> Tensor:
        """One value for each reply, repeated for each of its tokens."""
        return _end_to_end([value] * length for value, length in zip(values, self.lengths, strict=True))


def _end_to_end(parts: Iterable[Sequence[Any]], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(list(chain.from_iterable(parts)), dtype=dtype).to(ranks.device(), non_blocking=True)
