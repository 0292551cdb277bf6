"""What the loop asks of an engine, and what comes back.

Token ids cross this line, and sampled ids are never decoded and encoded again. An engine reads text
only to look for a stop string.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from lora import Adapter
    from prompts import Prompt


@dataclass(frozen=True)
class Sampling:
    n: int  # replies a prompt
    max_tokens: int  # of a whole reply, the world's tokens included
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()  # with none, every reply runs to full length
    stop_texts: tuple[str, ...] = ()  # a turn also ends with the token that completes one of these


@dataclass
class Reply:
    """All that follows a prompt: one turn of the policy, or a whole episode with the world's answers in it."""

    ids: list[int]  # with the stop token, if there was one
    logprobs: list[float]  # of log_softmax(logits / temperature), before any top-p cut; 0 at the world's tokens
    finished: bool  # its last turn ended with a stop token or a stop string, and nothing was cut off
    text: str = ""
    rewards: dict[str, float] = field(default_factory=dict)
    reward: float | None = 0.0  # None if it failed: then it has no part in its group's baseline, and no gradient
    advantage: float = 0.0
    mask: list[int] = field(default_factory=list)  # 1 where the policy wrote the token; all of them by default
    token_advantages: list[float] = field(default_factory=list)  # one for each token that the policy wrote
    teacher_logprobs: list[float] = field(default_factory=list)  # likewise, with --teacher
    messages: list[dict[str, Any]] = field(default_factory=list)  # the turns that follow the prompt
    turns: int = 1
    turn_rewards: list[float] = field(default_factory=list)  # what an environment paid for each turn
    tool_errors: int = 0
    tool_lists: dict[int, list[Any]] = field(default_factory=dict)  # results that were lists, by place in `messages`
    overflowed: bool = False  # it was cut off since the world's answer did not fit
    failure: str = ""  # why a reward or the environment failed on it
    tracebacks: dict[str, str] = field(default_factory=dict)  # of the user's code, by the kind of fault

    def __post_init__(self) -> None:
        if all(self.mask):
            self.mask = [1] * len(self.ids)

    @property
    def length(self) -> int:
        """How many tokens the policy wrote."""
        return len(self.ids) - (len(self.mask) - sum(self.mask))  # `sum` is several times faster than `count`

    def fail(self, why: str, traceback: str = "") -> None:
        """The first reason stands."""
        if not self.failure:
            self.reward, self.failure = None, why
            self.tracebacks["failure"] = f"{why}\n{traceback}".strip()

    def written(self, values: Sequence[Any]) -> list[Any]:
        """Of one value for each token, those at the tokens that the policy wrote."""
        if all(self.mask):  # so a single turn's ids may be edited with no care for the mask
            return list(values)
        return [value for value, is_policys in zip(values, self.mask, strict=True) if is_policys]

    def add_sampled(self, ids: Sequence[int], logprobs: Sequence[float]) -> None:
        self.ids += ids
        self.logprobs += logprobs
        self.mask += [1] * len(ids)

    def add_answer(self, ids: Sequence[int]) -> None:
        """Append what the world said."""
        self.ids += ids
        self.logprobs += [0.0] * len(ids)
        self.mask += [0] * len(ids)


class World(Protocol):
    """The other side of one episode."""

    def answer(self, reply: Reply) -> Future[list[int]]:
        """Called after every turn, a cut-off one too, with `reply.finished` set for that turn. It does not block.

        The result is the ids that stand before the next turn, which leave room for at least one token of it.
        No ids end the episode, and an exception fails the request. The engine leaves `reply` alone meanwhile.
        """


@dataclass
class Group:
    prompt: Prompt
    replies: list[Reply]
    version: int = 0  # steps trained into the weights that sampled it

    @property
    def tied(self) -> bool:
        return len({reply.reward for reply in self.replies} - {None}) <= 1


@dataclass(eq=False)
class Request:
    prompt: Prompt
    seed: int
    server: int | None = None  # which of this rank's servers must answer; any, by default
    replies: Future[list[Reply]] = field(default_factory=Future)
    worlds: Sequence[World] = ()  # one for each reply; with none, a reply is a single turn


class Engine(Protocol):
    """Every rank holds one, and calls all methods but `submit` together with the others."""

    servers: int  # how many this rank sends requests to; 0 if another rank speaks for it
    external: bool  # it read the base model by itself, and takes unknown names in silence
    exact: bool  # it computes in fp32

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on the requests, with the weights that are live now. Each future is set as its group ends."""

    def begin_update(self) -> None:
        """Wait for the replies in flight, so that none of them sees two versions."""

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take some tensors, named as in the transformers model."""

    def load_from_disk(self, folder: Path) -> None:
        """Take the safetensors files that `write` left in a folder."""

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        """Save tensors under the names that `load_from_disk` wants. Only a machine's first rank calls this."""

    def end_update(self) -> None:
        """Forget whatever was computed with the earlier weights."""

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        """Serve later requests with this adapter. Those in flight keep theirs."""

    def discard(self, names: Collection[str]) -> None:
        """A hint: these weights will be loaded again before the next request."""

    def sleep(self) -> None:
        """Give all memory back, and lose the weights with it."""

    def wake(self, part: Literal["weights", "kv_cache"]) -> None: ...

    def close(self) -> None:
        """Stop what this engine started. It waits for no other rank, since one may have failed."""
