"""Rows whose replies agree with each other and never with the gold answer, which is then likely to be the wrong one.

A row is judged by its newest replies, since the model is at its best there. One right reply at any step clears it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from lora_grpo.addons.report.runs import Line, LoggedGroup
from lora_grpo.grading import answers, equality

LEAST_REPLIES = 4  # a row with fewer in a group, such as one greedy reply, gathers them over several steps
AGREEMENT = 0.75  # the share of them that must give one answer
_MOST_OPEN = 5000  # rows that are held at a time
_ROWS = 2**24  # that are told apart


@dataclass
class Suspect:
    step: int
    place: LoggedGroup  # its newest group
    gold: str
    votes: Counter[str] = field(default_factory=Counter)  # by answer
    replies: int = 0

    @property
    def agreed(self) -> tuple[str, int]:
        """The commonest answer, and how many replies gave it."""
        return self.votes.most_common(1)[0] if self.votes else ("", 0)

    @property
    def is_likely(self) -> bool:
        answer, count = self.agreed
        return count >= AGREEMENT * self.replies and not equality.same_text(answer, self.gold)


class Search:
    """Among the rows of one data set. Give it their groups from the newest step to the oldest."""

    def __init__(self) -> None:
        self.checked = 0  # rows
        self.passed_over = 0  # rows that came while too many were open
        self._seen = bytearray()  # a byte for each row of the data, however long the run
        self._open: dict[int, Suspect] = {}

    def add(self, step: int, group: LoggedGroup) -> None:
        row, gold = group.first["prompt_index"] % _ROWS, group.first.get("answer")
        replies = [reply for reply in group.replies if reply["rewards"] and reply["reward"] is not None]
        if not (gold and replies):
            return
        self._seen.extend(bytes(max(0, row + 1 - len(self._seen))))
        is_new, self._seen[row] = not self._seen[row], True
        self.checked += is_new
        if any(map(_is_right, replies)):
            self._open.pop(row, None)
            return
        if is_new and len(self._open) >= _MOST_OPEN:
            self.passed_over += 1
        elif is_new:
            self._open[row] = Suspect(step, group.place(), str(gold))
        if (suspect := self._open.get(row)) and suspect.replies < LEAST_REPLIES:
            suspect.votes.update(filter(None, map(_answer, replies)))
            suspect.replies += len(replies)
            if suspect.replies >= LEAST_REPLIES and not suspect.is_likely:
                del self._open[row]

    def found(self) -> list[Suspect]:
        return [suspect for suspect in self._open.values() if suspect.replies >= LEAST_REPLIES]


def _is_right(reply: Line) -> bool:
    """Where a run does not score accuracy, any reward above 0 clears the row."""
    return (reply["rewards"].get("accuracy", reply["reward"]) or 0) > 0


def _answer(reply: Line) -> str | None:
    """The last number of a reply that was cut off is not its answer."""
    text = reply["response"]
    return answers.extract(text) if reply.get("finished", True) else answers.marked(text)
