"""The one pass over the data at start-up: which rows make prompts that fit, and a digest of them.

A row is kept, dropped or bad. One that is only too large is dropped and counted. A bad one stops the run with its file
and line, unless --skip_bad_rows is set. A column that holds a part of the question, and that no prompt shows, always
stops it: the model would be rewarded for guessing.

Checkpoints hold the digest, so what goes into it must not change.
"""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from lora_grpo.data import cells, columns, limits
from lora_grpo.data.chat import IMAGE, Chat
from lora_grpo.data.golds import Gold
from lora_grpo.data.rows import RowParser
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.records import Prompt

_LISTED = 100  # skipped rows that are named one by one
_ADDED_TOKENS = 8  # more than a tokenizer puts around a text
_PIECE = 20_000  # characters tokenised at once where a text may be far too long; each takes some 400 bytes
_TOKENS_A_CUT = 16  # more than cutting a text in two adds
_CONTEXTS = ("body", "context", "passage", "paragraph", "article", "input", "instruction", "story", "table")
_PICTURE = re.compile(r"data:image/|[^\n]{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_COMPARED = 200  # characters of a cell that are looked for in the prompt

WhyUnfit = Callable[[RowParser, Prompt], str]  # a further reason to drop a row; it may raise ValueError for a bad one


@dataclass
class Screened:
    """The rows of one table that are kept."""

    parser: RowParser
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
    parser: RowParser,
    wanted: Collection[int],
    label: str = "",
    held_out: Container[int] = (),
    why_unfit: WhyUnfit | None = None,
) -> Screened:
    """Check the `wanted` rows, and say what was found. Those that ask a `held_out` question are dropped."""
    screening = _Screening(parser, held_out, why_unfit)
    for index, row in islice(enumerate(parser.table.rows), max(wanted, default=-1) + 1):
        if index in wanted:
            screening.add(index, row)
    screening.report(parser.table.source + label)
    return replace(screening.kept, left_out=len(wanted) - len(screening.kept.rows))


def without_trained(part: Screened, trained: Container[int]) -> Screened:
    """An evaluation set without the rows that ask a `trained` question, unless it has no others."""
    table = part.parser.table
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
    """One table's pass: `add` each row, then `report`."""

    def __init__(self, parser: RowParser, held_out: Container[int], why_unfit: WhyUnfit | None) -> None:
        self.kept, self._why_unfit = Screened(parser), why_unfit
        self._parser, self._table, self._opts, self._held_out = parser, parser.table, parser.opts, held_out
        self._needs = parser.needs
        self._dropped: Counter[str] = Counter()  # by reason
        self._skipped: list[str] = []
        self._notes: dict[str, None] = {}  # on how answers were read, each once
        self._stray_marks: list[str] = []  # where a prompt without images has an image's mark

    def add(self, index: int, row: dict[str, Any]) -> None:
        opts, chat = self._opts, self._parser.chat
        try:
            if index in self._table.faults:
                raise ValueError(self._table.faults[index])
            limits.check_row(row)
            prompt, gold = self._parser.parse(index, row)
            if opts.limit_mm_image_per_prompt is not None and len(prompt.images) > opts.limit_mm_image_per_prompt:
                self._dropped["over --limit_mm_image_per_prompt"] += 1
                return
            text = chat.render(prompt.messages, prompt.tools, len(prompt.images))
            contents = [chat.images.checked_bytes(source) for source in prompt.images] if chat.images else []
            if not fits(chat, text, contents, opts.prompt_max_len):
                self._dropped[f"over --prompt_max_len {opts.prompt_max_len}"] += 1
                return
            if self._why_unfit and (reason := self._why_unfit(self._parser, prompt)):
                self._dropped[reason] += 1
                return
            self._check_answer(prompt, gold)
        except MemoryError:
            raise
        except Exception as error:  # chat templates and image decoders raise their own kinds
            problem = f"{self._table.where(index)}: {first_line(error)}"
            if not opts.skip_bad_rows:
                raise RunError(f"{problem}. --skip_bad_rows goes on without such rows.") from error
            self._skipped.append(problem)
            self.kept.has_bad_rows = True
            return
        self._keep(prompt, gold, contents)

    def _check_answer(self, prompt: Prompt, gold: Gold) -> None:
        """Raise ValueError for an answer that this run's rewards would misread."""
        if self._needs.unambiguous_answer and gold.doubt:
            raise ValueError(gold.doubt)
        if self._needs.answer and gold.flaw:
            raise ValueError(gold.flaw)
        # Without --skip_bad_rows, a missing answer is left to `missing_answer`, since the rewards are not settled yet.
        column = self._parser.columns.gold
        if self._opts.skip_bad_rows and self._needs.answer and (column or prompt.is_chat) and not gold.answer:
            raise ValueError(f"no answer in {column or 'a last message of the assistant'}")

    def _keep(self, prompt: Prompt, gold: Gold, contents: list[bytes]) -> None:
        """Keep a row that fits, unless it asks a held-out question. `contents` are its images' files."""
        index, row = prompt.index, prompt.row
        # Images count by their content, so that their folder may move.
        images = "".join(map(_plain, contents))
        rest = {name: value for name, value in row.items() if name.lower() != self._parser.columns.images.lower()}
        whole = json.dumps(rest, sort_keys=True, default=_plain) + images
        # An environment may ask everyone the same, and keep the task in other columns.
        question = hash(_asked(prompt) + images if self._needs.prompt else whole)
        if question in self._held_out:
            self._dropped["that repeat a held-out question"] += 1
            return
        self.kept.rows.append(index)
        self.kept.questions.append(question)
        self.kept.digest.update(f"{index} {whole}".encode())
        self._observe(prompt, gold)

    def report(self, title: str) -> None:
        """Say what was kept, dropped and skipped. Stop if nothing was kept."""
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
        used = ", ".join(self._parser.used_columns)
        notice(f"{title}: {len(self.kept.rows):,} prompts" + (f" (columns {used})" if used else "") + summary)
        if self._parser.choices and self._parser.choices.note:
            notice(self._parser.choices.note)
        for note in self._notes:
            notice(note)
        if stray := self._stray_marks:
            notice(f"{len(stray):,} prompts say {IMAGE} but have no image, so it stays text (the first: {stray[0]}).")

    def _observe(self, prompt: Prompt, gold: Gold) -> None:
        """Note what the run must know of a kept row."""
        kept = self.kept
        kept.sources.add(prompt.source)
        if prompt.images and kept.first_with_image is None:
            kept.first_with_image = prompt.index
        if not (gold.answer or kept.missing_answer):
            kept.missing_answer = self._no_answer(prompt.where)
        if gold.doubt and not kept.missing_answer:
            kept.missing_answer = f"{prompt.where}: {gold.doubt}"
        if gold.note:
            self._notes[gold.note] = None
        if self._needs.prompt:  # else the user's code may show the model any column
            _refuse_unseen_columns(self._parser, prompt)
        if not prompt.images and any(IMAGE in message["content"] for message in prompt.messages):
            self._stray_marks.append(prompt.where)

    def _no_answer(self, where: str) -> str:
        columns = self._parser.columns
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
    """What two rows share if they ask the same, whatever their system messages and white space."""
    texts = [message["content"] for message in prompt.messages if message["role"] != "system"]
    return " ".join(" ".join(texts).split())


