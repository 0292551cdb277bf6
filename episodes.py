"""Episodes: the policy's turns, with the answers of tools or of an environment between them.

An episode is one `Reply`, whose ids only grow. After each turn the engine calls `Episode.answer`,
which reads the turn, runs the user's code, and gives back the tokens that stand before the next.
Episodes are coroutines on one thread, so each waits for its own tools alone.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import prompts
from _lora_grpo.agents import tools
from _lora_grpo.agents.calls import Message, Schema, Turn
from _lora_grpo.agents.environment import Environment, Kind
from _lora_grpo.agents.loop import Loop
from _lora_grpo.agents.resets import Resets
from _lora_grpo.agents.template import Template
from _lora_grpo.agents.tools import Tool
from _lora_grpo.data.chat import Chat
from _lora_grpo.scoring import usercode
from _lora_grpo.scoring.usercode import Workers
from engine import Reply, Request, Sampling
from errors import RunError
from models import Base
from options import ARITHMETIC, Options
from prompts import Prompt, Prompts

# For an environment that makes its own prompts:
_STEPS_A_PASS = 100
_HELD_OUT_SEEDS = 64

_LONGEST_TOKEN = 1024  # characters. A result that cannot fit even so is not worth tokenising.


class Episode:
    """The world's side of one reply. See `engine.World`."""

    def __init__(self, run: "Episodes", prompt: Prompt, sampling: Sampling, environment: Environment | None) -> None:
        self._run, self._prompt, self._sampling, self._environment = run, prompt, sampling, environment
        self._turns = 0
        self._turn_start = 0  # in the reply's ids
        self._past: list[Message] = []  # with stand-ins for the policy's turns
        self._before = prompt.text  # the rendered chat that the next turn goes on from

    def answer(self, reply: Reply) -> Future[list[int]]:
        return self._run.loop.schedule(self._answer(reply))

    async def _answer(self, reply: Reply) -> list[int]:
        await self._run.resets.wait_for_generators()
        turn, open_text = self._read_turn(reply)
        answers = await self._act(turn, reply) if reply.finished else []
        ids = self._tokens(answers, open_text, reply) if answers else []
        if self._environment and self._run.has_reward:
            reply.rewards["environment"] = await self._environment.reward(is_over=not ids)
        return ids

    def _read_turn(self, reply: Reply) -> tuple[Turn, str | None]:
        """Note the newest turn in the reply. Also gives its text, unless a stop token closed it."""
        ids, decode = reply.ids[self._turn_start :], self._run.chat.tokenizer.decode
        has_stop_token = ids[-1] in self._sampling.stop_ids
        text = decode(ids[:-1] if has_stop_token else ids)
        self._turns += 1
        reply.turns, reply.text = self._turns, self._run.chat.reply_prefix + text
        turn = Turn(reply.text)
        if reply.finished:
            turn = self._run.template.read(text, decode(ids[-1:]) if has_stop_token else "", self._before)
        reply.messages.append(turn.message)
        return turn, None if has_stop_token else text

    async def _act(self, turn: Turn, reply: Reply) -> list[Message]:
        """What the world says to a finished turn. With nothing, the episode is over."""
        is_last = self._turns == self._run.opts.max_turns
        if turn.calls and is_last:
            reply.finished = False
            return []
        if turn.calls:
            return await self._call_tools(turn, reply)
        if not (self._environment and self._run.has_steps):
            return []
        observation = await self._environment.step(reply.text)
        if observation is None:
            return []
        if is_last:
            reply.finished = False
            return []
        return [{"role": "user", "content": observation}]

    async def _call_tools(self, turn: Turn, reply: Reply) -> list[Message]:
        """One after another, since a call may depend on what the one before it did."""
        known = self._run.tools | (self._environment.tools if self._environment else {})
        results = []
        for call in turn.calls:
            content, failed = await tools.run(call, known, self._run.workers, self._prompt.where)
            reply.tool_errors += failed
            results.append({"role": "tool", "name": call.name, "content": content})
        return results

    def _tokens(self, answers: list[Message], open_text: str | None, reply: Reply) -> list[int]:
        """The answers as the template writes them. If they leave no room for a turn, the episode is cut off."""
        template, room = self._run.template, self._sampling.max_tokens - len(reply.ids)
        ids: list[int] = []
        if sum(len(answer["content"]) for answer in answers) < room * _LONGEST_TOKEN:
            self._before = template.render(self._prompt, self._past, answers)
            ids = template.between(self._before, answers[0]["role"], open_text, self._sampling.stop_texts)
        if not 0 < len(ids) < room:
            reply.finished = False
            return []
        reply.messages += answers
        self._past += template.exchange(answers)
        self._turn_start = len(reply.ids) + len(ids)
        return ids


