"""--agent: the user's function plays each episode in the host, and calls the policy through the endpoint.

To the engine an episode is a `records.Environment`, whose turns are the agent's calls, one after another.
"""

from __future__ import annotations

import asyncio
import base64
import io
import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from PIL import Image

from lora_grpo import event_loop
from lora_grpo.addons.agents import branches, completions, endpoint, function
from lora_grpo.addons.agents.branches import Node, Roots, Tree
from lora_grpo.addons.agents.completions import Answer, ApiError, ChatRequest
from lora_grpo.addons.agents.endpoint import Endpoint
from lora_grpo.arithmetic import ARITHMETIC
from lora_grpo.data.chat import Chat
from lora_grpo.data.dataset import Prompts
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import RunError, first_line
from lora_grpo.model.loading import Base
from lora_grpo.records import Prompt, Reply, Request, Sampling, Source, Turn, image_bytes
from lora_grpo.workers.process import Process
from lora_grpo.workers.workers import Failed, Workers, name_of

if TYPE_CHECKING:
    from options import Options

_AT_ONCE = 512  # episodes of one rank, each of which may be a thread or a process

_keys = itertools.count()


@dataclass(eq=False)
class _Call:
    """A request, with any retries of it."""

    ask: ChatRequest
    outcome: asyncio.Future[Answer | ApiError] = field(default_factory=asyncio.Future)
    listeners: int = 0  # clients that wait for it
    node: Node | None = None
    is_seen: bool = False


class Episode:
    """See `records.Environment`. It lives on the event loop's thread."""

    def __init__(self, run: Agent, request: Request, arguments: dict[str, Any], roots: Roots, sampling: Sampling):
        self._run, self._where, self._arguments = run, request.prompt.where, arguments
        self._roots, self._sampling = roots, sampling
        self.key, self.reply = next(_keys), Reply([], [], finished=False, turns=0)
        self._playing: Future[Any] | None = None
        self._has_news = asyncio.Event()
        self._is_stopped = False
        self._calls: list[_Call] = []
        self._begin()

    def _begin(self) -> None:
        self._refuse_the_rest()
        self._tree = Tree(self._roots, self._run.chat, self._run.base.stop_ids, self._sampling)
        self._calls, self._queue = [], deque[_Call]()
        self._with_engine: _Call | None = None
        self._turns, self._refusal = 0, ""
        self._overflowed = False  # at its latest call

    async def rebuild(self, process: Process) -> None:
        """See `workers.Kept`. If the host ends under an agent, that plays again from its start."""
        self._begin()

    # The agent's side

    async def _play(self) -> Any:
        run = self._run
        key = run.endpoint.admit(self._answer)
        offered = self._arguments | {"base_url": run.endpoint.url, "api_key": key}
        call = (function.play, run.thing, {name: offered[name] for name in run.parameters})
        try:
            return await run.workers.call(run.what, self._where, *call, needs=[self], is_waiting=self._is_waiting)
        finally:
            run.endpoint.revoke(key)
            run.workers.forget(self)
            self.stop()

    def stop(self) -> None:
        self._is_stopped = True
        self._refuse_the_rest()
        self._has_news.set()

    async def _answer(self, ask: ChatRequest, is_retry: bool) -> Answer:
        if self._is_stopped:
            raise endpoint.wrong_key()
        call = self._asked_before(ask, is_retry)
        if not call:
            call = _Call(ask)
            self._calls.append(call)
            self._queue.append(call)
            self._has_news.set()
        call.listeners += 1
        try:
            outcome = await asyncio.shield(call.outcome)
        finally:
            call.listeners -= 1
        if isinstance(outcome, ApiError):
            raise outcome
        if call.node and not call.is_seen:
            call.is_seen = True
            self._tree.seen.append(call.node)
        return outcome

    def _asked_before(self, ask: ChatRequest, is_retry: bool) -> _Call | None:
        """A client that has timed out gets the reply that was sampled for it. Any other that asks again, a new one."""
        same = [call for call in self._calls if call.ask == ask]
        unclaimed = [call for call in same if not (call.listeners or call.is_seen)]
        return next(reversed(unclaimed or (same if is_retry else [])), None)

    def _is_waiting(self) -> bool:
        return any(call.listeners for call in self._calls)

    def _refuse(self, call: _Call, refused: ApiError) -> None:
        self._calls.remove(call)
        call.outcome.set_result(refused)

    def _refuse_the_rest(self) -> None:
        for call in [call for call in self._calls if not call.outcome.done()]:
            self._refuse(call, endpoint.wrong_key())

    # The engine's side

    def next_turn(self) -> Future[Turn | None]:
        return event_loop.start(self._next_turn())

    async def _next_turn(self) -> Turn | None:
        if not (self._playing or self._is_stopped):  # only now, so that no client's clock runs while its batch queues
            self._playing = event_loop.start(self._play())
        call, self._with_engine = self._with_engine, None
        if call and call.node and not self._is_stopped:
            try:
                call.outcome.set_result(self._tree.read(call.node, self._turns))
            except ApiError as refused:
                self._overflowed = True
                self._refuse(call, refused)
        while not self._is_stopped:
            if not self._queue:
                self._has_news.clear()
                await self._has_news.wait()
            elif turn := self._turn_for(self._queue.popleft()):
                return turn
        await self._end()
        return None

    def _turn_for(self, call: _Call) -> Turn | None:
        limit = self._run.opts.max_turns
        try:
            if not call.listeners:
                raise ApiError("the client has hung up")
            if self._turns == limit:
                raise branches.overflow(f"an episode may call the model {limit} times (--max_turns)")
            if call.ask.images and self._run.base.fallback_reason:
                raise ApiError("this model is on the plain path, which reads no images", "messages")
            call.node, turn = self._tree.begin(call.ask)
        except Exception as error:  # chat templates and image decoders raise their own kinds
            refused = error if isinstance(error, ApiError) else ApiError(first_line(error), "messages")
            self._overflowed, self._refusal = refused.code == branches.OVERFLOW, str(refused)
            self._refuse(call, refused)
            return None
        self._with_engine, self._turns, self._overflowed = call, self._turns + 1, False
        return turn

    async def _end(self) -> None:
        if self._run.is_closed or not self._playing:
            raise RunError("sampling was stopped")
        seen = self._tree.seen
        reply = self.reply = self._tree.episode() if seen else self.reply
        reply.finished = bool(seen) and not (self._overflowed or seen[-1].met_runs_limit)
        try:
            result = await asyncio.wrap_future(self._playing)
        except Failed as failure:
            fault, result = failure.fault, None
            is_models_fault = seen and fault.has_raised and (self._overflowed or not fault.is_external)
            (reply.forfeit if is_models_fault else reply.fail)(str(failure), failure.traceback)
        if not seen:
            why = self._refusal or "it must call `base_url` with `api_key`"
            reply.fail(f"{self._run.what} got no reply from the model on {self._where}: {why}")
        elif isinstance(result, dict):
            reply.rewards |= {f"agent{part}": value for part, value in result.items()}
        elif result is not None:
            reply.text, reply.is_agents_text = result, result.strip() != (reply.messages[-1]["content"] or "").strip()
            if result != reply.messages[-1]["content"]:
                reply.messages.append({"role": "assistant", "content": result})


