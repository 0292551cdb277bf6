"""Episodes: the policy's turns, with the answers of tools or of an environment between them.

An episode is one `Reply`, whose ids only grow. After each turn the engine calls `Episode.next_turn`,
which reads the turn, runs the user's code, and adds the tokens that stand before the next.
Episodes are coroutines, so each waits for its own tools alone.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from lora_grpo import event_loop
from lora_grpo.addons.agents import instance, tools
from lora_grpo.addons.agents.environment import Environment
from lora_grpo.addons.agents.instance import Kind
from lora_grpo.addons.agents.resets import Resets
from lora_grpo.arithmetic import ARITHMETIC
from lora_grpo.data import preview
from lora_grpo.data.chat import Chat
from lora_grpo.data.dataset import Prompts
from lora_grpo.data.tool_calls import Call, Message, ParsedMessage, Schema
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.model.loading import Base
from lora_grpo.records import Group, Prompt, Reply, Request, Sampling, Turn
from lora_grpo.workers.user_rewards import with_weight
from lora_grpo.workers.workers import Failed, Workers, name_of

if TYPE_CHECKING:
    from options import Options

# For an environment that makes its own prompts:

_SUCCESS = "environment/success"


class Episode:
    """The world's side of one reply. See `records.Environment`."""

    def __init__(self, run: Episodes, prompt: Prompt, sampling: Sampling, environment: Environment | None) -> None:
        self._run, self._prompt, self._sampling, self._environment = run, prompt, sampling, environment
        self.reply = Reply([], [], finished=False)
        self.failure: Failed | None = None
        self._turns = 0
        self._turn_start = 0  # in the reply's ids
        self._past: list[Message] = []  # with stand-ins for the policy's turns
        self._before = prompt.text  # the rendered chat that the next turn goes on from

    def next_turn(self) -> Future[Turn | None]:
        if self.reply.ids:
            return event_loop.start(self._after_answer())
        first: Future[Turn | None] = Future()
        first.set_result(self._turn())
        return first

    def _turn(self) -> Turn:
        room = self._sampling.max_tokens - len(self.reply.ids)
        return Turn(self._prompt, self.reply, room, self._sampling.stop_texts)

    async def _after_answer(self) -> Turn | None:
        if len(self.reply.ids) == self._turn_start:  # the engine could not go on
            self.reply.cut_off()
            return None
        ids = await self._answer(self.reply)
        self.reply.append_observation(ids)
        return self._turn() if ids else None

    async def _answer(self, reply: Reply) -> list[int]:
        await self._run.resets.wait_for_generators()
        turn, open_text = self._read_turn(reply)
        try:
            if self.failure:  # its reset; the group is sampled as a whole all the same
                raise self.failure
            answers = await self._act(turn, reply)
            ids = self._tokens(answers, open_text, reply) if answers else []
            if self._environment and self._run.has_reward:
                if not (ids or self._run.has_steps):
                    reply.turn_rewards[-1] = await self._environment.get_reward()
                reply.rewards["environment"] = sum(reply.turn_rewards)
            return ids
        except Failed as failure:
            reply.fail(str(failure), failure.traceback)
            reply.rewards.clear()
            return []

    def _read_turn(self, reply: Reply) -> tuple[ParsedMessage, str | None]:
        """Note the newest turn in the reply. Also gives its text, unless a stop token closed it."""
        ids, decode = reply.ids[self._turn_start :], self._run.chat.tokenizer.decode
        has_stop_token = ids[-1] in self._sampling.stop_ids
        text = decode(ids[:-1] if has_stop_token else ids)
        self._turns += 1
        reply.turns, reply.text = self._turns, self._run.chat.reply_prefix + text
        turn = ParsedMessage(reply.text)
        if reply.finished:
            turn = self._run.template.read(text, decode(ids[-1:]) if has_stop_token else "", self._before)
        reply.messages.append(turn.message)
        reply.turn_rewards.append(0.0)
        return turn, None if has_stop_token else text

    async def _act(self, turn: ParsedMessage, reply: Reply) -> list[Message]:
        """What the world says to a turn. With nothing, the episode is over."""
        is_last = self._turns == self._run.opts.max_turns or not reply.finished
        if turn.calls and is_last:
            reply.finished = False
            return []
        if turn.calls:
            return await self._call_tools(turn, reply)
        if not (self._environment and self._run.has_steps):
            return []
        step = await self._environment.step(reply.text)  # a turn that was cut off too, or it would escape a penalty
        reply.turn_rewards[-1] = step.reward
        kept = {_SUCCESS: reply.rewards[_SUCCESS]} if _SUCCESS in reply.rewards else {}  # some games say it only once
        reply.rewards = kept | {f"environment/{name}": value for name, value in step.numbers.items()}
        if step.observation is None:
            return []
        if is_last:
            reply.finished = False
            return []
        return [{"role": "user", "content": step.observation}]

    async def _call_tools(self, turn: ParsedMessage, reply: Reply) -> list[Message]:
        """One after another, since a call may depend on what the one before it did."""
        answers: list[Message] = []
        for call in turn.calls:
            result = await self._result(call)
            reply.tool_errors += result.is_error
            if fault := result.fault:
                message = fault.message(f"tool {call.name}", self._prompt.where)
                reply.tracebacks.setdefault(f"{call.name} {fault.kind}", f"{message}\n{fault.traceback}".strip())
            if result.as_list is not None:
                reply.tool_lists[len(reply.messages) + len(answers)] = result.as_list
            answers.append({"role": "tool", "name": call.name, "content": result.text})
        return answers

    async def _result(self, call: Call) -> tools.Result:
        run = self._run
        names = [schema["function"]["name"] for schema in run.schemas]
        if call.error or call.name not in names:
            return tools.error(call.error or f"there is no tool {call.name}; the tools are {', '.join(names)}")
        try:
            if self._environment and call.name not in run.tools:
                return await self._environment.call_tool(call.name, call.arguments)
            what = f"tool {call.name}"
            return await run.workers.call(what, self._prompt.where, tools.call, run.tools[call.name], call.arguments)
        except Failed as failure:
            if failure.fault.kind not in ("timeout", "crash"):
                raise
            return tools.error("the call took too long, or crashed", failure.fault)

    def _tokens(self, answers: list[Message], open_text: str | None, reply: Reply) -> list[int]:
        """The answers as the template writes them. If they leave no room for a turn, the episode is cut off."""
        template, room = self._run.template, self._sampling.max_tokens - len(reply.ids)
        ids: list[int] = []
        if template.may_fit(answers, room):
            self._before = template.render(self._prompt, self._past, answers)
            ids = template.between(self._before, answers[0]["role"], open_text, self._sampling.stop_texts)
        if not 0 < len(ids) < room:
            reply.finished, reply.overflowed = False, True
            reply.tool_lists = {place: one for place, one in reply.tool_lists.items() if place < len(reply.messages)}
            return []
        reply.messages += answers
        self._past += template.exchange(answers)
        self._turn_start = len(reply.ids) + len(ids)
        return ids


