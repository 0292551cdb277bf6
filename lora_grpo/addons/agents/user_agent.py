"""--agent: the user's function plays each episode in the host, and calls the policy through the endpoint.

The function is a black box, so its prompts are whatever it sends, and its history may branch. What it returns decides
how the episode is scored: a number is the reward `agent`, and text goes to the run's rewards. If it raises, the
episode either fails, and is left out, or is the policy's fault, and is trained on with the lowest reward.
"""

from __future__ import annotations

import base64
import functools
import io
import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from PIL import Image

from lora_grpo import event_loop
from lora_grpo.addons.agents import hosted, openai_api
from lora_grpo.addons.agents.endpoint import Endpoint
from lora_grpo.addons.agents.episode import Episode, report_turns
from lora_grpo.addons.agents.tree import ChatRequest, ContextOverflow, EpisodeTree
from lora_grpo.arithmetic import ARITHMETIC
from lora_grpo.data import preview
from lora_grpo.data.chat import Chat
from lora_grpo.data.dataset import Prompts
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import first_line, notice
from lora_grpo.grading.thinking import opened_thought
from lora_grpo.logs.rollout_report import RunWarnings
from lora_grpo.model.loading import Base
from lora_grpo.records import Group, Prompt, Reply, Request, Sampling, Source, image_bytes
from lora_grpo.workers.conventions import Scores
from lora_grpo.workers.process import Process
from lora_grpo.workers.user_rewards import ScoreGroup, Weights
from lora_grpo.workers.workers import Failed, Workers, name_of

if TYPE_CHECKING:
    from options import Options

_AT_ONCE = 512  # episodes of one rank, each of which may be a thread or a process
_NO_REWARD = (
    "the agent returned no reward, and the rows have no gold answers, so there is nothing to learn from. Return a "
    "number, or give --rewards."
)
_NO_REQUEST = (
    "no request reached the endpoint. It must call `base_url` with `api_key`. If it does, its client may have answered "
    "from a cache, as dspy's does without `cache=False`."
)

_keys = itertools.count()


class Roots:
    """The prompts that a group's episodes begin their branches with. Equal ones are one object, and computed once."""

    def __init__(self, row: Prompt, data: Prompts, chat: Chat, base: Base, most_tokens: int) -> None:
        self._row, self._data, self._chat, self._base, self._most_tokens = row, data, chat, base, most_tokens
        self._prompts: dict[str, Prompt] = {}

    def of(self, request: ChatRequest) -> tuple[Prompt, TurnTemplate]:
        """See `tree.RootOf`."""
        if request.images and self._base.fallback_reason:
            raise ValueError("this model is on the plain path, which reads no images")
        template = _template(self._chat, self._base.stop_ids, json.dumps(request.tools))
        key = json.dumps([request.messages, request.tools, request.images])
        if key not in self._prompts:
            if not template.may_fit(request.messages, self._most_tokens):
                raise self._too_long()
            row = replace(self._row, tools=request.tools, images=self._images(request))
            self._prompts[key] = self._data.with_messages(row, template.guarded(request.messages))
        if len(self._prompts[key].ids) > self._most_tokens:
            raise self._too_long()
        return self._prompts[key], template

    def _images(self, request: ChatRequest) -> list[Source]:
        if not self._base.images:
            return list(request.images)  # rendering refuses them
        return [self._base.images.checked_bytes(url) for url in request.images]

    def _too_long(self) -> ContextOverflow:
        return ContextOverflow(f"a new chat may have {self._most_tokens} tokens (--prompt_max_len)")


@functools.lru_cache(maxsize=64)
def _template(chat: Chat, stop_ids: tuple[int, ...], tools: str) -> TurnTemplate:
    return TurnTemplate(chat, stop_ids, json.loads(tools), has_user_turns=True)


class _Replay:
    """A `workers.Kept`. If the host ends under an agent, the agent is called again, so its episode starts over."""

    def __init__(self, episode: Episode) -> None:
        self.key, self._episode = next(_keys), episode

    async def rebuild(self, process: Process) -> None:
        self._episode.start_over()