class Agent:
    """A run's agent, which stands where `Episodes` does. Making it checks the function; leave it with `close`."""

    schemas = ()  # an agent brings its own tools

    def __init__(self, opts: Options, base: Base) -> None:
        self.opts, self.base, self.what = opts, base, f"agent {name_of(opts.agent)}"
        self.chat = Chat(base.tokenizer, base.images, opts)
        TurnTemplate(self.chat, base.stop_ids, (), has_user_turns=True)  # which refuses one that cannot hold a chat
        self.workers = Workers(max(_AT_ONCE, opts.reward_workers), opts.reward_timeout)
        self.is_closed = False
        self._open: dict[Request, list[Episode]] = {}
        try:
            self.thing = self.workers.load(opts.agent, "--agent")
            self.parameters = self.workers.ask(f"--{self.what}", function.parameters, self.thing)
            self.endpoint = Endpoint(base.name)
        except BaseException:
            self.workers.close()
            raise

    @property
    def own_tasks(self) -> str:
        """Its name, if it takes no row and there is no --prompt_data: then it makes its tasks from a seed."""
        takes_rows = self.opts.prompt_data != ARITHMETIC or {"row", "messages"} & set(self.parameters)
        return "" if takes_rows else name_of(self.opts.agent)

    def begin(self, requests: Sequence[Request], data: Prompts, sampling: Sampling) -> None:
        for request in requests:
            arguments = {"row": request.prompt.row, "seed": request.seed % 2**31}  # a group's, as for an environment
            if "messages" in self.parameters:
                arguments["messages"] = _messages(request.prompt)
            roots = Roots(request.prompt, data, self.opts.prompt_max_len)
            worlds = [Episode(self, request, arguments, roots, sampling) for _ in range(sampling.n)]
            request.environments = self._open[request] = worlds
            request.longest_own_prompt = self.opts.prompt_max_len

    def end(self, request: Request) -> None:
        """Once a group is sampled."""
        request.environments = ()
        del self._open[request]

    def weights_for(self, weights: dict[str, float], reply: Reply) -> dict[str, float]:
        """Each episode is scored by what it returned, whatever the others of its group did."""
        if "agent" not in reply.rewards:
            return {name: weight for name, weight in weights.items() if name != "agent"}
        if self.opts.rewards:
            return weights
        return {"agent": weights.get("agent", 0.0)}  # the usual rewards are then only logged

    def close(self) -> None:
        async def stop_all() -> None:
            self.is_closed = True
            self.workers.stop()
            for episode in itertools.chain(*self._open.values()):
                episode.stop()

        try:
            event_loop.run(stop_all())
            self.endpoint.close()
        finally:
            self.workers.close()


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    return completions.as_sent(prompt.messages, [_data_url(source) for source in prompt.images])


def _data_url(source: Source) -> str:
    content = image_bytes(source)
    with Image.open(io.BytesIO(content)) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"
