"""What the schedule and a batch share: a row is one reply or episode while it is sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lora_grpo.engines.builtin.draw import Dice
from lora_grpo.records import Prompt, Request, Sampling, Turn, World


@dataclass(eq=False)
class Row:
    request: Request
    dice: Dice
    world: World | None
    turn: Turn
    turn_start: int = 0  # in the reply's ids

    @property
    def left(self) -> int:
        """Tokens that the turn may still have."""
        return self.turn_start + self.turn.max_tokens - len(self.turn.reply.ids)


class Batch(Protocol):
    """The caches of the rows. A row holds its own from its first `read` until it is dropped."""

    device: torch.device
    noise_width: int  # random numbers for one token
    ahead: int  # steps that may run before the host looks at their tokens

    def read(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> Tensor:
        """Take in what these rows have not read yet, and give the logits after it. `to_come` is a hint."""

    def steps(self, rows: Sequence[Row], noise: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """The next tokens and log-probs, [steps, rows], after the last one in each row's reply."""

    def pause(self, row: Row) -> None:
        """Its turn has ended, and `read` may go on from there."""

    def switch(self, row: Row, turn: Turn) -> None:
        """Its next turn is on another path, so it keeps at most what that has in common with this one."""

    def drop(self, row: Row) -> None: ...
