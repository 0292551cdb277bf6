"""The episode loop: an agent asks for turns, and the engine samples them one after another.

The two sides call in from opposite ends. The agent awaits `Episode.ask`, as it would await a chat API. The engine calls
`Episode.next_turn` after each turn, and gets a future of the next. Agents are coroutines, so each waits for its own
tools alone, while the engine goes on with the other episodes. All state lives on the event loop's thread.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from lora_grpo import event_loop
from lora_grpo.addons.agents.tree import Answer, ChatRequest, ContextOverflow, EpisodeTree, Node
from lora_grpo.errors import RunError
from lora_grpo.logs.rollout_report import RunWarnings
from lora_grpo.records import Reply, Turn


class EpisodeOver(Exception):
    """A request came, or was still waiting, when its episode ended."""


@dataclass(eq=False)
class _QueuedRequest:
    """A request, with any retries of it."""

    request: ChatRequest
    outcome: asyncio.Future[Answer | Exception] = field(default_factory=asyncio.Future)
    listeners: int = 0  # callers that wait for it
    node: Node | None = None  # once the engine has it
    is_seen: bool = False  # its answer has reached the agent


class Episode:
    """One reply while it is sampled. To the engine it is a `records.Environment`."""

    def __init__(
        self, agent: Callable[[Episode], Coroutine[Any, Any, Reply]], tree: EpisodeTree, max_turns: int
    ) -> None:
        """`agent` plays the episode, and returns `tree.reply()` with whatever it has to add, such as a reward."""
        self._agent, self.tree, self._max_turns = agent, tree, max_turns
        self.reply = Reply([], [], finished=False, turns=0)  # until the agent has returned its own
        self.refusal: Exception | None = None  # why the latest request got no turn, if it got none
        self._playing: Future[Reply] | None = None
        self._first_turn: Future[Turn | None] | None = None
        self._requests: list[_QueuedRequest] = []  # all but those that were refused
        self._queue: deque[_QueuedRequest] = deque()
        self._with_engine: _QueuedRequest | None = None
        self._turns = 0
        self._has_news = asyncio.Event()
        self._is_over = self._is_aborted = False

    # The agent's side

    async def ask(self, request: ChatRequest, is_retry: bool = False) -> Answer:
        """The policy's next turn. Raises `ContextOverflow` at a limit, and whatever the chat template raises.

        A turn is trained on only if it is returned from here. So one whose caller was cancelled meanwhile is not.
        """
        if self._is_over:
            raise EpisodeOver
        queued = self._asked_before(request, is_retry)
        if not queued:
            queued = _QueuedRequest(request)
            self._requests.append(queued)
            self._queue.append(queued)
            self._has_news.set()
        queued.listeners += 1
        try:
            outcome = await asyncio.shield(queued.outcome)
        finally:
            queued.listeners -= 1
        if isinstance(outcome, Exception):
            raise outcome
        if queued.node and not queued.is_seen:
            queued.is_seen = True
            self.tree.seen.append(queued.node)
        return outcome

    def is_waiting(self) -> bool:
        """Whether the agent waits for the policy."""
        return any(queued.listeners for queued in self._requests)

    def start_over(self) -> None:
        """Forget every turn, for an agent that plays again from its start."""
        self._refuse_the_rest()
        self.tree.seen.clear()
        self._requests.clear()
        self._queue.clear()
        self._with_engine, self._turns, self.refusal = None, 0, None

    def _asked_before(self, request: ChatRequest, is_retry: bool) -> _QueuedRequest | None:
        """A client that has timed out gets the reply that was sampled for it. Any other that asks again, a new one."""
        same = [queued for queued in self._requests if queued.request == request]
        unclaimed = [queued for queued in same if not (queued.listeners or queued.is_seen)]
        if unclaimed:
            return unclaimed[-1]
        return same[-1] if same and is_retry else None

    async def _play(self) -> Reply:
        try:
            return await self._agent(self)
        finally:
            self._end()

    # The engine's side

    def start_early(self) -> Future[Turn | None]:
        """Let the agent ask before the engine does. A group whose first turns are ready is one call to SGLang.

        Otherwise the agent starts with the first `next_turn`, so that no client's clock runs while its batch queues.
        """
        self._first_turn = event_loop.start(self._next_turn())
        return self._first_turn

    def next_turn(self) -> Future[Turn | None]:
        first_turn, self._first_turn = self._first_turn, None
        return first_turn or event_loop.start(self._next_turn())

    def abort(self) -> None:
        """The run is ending. Call this on the event loop."""
        self._is_aborted = True
        self._end()

    async def _next_turn(self) -> Turn | None:
        """Answer the request that the engine has just sampled, and wait for the next one, or for the agent's end."""
        if not (self._playing or self._is_over):
            self._playing = event_loop.start(self._play())
        self._answer_the_sampled_request()
        while not self._is_over:
            if not self._queue:
                self._has_news.clear()
                await self._has_news.wait()
            elif turn := self._turn_for(self._queue.popleft()):
                return turn
        if self._is_aborted or not self._playing:
            raise RunError("sampling was stopped")
        self.reply = await asyncio.wrap_future(self._playing)
        return None

    def _answer_the_sampled_request(self) -> None:
        queued, self._with_engine = self._with_engine, None
        if queued and queued.node and not self._is_over:
            try:
                queued.outcome.set_result(self.tree.read(queued.node, self._turns))
            except ContextOverflow as overflow:
                self.refusal = overflow
                self._refuse(queued, overflow)

    def _turn_for(self, queued: _QueuedRequest) -> Turn | None:
        """None if the request is refused. Its caller is then told why, and the episode goes on."""
        try:
            if not queued.listeners:
                raise ValueError("the client has hung up")
            if self._turns == self._max_turns:
                limit = f"an episode may call the model {self._max_turns} times (--max_turns)"
                raise ContextOverflow(limit, is_too_long=False)
            queued.node, turn = self.tree.begin(queued.request)
        except Exception as error:  # chat templates and image decoders raise their own kinds
            self.refusal = error
            self._refuse(queued, error)
            return None
        self._with_engine, self._turns, self.refusal = queued, self._turns + 1, None
        return turn

    def _end(self) -> None:
        self._is_over = True
        self._refuse_the_rest()
        self._has_news.set()

    def _refuse(self, queued: _QueuedRequest, error: Exception) -> None:
        self._requests.remove(queued)
        queued.outcome.set_result(error)  # as an exception, asyncio would complain if no caller is left

    def _refuse_the_rest(self) -> None:
        for queued in [queued for queued in self._requests if not queued.outcome.done()]:
            self._refuse(queued, EpisodeOver())


def report_turns(replies: list[Reply], warnings: RunWarnings, max_tokens: int, max_turns: int) -> dict[str, float]:
    """The tag and the warning that every kind of episode has."""
    advice = "which counts the tool and environment tokens too, or --max_turns"
    warnings.of_cuts(replies, f"{max_tokens} tokens or {max_turns} turns", advice)
    return {"rollout/turns": fmean(reply.turns for reply in replies)}