class Episodes:
    """A run's tools and environment. Making it checks them and the chat template; leave it with `close`."""

    def __init__(self, opts: Options, base: Base) -> None:
        self.opts, self._base = opts, base
        self.workers = Workers(opts.reward_workers, opts.reward_timeout)
        self._closers = Workers(opts.reward_workers, opts.reward_timeout)  # which never queue behind a tool that hangs
        self.resets = Resets()
        self._open: dict[Request, list[Environment]] = {}
        self._has_shown_prompt = False
        self._kind: Kind | None = None
        self.tools: dict[str, int] = {}  # what the host knows each by
        self.schemas: list[Schema] = []
        try:
            self._load()
            self.has_steps = bool(self._kind and self._kind.steps)
            self.has_reward = bool(self._kind and self._kind.has_reward)
            self.chat = Chat(base.tokenizer, base.images, opts)
            self.template = TurnTemplate(self.chat, base.stop_ids, self.schemas, self.has_steps)
        except BaseException:
            self.close()
            raise

    def _load(self) -> None:
        for code in self.opts.tools:
            flag, thing = f"--tools {name_of(code)}", self.workers.load(code, "--tools")
            self.schemas.append(_schema(self.workers.ask(flag, tools.outline, thing), flag))
            self.tools[self.schemas[-1]["function"]["name"]] = thing
        if code := self.opts.environment:
            flag, thing = f"--environment {name_of(code)}", self.workers.load(code, "--environment")
            self._kind = kind = self.workers.ask(flag, instance.describe, thing, name_of(code))
            self.schemas += [_schema(outline, flag) for outline in kind.tools.values()]
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise RunError(f"--tools: there are two tools named {twice[0]}")

    def reward_specs(self, given: Sequence[Any]) -> tuple[Any, ...]:
        """--rewards, with the environment's own reward if it has one."""
        is_named = any(with_weight(spec)[0] == "environment" for spec in given)
        if is_named and not self.has_reward:
            raise RunError("--rewards environment needs an --environment with a method step or get_reward")
        return (*given, "environment") if self.has_reward and not is_named else tuple(given)

    @property
    def own_tasks(self) -> str:
        """The name of an environment that has no --prompt_data, and so makes its tasks from a seed."""
        return name_of(self.opts.environment) if self._kind and self.opts.prompt_data == ARITHMETIC else ""

    def begin(self, requests: Sequence[Request], data: Prompts, sampling: Sampling) -> None:
        """Give each request a world for each reply, and add an environment's first observation to its prompt."""
        n = sampling.n
        starts = self._start_environments(self._kind, requests, n) if self._kind else []
        for number, request in enumerate(requests):
            own = starts[number * n : (number + 1) * n]
            if own:
                request.prompt = self._first_prompt(request.prompt, {one for one in own if isinstance(one, str)}, data)
            worlds = [Episode(self, request.prompt, sampling, one) for one in self._open.get(request, [None] * n)]
            for world, start in zip(worlds, own, strict=False):
                world.failure = start if isinstance(start, Failed) else None
            request.environments = worlds

    def environments(self, request: Request) -> list[Environment]:
        """One for each reply, for a reward that asks for them."""
        return self._open.get(request, [])

    async def end(self, request: Request, replies: Sequence[Reply] = ()) -> None:
        """Close a request's environments. One that fails costs its reply, and keeps no other open."""
        closings = [environment.close(self._closers) for environment in self._open.pop(request, [])]
        for reply, error in zip(replies, await asyncio.gather(*closings, return_exceptions=True), strict=False):
            if isinstance(error, Failed):
                reply.fail(str(error), error.traceback)
            elif error:
                raise error

    @staticmethod
    def count_unsuccessful(groups: Sequence[Group]) -> None:
        """An environment may report `success` only when a game ends, or is won. The other episodes count as 0."""
        replies = [reply for group in groups for reply in group.replies if not reply.failure]
        if any(_SUCCESS in reply.rewards for reply in replies):
            for reply in replies:
                reply.rewards.setdefault(_SUCCESS, 0.0)

    def close(self) -> None:
        """Close what an error, or sampling ahead, has left open."""

        async def end_all() -> None:
            self.workers.stop()
            await asyncio.gather(*map(self.end, list(self._open)))

        try:
            event_loop.run(end_all())
        finally:
            self._closers.close()
            self.workers.close()

    def _start_environments(self, kind: Kind, requests: Sequence[Request], n: int) -> list[str | Failed]:
        for request in requests:
            prompt, seed = request.prompt, request.seed % 2**31  # which every kind of generator takes
            self._open[request] = [Environment(kind, self.workers, prompt.where, prompt.row, seed) for _ in range(n)]
        return event_loop.run(self.resets.start_all([one for request in requests for one in self._open[request]]))

    def _first_prompt(self, prompt: Prompt, observations: set[str], data: Prompts) -> Prompt:
        about = f"--environment {name_of(self.opts.environment)}, on {prompt.where}"
        if len(observations) > 1:
            raise RunError(
                f"{about}: the episodes of a group began with different observations, but they must share a prompt. "
                "Give reset a parameter `seed`, and draw the task from random.Random(seed)."
            )
        *earlier, last = prompt.messages
        if not observations:  # every reset failed, so nothing of this group is trained on
            return data.with_messages(prompt, [*earlier, last | {"content": last["content"] or "?"}])
        content = last["content"] + observations.pop()
        if not content.strip():
            raise RunError(f"{about}: the prompt is empty. Return it from reset, or give --prompt_data.")
        prompt = data.with_messages(prompt, [*earlier, last | {"content": content}])
        if len(prompt.ids) > self.opts.prompt_max_len:
            raise RunError(
                f"{about}: with the first observation the prompt has {len(prompt.ids)} tokens, and "
                f"{self.opts.prompt_max_len} fit. Raise --prompt_max_len, or shorten it."
            )
        if not self._has_shown_prompt:
            self._has_shown_prompt = True
            notice(f"The first prompt with its observation, as the model sees it:\n{preview.quoted(prompt.text)}")
        return prompt


def _schema(outline: bytes, flag: str) -> Schema:
    try:
        return tools.schema(outline)
    except Exception as error:  # transformers raises kinds of its own
        raise RunError(
            f"{flag}: {first_line(error).rstrip('.!')}. A tool needs a type hint for each argument, and a docstring "
            "that describes each under `Args:`."
        ) from error
