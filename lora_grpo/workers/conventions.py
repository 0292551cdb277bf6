"""How the host calls a user's reward, and what its result means: as in TRL, as in verl, or in our own way.

The names of a function's parameters tell its convention, so a reward that was written for another trainer runs
unchanged. `user_rewards` makes each convention's arguments in the trainer, and sends one of the `as_...` functions.
"""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lora_grpo.workers import user_files
from lora_grpo.workers.faults import Refusal
from lora_grpo.workers.host import result_of

Scores = dict[str, float]  # a reply's reward under "", unless that was None, and each logged part under "/<part>"

_TRL = {"completions", "completion_ids", "environments"}  # any of these parameters tells TRL's convention
_SIGNATURES = (
    "(response, answer, row), TRL's (completions, **kwargs) or verl's (data_source, solution_str, ground_truth, "
    "extra_info)"
)
_TOOK_TEXT_FOR_MESSAGES = re.compile(r"string indices must|string index out of|'str' object has no attribute 'get'")


@dataclass
class Progress:
    """As much of TRL's `trainer_state` as its rewards read."""

    global_step: int = 0  # steps that are trained
    max_steps: int = 0


@dataclass
class RewardSignature:
    """A user's function, as its parameters describe it."""

    handle: int
    parameters: list[str]
    takes_row: bool

    @property
    def takes_groups(self) -> bool:
        return bool(_TRL & set(self.parameters))


def describe(handle: int) -> RewardSignature:
    """Refuse a function that fits no convention, or that ours would call with its arguments shifted."""
    function = user_files.loaded[handle]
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
    return RewardSignature(handle, names, not has_setting)


def as_ours(handle: int, *args: Any) -> list[Scores]:
    return [as_scores(result_of(user_files.loaded[handle], *args), {})]


def as_in_verl(handle: int, offered: dict[str, Any]) -> list[Scores]:
    return [as_scores(_with_keywords(user_files.loaded[handle], offered), {})]


def as_in_trl(
    handle: int, offered: dict[str, Any], chats: dict[str, Any], texts: dict[str, Any], environments: list[int]
) -> list[Scores]:
    """One call for a whole group. Prompts and completions are `texts` if there are any, and else `chats`."""
    function, count = user_files.loaded[handle], len(chats["completions"])
    logged: dict[str, list[Any]] = {}
    offered["log_metric"] = lambda name, value: logged.update({name: [value] * count})
    offered["log_extra"] = lambda column, values: logged.update({column: list(values)})
    if environments:
        offered["environments"] = [user_files.instances[key] for key in environments]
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
        is_nan = isinstance(value, float) and math.isnan(value)  # which TRL takes for None
        scores.append(as_scores(None if is_nan else value, parts))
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


def as_scores(value: Any, parts: dict[str, Any]) -> Scores:
    """What a reward returned for one reply, with the `parts` that it has logged besides."""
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