class Episodes:
    """A run's tools and environment. Making it checks them and the chat template; leave it with `close`."""

    def __init__(self, opts: Options, base: Base) -> None:
        self.opts, self._base = opts, base
        self._kind = Kind(opts.environment) if opts.environment else None
        self.has_steps = bool(self._kind and self._kind.steps)
        self.has_reward = bool(self._kind and self._kind.has_reward)
        self.tools: dict[str, Tool] = {}
        self.schemas: list[Schema] = []
        for spec in opts.tools:
            function = usercode.load(spec, "--tools")
            self.schemas.append(tools.schema(function, f"--tools {spec}"))
            self.tools[self.schemas[-1]["function"]["name"]] = function
        if self._kind:
            flag = f"--environment {opts.environment}"
            self.schemas += [tools.schema(method, flag) for method in self._kind.tools.values()]
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise RunError(f"--tools: there are two tools named {twice[0]}")
        self.chat = Chat(base.tokenizer, base.images, opts)
        self.template = Template(self.chat, base.stop_ids, self.schemas, self.has_steps)
        self.workers = Workers(opts.reward_workers, opts.reward_timeout)
        self._closers = Workers(opts.reward_workers, opts.reward_timeout)  # which never queue behind a tool that hangs
        self.resets = Resets()
        self._open: dict[Request, list[Environment]] = {}
        self.loop = Loop()

    def reward_specs(self, given: Sequence[str]) -> tuple[str, ...]:
        """--rewards, with the environment's own reward if it has one."""
        is_named = any(spec.partition("=")[0] == "environment" for spec in given)
        if is_named and not self.has_reward:
            raise RunError("--rewards environment needs an --environment with a method step or get_reward")
        return (*given, "environment") if self.has_reward and not is_named else tuple(given)

    def load_prompts(self) -> tuple[Prompts, list[Prompts]]:
        """As `prompts.load`, with the tools shown. An environment without --prompt_data gets empty rows."""
        opts, shown = self.opts, (self._base.tokenizer, self._base.images, self.schemas)
        if not self._kind or opts.prompt_data != ARITHMETIC:
            return prompts.load(opts, *shown)
        name, rows = self._kind.name, _STEPS_A_PASS * opts.rollout_batch_size
        train, _ = prompts.blank(opts, *shown, name=name, rows=rows, held_out=0)
        if not opts.eval_steps and opts.mode == "train":
            return train, []
        if opts.eval_data:
            raise RunError("--eval_data needs --prompt_data. Without both, an environment is evaluated on other seeds.")
        seeds = opts.max_eval_samples or _HELD_OUT_SEEDS  # evaluation has seeds of its own, whatever the rows' numbers
        _, held_out = prompts.blank(opts, *shown, name=name, rows=1, held_out=seeds)
        return train, held_out

    def begin(self, requests: Sequence[Request], data: Prompts, sampling: Sampling) -> None:
        """Give each request a world for each reply, and add an environment's first observation to its prompt."""
        if self._kind:
            self._start_environments(self._kind, requests, data, sampling.n)
        for request in requests:
            environments = self._open.get(request, [None] * sampling.n)
            request.worlds = [Episode(self, request.prompt, sampling, environment) for environment in environments]

    def environments(self, request: Request) -> list[Any]:
        """The user's instances, one for each reply, for a reward that asks for them."""
        return [environment.instance for environment in self._open.get(request, [])]

    def end(self, requests: Sequence[Request]) -> None:
        """Close the environments of these requests."""
        environments = [environment for request in requests for environment in self._open.pop(request, [])]
        closings = [self.loop.schedule(environment.close(self._closers)) for environment in environments]
        for error in [closing.exception() for closing in closings]:  # one that fails must not keep others open
            if error:
                raise error

    def close(self) -> None:
        """Close what an error, or sampling ahead, has left open."""
        with suppress(RunError):
            self.end(list(self._open))
        self.loop.stop()
        self.workers.close()
        self._closers.close()

    def _start_environments(self, kind: Kind, requests: Sequence[Request], data: Prompts, n: int) -> None:
        starts = []
        for request in requests:
            self._open[request] = [Environment(kind, self.workers, request.prompt.where) for _ in range(n)]
            seed = request.seed % 2**31  # which every kind of generator takes
            starts += [(environment, request.prompt.row, seed) for environment in self._open[request]]
        observations = self.loop.schedule(self.resets.start_all(starts)).result()
        for number, request in enumerate(requests):
            request.prompt = self._first_prompt(request.prompt, observations[number * n : (number + 1) * n], data)

    def _first_prompt(self, prompt: Prompt, observations: list[str], data: Prompts) -> Prompt:
        about = f"--environment {self.opts.environment}, on {prompt.where}"
        if len(set(observations)) > 1:
            raise RunError(
                f"{about}: the episodes of a group began with different observations, but they must share a prompt. "
                "Give reset a parameter `seed`, and draw the task from random.Random(seed)."
            )
        *earlier, last = prompt.messages
        content = last["content"] + observations[0]
        if not content.strip():
            raise RunError(f"{about}: the prompt is empty. Return it from reset, or give --prompt_data.")
        prompt = data.with_messages(prompt, [*earlier, last | {"content": content}])
        if len(prompt.ids) > self.opts.prompt_max_len:
            raise RunError(
                f"{about}: with the first observation the prompt has {len(prompt.ids)} tokens, and "
                f"{self.opts.prompt_max_len} fit. Raise --prompt_max_len, or shorten it."
            )
        return prompt