def _plain(value: Any) -> str:
    """What stands in a digest for a value that JSON lacks."""
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _refuse_unseen_columns(parser: RowParser, prompt: Prompt) -> None:
    """Stop at an image or a context that the prompt does not show, unless a flag leaves it out."""
    may_lack_image = not prompt.images and parser.opts.images_key.lower() != "none"
    for name in parser.unused_columns:
        if name in (parser.columns.system, parser.columns.tools):
            continue
        if may_lack_image and _holds_image(prompt.row.get(name), parser.table.folder):
            raise RunError(
                f"{prompt.where}: the column {name} holds an image that the model would never see. "
                f"Set --images_key {name}, or --images_key none to leave it out."
            )
        if name.strip().lower() in _CONTEXTS and not parser.opts.prompt_template and _is_unseen(name, prompt):
            asked = (columns.named([key], parser.columns.every) or key for key in parser.asked_columns)
            question = " ".join(f"{{{key}}}" for key in asked)
            raise RunError(
                f"{prompt.where}: the model would never see the column {name}. Join it to the question with "
                f"--prompt_template '{{{name}}} {question}', or leave it out with --prompt_template '{question}'."
            )


def _holds_image(value: Any, folder: Path) -> bool:
    value = cells.parsed(value)
    if isinstance(value, list):
        return bool(value) and _holds_image(value[0], folder)
    if isinstance(value, dict):
        return isinstance(value.get("bytes"), bytes) or _holds_image(value.get("path"), folder)
    if not (isinstance(value, str) and _PICTURE.match(value)):
        return False
    return " " not in value or os.path.isfile(folder / value)  # a sentence or a command may end in a file's name


def _is_unseen(name: str, prompt: Prompt) -> bool:
    value = prompt.row.get(name)
    if value in ([], {}, "[]", "{}") or isinstance(value, bytes):
        return False
    text = " ".join(cells.as_text(value)[:_COMPARED].split())
    return not any(text in " ".join(message["content"].split()) for message in prompt.messages)
