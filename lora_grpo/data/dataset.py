"""The prompts of a run, by index: what the rollout, the evaluation and the checkpoints know of the data.

The rows of several sources are numbered through, dropped ones too, so an index names the same row whatever is dropped.
Every row was checked at start-up, but only its index is kept: its tokens and pixels are made each time it is drawn.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

from lora_grpo.data import sources
from lora_grpo.data.chat import CUT, with_image_marks
from lora_grpo.data.rows import RowParser
from lora_grpo.data.screening import Screened
from lora_grpo.records import Group, Prompt

if TYPE_CHECKING:
    from options import Options


class RowOrder(Protocol):
    """Which rows come next. The top-level `prompts.order` makes one."""

    def take(self, count: int) -> list[int]:
        """The indices of at most `count` rows; none once the prompts have run out."""

    def record(self, groups: Sequence[Group]) -> None:
        """Hear how a step's groups scored. Every rank's order is told of all groups."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds of it, as JSON that later steps leave unchanged."""


MakeOrder = Callable[["Prompts", "Options", dict[str, Any]], RowOrder]


class Prompts:
    """One data set, or several as one. `prompts[index]` is the `Prompt` of any row in `indices`."""

    def __init__(self, parts: Sequence[Screened], make_order: MakeOrder) -> None:
        self._parts, self._make_order = parts, make_order
        self._starts = list(accumulate((len(part.parser.table.rows) for part in parts[:-1]), initial=0))
        self.indices_by_source: list[list[int]] = []
        self.first_with_image: int | None = None
        for start, part in zip(self._starts, parts, strict=True):
            self.indices_by_source.append([start + row for row in part.rows])
            if self.first_with_image is None and part.first_with_image is not None:
                self.first_with_image = start + part.first_with_image
        self.indices = [index for indices in self.indices_by_source for index in indices]  # the rows that are kept
        self.name = "+".join(part.parser.table.name for part in parts)
        self.left_out = sum(part.left_out for part in parts)  # rows that are too long, bad, or not held out
        self.is_training_data = all(part.is_training_data for part in parts)  # of an evaluation set
        self.chat = parts[0].parser.chat
        self.sources = sorted({source for part in parts for source in part.sources})  # every `Prompt.source`
        self.has_bad_rows = any(part.has_bad_rows for part in parts)
        self.lightrft = any(part.parser.columns.lightrft for part in parts)
        # What to say about the first row without a gold answer.
        self.missing_answer = next((part.missing_answer for part in parts if part.missing_answer), "")

    def __getitem__(self, index: int) -> Prompt:
        _, prompt = self.unrendered(index)
        return self.with_messages(prompt, with_image_marks(prompt.messages, len(prompt.images)))

    def unrendered(self, index: int) -> tuple[RowParser, Prompt]:
        """A row's parser, and its prompt without text or tokens."""
        parser, number = self._locate(index)
        return parser, replace(parser.parse(number, parser.table.rows[number])[0], index=index)

    def with_messages(self, prompt: Prompt, messages: list[dict[str, Any]]) -> Prompt:
        """The same row, images and tools under another chat."""
        chat = self._locate(prompt.index)[0].chat
        text = chat.render(messages, prompt.tools, len(prompt.images))
        bare_ids = chat.encode_prompt(text, bool(prompt.images))
        if chat.images and prompt.images:
            ids = chat.images.inputs(text, prompt.images)["input_ids"][0].tolist()
        else:
            ids, text = bare_ids, text.replace(CUT, "")
        return replace(prompt, text=text, ids=ids, bare_ids=bare_ids, messages=messages)

    def order(self, opts: Options, saved: dict[str, Any] | None = None) -> RowOrder:
        """The training order, from a `saved` state on."""
        return self._make_order(self, opts, saved or {})

    def ordering(self, opts: Options) -> dict[str, Any]:
        """All that a saved position in these prompts depends on. A resume is refused if any of it has changed."""
        return self._digests | {
            "--prompt_data_probs": ",".join(f"{share:.12g}" for share in sources.shares(opts)) or "not given",
            "--seed": opts.seed,
            "--no_shuffle": opts.no_shuffle,
            "--rollout_batch_size": opts.rollout_batch_size,
        }

    @cached_property
    def _digests(self) -> dict[str, str]:
        # Checkpoints of format 1 hold only the first, which covers the kept rows' numbers and one question.
        parser, number = self._locate(self.indices[0])
        outline = zlib.crc32(json.dumps([self.indices, parser.stored_question(parser.table.rows[number])]).encode())
        content = hashlib.sha256(b"".join(part.digest.digest() for part in self._parts)).hexdigest()
        return {"the data": f"{len(self.indices)} prompts ({outline:08x})", "the digest of its rows": content[:16]}

    def _locate(self, index: int) -> tuple[RowParser, int]:
        """The parser of a row's table, and its number there."""
        part = max(0, bisect_right(self._starts, index) - 1)
        return self._parts[part].parser, index - self._starts[part]
