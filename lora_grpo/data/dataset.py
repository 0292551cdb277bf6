"""The prompts of a run: its data sets, read and checked, and each row as the model sees it.

The steps have a file each in `lora_grpo/data/`: `sources` finds the tables, `rows` reads a row, `chat` applies the
template, `screening` keeps the rows that fit, and `order` deals them out.

The order in which rows are trained on. It follows from the seed, so one number resumes it on any rank count.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import random
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo.addons.sft import rejection_sampling
from lora_grpo.data import preview, sources
from lora_grpo.data.chat import CUT, Chat, with_image_marks
from lora_grpo.data.datafiles import Table
from lora_grpo.data.rows import Reader
from lora_grpo.data.screening import Screened, WhyUnfit, screen, without_trained
from lora_grpo.errors import RunError
from lora_grpo.model.hooks import Images
from lora_grpo.records import Prompt

if TYPE_CHECKING:
    from options import Options


class Order:
    """Batches out of an endless stream of rows. `position` is all of its state."""

    def __init__(self, rows: Iterator[int], epoch_size: int, epochs: int | None, position: int = 0) -> None:
        self.position, self._epoch_size, self._epochs = position, epoch_size, epochs
        self._rows = itertools.islice(rows, position, None)

    def take(self, count: int) -> list[int]:
        """The next `count` rows: fewer at the end of an epoch, and none after the last."""
        epoch, place = divmod(self.position, self._epoch_size)
        if self._epochs is not None and epoch >= self._epochs:
            return []
        batch = list(itertools.islice(self._rows, min(count, self._epoch_size - place)))
        self.position += len(batch)
        return batch


def repeated(indices: list[int], seed: int, shuffle: bool) -> Iterator[int]:
    """Every row, epoch after epoch."""
    for epoch in itertools.count():
        rows = list(indices)
        if shuffle:
            random.Random(f"{seed} {epoch}").shuffle(rows)
        yield from rows


def mixed(sources: Sequence[list[int]], shares: Sequence[float], seed: int, shuffle: bool) -> Iterator[int]:
    """Each draw goes to the source that is furthest behind its share, so every batch has the shares to a row or two."""
    # Seeds are below 2**32, so no two sources and no two runs share one.
    streams = [repeated(rows, seed + number * 2**32, shuffle) for number, rows in enumerate(sources)]
    drawn = [0] * len(sources)
    for draws in itertools.count(1):
        behind = [share * draws - count for share, count in zip(shares, drawn, strict=True)]
        source = behind.index(max(behind))
        drawn[source] += 1
        yield next(streams[source])


class Prompts:
    """One data set, or several as one. Every row is checked at start-up, but tokens and pixels are made on demand."""

    def __init__(self, parts: Sequence[Screened]) -> None:
        self._parts = parts
        self._starts = list(accumulate((len(part.reader.table.rows) for part in parts[:-1]), initial=0))
        self._indices_by_part = []
        self.first_with_image: int | None = None
        for start, part in zip(self._starts, parts, strict=True):
            self._indices_by_part.append([start + row for row in part.rows])
            if self.first_with_image is None and part.first_with_image is not None:
                self.first_with_image = start + part.first_with_image
        self.indices = [index for indices in self._indices_by_part for index in indices]  # the rows that are kept
        self.name = "+".join(part.reader.table.name for part in parts)
        self.left_out = sum(part.left_out for part in parts)  # rows that are too long, bad, or not held out
        self.is_training_data = all(part.is_training_data for part in parts)  # of an evaluation set
        self.chat = parts[0].reader.chat
        self.sources = sorted({source for part in parts for source in part.sources})  # every `Prompt.source`
        self.has_bad_rows = any(part.has_bad_rows for part in parts)
        self.lightrft = any(part.reader.columns.lightrft for part in parts)
        # What to say about the first row without a gold answer.
        self.missing_answer = next((part.missing_answer for part in parts if part.missing_answer), "")

    def __getitem__(self, index: int) -> Prompt:
        _, prompt = self.unrendered(index)
        return self.with_messages(prompt, with_image_marks(prompt.messages, len(prompt.images)))

    def unrendered(self, index: int) -> tuple[Reader, Prompt]:
        """A row's reader, and its prompt without text or tokens."""
        reader, number = self._locate(index)
        return reader, replace(reader.read(number, reader.table.rows[number])[0], index=index)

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

    def order(self, opts: Options, position: int = 0) -> Order:
        """The training order, from `position` on."""
        if shares := sources.shares(opts):
            rows = mixed(self._indices_by_part, shares, opts.seed, not opts.no_shuffle)
        else:
            rows = repeated(self.indices, opts.seed, not opts.no_shuffle)
        return Order(rows, len(self.indices), opts.num_episodes, position)

    def ordering(self, opts: Options) -> dict[str, Any]:
        """All that a saved position in these prompts depends on."""
        return self._digests | {
            "--prompt_data_probs": ",".join(f"{share:.12g}" for share in sources.shares(opts)) or "not given",
            "--seed": opts.seed,
            "--no_shuffle": opts.no_shuffle,
            "--rollout_batch_size": opts.rollout_batch_size,
        }

    @cached_property
    def _digests(self) -> dict[str, str]:
        # Checkpoints of format 1 hold only the first, which covers the kept rows' numbers and one question.
        reader, number = self._locate(self.indices[0])
        outline = zlib.crc32(json.dumps([self.indices, reader.stored_question(reader.table.rows[number])]).encode())
        content = hashlib.sha256(b"".join(part.digest.digest() for part in self._parts)).hexdigest()
        return {"the data": f"{len(self.indices)} prompts ({outline:08x})", "the digest of its rows": content[:16]}

    def _locate(self, index: int) -> tuple[Reader, int]:
        """A row's table, and its number there."""
        part = max(0, bisect_right(self._starts, index) - 1)
        return self._parts[part].reader, index - self._starts[part]


