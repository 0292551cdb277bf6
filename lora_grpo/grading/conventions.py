"""How a user's reward is called, and what its result means: as in TRL, as in verl, or in our own way.

`Scorer` gathers the arguments in the trainer. The functions run in the host.
"""

import copy
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_grpo.records import Prompt, Reply
from lora_grpo.user import files
from lora_grpo.user.faults import Refusal
from lora_grpo.user.host import result_of

Scores = dict[str, float]  # a reply's reward under "", unless that was None, and each logged part under "/<part>"

_TRL = {"completions", "completion_ids", "environments"}  # any of these parameters tells TRL's convention
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_SIGNATURES = "(response, answer, row), TRL's (completions, **kwargs) or verl's (" + ", ".join(_VERL) + ")"
_TOOK_TEXT_FOR_MESSAGES = re.compile(r"string indices must|string index out of|'str' object has no attribute 'get'")


@dataclass
class Progress:
    """As much of TRL's `trainer_state` as its rewards read."""

    global_step: int = 0  # steps that are trained
    max_steps: int = 0


@dataclass
class Scorer:
    """A user's function, as its parameters describe it."""

    thing: int
    parameters: list[str]
    takes_row: bool

    @property
    def takes_groups(self) -> bool:
        return bool(_TRL & set(self.parameters))

    def for_reply(self, prompt: Prompt, reply: Reply) -> tuple[Any, ...]:
        """The arguments of `score_reply`."""
        if "solution_str" not in self.parameters:
            return self.thing, (reply.text, prompt.answer, *([prompt.row] if self.takes_row else [])), {}
        labels = prompt.row.get("reward_model")
        offered = {
            "data_source": prompt.row.get("data_source") or prompt.source,
            "solution_str": reply.text,
            "ground_truth": labels.get("ground_truth", prompt.answer) if isinstance(labels, dict) else prompt.answer,
            "extra_info": prompt.row.get("extra_info") or {},
        }
        return self.thing, (), offered

    def for_group(
        self, prompt: Prompt, replies: Sequence[Reply], progress: Progress, environments: list[int]
    ) -> tuple[Any, ...]:
        """The arguments of `score_group`."""
        offered = {column: _copies(value, replies) for column, value in prompt.row.items() if column != "prompt"}
        offered["completion_ids"] = [reply.ids for reply in replies]
        chats = {"prompts": _copies(prompt.messages, replies), "completions": [_turns(reply) for reply in replies]}
        texts = {}
        if not (prompt.is_chat or prompt.tools or environments):
            question = prompt.messages[-1]["content"] if prompt.messages else prompt.text
            texts = {"prompts": [question] * len(replies), "completions": [reply.text for reply in replies]}
        return self.thing, offered | {"trainer_state": progress}, chats, texts, environments


def _copies(value: Any, replies: Sequence[Reply]) -> list[Any]:
    return [copy.deepcopy(value) for _ in replies]


def _turns(reply: Reply) -> list[dict[str, Any]]:
    turns = list(reply.messages) or [{"role": "assistant", "content": reply.text}]
    for place, result in reply.tool_lists.items():
        turns[place] = turns[place] | {"content": result}
    return turns


def describe(thing: int) -> Scorer:
    """Refuse a function that fits no convention, or that ours would call with its arguments shifted."""
    function = files.things[thing]
    signature = inspect.signature(function)
    names, parameters = list(signature.parameters), list(signature.parameters.values())
    if not (_TRL & set(names) or "solution_str" in names):
        try:
            signature.bind("response", "answer", {})
            fits = names[0] not in ("data_source", "data_sources", "prompts", "prompt", "queries")
        except TypeError:
            fits = False
        if not fits or inspect.isclass(function):
            raise Refusal(f"takes ({', '.join(names)})", f"but a reward takes {_SIGNATURES}")
    # In a scorer such as `(prediction, truth, partial_credit=0.1)`, the third parameter is a setting.
    has_setting = len(parameters) > 2 and isinstance(parameters[2].default, int | float | str)
    return Scorer(thing, names, not has_setting)


def score_reply(thing: int, args: tuple[Any, ...], offered: dict[str, Any]) -> list[Scores]:
    function = files.things[thing]
    return [_scores(result_of(function, *args) if args else _with_keywords(function, offered), {})]


def score_group(
    thing: int, offered: dict[str, Any], chats: dict[str, Any], texts: dict[str, Any], environments: list[int]
) -> list[Scores]:
    function, count = files.things[thing], len(chats["completions"])
    logged: dict[str, list[Any]] = {}
    offered["log_metric"] = lambda name, value: logged.update({name: [value] * count})
    offered["log_extra"] = lambda column, values: logged.update({column: list(values)})
    if environments:
        offered["environments"] = [files.instances[key] for key in environments]
    try:
        result = _with_keywords(function, offered | (texts or chats))
    except (TypeError, IndexError, AttributeError) as error:
        # It was written for a script that turned the rows into chats, as TRL's notebooks do.
        if not (texts and _TOOK_TEXT_FOR_MESSAGES.match(str(error))):
            raise
        result = _with_keywords(function, offered | chats)
    values = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if not (isinstance(values, list | tuple) and len(values) == count):
        raise Refusal(f"returned {result!r:.100}", f"it must return a list of {count}, one for each completion")
    scores = []
    for place, value in enumerate(values):
        parts = {name: column[place] for name, column in logged.items() if len(column) == count}
        scores.append(_scores(None if isinstance(value, float) and math.isnan(value) else value, parts))  # as TRL does
    return scores


def _with_keywords(function: Any, offered: dict[str, Any]) -> Any:
    """Call it with those that it has a place for."""
    parameters = inspect.signature(function).parameters
    for name, one in parameters.items():
        is_variadic = one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        if name not in offered and one.default is one.empty and not is_variadic:
            raise Refusal(f"asks for {name}", f"there is only {', '.join(offered)}", ends_run=True)
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return result_of(function, **offered)


def _scores(value: Any, parts: dict[str, Any]) -> Scores:
    if isinstance(value, Mapping):
        if "score" not in value:
            raise Refusal(f"returned a dict of {', '.join(map(str, value))}", "it must return a dict with a score")
        parts |= {key: part for key, part in value.items() if key != "score"}
        value = value["score"]
    scores = {}
    if value is not None:
        if not is_number(value):
            raise Refusal(f"returned {value!r:.100}", "it must return a finite number, a dict with a score, or None")
        scores[""] = float(value)
    return scores | {f"/{key}": float(part) for key, part in parts.items() if is_number(part)}


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # text, an array, a huge integer, a tensor
        return False
