"""What a model that scores replies is shown of one. The judge and the reward model share this; the core needs none."""

from typing import Any

from lora_grpo.grading import thinking
from lora_grpo.records import Prompt, Reply


def own_question(prompt: Prompt, reply: Reply) -> list[dict[str, Any]]:
    """The messages that an agent opened with, if its row asks nothing."""
    is_asked = any(message["role"] == "user" and message["content"] for message in prompt.messages)
    return reply.prompt.messages if reply.prompt and not is_asked else []


def final_answer(prompt: Prompt, reply: Reply) -> str:
    """A reply's text as its reader gets it. A score for the thinking would teach the policy to perform there."""
    return without_thinking(thinking.opened_thought(prompt.text, reply.text) + reply.text)


def without_thinking(text: str) -> str:
    """A text with no thinking in it keeps its spaces."""
    conclusion = thinking.conclusion(text)
    return text if conclusion == text else conclusion.strip()
