"""A small game in Gymnasium's text shape. `doors.sh` trains on it."""

import random
import re
from typing import Any

_COLOURS = ("red", "green", "blue", "white", "black", "yellow")
_ROOMS = 3


class Doors:
    """Three rooms in a row. In each, the key opens the door of its own colour; any other answer ends the game."""

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self._rng = random.Random(seed)
        self._passed = 0
        return self._next_room(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        named = set(re.findall(r"[a-z]+", action.lower())) & set(_COLOURS)
        if named != {self._key}:
            return "The door stays shut.", 0.0, True, False, {}
        self._passed += 1
        return self._next_room(), 1 / _ROOMS, self._passed == _ROOMS, False, {}

    def _next_room(self) -> str:
        doors = self._rng.sample(_COLOURS, 3)
        self._key = self._rng.choice(doors)
        return f"Doors: {', '.join(doors)}. Your key is {self._key}. Which door?"
