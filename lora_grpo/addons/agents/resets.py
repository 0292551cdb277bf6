"""Start a batch's environments so that the episodes of a group face the same task.

Many environments draw their task from Python's or NumPy's global generator: TRL's have no seed, and
GEM's seed those. Such resets go one at a time, each from its group's seed. Others go side by side.
"""

import asyncio
from collections.abc import Sequence

from lora_grpo.addons.agents.environment import Environment
from lora_grpo.workers.workers import Failed

_TRIES = 3  # at a reset that shows which kind they are


class Resets:
    def __init__(self) -> None:
        self._draws_globally = False
        self._generators_in_use = asyncio.Lock()

    async def start_all(self, environments: Sequence[Environment]) -> list[str | Failed]:
        """The first observation of each, or why it has none."""
        starts: list[str | Failed] = []
        async with self._generators_in_use:
            for environment in environments:
                try:
                    observation, drew = await environment.seeded_reset()
                    self._draws_globally |= drew
                    starts.append(observation)
                except Failed as failure:
                    starts.append(failure)
                if not self._draws_globally and (isinstance(starts[-1], str) or len(starts) == _TRIES):
                    break
        rest = [environment.reset() for environment in environments[len(starts) :]]
        for start in await asyncio.gather(*rest, return_exceptions=True):  # all end, so that all can be closed
            if not isinstance(start, str | Failed):
                raise start
            starts.append(start)
        return starts

    async def wait_for_generators(self) -> None:
        """Episodes that are under way might draw from them too, and shift a reset's numbers."""
        if self._draws_globally:
            async with self._generators_in_use:
                pass
