"""How each family of models marks its thinking, and what is left of a reply without it.

This table is the only place that spells the markup. A reader of replies tries every row, so it needs no word on which
model wrote them. A chat template may open the thought itself, and then the reply holds only its end.
"""

import re
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class ThinkingMarkup:
    opens: str
    closes: str
    # Patterns, for a family that writes in channels. Otherwise the two texts say it all.
    any_opening: str = ""  # of what is no answer
    answer_opening: str = ""

    @cached_property
    def before_thought(self) -> str:
        """A pattern for what opens a thought."""
        return self.any_opening or re.escape(self.opens)

    @cached_property
    def before_answer(self) -> str:
        """A pattern for what opens the answer after a thought."""
        return self.answer_opening or re.escape(self.closes)


THINK = ThinkingMarkup("<think>", "</think>")  # Qwen, DeepSeek, GLM and most others
THINKING = ThinkingMarkup("<thinking>", "</thinking>")
MISTRAL = ThinkingMarkup("[THINK]", "[/THINK]")
GEMMA = ThinkingMarkup("<|channel>thought", "<channel|>")  # Gemma 4
HARMONY = ThinkingMarkup(  # gpt-oss, of which only the channel `final` is an answer
    "<|channel|>analysis<|message|>",
    "<|end|>",
    any_opening=r"<\|channel\|>(?!final)(?:analysis<\|message\|>)?",
    answer_opening=r"<\|channel\|>final.{0,40}?<\|message\|>",
)
MUSE = ThinkingMarkup("to=self<|message|>", "to=user<|message|>")
INKLING = ThinkingMarkup("<|content_thinking|>", "<|content_text|>")
MARKUPS = (THINK, THINKING, MISTRAL, GEMMA, HARMONY, MUSE, INKLING)

_END_OF_MESSAGE = r"<\|(?:end|return|end_message)\|>"


def conclusion(text: str) -> str:
    """What is not thinking. A thought that never closes takes the rest of the reply with it."""
    for markup in MARKUPS:
        after_thoughts = re.split(markup.before_answer, text)[-1]
        text = re.split(markup.before_thought, after_thoughts)[0]
    return re.split(_END_OF_MESSAGE, text)[0]


def opened_thought(prompt: str, response: str) -> str:
    """The markup with which the prompt opened a thought that the reply goes on with; else nothing."""
    response = response.lstrip()
    for markup in MARKUPS:
        openings = list(re.finditer(markup.before_thought, prompt))
        if not openings:
            continue
        reply_prefix = prompt[openings[-1].end() :].strip()  # it ends the prompt, and begins the reply too
        if response.startswith(reply_prefix) and not re.match(markup.before_thought, response):
            return openings[-1][0]
    return ""