def load(
    opts: Options,
    tokenizer: Any,
    images: Images | None,
    tools: Sequence[dict[str, Any]] = (),
    why_unfit: WhyUnfit | None = None,
) -> tuple[Prompts, list[Prompts]]:
    """The training prompts and the evaluation sets. Every prompt shows the schemas in `tools`.

    `why_unfit` checks the training rows further.
    """
    shares = sources.shares(opts)  # a mistake in them is named before any data is read
    chat = Chat(tokenizer, images, opts)
    tables = sources.training_tables(opts)
    train, held_out = [], []
    for table in tables:
        if rejection_sampling.is_best(table):
            if opts.eval_holdout and (opts.tools or opts.code_makes_prompts):
                raise RunError(
                    f"--eval_holdout: no episode can start from {table.source}, whose prompts have been through a "
                    "template. Give the problems as --eval_data."
                )
            reader = Reader(table, Chat(tokenizer, images, rendered := rejection_sampling.as_rendered(opts)), rendered)
        else:
            reader = Reader(table, chat, opts, tools)
        kept, set_aside = _split(reader, opts, why_unfit)
        train.append(kept)
        held_out += set_aside
        preview.show_first_prompt(kept)
    if opts.mode != "bench" and not opts.eval_steps:
        return Prompts(train), []

    for table in sources.evaluation_tables(opts, tables):
        first_rows = range(len(table.rows))[: opts.max_eval_samples]
        held_out.append(screen(Reader(table, chat, opts, tools), first_rows))
    sources.name_apart([part.reader.table for part in held_out])
    drawn = [part for number, part in enumerate(train) if not shares or shares[number]]
    trained = {question for part in drawn for question in part.questions}
    return Prompts(train), [Prompts([without_trained(part, trained)]) for part in held_out]


def blank(
    opts: Options,
    tokenizer: Any,
    images: Images | None,
    tools: Sequence[dict[str, Any]] = (),
    *,
    name: str,
    rows: int,
    held_out: int,
) -> tuple[Prompts, list[Prompts]]:
    """As `load`, with empty rows, for an environment that makes its own prompts. No two rows have the same index."""
    table = Table(name, name, [{}] * (held_out + rows), Path())
    reader = Reader(table, Chat(tokenizer, images, opts), opts, tools)

    def prompts(indices: range) -> Prompts:
        return Prompts([Screened(reader, list(indices), sources={name}, missing_answer=f"{name} has no gold answers")])

    return prompts(range(held_out, held_out + rows)), [prompts(range(held_out))] if held_out else []


def _split(reader: Reader, opts: Options, why_unfit: WhyUnfit | None) -> tuple[Screened, list[Screened]]:
    """A training table's rows to train on, and the set that --eval_holdout takes from it, if any."""
    every = range(len(reader.table.rows))
    if not opts.eval_holdout:
        return screen(reader, every[: opts.max_samples], why_unfit=why_unfit), []
    chosen = set(sources.held_out_rows(reader.table, opts.eval_holdout))
    set_aside = screen(reader, chosen, ", held out")
    rest = islice((index for index in every if index not in chosen), opts.max_samples)
    kept = screen(reader, set(rest), held_out=set(set_aside.questions), why_unfit=why_unfit)
    first = slice(opts.max_eval_samples)
    return kept, [replace(set_aside, rows=set_aside.rows[first], questions=set_aside.questions[first])]
