"""The one pass over the data at start-up: which rows make prompts that fit, and a digest of them."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from lora_grpo.addons.vision import pictures
from lora_grpo.data import limits, unused
from lora_grpo.data.chat import IMAGE, Chat
from lora_grpo.data.golds import Gold
from lora_grpo.data.rows import Reader, needs_answers
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.records import Prompt

_LISTED = 100  # skipped rows that are named one by one
_ADDED_TOKENS = 8  # more than a tokenizer puts around a text
_PIECE = 20_000  # characters tokenised at once where a text may be far too long; each takes some 400 bytes
_TOKENS_A_CUT = 16  # more than cutting a text in two adds

WhyUnfit = Callable[[Reader, Prompt], str]  # a further reason to drop a row; it may raise ValueError for a bad one


@dataclass
class Screened:
    """The rows of one table that are kept."""

    reader: Reader
    rows: list[int] = field(default_factory=list)
    questions: list[int] = field(default_factory=list)  # a hash of what each of them asks
    digest: Any = field(default_factory=hashlib.sha256)  # of all that they hold
    sources: set[str] = field(default_factory=set)
    first_with_image: int | None = None
    missing_answer: str = ""  # what to say about the first without a gold answer
    left_out: int = 0  # rows that were asked for and are not kept
    has_bad_rows: bool = False  # which --skip_bad_rows has left out
    is_training_data: bool = False  # an evaluation set whose every row is trained on


def screen(
    reader: Reader,
    wanted: Collection[int],
    label: str = "",
    held_out: Container[int] = (),
    why_unfit: WhyUnfit | None = None,
) -> Screened:
    """Check the `wanted` rows, and say what was found. Those that ask a `held_out` question are dropped."""
    screening = _Screening(reader, held_out, why_unfit)
    for index, row in islice(enumerate(reader.table.rows), max(wanted, default=-1) + 1):
        if index in wanted:
            screening.add(index, row)
    screening.report(reader.table.source + label)
    return replace(screening.kept, left_out=len(wanted) - len(screening.kept.rows))


def without_trained(part: Screened, trained: Container[int]) -> Screened:
    """An evaluation set without the rows that ask a `trained` question, unless it has no others."""
    table = part.reader.table
    repeats = {row for row, question in zip(part.rows, part.questions, strict=True) if question in trained}
    if not repeats:
        return part
    if len(repeats) == len(part.rows):
        notice(f"{table.name} is training data, so its scores are not held out. --eval_holdout sets rows aside.")
        return replace(part, is_training_data=True)
    notice(
        f"{len(repeats):,} of the {len(part.rows):,} evaluation rows of {table.name} are also trained on, and are "
        f"left out of its scores (the first: {table.where(min(repeats))})."
    )
    rows = [row for row in part.rows if row not in repeats]
    questions = [question for question in part.questions if question not in trained]
    return replace(part, rows=rows, questions=questions, left_out=part.left_out + len(repeats))


class _Screening:
    def __init__(self, reader: Reader, held_out: Container[int], why_unfit: WhyUnfit | None) -> None:
        self.kept, self._why_unfit = Screened(reader), why_unfit
        self._reader, self._table, self._opts, self._held_out = reader, reader.table, reader.opts, held_out
        self._needs_answers = needs_answers(reader.opts)
        self._dropped: Counter[str] = Counter()  # by reason
        self._skipped: list[str] = []
        self._notes: Counter[str] = Counter()
        self._stray_marks: list[str] = []  # where a prompt without images has an image's mark

    def add(self, index: int, row: dict[str, Any]) -> None:
        opts, chat = self._opts, self._reader.chat
        try:
            if index in self._table.faults:
                raise ValueError(self._table.faults[index])
            limits.check_row(row)
            prompt, gold = self._reader.read(index, row)
            if opts.limit_mm_image_per_prompt is not None and len(prompt.images) > opts.limit_mm_image_per_prompt:
                self._dropped["over --limit_mm_image_per_prompt"] += 1
                return
            text = chat.render(prompt.messages, prompt.tools, len(prompt.images))
            contents = [pictures.checked_bytes(source) for source in prompt.images]
            if not fits(chat, text, contents, opts.prompt_max_len):
                self._dropped[f"over --prompt_max_len {opts.prompt_max_len}"] += 1
                return
            if self._why_unfit and (reason := self._why_unfit(self._reader, prompt)):
                self._dropped[reason] += 1
                return
            if gold.doubt and opts.mode not in ("sft", "chat") and not opts.teacher_alone:  # where nothing must grade
                raise ValueError(gold.doubt)
            if self._needs_answers and gold.flaw:
                raise ValueError(gold.flaw)
            has_place_for_answer = self._reader.columns.gold or prompt.is_chat
            if opts.skip_bad_rows and self._needs_answers and has_place_for_answer and not gold.answer:
                raise ValueError(f"no answer in {self._reader.columns.gold or 'a last message of the assistant'}")
        except MemoryError:
            raise
        except Exception as error:  # chat templates and image decoders raise their own kinds
            problem = f"{self._table.where(index)}: {first_line(error)}"
            if not opts.skip_bad_rows:
                raise RunError(f"{problem}. --skip_bad_rows goes on without such rows.") from error
            self._skipped.append(problem)
            self.kept.has_bad_rows = True
            return

        # Images count by their content, so that their folder may move.
        images = "".join(map(_plain, contents))
        rest = {name: value for name, value in row.items() if name.lower() != self._reader.columns.images.lower()}
        whole = json.dumps(rest, sort_keys=True, default=_plain) + images
        # An environment may ask everyone the same, and keep the task in other columns.
        question = hash(whole if opts.code_makes_prompts else _asked(prompt) + images)
        if question in self._held_out:
            self._dropped["that repeat a held-out question"] += 1
            return
        self.kept.rows.append(index)
        self.kept.questions.append(question)
        self.kept.digest.update(f"{index} {whole}".encode())
        self._observe(prompt, gold)

    def report(self, title: str) -> None:
        summary = "".join(
            f"; dropped {count:,} {reason}" for reason, count in sorted(self._dropped.items(), reverse=True)
        )
        if self._skipped:
            lines = self._skipped[:_LISTED]
            if len(self._skipped) > _LISTED:
                lines.append(f"and {len(self._skipped) - _LISTED:,} more")
            summary += f"; skipped {len(self._skipped):,} bad rows:" + "".join(f"\n  {line}" for line in lines)
        if not self.kept.rows:
            raise RunError(f"{title}: no prompts are left{summary}")
        used = ", ".join(self._reader.used_columns)
        notice(f"{title}: {len(self.kept.rows):,} prompts" + (f" (columns {used})" if used else "") + summary)
        if self._reader.choices and self._reader.choices.note:
            notice(self._reader.choices.note)
        for note in self._notes:
            notice(note)
        if stray := self._stray_marks:
            notice(f"{len(stray):,} prompts say {IMAGE} but have no image, so it stays text (the first: {stray[0]}).")

    def _observe(self, prompt: Prompt, gold: Gold) -> None:
        kept = self.kept
        kept.sources.add(prompt.source)
        if prompt.images and kept.first_with_image is None:
            kept.first_with_image = prompt.index
        if not (gold.answer or kept.missing_answer):
            kept.missing_answer = self._no_answer(prompt.where)
        if gold.doubt and not kept.missing_answer:
            kept.missing_answer = f"{prompt.where}: {gold.doubt}"
        if gold.note:
            self._notes[gold.note] += 1
        if not self._opts.code_makes_prompts:  # it may show the model any column
            unused.check(self._reader, prompt)
        if not prompt.images and any(IMAGE in message["content"] for message in prompt.messages):
            self._stray_marks.append(prompt.where)

    def _no_answer(self, where: str) -> str:
        columns = self._reader.columns
        if columns.gold:
            return f"{where} has no answer in {columns.gold} (--skip_bad_rows goes on without such rows)"
        return f"{where} has no answer. The columns are: {', '.join(columns.every)}. Set --label_key"


def fits(chat: Chat, text: str, images: list[Any], most: int) -> bool:
    """Whether a prompt has at most `most` tokens, at a cost that follows `most` and not the text's length."""
    if chat.images and images:
        most -= chat.images.extra_tokens(images)
    if len(text.encode()) + _ADDED_TOKENS <= most:  # a token is at least a byte
        return True
    if len(text) > _PIECE:
        at_least = 0
        for start in range(0, len(text), _PIECE):
            at_least += len(chat.encode(text[start : start + _PIECE])) - _TOKENS_A_CUT
            if at_least > most:
                return False
    return len(chat.encode_prompt(text, bool(images))) <= most


def _asked(prompt: Prompt) -> str:
    texts = [message["content"] for message in prompt.messages if message["role"] != "system"]
    return " ".join(" ".join(texts).split())


def _plain(value: Any) -> str:
    """What stands in a digest for a value that JSON lacks."""
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)
