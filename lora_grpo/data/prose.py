"""Can `accuracy` learn from this data? It needs gold answers that a reply can match.

Where they are sentences, no reply equals one, every group is tied, and a run would end without having learned anything.
"""

import re
from collections.abc import Sequence

from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import RunError
from lora_grpo.grading.notation import LONGEST
from lora_grpo.records import Prompt

_SAMPLE = 64  # rows, spread over the data
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}[.,]?(?!\S)")


def check(data: Prompts, is_only_signal: bool) -> None:
    """Stop if most gold answers are prose and nothing else teaches the run. Fewer only make tied groups."""
    if not is_only_signal:
        return
    sample, prose = _sampled(data)
    if len(prose) <= len(sample) / 2:
        return
    raise RunError(
        f"{len(prose)} of {len(sample)} sampled gold answers of {data.name} are prose that states no short answer, so "
        f"`accuracy` will find no reply equal to them ({prose[0].where}: {prose[0].answer[:80]!r}). Name the column of "
        "short answers with --label_key, or give this data a reward of its own with --rewards FILE.py:FUNCTION."
    )


def can_grade(sets: Sequence[Prompts]) -> bool:
    """Whether there are sets, and all have gold answers that are mostly short."""
    if not sets or any(data.missing_answer for data in sets):
        return False
    return all(len(prose) <= len(sample) / 2 for sample, prose in map(_sampled, sets))


def _sampled(data: Prompts) -> tuple[list[Prompt], list[Prompt]]:
    """Some rows, and those of them whose gold answers are prose."""
    stride = max(1, len(data.indices) // _SAMPLE)
    sample = [data.unrendered(index)[1] for index in data.indices[::stride][:_SAMPLE]]
    return sample, [one for one in sample if all(map(_is_prose, one.alternatives or (one.answer,)))]


def _is_prose(answer: str) -> bool:
    """A sentence, or more text than the grader reads. Names and lists of words have no full stop."""
    if len(answer) > LONGEST:
        return True
    words = len(_WORD.findall(answer))
    return (words >= 3 and answer.endswith(".")) or (words >= 8 and (answer[0].isupper() or ". " in answer))
