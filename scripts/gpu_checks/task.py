"""The reward and the environment of the checks, written as a user's would be."""

import zlib
from typing import Any


def reward(response: str, answer: Any, row: Any) -> float:
    """Anything that tells a random model's replies apart."""
    return zlib.crc32(response.encode()) % 100 / 100


class ThreeTurns:
    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self.turn = 0
        return "Say three things.", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        return f"{len(text)} letters", reward(text, None, None), self.turn == 3, False, {}
