"""A task of reasoning-gym (pip install reasoning-gym), with its own scorer.

--environment examples/reasoning_task.py:Task
"""

from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

NAME = "leg_counting"


class Task:
    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._problems = reasoning_gym.create_dataset(NAME, size=1, seed=seed)
        return f"{self._problems[0]['question']}\nPut your answer between <answer> and </answer>.", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = extract_answer(text)
        score = self._problems.score_answer(answer, self._problems[0])
        return "", score, True, False, {"success": score == 1, "answered": answer is not None}
