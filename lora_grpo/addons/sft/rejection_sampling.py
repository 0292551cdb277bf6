"""Rejection sampling: a run's best episodes as SFT examples, with the very tokens that were sampled.

Nothing is rendered or tokenised again, since a template could write an episode otherwise than the policy did. So the
model must have the tokenizer of the run, and `check` tests that on each row.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lora_grpo.data.datafiles import Table
from lora_grpo.data.sources import TRAJECTORY_COLUMNS
from lora_grpo.errors import RunError, notice
from lora_grpo.records import Prompt, Reply

Row = dict[str, Any]

_KEPT = ("prompt", "prompt_ids", "response_ids", "mask", "response", "messages")
SEQUENCES = "sampled_responses"  # the column that holds an episode's rows


def best(source: str, steps: Iterable[Table]) -> Table:
    """A row for each different episode that finished with its prompt's highest reward, if that is a good one.

    Good is the upper half of the range from 0, or the lowest reward if that is less, to the highest of all.
    """
    tops: dict[Any, float] = {}  # each prompt's highest reward so far
    by_prompt: dict[Any, dict[int, tuple[str, Row]]] = {}  # the episodes that have it, by a hash of their tokens
    count, lowest = 0, 0.0
    for table in steps:
        for where, rows in _episodes(table):
            count, first, reward = count + 1, rows[0], rows[0]["reward"]
            lowest = min(lowest, reward or 0.0)
            prompt = (first.get("prompt_index"), first["prompt"])
            is_usable = reward is not None and first["response_ids"] and first.get("finished", True)
            if not is_usable or reward < tops.get(prompt, reward):
                continue
            if reward != tops.get(prompt):
                tops[prompt], by_prompt[prompt] = reward, {}
            sequences = [{name: row[name] for name in _KEPT if name in row} for row in rows]
            row = {"prompt": first["prompt"], "answer": first.get("answer"), SEQUENCES: sequences}
            by_prompt[prompt].setdefault(hash(tuple(tuple(one["response_ids"]) for one in rows)), (where, row))

    middle = (lowest + max(tops.values(), default=0.0)) / 2
    good = [prompt for prompt, top in tops.items() if top > middle]
    if not good:
        raise RunError(f"none of the {count:,} replies in {source} finished with a reward above {middle:g}")
    places, kept = zip(*(episode for prompt in good for episode in by_prompt[prompt].values()), strict=True)
    notice(
        f"{source}: of {count:,} replies, {len(kept):,} different ones are the best for their {len(good):,} prompts "
        f"and have a reward above {middle:g}"
    )
    return Table("trajectories", source, list(kept), Path(), list(places), is_rendered=True)


def _episodes(table: Table) -> Iterable[tuple[str, list[Row]]]:
    """Each episode of a step, with its place. It has several rows if an agent made several sequences of it."""
    episodes: dict[Any, list[int]] = defaultdict(list)
    for index, row in enumerate(table.rows):
        if index in table.faults:
            notice(f"Skipped {table.where(index)}: {table.faults[index]}")
        elif _is_whole(row):
            episodes[row.get("episode", index), row["reward"]].append(index)
        else:
            raise RunError(
                f"{table.where(index)} is not a row of a run's trajectories, with {', '.join(TRAJECTORY_COLUMNS)}"
            )
    return ((table.where(indices[0]), [table.rows[index] for index in indices]) for indices in episodes.values())


def _is_whole(row: Row) -> bool:
    has_ids = all(isinstance(row.get(name), list) for name in ("prompt_ids", "response_ids"))
    return has_ids and isinstance(row.get("prompt"), str) and isinstance(row.get("reward", ""), int | float | None)


def sequences(prompt: Prompt) -> list[tuple[Prompt, Reply]]:
    """The episode in a row that `best` made, as it was sampled."""
    found = []
    for row in prompt.row[SEQUENCES]:
        ids, start = row["response_ids"], row["prompt_ids"]
        reply = Reply(ids, [0.0] * len(ids), True, row.get("response", ""), mask=row.get("mask", []))
        reply.messages = row.get("messages", [])
        found.append((replace(prompt, text=row["prompt"], ids=start, bare_ids=start), reply))
    return found


def check(prompt: Prompt, tokenizer: Any, image_token: int | None) -> None:
    """Raise ValueError unless the tokens mean to this model what they meant to the one that sampled them."""
    for start, reply in sequences(prompt):
        if image_token in start.ids:
            raise ValueError("its prompt had an image, and trajectories hold none")
        if "".join(start.text.split())[-40:] not in "".join(tokenizer.decode(start.ids).split()):
            raise ValueError("its tokens are from another tokenizer than that of --pretrain")
        if len(reply.mask) != len(reply.ids) or not reply.length:
            raise ValueError("its mask does not fit its response_ids")
