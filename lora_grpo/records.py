"""The types that carry data from a prompt to the loss. They need no torch.

A `Prompt` goes to the engine in a `Request`, and comes back as a `Group` of `Reply`s. Each later stage writes into the
reply: the rewards their values, `grpo.py` the advantages, a teacher its columns. A reply of several turns is the same
type, with a `mask` that is 0 at the tool and environment tokens. The engine samples it `Turn` by `Turn`, as its
`Environment` asks.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

Message = dict[str, Any]  # of a chat, in OpenAI's shape
Source = bytes | Path | str  # of an image: a file's content, its path, or a data: URL


def image_bytes(source: Source) -> bytes:
    if isinstance(source, str):
        return base64.b64decode(source.partition(",")[2])
    return source.read_bytes() if isinstance(source, Path) else source


@dataclass(eq=False)
class Prompt:
    index: int  # row of the data; the rows of several sources are numbered through
    where: str
    text: str  # with the chat template applied
    ids: list[int]  # as the model reads them
    bare_ids: list[int]  # with one placeholder an image, as SGLang wants them
    images: list[Source]
    answer: str
    row: dict[str, Any]
    messages: list[dict[str, Any]] = field(default_factory=list)  # the chat that `text` was rendered from
    tools: list[dict[str, Any]] = field(default_factory=list)  # the schemas that `text` shows
    is_chat: bool = False  # the data holds messages, not a string
    source: str = ""  # the row's `data_source`, else the name of its data set
    alternatives: tuple[str, ...] = ()  # where the row has several right answers, each of them


@dataclass(frozen=True)
class Sampling:
    n: int  # replies a prompt
    max_tokens: int  # of a whole reply, tool and environment tokens included
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()  # with none, every reply runs to full length
    stop_texts: tuple[str, ...] = ()  # a turn also ends with the token that completes one of these


@dataclass
class Reply:
    """All that follows a prompt: one turn of the policy, or a whole episode with its observations."""

    ids: list[int]  # with the stop token, if there was one
    logprobs: list[float]  # of log_softmax(logits / temperature), before any top-p cut; 0 where `mask` is 0
    finished: bool  # its last turn ended with a stop token or a stop string, and nothing was cut off
    text: str = ""  # what the rewards read; of an episode, the last turn
    rewards: dict[str, float] = field(default_factory=dict)  # by name, before their weights
    reward: float | None = 0.0  # None if it failed: then it has no part in its group's baseline, and no gradient
    advantage: float = 0.0
    mask: list[int] = field(default_factory=list)  # 1 where the policy wrote the token; all of them by default
    token_advantages: list[float] = field(default_factory=list)  # one for each token that the policy wrote
    columns: dict[str, list[float]] = field(default_factory=dict)  # any other such values; see `Pass.column`
    prompt: Prompt | None = None  # the one that an agent chose, in place of the group's
    branches: list[tuple[Prompt, Reply]] = field(default_factory=list)  # further sequences of the same episode
    first_break: str = ""  # why the first of them began
    forked_at: int = 0  # so many of its first ids are another sequence's, and are trained on there
    messages: list[dict[str, Any]] = field(default_factory=list)  # the turns that follow the prompt
    turns: int = 1
    turn_rewards: list[float] = field(default_factory=list)  # what an environment paid for each turn
    tool_errors: int = 0
    tool_lists: dict[int, list[Any]] = field(default_factory=dict)  # results that were lists, by place in `messages`
    overflowed: bool = False  # it was cut off since a tool's result or an observation did not fit
    failure: str = ""  # why a reward or the environment failed on it
    blame: str = ""  # why it is the policy's own fault that it has no score. It then gets 0, or its group's lowest
    is_agents_text: bool = False  # `text` is no turn but the agent's own answer, so it is whole even if a turn was cut
    tracebacks: dict[str, str] = field(default_factory=dict)  # of the user's code, by the kind of fault

    def __post_init__(self) -> None:
        if all(self.mask):
            self.mask = [1] * len(self.ids)

    @property
    def length(self) -> int:
        """How many tokens the policy wrote."""
        return len(self.ids) - (len(self.mask) - sum(self.mask))  # `sum` is several times faster than `count`

    @property
    def episode_length(self) -> int:
        """The same, with its branches."""
        return self.length + sum(branch.length for _, branch in self.branches)

    def sequences(self, prompt: Prompt) -> list[tuple[Prompt, Reply]]:
        """Each is trained on by itself, under the episode's one reward. An agent may have made none."""
        return [(self.prompt or prompt, self), *self.branches] if self.ids else []

    def fail(self, why: str, traceback: str = "") -> None:
        """Leave it out of training, through no fault of the policy's. The first reason stands."""
        if not self.failure:
            self.reward, self.failure = None, why
            self.tracebacks["failure"] = f"{why}\n{traceback}".strip()

    def forfeit(self, why: str, traceback: str = "") -> None:
        """Blame it. Unlike a reply that failed, it is trained on."""
        self.blame = why
        self.tracebacks["blame"] = f"{why}\n{traceback}".strip()

    @property
    def is_scorable(self) -> bool:
        return not (self.failure or self.blame)

    def written(self, values: Sequence[Any]) -> list[Any]:
        """Of one value for each token, those at the tokens that the policy wrote."""
        if all(self.mask):  # so a single turn's ids may be edited with no care for the mask
            return list(values)
        return [value for value, is_policys in zip(values, self.mask, strict=True) if is_policys]

    def add_sampled(self, ids: Sequence[int], logprobs: Sequence[float]) -> None:
        self.ids += ids
        self.logprobs += logprobs
        self.mask += [1] * len(ids)

    def append_observation(self, ids: Sequence[int]) -> None:
        """Append tokens that the policy did not write, and that are not trained on."""
        self.ids += ids
        self.logprobs += [0.0] * len(ids)
        self.mask += [0] * len(ids)


