"""The user's own rewards, as the trainer sees them: their names, and the arguments that each convention is sent.

`conventions` is the other end, in the host. A call that fails costs the replies that it was given, and not the run.
"""

import asyncio
import copy
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_grpo.errors import RunError
from lora_grpo.records import Prompt, Reply
from lora_grpo.workers import conventions
from lora_grpo.workers.conventions import Progress, RewardSignature, Scores
from lora_grpo.workers.workers import Code, Failed, Kept, Workers, name_of

Spec = Code | tuple[Code, float]  # NAME[=WEIGHT], FILE.py:FUNCTION[=WEIGHT], a function, or a function and its weight
Weights = Mapping[str, float]  # by the names of rewards
# `rewards.Rewards.score_group`: a prompt, its replies, the names of the rewards, and each reply's environment or none.
ScoreGroup = Callable[[Prompt, Sequence[Reply], Collection[str], Sequence[Kept]], Awaitable[None]]

_TAKEN = ("environment", "agent", "overlong", "std", "failures", "nll", "teacher_kl")  # by our own tags


def with_weight(spec: Spec) -> tuple[Code, float]:
    """The reward that a spec names, and its weight, which is 1 by default."""
    if isinstance(spec, tuple | list):
        if len(spec) != 2 or not conventions.is_number(spec[1]):
            raise RunError(f"--rewards: {spec!r} must be a function and its weight")
        return spec[0], float(spec[1])
    if not isinstance(spec, str):
        return spec, 1.0
    name, equals, weight = spec.rpartition("=")
    if not equals or ":" in weight:  # an = within the path of a file
        return spec, 1.0
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?", weight):
        raise RunError(f"--rewards {spec}: the weight after = must be a number")
    return name, float(weight)


class UserRewards:
    def __init__(self, workers: Workers, built_in: Collection[str]) -> None:
        self._workers, self._built_in = workers, built_in
        self.progress = Progress()
        self._signatures: dict[str, RewardSignature] = {}

    def load(self, code: Code, number: int) -> str:
        """Give the name that it is logged under. If its own is taken, its file or its `number` tells it apart."""
        file, name = code.rpartition(":")[0] if isinstance(code, str) else "", name_of(code)
        if isinstance(code, str) and not file:
            raise RunError(
                f"--rewards {code}: choose from accuracy, format, brevity, judge, FILE.py:FUNCTION or MODULE:FUNCTION"
            )
        signature = self._workers.ask(f"--rewards: {name}", conventions.describe, self._workers.load(code, "--rewards"))
        if name in (*self._built_in, *self._signatures, *_TAKEN):
            name = f"{Path(file).stem}_{name}" if file else f"{name}_{number}"
        self._signatures[name] = signature
        return name

    async def score_group(
        self, prompt: Prompt, replies: Sequence[Reply], names: Collection[str], environments: Sequence[Kept]
    ) -> None:
        """Call those of the rewards that `names` has, all side by side."""
        environments = [one for one, reply in zip(environments, replies, strict=False) if reply.is_scorable]
        replies = [reply for reply in replies if reply.is_scorable]
        calls = []
        for name, signature in self._signatures.items():
            if name in names and replies:
                batches = [replies] if signature.takes_groups else [[reply] for reply in replies]
                calls += [(name, batch) for batch in batches]
        outcomes = await asyncio.gather(*(self._call(name, prompt, batch, environments) for name, batch in calls))
        for (name, batch), outcome in zip(calls, outcomes, strict=True):  # in order, however the calls ended
            for place, reply in enumerate(batch):
                if isinstance(outcome, Failed):
                    reply.fail(str(outcome), outcome.traceback)
                else:
                    reply.rewards |= {name + part: value for part, value in outcome[place].items()}

    async def _call(
        self, name: str, prompt: Prompt, batch: Sequence[Reply], environments: Sequence[Kept]
    ) -> list[Scores] | Failed:
        signature, what = self._signatures[name], f"reward {name}"
        call: tuple[Any, ...]  # a function of the host's, and its arguments
        if signature.takes_groups:
            call = (conventions.as_in_trl, signature.handle, *self._for_trl(prompt, batch, environments))
        elif "solution_str" in signature.parameters:
            call = (conventions.as_in_verl, signature.handle, _for_verl(prompt, batch[0]))
        else:
            row = [prompt.row] if signature.takes_row else []
            call = (conventions.as_ours, signature.handle, batch[0].text, prompt.answer, *row)
        try:
            return await self._workers.call(
                what, prompt.where, *call, needs=environments if signature.takes_groups else ()
            )
        except Failed as failure:
            return failure

    def _for_trl(self, prompt: Prompt, replies: Sequence[Reply], environments: Sequence[Kept]) -> tuple[Any, ...]:
        """The arguments of `conventions.as_in_trl` that follow the handle."""
        offered = {column: _copies(value, replies) for column, value in prompt.row.items() if column != "prompt"}
        offered["completion_ids"] = [reply.ids for reply in replies]
        chats = {"prompts": _copies(prompt.messages, replies), "completions": [_turns(reply) for reply in replies]}
        texts = {}
        if not (prompt.is_chat or prompt.tools or environments):
            question = prompt.messages[-1]["content"] if prompt.messages else prompt.text
            texts = {"prompts": [question] * len(replies), "completions": [reply.text for reply in replies]}
        return offered | {"trainer_state": self.progress}, chats, texts, [one.key for one in environments]


def _for_verl(prompt: Prompt, reply: Reply) -> dict[str, Any]:
    labels = prompt.row.get("reward_model")
    return {
        "data_source": prompt.row.get("data_source") or prompt.source,
        "solution_str": reply.text,
        "ground_truth": labels.get("ground_truth", prompt.answer) if isinstance(labels, dict) else prompt.answer,
        "extra_info": prompt.row.get("extra_info") or {},
    }


def _copies(value: Any, replies: Sequence[Reply]) -> list[Any]:
    return [copy.deepcopy(value) for _ in replies]


def _turns(reply: Reply) -> list[dict[str, Any]]:
    turns = list(reply.messages) or [{"role": "assistant", "content": reply.text}]
    for place, result in reply.tool_lists.items():
        turns[place] = turns[place] | {"content": result}
    return turns
