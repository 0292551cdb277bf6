"""The data flags to tables: several sources and their shares, and which rows are for evaluation."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo.addons.sft import rejection_sampling
from lora_grpo.arithmetic import ARITHMETIC, arithmetic
from lora_grpo.data import columns, datafiles
from lora_grpo.data.columns import PromptTemplate
from lora_grpo.data.datafiles import Table
from lora_grpo.errors import RunError, notice

if TYPE_CHECKING:
    from options import Options


def listed(text: Any) -> list[Any]:
    """The sources in `A,B`. A comma in a path that exists belongs to that path. Rows from Python are one source."""
    if not isinstance(text, str):
        return [text]
    pieces, found = text.split(","), []
    while pieces:
        longest_first = range(len(pieces), 1, -1)
        count = next((n for n in longest_first if os.path.exists(os.path.expanduser(",".join(pieces[:n]).strip()))), 1)
        found.append(",".join(pieces[:count]).strip())
        pieces = pieces[count:]
    return [source for source in found if source] or [text]


def shares(opts: Options) -> list[float]:
    """--prompt_data_probs, scaled to a sum of 1; none if it is not given."""
    if not opts.prompt_data_probs:
        return []
    count = len(listed(opts.prompt_data))
    try:
        weights = [float(weight) for weight in opts.prompt_data_probs.split(",")]
    except ValueError:
        weights = []
    if len(weights) != count or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise RunError(
            f"--prompt_data_probs {opts.prompt_data_probs} must be one number for each of the {count} sources of "
            "--prompt_data, such as 0.7,0.3: none below 0, and not all 0"
        )
    return [weight / sum(weights) for weight in weights]


def training_tables(opts: Options) -> list[Table]:
    tables = [_training_table(source, opts) for source in listed(opts.prompt_data)]
    name_apart(tables)
    return tables


def evaluation_tables(opts: Options, training: Sequence[Table]) -> list[Table]:
    """--eval_data; else, unless rows are held out, the evaluation split of each source that has one."""
    try:
        given = [source for item in opts.eval_data for source in listed(item)]
        tables = [_read(source, opts.eval_split, opts, "eval_data") for source in given]
    except datafiles.MissingSplit as missing:
        raise RunError(f"{missing}: set --eval_split or --eval_data") from missing
    if tables or opts.eval_holdout:
        return tables

    lacking = []
    for source, trained_on in zip(listed(opts.prompt_data), training, strict=True):
        try:
            if rejection_sampling.is_best(trained_on) or not datafiles.has_splits(source):
                raise datafiles.MissingSplit(f"{trained_on.source} is a single split")
            tables.append(_read(source, opts.eval_split, opts, "prompt_data"))
            tables[-1].name = trained_on.name
        except datafiles.MissingSplit as missing:
            lacking.append(missing)
    if not tables and opts.mode == "bench":
        raise RunError(f"{lacking[0]}: set --eval_split or --eval_data")
    for reason in lacking:
        notice(f"No evaluation: {reason}. --eval_holdout, --eval_data or --eval_split adds one.")
    return tables


def held_out_rows(table: Table, amount: float) -> list[int]:
    """The same rows whatever the seed and the other flags, so that runs compare and none trains on them."""
    rows = len(table.rows)
    if amount >= 1 and amount != int(amount):
        raise RunError(f"--eval_holdout {amount:g} must be a whole number of rows, or a share below 1")
    count = int(amount) if amount >= 1 else max(1, round(amount * rows))
    if count >= rows:
        raise RunError(f"--eval_holdout {amount:g} leaves none of the {rows:,} rows of {table.source} to train on")
    return sorted(random.Random(0).sample(range(rows), count))


def name_apart(tables: Sequence[Table]) -> None:
    """Names go into metric tags, so a second table of the same name gets its number."""
    for number, table in enumerate(tables):
        if any(table.name == earlier.name for earlier in tables[:number]):
            table.name += f"_{number + 1}"


def _training_table(source: Any, opts: Options) -> Table:
    """A warm-up, and a bench of one, take the best of a run's trajectories. To RL they are rows like any other."""
    steps = rejection_sampling.files(source) if opts.mode != "train" and isinstance(source, str) else []
    tables = (_read(file, opts.prompt_split, opts, "prompt_data") for file in steps or [source])
    first = next(tables)
    if opts.mode == "train" or not (steps or rejection_sampling.is_trajectories(first)):
        return first
    if opts.mode == "chat":  # their prompts have been through a template, and what is typed has not
        keys = (opts.input_key or "prompt", opts.label_key, *PromptTemplate(opts.prompt_template).names)
        return Table(first.name, "the chat", [{key: "..." for key in keys if key}], Path())
    return rejection_sampling.best(source if steps else first.source, chain([first], tables))


def _read(source: Any, split: str, opts: Options, option: str) -> Table:
    if not isinstance(source, str):
        return datafiles.from_python(source, split, option)
    if source == ARITHMETIC:
        if split not in ("train", "test"):
            raise datafiles.MissingSplit(f"the built-in task has no {split} split (found train, test)")
        return Table(ARITHMETIC, f"{ARITHMETIC} ({split})", arithmetic(split), Path())
    headers = columns.header_names(opts, PromptTemplate(opts.prompt_template).names)
    return datafiles.read(source, split, headers, opts.skip_bad_rows, opts.encoding)
