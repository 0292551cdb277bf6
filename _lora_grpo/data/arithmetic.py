"""The built-in task, which needs no download."""

import random
from pathlib import Path

from datafiles import MissingSplit, Table
from options import ARITHMETIC

_HELD_OUT_PAIRS = 64


def arithmetic(split: str) -> Table:
    """Sums and differences of 2 to 30. A held-out pair of numbers is in no training problem at all."""
    if split not in ("train", "test"):
        raise MissingSplit(f"the built-in task has no {split} split (found train, test)")
    pairs = [(a, b) for a in range(2, 31) for b in range(2, a + 1)]
    random.Random(0).shuffle(pairs)
    pairs = pairs[_HELD_OUT_PAIRS:] if split == "train" else pairs[:_HELD_OUT_PAIRS]
    rows = []
    for number, (a, b) in enumerate(pairs):
        first, second = (a, b) if number % 2 else (b, a)
        rows.append({"question": f"What is {first} + {second}?", "answer": str(a + b)})
        rows.append({"question": f"What is {a} - {b}?", "answer": str(a - b)})
    return Table(ARITHMETIC, f"{ARITHMETIC} ({split})", rows, Path())
