"""A calculator tool, and sums that are too large for a small model: python examples/calculator.py FOLDER

Each row's chat begins with one worked call. `calculator.sh` trains on them.
"""

import json
import random
import re
import sys
from pathlib import Path


def calculator(expression: str) -> int:
    """Add or subtract two whole numbers.

    Args:
        expression: The sum.
    """
    parts = re.fullmatch(r"\s*(\d+)\s*([-+])\s*(\d+)\s*", expression)  # never eval what a model wrote
    if not parts:
        raise ValueError("write it as 12 + 34")
    left, sign, right = parts.groups()
    return int(left) + int(right) if sign == "+" else int(left) - int(right)


_WORKED_CALL = [
    {"role": "user", "content": "Use the calculator for 3817 + 6409."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "3817 + 6409"}}}
        ],
    },
    {"role": "tool", "name": "calculator", "content": "10226"},
    {"role": "assistant", "content": "It is 10226."},
]


def _write(folder: Path) -> None:
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 400), ("test", 32)):
        with (folder / f"{split}.jsonl").open("w") as file:
            for _ in range(count):
                left, right = rng.randint(10_000, 99_999), rng.randint(10_000, 99_999)
                question = {"role": "user", "content": f"What is {left} + {right}?"}
                print(json.dumps({"prompt": [*_WORKED_CALL, question], "answer": str(left + right)}), file=file)


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
