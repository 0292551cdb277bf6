"""--tools and --environment: an agent of our own, which answers each turn with tool results or an observation.

`ToolAgent._converse` is the loop that a user would write around a chat API. It calls the episode directly, with no
HTTP, and only ever appends to its chat. So an episode is one path of the tree: a `Reply` whose ids only grow.
`ToolEpisodes` is what a run has once: the tools, their schemas, and the environments that are open.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import wait
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

from lora_grpo import event_loop
from lora_grpo.addons.agents import hosted
from lora_grpo.addons.agents.environment import HostedEnvironment, Resets
from lora_grpo.addons.agents.episode import Episode, report_turns
from lora_grpo.addons.agents.hosted import EnvironmentSpec, ToolResult
from lora_grpo.addons.agents.tree import Answer, ChatRequest, ContextOverflow, EpisodeTree
from lora_grpo.arithmetic import ARITHMETIC
from lora_grpo.data import preview
from lora_grpo.data.chat import Chat
from lora_grpo.data.dataset import Prompts
from lora_grpo.data.tool_calls import Call, Schema
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.logs.rollout_report import PATIENCE, RunWarnings
from lora_grpo.model.loading import Base
from lora_grpo.records import Group, Message, Prompt, Reply, Request, Sampling
from lora_grpo.workers.user_rewards import ScoreGroup, Weights
from lora_grpo.workers.workers import Failed, Workers, name_of

if TYPE_CHECKING:
    from options import Options

_SUCCESS = "environment/success"
_AFTER_A_FAULT = "The model is told, and rollout/tool_errors counts such calls."


class ToolAgent:
    """Plays one episode."""

    def __init__(
        self, run: ToolEpisodes, where: str, environment: HostedEnvironment | None, failed_reset: Failed | None
    ) -> None:
        self._run, self._where, self._environment, self._failed_reset = run, where, environment, failed_reset
        self._reply = Reply([], [], finished=True)  # all of the result but its tokens, which the tree has

    async def play(self, episode: Episode) -> Reply:
        reply = self._reply
        try:
            await self._converse(episode)
            if self._environment and self._run.own_reward:
                if not self._run.has_steps:
                    reply.turn_rewards[-1] = await self._environment.get_reward()
                reply.rewards["environment"] = sum(reply.turn_rewards)
        except Failed as failure:
            reply.fail(str(failure), failure.traceback)
            reply.rewards.clear()
        path = episode.tree.reply()
        return replace(reply, ids=path.ids, logprobs=path.logprobs, mask=path.mask)

    async def _converse(self, episode: Episode) -> None:
        """Our chat begins after the prompt, which is the root of the tree."""
        reply = self._reply
        observations: list[Message] = []
        while True:
            try:
                answer = await episode.ask(ChatRequest([*reply.messages, *observations], is_verbatim=True))
            except ContextOverflow as overflow:  # the policy never saw these observations, so they are dropped
                reply.finished, reply.overflowed = False, not overflow.is_engines
                reply.tool_lists = {at: one for at, one in reply.tool_lists.items() if at < len(reply.messages)}
                return
            reply.messages += [*observations, answer.parsed.message]
            reply.text, reply.turns, reply.finished = answer.text, answer.number, not answer.is_cut_off
            reply.turn_rewards.append(0.0)
            await self._run.resets.wait_for_generators()
            if self._failed_reset:  # only now, since a group is sampled as a whole all the same
                raise self._failed_reset
            observations = await self._act(answer)
            if not observations:
                return

    async def _act(self, answer: Answer) -> list[Message]:
        """What the tools or the environment say to a turn. With nothing, the episode is over."""
        reply, calls = self._reply, answer.parsed.calls
        is_last = answer.number == self._run.max_turns or answer.is_cut_off
        if calls and is_last:
            reply.finished = False
            return []
        if calls:
            return await self._call_tools(calls)
        if not (self._environment and self._run.has_steps):
            return []
        step = await self._environment.step(answer.text)  # a turn that was cut off too, or it would escape a penalty
        reply.turn_rewards[-1] = step.reward
        kept = {_SUCCESS: reply.rewards[_SUCCESS]} if _SUCCESS in reply.rewards else {}  # some games say it only once
        reply.rewards = kept | {f"environment/{name}": value for name, value in step.numbers.items()}
        if step.observation is None:
            return []
        if is_last:
            reply.finished = False
            return []
        return [{"role": "user", "content": step.observation}]

    async def _call_tools(self, calls: list[Call]) -> list[Message]:
        """One after another, since a call may depend on what the one before it did."""
        reply = self._reply
        results: list[Message] = []
        for call in calls:
            result = await self._result(call)
            reply.tool_errors += result.is_error
            if fault := result.fault:
                text = f"{fault.message(f'tool {call.name}', self._where)}\n{fault.traceback}".strip()
                reply.tracebacks.setdefault(f"{call.name} {fault.kind}", f"{text}\n{_AFTER_A_FAULT}")
            if result.as_list is not None:
                reply.tool_lists[len(reply.messages) + len(results)] = result.as_list
            results.append({"role": "tool", "name": call.name, "content": result.text})
        return results

    async def _result(self, call: Call) -> ToolResult:
        run = self._run
        names = [schema["function"]["name"] for schema in run.schemas]
        if call.error or call.name not in names:
            return hosted.tool_error(call.error or f"there is no tool {call.name}; the tools are {', '.join(names)}")
        try:
            if self._environment and call.name not in run.tools:
                return await self._environment.call_tool(call.name, call.arguments)
            what, handle = f"tool {call.name}", run.tools[call.name]
            return await run.workers.call(what, self._where, hosted.call_tool, handle, call.arguments)
        except Failed as failure:
            if failure.fault.kind not in ("timeout", "crash"):
                raise
            return hosted.tool_error("the call took too long, or crashed", failure.fault)


class ToolEpisodes:
    """A run's tools and environment: see `rollout.Episodes`. Making it checks them and the chat template."""

    def __init__(self, opts: Options, base: Base) -> None:
        self._opts, self.max_turns = opts, opts.max_turns
        self.workers = Workers(opts.reward_workers, opts.reward_timeout)
        self._closers = Workers(opts.reward_workers, opts.reward_timeout)  # which never queue behind a tool that hangs
        self.resets = Resets()
        self._episodes: dict[Request, list[Episode]] = {}  # of the groups that are not scored yet
        self._environments: dict[Request, list[HostedEnvironment]] = {}  # one for each of those episodes, or none
        self._has_shown_prompt = False
        self._spec: EnvironmentSpec | None = None
        self.tools: dict[str, int] = {}  # their handles in the host
        self.schemas: list[Schema] = []
        try:
            self._load()
            self.has_steps = bool(self._spec and self._spec.steps)
            self._chat = Chat(base.tokenizer, base.images, opts)
            self._template = TurnTemplate(self._chat, base.stop_ids, self.schemas, self.has_steps)
        except BaseException:
            self.close()
            raise
        self.own_reward = "environment" if self._spec and self._spec.has_reward else ""
        self.own_tasks = self._spec.name if self._spec and opts.prompt_data == ARITHMETIC else ""

    def _load(self) -> None:
        for code in self._opts.tools:
            flag, handle = f"--tools {name_of(code)}", self.workers.load(code, "--tools")
            self.schemas.append(_schema(self.workers.ask(flag, hosted.outline, handle), flag))
            self.tools[self.schemas[-1]["function"]["name"]] = handle
        if code := self._opts.environment:
            flag, handle = f"--environment {name_of(code)}", self.workers.load(code, "--environment")
            self._spec = spec = self.workers.ask(flag, hosted.describe_environment, handle, name_of(code))
            self.schemas += [_schema(outline, flag) for outline in spec.tools.values()]
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise RunError(f"--tools: there are two tools named {twice[0]}")

    def begin(self, requests: Sequence[Request], data: Prompts, sampling: Sampling) -> None:
        """Reset the environments, add their first observation to each prompt, and have every agent ask once."""
        n = sampling.n
        starts = self._reset(self._spec, requests, n) if self._spec else []
        for number, request in enumerate(requests):
            own = starts[number * n : (number + 1) * n]
            if own:
                request.prompt = self._first_prompt(request.prompt, {one for one in own if isinstance(one, str)}, data)
            episodes = [self._episode(request, sampling, place, own[place] if own else "") for place in range(n)]
            request.environments = self._episodes[request] = episodes
        wait([episode.start_early() for request in requests for episode in self._episodes[request]])

    async def score(
        self, request: Request, replies: Sequence[Reply], weights: Weights, score_group: ScoreGroup
    ) -> list[Weights]:
        await score_group(request.prompt, replies, weights, self._environments.get(request, []))
        await self._end(request, replies)  # only now, since a reward may read an environment
        return [weights] * len(replies)

    def complete(self, groups: Sequence[Group]) -> None:
        """An environment may report `success` only when a game ends, or is won. The other episodes count as 0."""
        replies = [reply for group in groups for reply in group.replies if not reply.failure]
        if any(_SUCCESS in reply.rewards for reply in replies):
            for reply in replies:
                reply.rewards.setdefault(_SUCCESS, 0.0)

    def report(self, groups: Sequence[Group], rewards: Collection[str], warnings: RunWarnings) -> dict[str, float]:
        replies, max_tokens = [reply for group in groups for reply in group.replies], self._opts.generate_max_len
        tags = report_turns(replies, warnings, max_tokens, self.max_turns)
        answered = sum(len(reply.messages) > 1 for reply in replies if not reply.overflowed)
        overflowed = sum(reply.overflowed for reply in replies)
        warnings.note(
            "overflow",
            overflowed > answered,
            f"in {overflowed} of {len(replies)} episodes, a tool's result or an observation did not fit in what was "
            f"left of {max_tokens} tokens, so they were cut off there. Shorten the results, or raise "
            "--generate_max_len.",
            patience=1,
        )
        messages = (message for reply in replies for message in reply.messages)
        has_called = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        warnings.note(
            "tools",
            bool(self.schemas) and not has_called,
            f"no episode has called a tool for {PATIENCE} steps, so the model cannot learn to. Look at its replies "
            "with --save_trajectories. A small model needs a worked call or two in its prompt.",
        )
        return tags | {"rollout/tool_errors": fmean(reply.tool_errors for reply in replies)}

    def close(self) -> None:
        """End what an error, or sampling ahead, has left open."""

        async def end_all() -> None:
            self.workers.stop()
            await asyncio.gather(*map(self._end, {*self._episodes, *self._environments}))

        try:
            event_loop.run(end_all())
        finally:
            self._closers.close()
            self.workers.close()

    def _episode(self, request: Request, sampling: Sampling, place: int, start: str | Failed) -> Episode:
        prompt, environment = request.prompt, self._environments[request][place] if self._spec else None
        agent = ToolAgent(self, prompt.where, environment, start if isinstance(start, Failed) else None)
        tree = EpisodeTree(lambda _: (prompt, self._template), self._chat, sampling)
        return Episode(agent.play, tree, self.max_turns)

    def _reset(self, spec: EnvironmentSpec, requests: Sequence[Request], n: int) -> list[str | Failed]:
        """Make `n` environments for each request. Gives the first observation of each, or why it has none."""
        environments = []
        for request in requests:
            prompt, seed = request.prompt, request.seed % 2**31  # which every kind of generator takes
            group = [HostedEnvironment(spec, self.workers, prompt.where, prompt.row, seed) for _ in range(n)]
            self._environments[request] = group
            environments += group
        return event_loop.run(self.resets.start_all(environments))

    async def _end(self, request: Request, replies: Sequence[Reply] = ()) -> None:
        """Close a request's environments. One that fails costs its reply, and keeps no other open."""
        for episode in self._episodes.pop(request, []):
            episode.abort()  # if it is still playing
        closings = [environment.close(self._closers) for environment in self._environments.pop(request, [])]
        for reply, error in zip(replies, await asyncio.gather(*closings, return_exceptions=True), strict=False):
            if isinstance(error, Failed):
                reply.fail(str(error), error.traceback)
            elif error:
                raise error

    def _first_prompt(self, prompt: Prompt, observations: set[str], data: Prompts) -> Prompt:
        """The row's prompt, with the one observation that all of its group began with."""
        about = f"--environment {name_of(self._opts.environment)}, on {prompt.where}"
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
        if len(prompt.ids) > self._opts.prompt_max_len:
            raise RunError(
                f"{about}: with the first observation the prompt has {len(prompt.ids)} tokens, and "
                f"{self._opts.prompt_max_len} fit. Raise --prompt_max_len, or shorten it."
            )
        if not self._has_shown_prompt:
            self._has_shown_prompt = True
            notice(f"The first prompt with its observation, as the model sees it:\n{preview.quoted(prompt.text)}")
        return prompt


def _schema(outline: bytes, flag: str) -> Schema:
    try:
        return hosted.schema(outline)
    except Exception as error:  # transformers raises kinds of its own
        raise RunError(
            f"{flag}: {first_line(error).rstrip('.!')}. A tool needs a type hint for each argument, and a docstring "
            "that describes each under `Args:`."
        ) from error
