"""A run's folder, read as it is found: live, cut short by a crash, or written by an earlier release.

Replies are read a group at a time, and in two ways. `scan` leaves out the lists of tokens, which are most of a line,
and notes where each group lies in its file. `LoggedGroup.whole` goes back there for the few that the page shows.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from lora_grpo.cli import stored
from lora_grpo.errors import RunError

Line = dict[str, Any]  # of a JSONL file
T = TypeVar("T")

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is no number to a browser
_FIRST_OF_TOKENS, _FIRST_AFTER_TOKENS = b', "prompt_ids": [', b', "episode": '
_SECRET_NAME = re.compile(r"api_?key|password|(access|auth|hf)_token|authorization", re.I)
_LOGIN, _QUERY = re.compile(r"(?<=://)\S{1,2000}@"), re.compile(r"(://[^\s?]{1,2000})\?\S+")
_HIDDEN = "(hidden)"


@dataclass
class LoggedRun:
    name: str
    folder: Path
    options: dict[str, Any]  # of its last launch, without keys
    metrics: list[Line]

    @property
    def last_step(self) -> int:
        return max((row["step"] for row in self.metrics), default=0)

    def files(self, folder: str) -> dict[int, Path]:
        """A folder's files of replies, in the order of their steps."""
        found = {file.stem.removeprefix("step"): file for file in (self.folder / folder).glob("step*.jsonl")}
        return dict(sorted((int(step), file) for step, file in found.items() if step.isdecimal()))

    def training_files(self) -> dict[int, Path]:
        return dict(sorted((self.files("samples") | self.files("trajectories")).items()))


def read(save_path: str, compare: Sequence[str]) -> list[LoggedRun]:
    """The run, and then each other one once: `--compare runs/*` names the run itself too."""
    if not save_path:
        raise RunError("--mode report needs the run's folder as --save_path")
    folders: dict[Path, Path] = {}
    for flag, path in [("--save_path", save_path), *(("--compare", other) for other in compare)]:
        folder = Path(path).expanduser()
        if not (folder.is_dir() and "pretrain" in stored.last_launch(folder)):
            raise RunError(f"{flag} {folder} has no run's options.json: give a folder that a run had as --save_path")
        folders.setdefault(folder.resolve(), folder)
    common = os.path.commonpath([folder.parent for folder in folders])
    return [
        LoggedRun(str(real.relative_to(common)), folder, without_keys(stored.last_launch(folder)), _metrics(folder))
        for real, folder in folders.items()
    ]


def _metrics(folder: Path) -> list[Line]:
    rows = []
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        rows = [row for row in map(_parsed, file) if isinstance(row.get("step"), int)]
    return sorted(rows, key=lambda row: row["step"])


def without_keys(value: Any, name: str = "") -> Any:
    """Without the login and the query of any URL in it, and without whatever is named like a key."""
    if isinstance(value, dict):
        return {key: without_keys(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [without_keys(item, name) for item in value]
    if not (value and isinstance(value, str)):
        return value
    if _SECRET_NAME.search(name) or (name == "use_wandb" and value != "offline"):
        return _HIDDEN
    return _QUERY.sub(rf"\1?{_HIDDEN}", _LOGIN.sub(f"{_HIDDEN}@", value))


@dataclass
class LoggedGroup:
    """The replies to one problem at one step."""

    file: Path
    start: int  # in bytes
    end: int
    episodes: list[list[Line]]  # a line for each sequence

    @property
    def first(self) -> Line:
        """The line that describes the problem."""
        return self.episodes[0][0]

    @property
    def replies(self) -> list[Line]:
        return [lines[0] for lines in self.episodes]

    def place(self) -> LoggedGroup:
        """Only where it lies, which is all that need stay in memory."""
        return replace(self, episodes=[])

    def whole(self) -> LoggedGroup | None:
        """With its tokens. None if it has gone, as when a resumed run sets its last steps aside."""
        with suppress(FileNotFoundError), self.file.open("rb") as file:
            file.seek(self.start)
            lines = list(filter(_is_reply, map(_parsed, file.read(self.end - self.start).splitlines())))
            return replace(self, episodes=_episodes(lines)) if lines else None
        return None


def scan(path: Path) -> Iterator[LoggedGroup]:
    """A file's groups. Earlier releases did not number them, but wrote each one's lines together too."""

    def number(found: tuple[int, int, Line]) -> list[Any]:
        return [found[2].get(name) for name in ("set", "group", "prompt_index")]

    for _, together in itertools.groupby(_lines(path), number):
        starts, ends, lines = zip(*together, strict=True)
        yield LoggedGroup(path, starts[0], ends[-1], _episodes(lines))


def _lines(path: Path) -> Iterator[tuple[int, int, Line]]:
    """Each whole line, with where it starts and ends."""
    with suppress(FileNotFoundError), path.open("rb", buffering=2**20) as file:
        end = 0
        for text in file:
            start, end = end, end + len(text)
            if _is_reply(line := _without_tokens(text)):
                yield start, end, line


def _without_tokens(text: bytes) -> Line:
    """The lists of tokens stand together in a line, so they can be cut out before it is parsed."""
    start, end = text.find(_FIRST_OF_TOKENS), text.rfind(_FIRST_AFTER_TOKENS)
    if 0 < start < end and _is_reply(line := _parsed(text[:start] + text[end:])):
        return line
    return _parsed(text)


def _parsed(text: bytes) -> Line:
    """Empty for a line that is half written."""
    try:
        found = _DECODER.decode(text.decode(errors="replace"))
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _is_reply(line: Line) -> bool:
    has_texts = isinstance(line.get("prompt"), str) and isinstance(line.get("response"), str)
    has_rewards = isinstance(line.get("rewards"), dict) and isinstance(line.get("reward", ""), int | float | None)
    return has_texts and has_rewards and isinstance(line.get("prompt_index"), int)


def _episodes(lines: Sequence[Line]) -> list[list[Line]]:
    return [list(own) for _, own in itertools.groupby(lines, lambda line: line.get("episode", id(line)))]


def spaced(items: Sequence[T], most: int) -> list[T]:
    """No more than `most`, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    most = max(2, most)
    return [items[round(number * (len(items) - 1) / (most - 1))] for number in range(most)]


def within(files: dict[int, Path], most_bytes: int) -> dict[int, Path]:
    """As many evenly spaced steps as hold about so many bytes."""
    size = 1
    for file in files.values():
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    return dict(spaced(list(files.items()), max(2, len(files) * most_bytes // size)))
