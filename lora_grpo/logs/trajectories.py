"""Replies as people read them: rows for a file, and text for TensorBoard and the console."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lora_grpo.records import Group, Prompt, Reply


class Rows:
    """One for each sequence. Those of an episode share its number, which is unique within a file."""

    def __init__(self, run: Path) -> None:
        """`run` is the run's folder."""
        self._run = run
        self._episodes = itertools.count()

    def of(self, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
        for group in groups:
            for reply in group.replies:
                shared: dict[str, Any] = {"episode": next(self._episodes), "weight_version": group.version}
                shared |= {name: getattr(reply, name) for name in ("finished", "rewards", "reward", "advantage")}
                shared["error"] = reply.failure or reply.blame or None
                for prompt, sequence in reply.sequences(group.prompt) or [(group.prompt, reply)]:
                    yield _row(prompt, sequence) | shared


def sample(groups: Sequence[Group], step: int) -> Sequence[Group]:
    """The few groups that a run without --save_trajectories keeps of a step, in `samples/`."""
    return groups[:1]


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
    """With zeros at the world's tokens, and throughout where there are no values."""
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
