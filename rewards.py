"""Replies to numbers: the built-in rewards, and the set of rewards that `--rewards` names. This needs no torch.

A reward is `score(response, answer, row)`. One that was written for TRL or verl is called as it would be there.
"""

import math
import re
import statistics
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import answers
from _lora_grpo.scoring import conventions, usercode
from _lora_grpo.scoring.conventions import Call, Progress, Scorer
from engine import Reply
from errors import RunError

if TYPE_CHECKING:
    from prompts import Prompt

Row = dict[str, Any]
Reward = Callable[[str, str, Row], float]

_BREVITY_SLOPE = 3000  # characters over which brevity falls from 1 to 0
_GRADING_THREADS = 8  # more than the grader has processes, so that a slow formula holds no plain number up


def accuracy(response: str, answer: str, row: Row) -> float:
    """1 if the reply's one final answer equals the gold answer."""
    return float(answers.is_right(response, answers.marked(answer) or answer))


def format(response: str, answer: str, row: Row) -> float:
    r"""1 for one `<think>...</think>` followed by a `\boxed{}`."""
    opens_with_thought = response.lstrip().startswith("<think>")
    thinks_once = response.count("<think>") == response.count("</think>") == 1
    conclusion = response.partition("</think>")[2]
    return float(opens_with_thought and thinks_once and bool(answers.last_box(conclusion)))


def brevity(response: str, answer: str, row: Row, chars: int = 200) -> float:
    """1 up to `chars` characters, falling to 0 over the next 3,000; 0 for a reply with no answer."""
    given = answers.extract(response)
    if given is None:
        return 0.0
    if re.search(r"\d", answer) and not re.search(r"[\d\\]", given):  # a word, where a number is asked for
        return 0.0
    return min(1.0, max(0.0, 1 - (len(response) - chars) / _BREVITY_SLOPE))


def overlong(tokens: int, max_tokens: int, buffer: int) -> float:
    """DAPO's soft length penalty: 0 until the last `buffer` tokens, then down to -1."""
    return min(0.0, (max_tokens - buffer - tokens) / buffer)


def weigh(replies: Sequence[Reply], weights: Mapping[str, float]) -> None:
    """Set each `reward` of a group to the weighted sum of the rewards that apply to it.

    A reply to which none applies takes the mean of the others, so that it is neither favoured nor blamed.
    """
    scored, unscored = [], []
    for reply in replies:
        applying = [name for name in weights if name in reply.rewards]
        reply.reward = float(sum(weights[name] * reply.rewards[name] for name in applying))
        if any(weights[name] for name in applying):
            scored.append(reply.reward)
        else:
            unscored.append(reply)
    for reply in unscored:
        reply.reward = statistics.mean(scored) if scored else 0.0  # exact, so that a tied group stays tied


class Rewards:
    """The rewards that `NAME[=WEIGHT]` specs name, loaded once, and the threads that call them."""

    def __init__(
        self, specs: Sequence[str], brevity_chars: int = 200, workers: int = 32, timeout: float = 600.0
    ) -> None:
        self.weights: dict[str, float] = {}
        self.progress = Progress()  # TRL's rewards may read it
        self._built_in: dict[str, Reward] = {
            "accuracy": accuracy,
            "format": format,
            "brevity": partial(brevity, chars=brevity_chars),
        }
        self._own: dict[str, Scorer] = {}
        self._own_workers = usercode.Workers(workers, timeout)
        self._built_in_workers = usercode.Workers(min(workers, _GRADING_THREADS), math.inf)  # they limit themselves
        for spec in specs:
            name, weight = _split_weight(spec)
            if name not in (*self._built_in, "environment"):
                name = self._load(name)
            if name in self.weights:
                raise RunError(f"--rewards names {name} twice")
            self.weights[name] = weight

    def _load(self, spec: str) -> str:
        """Load a user's function, and return the name that it is logged under."""
        file, _, name = spec.rpartition(":")
        if not file.endswith(".py"):
            raise RunError(f"--rewards {spec}: choose from {', '.join(self._built_in)} or FILE.py:FUNCTION")
        function = usercode.load(spec, "--rewards")
        if name in (*self._built_in, *self._own, "environment", "overlong", "std"):  # their tags are taken
            name = f"{Path(file).stem}_{name}"
        self._own[name] = conventions.scorer(name, function)
        return name

    def score_group(
        self, prompt: "Prompt", replies: Sequence[Reply], names: Iterable[str], environments: Sequence[Any] = ()
    ) -> Future[None]:
        """Start to fill in the `rewards` of replies that have their `text`. It does not block.

        A reward that does not apply to a reply is left out of them, and a part of a dict is `<name>/<part>`.
        """
        calls: list[Call] = []
        for name in names:
            if name in self._own:
                calls += self._own[name].calls(prompt, replies, self.progress, environments)
            elif name != "environment":  # the episode has filled that one in
                calls += [self._built_in_call(name, prompt, reply) for reply in replies]
        futures = []
        for call in calls:
            workers = self._own_workers if call.name in self._own else self._built_in_workers
            futures.append(
                workers.submit(f"reward {call.name}", prompt.where, call.function, *call.args, **call.kwargs)
            )

        def record() -> None:
            for call, future in zip(calls, futures, strict=True):
                call.record(future.result(), prompt.where)

        return _after(futures, record)

    def _built_in_call(self, name: str, prompt: "Prompt", reply: Reply) -> Call:
        golds = prompt.alternatives or (prompt.answer,)
        return Call(name, [reply], self._best, (name, reply.text, golds, prompt.row, prompt.text, reply.finished))

    def _best(self, name: str, response: str, golds: Sequence[str], row: Row, prompt: str, finished: bool) -> float:
        """A built-in reward, against the right answer that suits the reply best."""
        opened_thought = prompt.rstrip().endswith("<think>") and not response.lstrip().startswith("<think>")
        if opened_thought and (name == "format" or "</think>" not in response):
            response = "<think>" + response  # the chat template wrote it
        if name in ("accuracy", "brevity") and not finished and answers.marked(response) is None:
            return 0.0  # the last number of a reply that was cut off is not its answer
        return max(self._built_in[name](response, gold, row) for gold in golds)

    def close(self) -> None:
        self._own_workers.close()
        self._built_in_workers.close()

    def score(
        self, name: str, response: str, answer: str, row: Row, *, where: str, prompt: str = "", finished: bool = True
    ) -> float:
        """One reward of one reply, waited for; 0 where it does not apply."""
        reply = Reply([], [], finished, response)
        self.score_group(conventions.bare_prompt(where, prompt, answer, row), [reply], [name]).result()
        return reply.rewards.get(name, 0.0)


def _split_weight(spec: str) -> tuple[str, float]:
    name, equals, weight = spec.rpartition("=")
    if not equals or ":" in weight:  # an = within the path of a file
        return spec, 1.0
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?", weight):
        raise RunError(f"--rewards {spec}: the weight after = must be a number")
    return name, float(weight)


def _after(futures: Collection[Future[Any]], then: Callable[[], None]) -> Future[None]:
    """Call `then` when all futures are done. The first of them to fail fails the result at once."""
    done: Future[None] = Future()
    left, lock = set(futures), threading.RLock()

    def one_ended(future: Future[Any]) -> None:
        with lock:
            left.discard(future)
            if done.done():
                return
            try:
                future.result()
                if not left:
                    then()
                    done.set_result(None)
            except Exception as error:
                done.set_exception(error)

    for future in futures:
        future.add_done_callback(one_ended)
    if not futures:
        done.set_result(None)
    return done