@dataclass(frozen=True)
class Turn:
    """What the policy is to write next. The engine appends it to `reply`, and sets `reply.finished`.

    An engine that cannot go on from these tokens appends none.
    """

    prompt: Prompt
    reply: Reply  # all that has followed the prompt, tool and environment tokens included
    max_tokens: int  # of this turn: at least 1, and no more than `Sampling.max_tokens` leaves
    stop_texts: tuple[str, ...] = ()  # in place of `Sampling.stop_texts`


class Environment(Protocol):
    """The other side of one episode."""

    reply: Reply  # the episode with its branches, and the request's result once it is over

    def next_turn(self) -> Future[Turn | None]:
        """Called before the first turn and after each, a cut-off one too. It does not block.

        None ends the episode, and an exception fails the request. If a turn has the same `reply` as the one before,
        its ids have only grown. The engine leaves it alone meanwhile.
        """


@dataclass
class Group:
    """The replies to one prompt, which are compared with one another."""

    prompt: Prompt
    replies: list[Reply]
    version: int = 0  # steps trained into the weights that sampled it

    def sequences(self) -> list[tuple[Prompt, Reply]]:
        return [sequence for reply in self.replies for sequence in reply.sequences(self.prompt)]

    @property
    def tied(self) -> bool:
        """Then no reply is better than another, and the rewards give no gradient."""
        return len({reply.reward for reply in self.replies} - {None}) <= 1


@dataclass(eq=False)
class Request:
    """One group, as an engine is asked for it. The engine sets `replies`."""

    prompt: Prompt
    seed: int
    server: int | None = None  # which of this rank's servers must answer; any, by default
    replies: Future[list[Reply]] = field(default_factory=Future)
    environments: Sequence[Environment] = ()  # one for each reply; with none, a reply is a single turn
    longest_own_prompt: int = 0  # tokens, if the environments choose their turns' prompts themselves
