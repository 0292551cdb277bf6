"""What --prompt_data and --eval_data name: several sources, the share of each, and the table in each.

A source is a path, a Hub name, the built-in task, or rows from Python. It may also be what an earlier run wrote with
--save_trajectories, which is told by the names of its files or of its columns.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo.arithmetic import ARITHMETIC, arithmetic
from lora_grpo.data import datafiles
from lora_grpo.data.datafiles import Reader, Table
from lora_grpo.errors import RunError

if TYPE_CHECKING:
    from options import Options

TRAJECTORY_COLUMNS = ("prompt", "prompt_ids", "response_ids", "reward")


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


def read(source: Any, split: str, option: str, readers: Mapping[str, Reader], skip_bad_rows: bool) -> Table:
    """One split of a source. Rows from Python have no name, so messages call them by their `option`."""
    if not isinstance(source, str):
        return datafiles.from_python(source, split, option)
    if source == ARITHMETIC:
        if split not in ("train", "test"):
            raise datafiles.MissingSplit(f"the built-in task has no {split} split (found train, test)")
        return Table(ARITHMETIC, f"{ARITHMETIC} ({split})", arithmetic(split), Path())
    return datafiles.read(source, split, readers, skip_bad_rows)


def name_apart(tables: Sequence[Table]) -> None:
    """Names go into metric tags, so a second table of the same name gets its number."""
    for number, table in enumerate(tables):
        if any(table.name == earlier.name for earlier in tables[:number]):
            table.name += f"_{number + 1}"


def trajectory_files(source: Any) -> list[str]:
    """Those of a run's folder or of its `trajectories/`, step after step; none if `source` is something else."""
    if not isinstance(source, str):
        return []
    folder = Path(source).expanduser()
    found = [*folder.glob("step*.jsonl"), *folder.glob("trajectories/step*.jsonl")]
    steps = {int(name[1]): str(file) for file in found if (name := re.fullmatch(r"step(\d+)", file.stem))}
    return [steps[step] for step in sorted(steps)]


def holds_trajectories(table: Table) -> bool:
    return set(TRAJECTORY_COLUMNS) <= set(table.columns)


def as_rendered(opts: Options) -> Options:
    """The options for a table whose prompts have been through a template."""
    unset: dict[str, Any] = dict.fromkeys(("input_key", "label_key", "response_key", "images_key", "reply_prefix"), "")
    return replace(opts, chat_template="none", system_prompt="", system_prompt_file="", prompt_template="", **unset)
