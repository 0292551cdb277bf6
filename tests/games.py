"""Environments in which a tiny random model plays several turns. This imports no torch, so it loads at once."""

import random
import zlib


class ThreeTurns:
    """Whatever is said, the game goes on for three turns. Observations differ in length, and rewards are noise."""

    def reset(self, seed):
        self.turns = 0
        return f"game {seed % 1000}", {}

    def step(self, text):
        self.turns += 1
        noise = zlib.crc32(text.encode())
        return "and" + "?" * (noise % 7), noise % 100 / 100, self.turns == 3, False, {}


class OftenTied(ThreeTurns):
    """It draws its task from the global generator, and half of its tasks give no reward."""

    def reset(self):
        self.turns, self.task = 0, random.randrange(1000)
        return f"game {self.task}", {}

    def step(self, text):
        observation, reward, *rest = super().step(text)
        return observation, reward * (self.task % 2), *rest


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b
