"""A reward of your own: --rewards accuracy=0.9 examples/my_reward.py:score=0.1

Functions that were written for TRL or verl run as they are: see docs/reference/rewards.md.
"""

import re
from typing import Any


def score(response: str, answer: str, row: dict[str, Any]) -> float:
    """1 for a reply that shows its sum, as in "2 + 3 = 5". `row` is the data's whole row."""
    return float(bool(re.search(r"\d\s*[-+*/]\s*\d+\s*=", response)))
