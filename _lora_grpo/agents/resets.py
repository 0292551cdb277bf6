"""Start a batch's environments so that the episodes of a group face the same task.

Many environments draw their task from Python's or NumPy's global generator: TRL's have no seed, and
GEM's seed those. Such resets go one at a time, each from its group's seed. Others go side by side.
"""

import asyncio
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from _lora_grpo.agents.environment import Environment

Start = tuple[Environment, dict[str, Any], int]  # with its row and its seed


class Resets:
    def __init__(self) -> None:
        self._draws_globally = False
        self._generators_in_use = asyncio.Lock()

    async def start_all(self, starts: Sequence[Start]) -> list[str]:
        """The first observation of each."""
        observations: list[str] = []
        async with self._generators_in_use:
            for environment, row, seed in starts:
                random.seed(seed)
                np.random.seed(seed)
                seeded = _generators()
                observations.append(await environment.start(row, seed))
                self._draws_globally |= _generators() != seeded
                if not self._draws_globally:
                    break
        rest = [environment.start(row, seed) for environment, row, seed in starts[len(observations) :]]
        for observation in await asyncio.gather(*rest, return_exceptions=True):  # all end, so that all can be closed
            if isinstance(observation, BaseException):
                raise observation
            observations.append(observation)
        return observations

    async def wait_for_generators(self) -> None:
        """Episodes that are under way might draw from them too, and shift a reset's numbers."""
        if self._draws_globally:
            async with self._generators_in_use:
                pass


def _generators() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
