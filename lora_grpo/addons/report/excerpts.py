"""The replies that the page holds, as its script wants them.

Each part of the page has so many bytes, and takes what says most until they are spent. So the page has the same
bound whatever the run's size. A small run fits whole.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any, TypeVar

from lora_grpo.addons.report import scores
from lora_grpo.addons.report.runs import Line, LoggedGroup, LoggedRun, without_keys
from lora_grpo.addons.report.scores import Difference, Problem
from lora_grpo.logs.trajectories import THUMBNAILS, shortened

Json = dict[str, Any]
T = TypeVar("T")

_IMAGE_BYTES = 2_400_000
_PROMPT_CHARS, _REPLY_CHARS, _NOTE_CHARS = 3000, 6000, 500
_MOST_MESSAGES, _MOST_BRANCHES, _MOST_REWARDS = 40, 4, 40  # of one episode
_THUMBNAIL = re.compile(r"[0-9a-f]+\.jpg")


def encoded(value: Any) -> str:
    """JSON that can stand in a script element, since no `<` is left to end it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def size(value: Any) -> int:
    return len(encoded(value).encode(errors="replace"))


def fitting(items: Iterable[T], room: int) -> list[T]:
    """The first items, as far as they fit."""
    kept = []
    for item in items:
        if (room := room - size(item)) < 0:
            break
        kept.append(item)
    return kept


def in_turns(*lists: Sequence[T]) -> Iterator[T]:
    return (item for item in chain(*zip_longest(*lists)) if item is not None)


@dataclass
class GroupOutline:
    """What a group is chosen by."""

    place: LoggedGroup
    set: str
    mean: float
    spread: float
    has_error: bool

    @classmethod
    def of(cls, group: LoggedGroup) -> GroupOutline:
        rewards = [reply["reward"] for reply in group.replies if reply["reward"] is not None] or [0.0]
        has_error = any(reply.get("error") or reply["reward"] is None for reply in group.replies)
        name = str(group.first.get("set", ""))
        return cls(group.place(), name, fmean(rewards), max(rewards) - min(rewards), has_error)


def telling_first(outlines: Sequence[GroupOutline]) -> list[LoggedGroup]:
    """In turns: the group whose rewards differ most, the worst, one with a failure, and the best."""
    by_mean = sorted(outlines, key=lambda outline: outline.mean)
    by_spread = sorted((outline for outline in outlines if outline.spread), key=lambda outline: -outline.spread)
    turns = in_turns(by_spread, by_mean, [outline for outline in outlines if outline.has_error], by_mean[::-1])
    return list({outline.place.start: outline.place for outline in turns}.values())


