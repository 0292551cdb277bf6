"""Loss scaling for fp16, whose small gradients would round to zero."""

from dataclasses import dataclass

from lora_grpo.errors import RunError

_CALM_UPDATES = 200  # after so many without an overflow, the scale doubles
_LARGEST = 2.0**24


@dataclass
class LossScale:
    """It follows the norm of the whole gradient, which all ranks have, so they agree without talking."""

    value: float = 2.0**14
    calm: int = 0  # updates since it last changed
    skipped: int = 0  # updates that overflowed, in the whole run

    def overflowed(self, step: int) -> None:
        if self.value <= 1:
            raise RunError(f"step {step} overflows fp16 even with no loss scaling: use --dtype fp32")
        self.value, self.calm, self.skipped = self.value / 2, 0, self.skipped + 1

    def held(self) -> None:
        self.calm += 1
        if self.calm == _CALM_UPDATES:
            self.value, self.calm = min(2 * self.value, _LARGEST), 0
