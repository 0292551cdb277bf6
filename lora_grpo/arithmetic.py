"""The built-in task, which needs no download."""

import random

ARITHMETIC = "arithmetic"
# The built-in task brings these, wherever a flag does not say otherwise.
ARITHMETIC_DEFAULTS = {"system_prompt": "Answer briefly.", "generate_max_len": 20, "actor_learning_rate": 1e-4}
ARITHMETIC_STEPS = 20
_HELD_OUT_PAIRS = 64


def arithmetic(split: str) -> list[dict[str, str]]:
    """Sums and differences of 2 to 30. A held-out pair of numbers is in no training problem at all."""
    pairs = [(a, b) for a in range(2, 31) for b in range(2, a + 1)]
    random.Random(0).shuffle(pairs)
    pairs = pairs[_HELD_OUT_PAIRS:] if split == "train" else pairs[:_HELD_OUT_PAIRS]
    rows = []
    for number, (a, b) in enumerate(pairs):
        first, second = (a, b) if number % 2 else (b, a)
        rows.append({"question": f"What is {first} + {second}?", "answer": str(a + b)})
        rows.append({"question": f"What is {a} - {b}?", "answer": str(a - b)})
    return rows
