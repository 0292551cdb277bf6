"""Can `accuracy` read this data? A reply that gives the gold answer itself must score 1."""

from typing import TYPE_CHECKING

import answers
import ranks
from errors import notice
from rewards import accuracy

if TYPE_CHECKING:
    from prompts import Prompts

_SAMPLE = 64  # rows, spread over the data


def check(data: "Prompts") -> None:
    """Warn if a sample of the rows holds gold answers that no reply could match."""
    if ranks.rank():
        return
    stride = max(1, len(data.indices) // _SAMPLE)
    sample = [data[index] for index in data.indices[::stride][:_SAMPLE]]
    failed = [one for one in sample if not any(map(_is_readable, one.alternatives or (one.answer,)))]
    if failed:
        notice(
            f"Warning: {len(failed)} of {len(sample)} sampled gold answers of {data.name} score 0 against themselves, "
            f"so no reply can match them ({failed[0].where}: {failed[0].answer[:80]!r}). Name the column of short "
            "answers with --label_key, or give this data a reward of its own with --rewards FILE.py:FUNCTION."
        )


def _is_readable(gold: str) -> bool:
    final = answers.marked(gold) or gold
    return any(accuracy(reply, gold, {}) for reply in (rf"\boxed{{{final}}}", f"<answer>{final}</answer>"))
