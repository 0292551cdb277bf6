"""What a run works on: its training prompts, its held-out sets, and the order in which rows come.

    source --reader--> table --parser--> messages and a gold answer --chat template--> tokens

This file makes the choices, and `lora_grpo/data/` does the work. To change

    which files can be read       see `readers`
    how a row becomes a prompt    see `parser_of`
    what is held out              see `split` and `evaluation_tables`
    which rows come next          see `order`

Start-up reads every row once, so a bad one stops the run before the model loads. Tokens are made only when a row is
drawn. The plain order follows from the seed, so one number resumes it, on any count of ranks.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lora_grpo.data import columns, datafiles, preview, sources
from lora_grpo.data.chat import Chat
from lora_grpo.data.columns import Columns, PromptTemplate
from lora_grpo.data.datafiles import MissingSplit, Reader, Table
from lora_grpo.data.dataset import Prompts, RowOrder
from lora_grpo.data.rows import MultipleChoice, Needs, RowParser
from lora_grpo.data.screening import Screened, WhyUnfit, screen, without_trained
from lora_grpo.errors import RunError, notice
from lora_grpo.imports import addon
from lora_grpo.model.loading import Base
from lora_grpo.records import Group, Prompt
from options import Options

if TYPE_CHECKING:
    from lora_grpo.addons.sft.examples import SftExamples

_CALIBRATION_ROWS, _CALIBRATION_WIDTH = 16, 256
_STEPS_AN_EPOCH, _HELD_OUT_SEEDS = 100, 64  # of an environment or an agent that needs no data

ReadSource = Callable[[Any, str, str], Table]  # (source, split, the option that names the source)


@dataclass
class Task:
    """The prompts to train on, and the sets to evaluate on. `task.train[index]` is a `Prompt`."""

    train: Prompts
    held_out: list[Prompts]

    @property
    def has_images(self) -> bool:
        return any(data.first_with_image is not None for data in (self.train, *self.held_out))

    def steps(self, opts: Options) -> int:
        """How many steps the run takes: --max_steps or --num_episodes, whichever ends it first."""
        limits = [opts.max_steps] if opts.max_steps else []
        if opts.num_episodes:
            limits.append(opts.num_episodes * math.ceil(len(self.train.indices) / opts.rollout_batch_size))
        return min(limits)

    def probe_prompt(self) -> Prompt:
        """For the sync check: one with an image, if there is any."""
        train = self.train
        return train[train.indices[0] if train.first_with_image is None else train.first_with_image]

    def calibration(self, rank: int) -> list[torch.Tensor]:
        """For EVA and CorDA: the text of the first training prompts, end to end, in rows wide enough to decompose."""
        width, ids = max(_CALIBRATION_WIDTH, 2 * rank), []
        for index in self.train.indices:
            ids += self.train[index].bare_ids
            if len(ids) >= _CALIBRATION_ROWS * width:
                break
        ids *= math.ceil(width / len(ids))
        rows = min(_CALIBRATION_ROWS, len(ids) // width)
        return list(torch.tensor(ids[: rows * width]).view(rows, 1, width))


def load(opts: Options, base: Base, tools: Sequence[Any] = (), own_tasks: str = "") -> tuple[Options, Task]:
    """The options with what the data has settled, and the task. Every prompt shows the schemas in `tools`.

    `own_tasks` names an environment or an agent that needs no data.
    """
    chat = Chat(base.tokenizer, base.images, opts)
    if opts.mode == "sft":
        with addon("--mode sft"):
            from lora_grpo.addons.sft.examples import SftExamples
        sft = SftExamples(base, opts)
        task = from_data(opts, chat, tools, sft)
        sft.show_first(task.train)
        opts = replace(opts, eval_steps=opts.eval_steps if task.held_out else 0)
    elif own_tasks:
        if opts.curriculum and opts.mode == "train":
            raise RunError(
                f"--curriculum needs --prompt_data, whose rows come again. {own_tasks} has new tasks each step."
            )
        task = from_seeds(opts, chat, tools, own_tasks)
    else:
        task = from_data(opts, chat, tools)
    if opts.save_best and opts.trains and not task.held_out:
        raise RunError("--save_best needs an evaluation: give --eval_data or --eval_holdout, and --eval_steps above 0")
    return opts, task


def longest_prompt(opts: Options, base: Base) -> int:
    """A prompt and its reply must fit the model's context, or SGLang would refuse them mid-run."""
    context = getattr(base.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if opts.generate_max_len + 1 >= context:
        raise RunError(f"--generate_max_len {opts.generate_max_len} leaves no room in the model's {context} positions")
    return min(opts.prompt_max_len, context - opts.generate_max_len - 1)


def from_data(opts: Options, chat: Chat, tools: Sequence[Any], sft: SftExamples | None = None) -> Task:
    """The task in --prompt_data and --eval_data. In a warm-up, `sft` finds and checks each row's reply too."""
    shares = sources.shares(opts)  # a mistake in them is named before any data is read
    read = partial(sources.read, readers=readers(opts, sft), skip_bad_rows=opts.skip_bad_rows)
    tables = [training_table(source, read, opts) for source in sources.listed(opts.prompt_data)]
    sources.name_apart(tables)

    train, held_out = [], []
    for table in tables:
        kept, set_aside = split(parser_of(table, chat, opts, tools, sft), opts, sft.why_unfit if sft else None)
        train.append(kept)
        held_out += set_aside
        preview.show_first_prompt(kept)
    if not _evaluates(opts):
        return Task(Prompts(train, order), [])

    for table in evaluation_tables(tables, read, opts):
        first_rows = range(len(table.rows))[: opts.max_eval_samples]
        held_out.append(screen(parser_of(table, chat, opts, tools, sft), first_rows))
    sources.name_apart([part.parser.table for part in held_out])
    drawn = [part for number, part in enumerate(train) if not shares or shares[number]]
    trained = {question for part in drawn for question in part.questions}
    return Task(Prompts(train, order), [Prompts([without_trained(part, trained)], order) for part in held_out])


def from_seeds(opts: Options, chat: Chat, tools: Sequence[Any], name: str) -> Task:
    """Empty rows, for an environment or an agent that makes its tasks from a seed."""

    def empty_rows(count: int) -> Prompts:
        parser = parser_of(Table(name, name, [{}] * count, Path()), chat, opts, tools)
        part = Screened(parser, list(range(count)), sources={name}, missing_answer=f"{name} has no gold answers")
        return Prompts([part], order)

    train = empty_rows(_STEPS_AN_EPOCH * opts.rollout_batch_size)
    if not _evaluates(opts):
        return Task(train, [])
    if opts.eval_data:
        raise RunError(f"--eval_data needs --prompt_data. Without both, {name} is evaluated on other seeds.")
    # Evaluation has seeds of its own, whatever the rows' numbers.
    return Task(train, [empty_rows(opts.max_eval_samples or _HELD_OUT_SEEDS)])


# From a source to a table


def readers(opts: Options, sft: SftExamples | None = None) -> dict[str, Reader]:
    """How a file is read, by its suffix. For a format of your own, add a function `path -> Table`.

    Parquet, the Hub and rows from Python need no reader.
    """

    def spreadsheet(file: Path) -> Table:
        with addon(str(file)):
            from lora_grpo.addons import spreadsheets
        names = [*columns.known_names(opts), *(sft.reply_columns if sft else ())]
        return spreadsheets.read(file, names, opts.encoding)

    return datafiles.json_readers(opts.encoding) | {".csv": spreadsheet, ".tsv": spreadsheet}


def training_table(source: Any, read: ReadSource, opts: Options) -> Table:
    """A warm-up, and a bench of one, take the best of a run's trajectories. To RL they are rows like any other."""
    if opts.mode == "train":
        return read(source, opts.prompt_split, "prompt_data")
    steps = sources.trajectory_files(source)
    tables = (read(file, opts.prompt_split, "prompt_data") for file in steps or [source])  # one in memory at a time
    first = next(tables)
    if not (steps or sources.holds_trajectories(first)):
        return first
    if opts.mode == "chat":  # their prompts have been through a template and what is typed has not, so a row stands in
        keys = (opts.input_key or "prompt", opts.label_key, *PromptTemplate(opts.prompt_template).names)
        return Table(first.name, "the chat", [{key: "..." for key in keys if key}], Path())
    with addon("--prompt_data with a run's trajectories"):
        from lora_grpo.addons.sft import rejection_sampling
    return rejection_sampling.best(source if steps else first.source, itertools.chain([first], tables))


# From a row to a prompt


def parser_of(
    table: Table, chat: Chat, opts: Options, tools: Sequence[Any], sft: SftExamples | None = None
) -> RowParser:
    """How a table's rows become messages and gold answers. `RowParser.parse` does that for one row."""
    if table.is_rendered:  # its prompts are what a model read, so no flag may add to them
        opts, tools = sources.as_rendered(opts), ()
        chat = Chat(chat.tokenizer, chat.images, opts)
    needs = _needs(opts)
    found = columns.find(table, opts, needs.prompt, sft.find_columns if sft else None)
    return RowParser(table, found, chat, opts, needs, tools, _choices(table, found, opts))


def _needs(opts: Options) -> Needs:
    """What this run asks of a row. A warm-up reads gold answers only to evaluate."""
    accuracy_by_default = not (opts.rewards or opts.teacher or opts.code_makes_prompts)
    has_accuracy = accuracy_by_default or opts.has_reward("accuracy")
    return Needs(
        prompt=not opts.code_makes_prompts,
        answer=has_accuracy and opts.mode != "sft",
        unambiguous_answer=opts.mode not in ("sft", "chat") and not opts.teacher_alone,
    )


def _choices(table: Table, found: Columns, opts: Options) -> MultipleChoice | None:
    """A table may be multiple choice if it has a column of choices, or the columns A to D, for the prompt to show."""
    column = columns.named(("choices", "options"), found.every)
    letters = [key for letter in "ABCDE" if (key := columns.named([letter], found.every))]
    if not column and len(letters) < 4:
        return None
    in_template = PromptTemplate(opts.prompt_template).names
    if in_template and not columns.named([column], in_template):
        return None
    keys = [column] if column else letters
    with addon(f"multiple choice ({', '.join(keys)} in {table.source})"):
        from lora_grpo.addons import choices
    return choices.find(table, keys, found.gold, is_in_template=bool(in_template))


# Training and held-out rows


def split(parser: RowParser, opts: Options, why_unfit: WhyUnfit | None) -> tuple[Screened, list[Screened]]:
    """A training table's rows to train on, and the set that --eval_holdout takes from it, if any."""
    every = range(len(parser.table.rows))
    if not opts.eval_holdout:
        return screen(parser, every[: opts.max_samples], why_unfit=why_unfit), []
    if parser.table.is_rendered and (opts.tools or opts.code_makes_prompts):
        raise RunError(
            f"--eval_holdout: no episode can start from {parser.table.source}, whose prompts have been through a "
            "template. Give the problems as --eval_data."
        )
    chosen = held_out_rows(parser.table, opts.eval_holdout)
    set_aside = screen(parser, chosen, ", held out")
    rest = [index for index in every if index not in chosen][: opts.max_samples]
    kept = screen(parser, set(rest), held_out=set(set_aside.questions), why_unfit=why_unfit)
    first = slice(opts.max_eval_samples)  # the others are not trained on either
    return kept, [replace(set_aside, rows=set_aside.rows[first], questions=set_aside.questions[first])]


def held_out_rows(table: Table, amount: float) -> set[int]:
    """The same rows whatever the seed and the other flags, so that runs compare and none trains on them."""
    rows = len(table.rows)
    if amount >= 1 and amount != int(amount):
        raise RunError(f"--eval_holdout {amount:g} must be a whole number of rows, or a share below 1")
    count = int(amount) if amount >= 1 else max(1, round(amount * rows))
    if count >= rows:
        raise RunError(f"--eval_holdout {amount:g} leaves none of the {rows:,} rows of {table.source} to train on")
    return set(random.Random(0).sample(range(rows), count))


def evaluation_tables(training: Sequence[Table], read: ReadSource, opts: Options) -> list[Table]:
    """--eval_data; else, unless rows are held out, the evaluation split of each source that has one."""
    given = [source for item in opts.eval_data for source in sources.listed(item)]
    try:
        tables = [read(source, opts.eval_split, "eval_data") for source in given]
    except MissingSplit as missing:
        raise RunError(f"{missing}: set --eval_split or --eval_data") from missing
    if tables or opts.eval_holdout:
        return tables

    lacking = []
    for source, trained_on in zip(sources.listed(opts.prompt_data), training, strict=True):
        if trained_on.is_rendered or not datafiles.has_splits(source):
            lacking.append(f"{trained_on.source} is a single split")
            continue
        try:
            tables.append(replace(read(source, opts.eval_split, "prompt_data"), name=trained_on.name))
        except MissingSplit as missing:
            lacking.append(str(missing))
    if not tables and opts.mode == "bench":
        raise RunError(f"{lacking[0]}: set --eval_split or --eval_data")
    for reason in lacking:
        notice(f"No evaluation: {reason}. --eval_holdout, --eval_data or --eval_split adds one.")
    return tables


def _evaluates(opts: Options) -> bool:
    return opts.eval_steps > 0 or opts.mode == "bench"


# Which rows come next


def order(train: Prompts, opts: Options, saved: dict[str, Any]) -> RowOrder:
    """The training order, from a `saved` state on. The rollout asks for it as `train.order(opts, saved)`."""
    shuffle, taken = not opts.no_shuffle, saved.get("taken", 0)
    if shares := sources.shares(opts):
        rows = mixed(train.indices_by_source, shares, opts.seed, shuffle)
    else:
        rows = repeated(train.indices, opts.seed, shuffle)
    plain = Order(rows, len(train.indices), opts.num_episodes, taken)
    if not (opts.curriculum and opts.mode == "train"):
        return plain

    with addon("--curriculum"):
        from lora_grpo.addons.curriculum import Curriculum
    by_source = train.indices_by_source if shares else [train.indices]  # without shares, all rows compete
    each = zip(by_source, streams(by_source, opts.seed, shuffle), strict=True)
    first_epochs = [list(itertools.islice(stream, len(indices))) for indices, stream in each]
    drawn = [round(share * taken) for share in shares or [1]]
    return Curriculum(plain, first_epochs, drawn, saved)


class Order:
    """Batches out of an endless stream of rows, whatever they score. `position` counts those taken."""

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

    def record(self, groups: Sequence[Group]) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {"taken": self.position}


def repeated(indices: list[int], seed: int, shuffle: bool) -> Iterator[int]:
    """Every row, epoch after epoch."""
    for epoch in itertools.count():
        rows = list(indices)
        if shuffle:
            random.Random(f"{seed} {epoch}").shuffle(rows)
        yield from rows


def streams(by_source: Sequence[list[int]], seed: int, shuffle: bool) -> list[Iterator[int]]:
    """Each source's rows, epoch after epoch."""
    # Seeds are below 2**32, so no two sources and no two runs share one.
    return [repeated(rows, seed + number * 2**32, shuffle) for number, rows in enumerate(by_source)]


def mixed(by_source: Sequence[list[int]], shares: Sequence[float], seed: int, shuffle: bool) -> Iterator[int]:
    """Each draw goes to the source that is furthest behind its share, so every batch has the shares to a row or two."""
    rows, drawn = streams(by_source, seed, shuffle), [0] * len(by_source)
    for draws in itertools.count(1):
        behind = [share * draws - count for share, count in zip(shares, drawn, strict=True)]
        source = behind.index(max(behind))
        drawn[source] += 1
        yield next(rows[source])
