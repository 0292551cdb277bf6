"""The reward of docs/tutorial.md. A language model wrote and labelled the tickets beside this file."""

from typing import Any


def routed(response: str, answer: str, row: dict[str, Any]) -> dict[str, float]:
    team, _, order = response.strip().partition(" ")
    right_team = team == row["team"]
    right_order = order == (row["order"] or "")
    return {"score": 0.8 * right_team + 0.2 * right_order, "team": right_team, "order": right_order}