class AgentEpisodes:
    """A run's agent: see `rollout.Episodes`. Making it checks the function, and starts the endpoint."""

    own_reward = "agent"

    def __init__(self, opts: Options, base: Base) -> None:
        self._opts, self._base, self._what = opts, base, f"agent {name_of(opts.agent)}"
        self.schemas: list[dict[str, Any]] = []  # an agent brings its own tools
        self._chat = Chat(base.tokenizer, base.images, opts)
        TurnTemplate(self._chat, base.stop_ids, (), has_user_turns=True)  # which refuses one that cannot hold a chat
        self._workers = Workers(max(_AT_ONCE, opts.reward_workers), opts.reward_timeout)
        self._episodes: dict[Request, list[Episode]] = {}  # of the groups that are not sampled yet
        self._has_told_of_branches = False
        try:
            self._handle = self._workers.load(opts.agent, "--agent")
            self._parameters = self._workers.ask(f"--{self._what}", hosted.agent_parameters, self._handle)
            self.endpoint = Endpoint(base.name, self._chat.kwargs)
        except BaseException:
            self._workers.close()
            raise
        takes_rows = opts.prompt_data != ARITHMETIC or {"row", "messages"} & set(self._parameters)
        self.own_tasks = "" if takes_rows else name_of(opts.agent)

    def begin(self, requests: Sequence[Request], data: Prompts, sampling: Sampling) -> None:
        opts = self._opts
        for request in requests:
            arguments = {"row": request.prompt.row, "seed": request.seed % 2**31}  # a group's, as for an environment
            if "messages" in self._parameters:
                arguments["messages"] = _messages(request.prompt)
            agent = functools.partial(self._play, request.prompt.where, arguments)
            roots = Roots(request.prompt, data, self._chat, self._base, opts.prompt_max_len)
            trees = [EpisodeTree(roots.of, self._chat, sampling) for _ in range(sampling.n)]
            request.environments = self._episodes[request] = [Episode(agent, tree, opts.max_turns) for tree in trees]
            request.longest_own_prompt = opts.prompt_max_len

    async def score(
        self, request: Request, replies: Sequence[Reply], weights: Weights, score_group: ScoreGroup
    ) -> list[Weights]:
        request.environments = ()
        del self._episodes[request]
        row = replace(request.prompt, text="")  # an answer does not go on from it, nor from a thought that it opens
        await score_group(row, replies, weights, ())
        return [self._weights_for(reply, weights) for reply in replies]

    def complete(self, groups: Sequence[Group]) -> None:
        pass

    def report(self, groups: Sequence[Group], rewards: Collection[str], warnings: RunWarnings) -> dict[str, float]:
        opts, replies = self._opts, [reply for group in groups for reply in group.replies]
        self._tell_of_branches(groups)
        tags = report_turns(replies, warnings, opts.generate_max_len, opts.max_turns)
        tags["rollout/branches"] = fmean(len(one.sequences(group.prompt)) for group in groups for one in group.replies)
        if len(rewards) == 1 and not opts.teacher:  # with any other signal, it need not return a reward
            tags |= warnings.of_missing_reward("agent", replies, _NO_REWARD)
        return tags

    def close(self) -> None:
        async def abort_all() -> None:
            self._workers.stop()
            for episode in itertools.chain(*self._episodes.values()):
                episode.abort()

        try:
            event_loop.run(abort_all())
            self.endpoint.close()
        finally:
            self._workers.close()

    async def _play(self, where: str, arguments: dict[str, Any], episode: Episode) -> Reply:
        """One episode, with what the user's function made of it."""
        try:
            result: str | Scores | Failed | None = await self._call(where, arguments, episode)
        except Failed as failure:
            result = failure
        reply, seen = episode.tree.reply(), episode.tree.seen
        overflowed = isinstance(episode.refusal, ContextOverflow)  # at its last call
        if seen:
            reply.text = opened_thought(seen[-1].before, reply.text) + reply.text
            reply.finished = reply.finished and not overflowed
        if isinstance(result, Failed):
            is_policys_fault = seen and result.fault.has_raised and (overflowed or not result.fault.is_external)
            (reply.forfeit if is_policys_fault else reply.fail)(str(result), result.traceback)
        elif not seen:
            why = f"the endpoint refused its request: {first_line(episode.refusal)}" if episode.refusal else _NO_REQUEST
            reply.fail(f"{self._what} got no reply from the model on {where}: {why}")
        elif isinstance(result, dict):
            reply.rewards |= {f"agent{part}": value for part, value in result.items()}
        elif result is not None:
            last_turn = reply.messages[-1]["content"]
            reply.text, reply.is_agents_text = result, result.strip() != (last_turn or "").strip()
            if result != last_turn:
                reply.messages.append({"role": "assistant", "content": result})
        return reply

    async def _call(self, where: str, arguments: dict[str, Any], episode: Episode) -> str | Scores | None:
        """The user's function, with a key that works until it returns."""
        key, replay = self.endpoint.admit(episode), _Replay(episode)
        offered = arguments | {"base_url": self.endpoint.url, "api_key": key}
        call = (hosted.play_agent, self._handle, {name: offered[name] for name in self._parameters})
        try:
            return await self._workers.call(self._what, where, *call, needs=[replay], is_waiting=episode.is_waiting)
        finally:
            self.endpoint.revoke(key)
            self._workers.forget(replay)

    def _weights_for(self, reply: Reply, weights: Weights) -> Weights:
        """Each episode is scored by what it returned, whatever the others of its group did."""
        if "agent" not in reply.rewards:
            return {name: weight for name, weight in weights.items() if name != "agent"}
        if self._opts.rewards:
            return weights
        return {"agent": weights.get("agent", 0.0)}  # the usual rewards are then only logged

    def _tell_of_branches(self, groups: Sequence[Group]) -> None:
        """Once, since an agent that rewrites its history by accident costs several times the tokens."""
        episodes = [(group.prompt.where, reply) for group in groups for reply in group.replies if reply.ids]
        if not episodes or self._has_told_of_branches:
            return
        self._has_told_of_branches = True
        calls, counts = fmean(reply.turns for _, reply in episodes), [1 + len(reply.branches) for _, reply in episodes]
        if first := episodes[0][1].prompt:
            notice(f"The agent's first call, as the model sees it:\n{preview.quoted(first.text)}")
        told = f"The agent calls the model {calls:.1f} times an episode"
        if max(counts) == 1:
            notice(f"{told}, in 1 branch: each call goes on from the one before it.")
            return
        where, reply = next(episode for episode in episodes if episode[1].branches)
        notice(
            f"{told}, in {fmean(counts):.1f} branches (at most {max(counts)}). Each branch is a sequence of its own to "
            f"sample and to train on.\n  On {where}, {reply.first_break}."
        )


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    return openai_api.as_sent(prompt.messages, [_data_url(source) for source in prompt.images])


def _data_url(source: Source) -> str:
    content = image_bytes(source)
    with Image.open(io.BytesIO(content)) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"
