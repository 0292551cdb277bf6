"""For bench: some of the problems that training fixed, and some that it broke."""

import reprlib
from dataclasses import dataclass
from statistics import fmean

from lora_grpo.records import Group, Reply

_SHOWN = 3  # problems of each kind
_brief = reprlib.Repr()
_brief.maxstring = 200


@dataclass
class Attempt:
    """How some weights did on one problem."""

    problem: str
    score: float  # the mean over its replies
    reply: str  # the one whose score is nearest to that


def attempts(groups: list[Group], measure: str) -> dict[int, Attempt]:
    """By row. `measure` is `accuracy` or `reward`, and a problem that has no such score is left out."""

    def score(reply: Reply) -> float | None:
        return reply.reward if measure == "reward" or not reply.is_scorable else reply.rewards.get(measure)

    found = {}
    for group in groups:
        prompt = group.prompt
        if scored := [(value, reply.text) for reply in group.replies if (value := score(reply)) is not None]:
            mean = fmean(value for value, _ in scored)
            typical = min((abs(value - mean), place) for place, (value, _) in enumerate(scored))[1]
            asked = [message["content"] for message in prompt.messages if message["role"] == "user"] or [prompt.text]
            gold = f" (gold: {_brief.repr(prompt.answer)})" if prompt.answer else ""
            found[prompt.index] = Attempt(_brief.repr(asked[-1]) + gold, mean, _brief.repr(scored[typical][1]))
    return found


def between(before: dict[int, Attempt], after: dict[int, Attempt]) -> str:
    """The problems whose scores moved most, in each direction."""
    pairs = [(before[row], after[row]) for row in before if row in after]
    pairs.sort(key=lambda pair: -abs(pair[1].score - pair[0].score))
    fixed = [(old, new) for old, new in pairs if new.score > old.score]
    broken = [(old, new) for old, new in pairs if new.score < old.score]
    lines = [f"rose on {len(fixed)} of {len(pairs)} problems, and fell on {len(broken)}."]
    for heading, some in (("Fixed", fixed), ("Broken", broken)):
        for old, new in some[:_SHOWN]:
            lines.append(f"{heading}: {old.problem}")
            lines += [f"  before {old.score:.2f}  {old.reply}", f"  after  {new.score:.2f}  {new.reply}"]
    return "\n".join(lines)
