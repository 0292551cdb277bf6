"""Reply text to numbers. A reward is `score(response, answer, row) -> float`; this needs no torch."""

import importlib.util
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import answers
from errors import RunError

Row = dict[str, Any]
Reward = Callable[[str, str, Row], float]


def accuracy(response: str, answer: str, row: Row) -> float:
    """1 if the reply's one final answer equals the gold answer."""
    given = answers.extract(response)
    return float(given is not None and answers.equal(given, answers.marked(answer) or answer))


def format(response: str, answer: str, row: Row) -> float:
    r"""1 for one `<think>...</think>` followed by a `\boxed{}`."""
    one_thought = (
        response.lstrip().startswith("<think>") and response.count("<think>") == response.count("</think>") == 1
    )
    return float(one_thought and bool(answers.last_box(response.partition("</think>")[2])))


def brevity(response: str, answer: str, row: Row, chars: int = 200) -> float:
    """1 up to `chars` characters, falling to 0 over the next 3,000; 0 for a reply with no answer."""
    given = answers.extract(response)
    if given is None or (re.search(r"\d", answer) and not re.search(r"[\d\\]", given)):  # a word, for a number
        return 0.0
    return min(1.0, max(0.0, 1 - (len(response) - chars) / 3000))


def overlong(tokens: int, max_tokens: int, buffer: int) -> float:
    """DAPO's soft length penalty: 0 until the last `buffer` tokens, then down to -1."""
    return min(0.0, (max_tokens - buffer - tokens) / buffer)


class Rewards:
    """The parts that `NAME[=WEIGHT]` specs name, loaded once."""

    def __init__(self, specs: Sequence[str], brevity_chars: int = 200) -> None:
        known: dict[str, Reward] = {
            "accuracy": accuracy,
            "format": format,
            "brevity": partial(brevity, chars=brevity_chars),
        }
        self.weights: dict[str, float] = {}
        self._functions = dict(known)
        for spec in specs:
            name, weight = _split_weight(spec)
            if name not in known:
                file, _, function = name.rpartition(":")
                if not file.endswith(".py"):
                    raise RunError(f"--rewards {spec}: choose from {', '.join(known)} or FILE.py:FUNCTION")
                name = f"{Path(file).stem}_{function}" if function in self._functions else function
                self._functions[name] = _load(Path(file), function)
            if name in self.weights:
                raise RunError(f"--rewards names {name} twice")
            self.weights[name] = weight

    def score(
        self, name: str, response: str, answer: str, row: Row, *, where: str, prompt: str = "", finished: bool = True
    ) -> float:
        """One part's value for one reply. `where` names the row in an error."""
        if name in ("accuracy", "brevity") and not finished and answers.marked(response) is None:
            return 0.0  # the last number of a reply that was cut off is not its answer
        if name == "format" and prompt.rstrip().endswith("<think>"):
            response = "<think>" + response  # the chat template opened the thought
        try:
            value = self._functions[name](response, answer, row)
        except Exception as error:
            raise RunError(f"reward {name} raised {error!r} on {where}{_user_line(error)}") from error
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise RunError(f"reward {name} returned {value!r} on {where}; it must return a finite number")
        return float(value)


def _split_weight(spec: str) -> tuple[str, float]:
    name, equals, weight = spec.rpartition("=")
    if not equals or ":" in weight:  # an = within the path of a file
        return spec, 1.0
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?", weight):
        raise RunError(f"--rewards {spec}: the weight after = must be a number")
    return name, float(weight)


def _load(file: Path, function: str) -> Reward:
    spec = importlib.util.spec_from_file_location(f"_reward_{file.stem}", file)
    if not (file.is_file() and spec and spec.loader):
        raise RunError(f"--rewards: there is no file {file}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.resolve().parent))  # it may import the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise RunError(f"--rewards: importing {file} raised {error!r}{_user_line(error)}") from error
    if not callable(found := getattr(module, function, None)):
        raise RunError(f"--rewards: {file} has no function {function}(response, answer, row)")
    return found


def _user_line(error: Exception) -> str:
    """The line of the user's file that the error came through."""
    trace, line = error.__traceback__, ""
    while trace:
        if trace.tb_frame.f_globals.get("__name__", "").startswith("_reward_"):
            line = f" ({trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return line