class Excerpts:
    """Of one run. It collects the images that they show."""

    def __init__(self, run: LoggedRun) -> None:
        self._run = run
        self.images: dict[str, str] = {}  # data: URLs, by name
        self._image_room = _IMAGE_BYTES

    def groups(self, places: Iterable[LoggedGroup], room: int) -> list[Json]:
        """As many whole groups as fit. If not even the first does, it loses replies from its middle."""
        kept: list[Json] = []
        for group in filter(None, (place.whole() for place in places)):
            shown = self.group(group)
            sizes = list(map(size, shown["replies"]))
            cost = size(shown | {"replies": []}) + sum(sizes) + len(sizes)
            while not kept and cost > room and len(sizes) > 2:
                del shown["replies"][len(sizes) // 2]
                cost -= sizes.pop(len(sizes) // 2)
            if kept and cost > room:
                break
            kept.append(shown)
            room -= cost
        return kept

    def group(self, group: LoggedGroup) -> Json:
        """With the best reply first, and those that failed last."""
        rewards = [reply["reward"] for reply in group.replies if reply["reward"] is not None]
        ranked = sorted(group.episodes, key=lambda lines: (lines[0]["reward"] is None, -(lines[0]["reward"] or 0)))
        is_thinned = group.file.parent.name == "samples" and self._run.options.get("mode") != "sft"
        return self._problem(group.first) | {
            "mean": fmean(rewards) if rewards else None,
            "spread": max(rewards, default=0) - min(rewards, default=0),
            "size": self._run.options.get("n_samples_per_prompt", len(ranked)) if is_thinned else len(ranked),
            "replies": [self._reply(lines, group.first["prompt"]) for lines in ranked],
        }

    def moves(self, difference: Difference, earlier: Excerpts, room: int) -> list[Json]:
        """The problems whose scores differ, with a reply from each side: the largest rises and falls in turns."""
        ranked = sorted(difference.moves, key=lambda move: -abs(move.after - move.before))
        rises, falls = (
            [move for move in ranked if move.after > move.before],
            [move for move in ranked if move.after < move.before],
        )

        def shown() -> Iterator[Json]:
            for old, before, new, after in in_turns(rises, falls):
                if (first := old.place.whole()) and (last := new.place.whole()):
                    measure, prompt = difference.measure, last.first["prompt"]
                    left = earlier._reply(_typical(first, old, measure, before), prompt)
                    right = self._reply(_typical(last, new, measure, after), prompt)
                    for side, problem, score in ((left, old, before), (right, new, after)):
                        if len(problem.lost) > 1:
                            side["score"] = f"{scores.shown(score, measure)} over {len(problem.lost)} replies"
                    yield self._problem(last.first) | {"rose": after > before, "replies": [left, right]}

        return fitting(shown(), room)

    def keep_images(self, problems: Iterable[Json]) -> None:
        """Those that these problems show, while there is room."""
        for name in (name for problem in problems for name in problem["images"] if name not in self.images):
            with suppress(OSError):
                file = self._run.folder / THUMBNAILS / name
                if (cost := file.stat().st_size * 4 // 3 + 50) <= self._image_room:
                    self.images[name] = f"data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}"
                    self._image_room -= cost

    def _problem(self, line: Line) -> Json:
        return {
            "set": line.get("set"),
            "where": without_keys(line.get("where")) or f"row {line['prompt_index'] + 1}",
            "question": line.get("question") or shortened(line["prompt"], _NOTE_CHARS),  # of an earlier release
            "prompt": shortened(line["prompt"], _PROMPT_CHARS),
            "gold": shortened(str(line.get("answer") or ""), _NOTE_CHARS),
            "row": without_keys(line.get("row", {})),
            "images": [name for name in line.get("thumbnails", ()) if _THUMBNAIL.fullmatch(name)],
        }

    def _reply(self, lines: Sequence[Line], prompt: str) -> Json:
        first, *branches = lines
        masks = [line.get("mask") or [1] * len(line.get("response_ids", ())) for line in lines]
        shown = {
            "reward": first["reward"],
            "parts": dict(list(first["rewards"].items())[:_MOST_REWARDS]),
            "advantage": first.get("advantage"),
            "tokens": sum(map(sum, masks)),
            "others": sum(map(len, masks)) - sum(map(sum, masks)),  # tokens of tools and of the environment
            "error": without_keys(shortened(first.get("error") or "", 4 * _NOTE_CHARS)),
            "cut": self._why_cut(first),
            "prompt": shortened(first["prompt"], _PROMPT_CHARS) if first["prompt"] != prompt else "",
            "chat": _chat(first, _REPLY_CHARS, first.get("turns")),
            "sequences": len(lines) if branches else 0,
            "branches": [
                {"prompt": shortened(line["prompt"], _PROMPT_CHARS // 2), "chat": _chat(line, _REPLY_CHARS // 4)}
                for line in branches[:_MOST_BRANCHES]
            ],
        }
        return {name: value for name, value in shown.items() if value or name in ("reward", "advantage", "tokens")}

    def _why_cut(self, line: Line) -> str:
        if line.get("finished", True) or not line.get("response_ids"):
            return ""
        options = self._run.options
        most_tokens, most_turns = options.get("generate_max_len"), options.get("max_turns", 0)
        turns = line.get("turns") or sum(message.get("role") == "assistant" for message in line.get("messages", ()))
        if line.get("overflowed"):
            return "a tool's result or an observation did not fit in what was left of --generate_max_len"
        if len(line["response_ids"]) == most_tokens:
            return f"it reached --generate_max_len {most_tokens}"
        if turns == most_turns and any(map(options.get, ("tools", "environment", "agent"))):
            return f"it was not over after --max_turns {most_turns}"
        return f"it met a limit after {len(line['response_ids']):,} tokens"


def _typical(group: LoggedGroup, problem: Problem, measure: str, score: float) -> list[Line]:
    """The episode whose own score is nearest to its problem's."""
    distances = [abs((value or 0.0) - score) for value in problem.values.get(measure, [0.0])]
    return group.episodes[min(distances.index(min(distances)), len(group.episodes) - 1)]


def _chat(line: Line, chars: int, turns: int | None = None) -> list[tuple[str, str, bool]]:
    """Each message's role and text, and whether the policy wrote it. They share `chars` characters.

    An agent's own answer follows the policy's `turns` as one more message of the assistant.
    """
    messages = line.get("messages") or []
    if len(messages) <= 1 and not any(message.get("tool_calls") for message in messages):
        return [("assistant", shortened(line["response"], chars), True)]
    chat, left = [], turns or len(messages)
    for message in messages:
        role = str(message.get("role"))
        left -= role == "assistant"
        label = f"{role} {message['name']}" if message.get("name") else role
        chat.append((shortened(label, 80), _text(message), role == "assistant" and left >= 0))
    if (extra := len(chat) - _MOST_MESSAGES) > 0:
        chat[_MOST_MESSAGES // 2 : -_MOST_MESSAGES // 2] = [("...", f"{extra:,} messages left out", False)]
    if sum(len(text) for _, text, _ in chat) <= chars:
        return chat
    return [(role, shortened(text, chars // len(chat)), is_own) for role, text, is_own in chat]


def _text(message: Json) -> str:
    thoughts = [message.get(name) for name in ("reasoning_content", "thinking")]
    parts = [str(part) for part in (*thoughts, message.get("content")) if part]
    for call in (call.get("function", call) for call in message.get("tool_calls") or ()):
        arguments = call.get("arguments")
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        parts.append(f"→ {call.get('name')}({arguments})")
    return "\n".join(parts)
