"""Replies as people read them: rows for a file, and text for TensorBoard and the console.

A file has a line for each sequence. What belongs to a problem and not to a reply, such as the row's own columns, stands
only on the first line of its group, and in short. An image is kept once for the whole run, as a thumbnail that is named
by its content.
"""

import hashlib
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from lora_grpo.records import Group, Prompt, Reply, image_bytes

THUMBNAILS = "thumbnails"  # a folder of the run
_THUMBNAIL_PIXELS = 448  # along the longer side
_MOST_COLUMNS, _COLUMN_CHARS = 30, 500
_FIRST_STEPS, _LATER_STRIDE = 20, 10  # a sample is kept of each of the first steps, and then of every tenth
_SAMPLE_TOKENS = 4096  # prompts included; a token takes up to 60 bytes of a line


class Rows:
    """One for each sequence. Those of an episode share its number, and those of a group another, within a file."""

    def __init__(self, run: Path) -> None:
        """`run` is the run's folder."""
        self._run = run
        self._groups, self._episodes = itertools.count(), itertools.count()

    def of(self, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
        for group in groups:
            number, once = next(self._groups), self._problem(group)
            for reply in group.replies:
                shared: dict[str, Any] = {"episode": next(self._episodes), "weight_version": group.version}
                shared |= {name: getattr(reply, name) for name in ("finished", "rewards", "reward", "advantage")}
                shared["error"] = reply.failure or reply.blame or None
                shared |= {"group": number, "turns": reply.turns, "overflowed": reply.overflowed}
                for prompt, sequence in reply.sequences(group.prompt) or [(group.prompt, reply)]:
                    yield _row(prompt, sequence) | shared | once
                    once = {}

    def _problem(self, group: Group) -> dict[str, Any]:
        """The fields of a group's first line.

        `problem` is the same in any run on the same row, whatever its model, template or system prompt. Where there
        is no row, since the user's code makes the task from a seed, it follows from what the model was asked.
        """
        prompt = group.prompt
        shown = next((reply.prompt for reply in group.replies if reply.prompt), prompt)
        asked = [_as_text(message.get("content")) for message in shown.messages if message["role"] == "user"]
        columns = {str(name): _as_text(value) for name, value in prompt.row.items()}
        images = [self._keep_image(image_bytes(source)) for source in shown.images or prompt.images]
        content = [*itertools.chain(*sorted(columns.items()))] or asked
        first_columns = itertools.islice(columns.items(), _MOST_COLUMNS)
        return {
            "problem": _digest("\0".join([*content, prompt.answer, *images]).encode(errors="replace")),
            "where": prompt.where,
            "question": shortened(asked[-1] if asked else shown.text, _COLUMN_CHARS),
            "row": {name: shortened(text, _COLUMN_CHARS) for name, text in first_columns},
            "thumbnails": images,
        }

    def _keep_image(self, content: bytes) -> str:
        """The name of its thumbnail. A run does not stop for one that cannot be made."""
        file = self._run / THUMBNAILS / f"{_digest(content)}.jpg"
        if not file.exists():
            with suppress(OSError, ValueError):
                file.parent.mkdir(exist_ok=True)
                partial = file.with_name(f".{file.name}")
                partial.write_bytes(_thumbnail(content))
                partial.replace(file)
        return file.name


def _thumbnail(content: bytes) -> bytes:
    """A small JPEG, upright and on white, as the model sees the image."""
    from PIL import Image, ImageOps  # only now, since a text run needs no Pillow

    from lora_grpo.pixels import on_white, rgba

    with Image.open(io.BytesIO(content)) as file:
        file.draft(None, (_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))  # a JPEG then decodes at a fraction of its size
        image = rgba(ImageOps.exif_transpose(file))
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    on_white(image).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return jpeg.getvalue()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _as_text(value: Any) -> str:
    """A cell of any type. Bytes are named, not written out."""

    def plain(other: Any) -> str:
        return f"<{len(other)} bytes, {_digest(other)}>" if isinstance(other, bytes) else str(other)

    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except (TypeError, ValueError):  # rows from Python may have any keys
        return str(value)


def sample(groups: Sequence[Group], step: int) -> Sequence[Group]:
    """The few groups that a run without --save_trajectories keeps of a step, in `samples/`.

    They are those that say most, as far as they fit in `_SAMPLE_TOKENS`: the one whose rewards differ most, one with a
    failure, the one with the lowest rewards, and the first, which is as good as a random one. Long replies leave room
    for only one, so from step to step they take turns at the front.
    """
    if not groups or (step > _FIRST_STEPS and step % _LATER_STRIDE):
        return []
    widest = max(groups, key=lambda group: max(_rewards(group)) - min(_rewards(group)))
    failed = [group for group in groups if not all(reply.is_scorable for reply in group.replies)]
    lowest = min(groups, key=lambda group: fmean(_rewards(group)))
    picks = list({id(group): group for group in (widest, *failed[:1], lowest, groups[0])}.values())
    turn = (step - 1 if step <= _FIRST_STEPS else step // _LATER_STRIDE) % len(picks)
    first, *others = picks[turn:] + picks[:turn]
    kept = [_thinned(first)]
    for group in others:
        if sum(map(_tokens, [*kept, group])) <= _SAMPLE_TOKENS:
            kept.append(group)
    return kept


def _rewards(group: Group) -> list[float]:
    return [reply.reward for reply in group.replies if reply.reward is not None] or [0.0]


def _tokens(group: Group) -> int:
    return sum(len(prompt.ids) + len(sequence.ids) for prompt, sequence in group.sequences())


def _thinned(group: Group) -> Group:
    """Without as many of its middling replies as it takes to fit. The best and the worst always stay."""
    if _tokens(group) <= _SAMPLE_TOKENS:
        return group
    ranked = replace(group, replies=sorted(group.replies, key=lambda reply: (reply.reward is not None, reply.reward)))
    while len(ranked.replies) > 2 and _tokens(ranked) > _SAMPLE_TOKENS:
        del ranked.replies[len(ranked.replies) // 2]
    return ranked


def shortened(text: str, most: int) -> str:
    """Its start and its end, where it has over `most` characters."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most // 2 * 2:,} characters left out ...] {text[-(most // 2) :]}"


def _row(prompt: Prompt, reply: Reply) -> dict[str, Any]:
    return {
        "prompt_index": prompt.index,
        "prompt": prompt.text,
        "answer": prompt.answer,
        "response": reply.text,
        "messages": reply.messages,
        "prompt_ids": prompt.ids,
        "response_ids": reply.ids,
        "logprobs": reply.logprobs,
        "mask": reply.mask,
        "token_advantages": _spread(reply.token_advantages, reply.mask),
        "columns": {name: _spread(values, reply.mask) for name, values in reply.columns.items()},
    }


def _spread(written: list[float], mask: list[int]) -> list[float]:
    """With zeros at tool and environment tokens, and throughout where there are no values."""
    values = iter(written)
    return [next(values, 0.0) if is_policys else 0.0 for is_policys in mask]


def best_and_worst(group: Group) -> str:
    text = f"{(group.replies[0].prompt or group.prompt).text}\n[gold] {group.prompt.answer}"
    scored = [reply for reply in group.replies if reply.reward is not None]
    for pick in (max, min) if scored else ():
        reply = pick(scored, key=lambda reply: reply.reward or 0.0)
        text += f"\n\n[reward {reply.reward:g}: {reply.rewards}]\n{transcript(reply)}"
    return text


def transcript(reply: Reply) -> str:
    return reply.text if len(reply.messages) <= 1 else "\n".join(map(_turn, reply.messages))


def in_brief(group: Group) -> str:
    """A problem with its first reply; of an episode, every turn."""
    reply = group.replies[0]
    prompt = reply.prompt or group.prompt
    asked = [message["content"] for message in prompt.messages if message["role"] == "user"]
    question = _short(asked[-1] if asked else prompt.text)
    gold = f" (gold: {prompt.answer})" if prompt.answer else ""
    if len(reply.messages) <= 1:
        return f"  {question} -> {_short(reply.text)}{gold}"
    return "\n    ".join([f"  {question}{gold}", *(_short(_turn(message))[1:-1] for message in reply.messages)])


def _turn(message: dict[str, Any]) -> str:
    calls = [call.get("function", call) for call in message.get("tool_calls", ())]
    words = [f"calls {json.dumps(call, ensure_ascii=False, default=str)}" for call in calls]
    return " ".join([f"[{message['role']}]", str(message.get("content") or ""), *words])


def _short(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}")
