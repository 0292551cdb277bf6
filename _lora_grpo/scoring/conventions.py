"""How a user's reward is called, and what its result means: as in TRL, as in verl, or in our own way."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from engine import Reply
from errors import RunError

if TYPE_CHECKING:
    from prompts import Prompt

_TRL = {"completions", "completion_ids", "environments"}  # any of these parameters tells TRL's convention
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_SIGNATURES = "(response, answer, row), TRL's (completions, **kwargs) or verl's (" + ", ".join(_VERL) + ")"


@dataclass
class Progress:
    """As much of TRL's `trainer_state` as its rewards read."""

    global_step: int = 0  # steps that are trained
    max_steps: int = 0


@dataclass
class Call:
    """One call of a reward, and the replies that its result is for."""

    name: str
    replies: Sequence[Reply]
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    returns_list: bool = False
    logged: dict[str, Any] = field(default_factory=dict)  # what it gave to TRL's log_metric and log_extra

    def record(self, result: Any, where: str) -> None:
        """Write the function's result into the replies' `rewards`."""
        values = self._listed(result, where) if self.returns_list else [result]
        for place, (reply, value) in enumerate(zip(self.replies, values, strict=True)):
            parts = {key: one[place] if _fits(one, self.replies) else one for key, one in self.logged.items()}
            if isinstance(value, Mapping):
                if "score" not in value:
                    raise self._refusal(f"a dict of {', '.join(map(str, value))}", where, "a dict with a score")
                parts |= {key: part for key, part in value.items() if key != "score"}
                value = value["score"]
            if value is not None:
                if not _is_number(value):
                    raise self._refusal(_shown(value), where, "a finite number, a dict with a score, or None")
                reply.rewards[self.name] = float(value)
            reply.rewards |= {f"{self.name}/{key}": float(part) for key, part in parts.items() if _is_number(part)}

    def _listed(self, result: Any, where: str) -> Sequence[Any]:
        values = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
        if not _fits(values, self.replies):
            raise self._refusal(_shown(result), where, f"a list of {len(self.replies)}, one for each completion")
        return [None if isinstance(value, float) and math.isnan(value) else value for value in values]  # as TRL does

    def _refusal(self, found: str, where: str, wanted: str) -> RunError:
        return RunError(f"reward {self.name} returned {found} on {where}; it must return {wanted}")


def _fits(values: Any, replies: Sequence[Reply]) -> bool:
    return isinstance(values, list | tuple) and len(values) == len(replies)


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # text, an array, a huge integer, a tensor
        return False


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 100 else text[:100] + "..."


@dataclass
class Scorer:
    """A user's function, with the parameters that tell its convention."""

    name: str
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]

    def calls(
        self, prompt: "Prompt", replies: Sequence[Reply], progress: Progress, environments: Sequence[Any]
    ) -> list[Call]:
        if _TRL & self.parameters.keys():
            return [self._as_in_trl(prompt, replies, progress, environments)]
        if "solution_str" in self.parameters:
            return [self._as_in_verl(prompt, reply) for reply in replies]
        known = (prompt.answer, prompt.row) if self._takes_row else (prompt.answer,)
        return [Call(self.name, [reply], self.function, (reply.text, *known)) for reply in replies]

    @property
    def _takes_row(self) -> bool:
        """In a scorer such as `(prediction, truth, partial_credit=0.1)`, the third parameter is a setting."""
        third = list(self.parameters.values())[2:3]
        return not (third and isinstance(third[0].default, int | float | str))

    def _as_in_trl(
        self, prompt: "Prompt", replies: Sequence[Reply], progress: Progress, environments: Sequence[Any]
    ) -> Call:
        call = Call(self.name, replies, self.function, returns_list=True)
        question: Any
        completions: list[Any]
        if prompt.is_chat or prompt.tools or environments:
            question = prompt.messages
            completions = [reply.messages or [{"role": "assistant", "content": reply.text}] for reply in replies]
        else:
            question = prompt.messages[-1]["content"] if prompt.messages else prompt.text
            completions = [reply.text for reply in replies]
        offered: dict[str, Any] = {column: [value] * len(replies) for column, value in prompt.row.items()}
        offered.pop("prompt", None)
        offered |= {
            "prompts": [copy.deepcopy(question) for _ in replies],
            "completions": copy.deepcopy(completions),
            "completion_ids": [list(reply.ids) for reply in replies],
            "trainer_state": copy.copy(progress),
            "log_metric": _Logger(call.logged).metric,
            "log_extra": _Logger(call.logged).extra,
        }
        if environments:
            offered["environments"] = list(environments)
        call.kwargs = self._taken(offered, prompt.where)
        return call

    def _as_in_verl(self, prompt: "Prompt", reply: Reply) -> Call:
        labels = prompt.row.get("reward_model")
        gold = labels.get("ground_truth", prompt.answer) if isinstance(labels, dict) else prompt.answer
        offered = {
            "data_source": prompt.row.get("data_source") or prompt.source,
            "solution_str": reply.text,
            "ground_truth": gold,
            "extra_info": copy.copy(prompt.row.get("extra_info") or {}),
        }
        return Call(self.name, [reply], self.function, kwargs=self._taken(offered, prompt.where))

    def _taken(self, offered: dict[str, Any], where: str) -> dict[str, Any]:
        """Those of the keywords that the function has a place for."""
        for name, parameter in self.parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name not in offered and parameter.default is parameter.empty and not is_variadic:
                raise RunError(f"reward {self.name} asks for {name}, but on {where} there is only {', '.join(offered)}")
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            return offered
        return {name: value for name, value in offered.items() if name in self.parameters}


@dataclass
class _Logger:
    """TRL's two ways for a reward to log."""

    logged: dict[str, Any]

    def metric(self, name: str, value: float) -> None:
        self.logged[name] = value

    def extra(self, column: str, values: Sequence[Any]) -> None:
        self.logged[column] = list(values)


def scorer(name: str, function: Callable[..., Any]) -> Scorer:
    """Refuse a function that fits no convention, or that ours would call with its arguments shifted."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    if not (_TRL & parameters.keys() or "solution_str" in parameters):
        try:
            signature.bind("response", "answer", {})
            fits = next(iter(parameters)) not in ("data_source", "data_sources", "prompts", "prompt", "queries")
        except TypeError:
            fits = False
        if not fits or inspect.isclass(function):
            raise RunError(f"--rewards: {name} takes ({', '.join(parameters)}), but a reward takes {_SIGNATURES}")
    return Scorer(name, function, parameters)


def bare_prompt(where: str, text: str, answer: str, row: dict[str, Any]) -> Any:
    """As much of a `Prompt` as rewards read, since that class brings torch with it."""
    return SimpleNamespace(
        where=where, text=text, answer=answer, row=row, messages=[], tools=[], is_chat=False, source="", alternatives=()
    )
