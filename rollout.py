"""Prompts to scored groups through an engine, now or ahead of time.

Batches are handed to the engine `--max_staleness` steps before they are trained on, with the weights that are live at
that moment. That is the whole of the bounded queue, and with 0 it is the plain synchronous loop. Each group is scored
on the event loop as soon as it is sampled. Only the main thread talks to other ranks.

What a reply is lies behind `Episodes`. By default it is `OneTurn`; tools, environments and agents are an add-on.
"""

import asyncio
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean
from time import perf_counter
from typing import Any, Protocol

import rewards
from engine import Engine
from lora_grpo import ranks
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import RunError
from lora_grpo.imports import addon
from lora_grpo.logs.rollout_report import RolloutReport, RunWarnings
from lora_grpo.model.loading import Base
from lora_grpo.records import Group, Reply, Request, Sampling
from lora_grpo.runtime import batches
from lora_grpo.runtime.batches import PendingBatch
from lora_grpo.workers.user_rewards import ScoreGroup, Weights
from options import Options
from rewards import Rewards

_SPARE = 2  # failures that an evaluation, or a few further groups, may have however small it is


class Episodes(Protocol):
    """How a run's replies come about. The methods stand in the order in which a batch meets them."""

    schemas: list[dict[str, Any]]  # of the tools that every prompt shows
    own_tasks: str  # its name, if it makes its tasks from a seed and so needs no data
    own_reward: str  # the name of a reward that it writes into `Reply.rewards` itself, if any

    def begin(self, requests: Sequence[Request], data: Prompts, sampling: Sampling) -> None:
        """Before the engine gets the requests. For replies of several turns, set each one's `environments`."""

    async def score(
        self, request: Request, replies: Sequence[Reply], weights: Weights, score_group: ScoreGroup
    ) -> list[Weights]:
        """Once a group is sampled: give its replies their text, and call `score_group`. Gives each reply's weights."""

    def complete(self, groups: Sequence[Group]) -> None:
        """Once every rank has the whole batch, for what depends on other groups."""

    def report(self, groups: Sequence[Group], rewards: Collection[str], warnings: RunWarnings) -> dict[str, float]:
        """Its own tags and warnings for a training step. `rewards` are the names of all that the run has."""

    def close(self) -> None: ...


class OneTurn:
    """The default `Episodes`: a reply is what the policy writes after the prompt."""

    own_tasks = own_reward = ""

    def __init__(self, base: Base, reply_prefix: str, max_tokens: int) -> None:
        self._base, self._reply_prefix, self._max_tokens = base, reply_prefix, max_tokens
        self.schemas: list[dict[str, Any]] = []

    def begin(self, requests: Sequence[Request], data: Prompts, sampling: Sampling) -> None:
        pass

    async def score(
        self, request: Request, replies: Sequence[Reply], weights: Weights, score_group: ScoreGroup
    ) -> list[Weights]:
        for reply in replies:  # other special tokens stay in the text, since some models' <think> is one
            ids = [token for token in reply.ids if token not in self._base.stop_ids]
            reply.text = self._reply_prefix + self._base.tokenizer.decode(ids)
            reply.messages = [{"role": "assistant", "content": reply.text}]
        await score_group(request.prompt, replies, weights, ())
        return [weights] * len(replies)

    def complete(self, groups: Sequence[Group]) -> None:
        pass

    def report(self, groups: Sequence[Group], rewards: Collection[str], warnings: RunWarnings) -> dict[str, float]:
        replies = [reply for group in groups for reply in group.replies]
        warnings.of_cuts(replies, f"{self._max_tokens} tokens", "or ask for less in --system_prompt")
        return {}

    def close(self) -> None:
        pass


def episodes(opts: Options, base: Base) -> Episodes:
    """What plays the run's replies. Leave it with `close`."""
    if opts.agent:
        with addon("--agent"):
            from lora_grpo.addons.agents.user_agent import AgentEpisodes
        return AgentEpisodes(opts, base)
    if opts.tools or opts.environment:
        with addon("--tools" if opts.tools else "--environment"):
            from lora_grpo.addons.agents.tool_agent import ToolEpisodes
        return ToolEpisodes(opts, base)
    return OneTurn(base, opts.reply_prefix, opts.generate_max_len)


class Rollout:
    def __init__(
        self,
        engine: Engine,
        base: Base,
        prompts: Prompts,
        scorer: Rewards,
        opts: Options,
        position: Any,
        episodes: Episodes,
        weights: dict[str, float],
        steps: int,
    ) -> None:
        """`position` is what `position()` gave in the run that this one continues. It has `steps` in all."""
        self.weights = weights  # of the rewards in training
        self._steps = steps
        self._engine, self._prompts, self._scorer, self._episodes, self._opts = engine, prompts, scorer, episodes, opts
        self._order = prompts.order(opts, position)
        self._owed: deque[list[int]] = deque(position["queued"] if position else ())  # rows that were sampled ahead
        self._queue: deque[PendingBatch] = deque()
        self.latest: list[Group] = []  # those scored since it was last cleared, for the log of a run that stops
        # The ranks that have a server to talk to. Each scores the groups that it has had sampled.
        self._speakers = [rank for rank, servers in enumerate(ranks.gather(engine.servers)) if servers]
        self._sampling = Sampling(opts.n_samples_per_prompt, opts.generate_max_len, opts.temperature, opts.top_p)
        if not opts.ignore_eos:
            self._sampling = replace(self._sampling, stop_ids=base.stop_ids, stop_texts=tuple(opts.stop))
        self._full_step = min(opts.rollout_batch_size, len(prompts.indices))  # groups; an epoch may end with fewer
        learns_from_ties = bool(opts.teacher or opts.entropy_coef)
        self._warnings = RunWarnings(expects_ties=learns_from_ties, expects_cuts=opts.ignore_eos)
        called = [name for name in weights if name != episodes.own_reward]
        may_forfeit = bool(opts.agent or opts.reward_pretrain)  # see `Reply.forfeit`
        self._report = RolloutReport(self._warnings, called, prompts.sources, self._full_step, may_forfeit)

    def sample(self, step: int, steps: int, version: int, metrics: dict[str, float]) -> list[Group]:
        """The groups of `step` with their rewards, the same on every rank; none once the prompts have run out."""
        ranks.now_in(f"the sampling of step {step}")
        began = perf_counter()
        self._scorer.now_at(step - 1, steps)
        self._fill_queue(step, steps, version)
        if not self._queue:
            return []
        batch = self._queue.popleft()
        sampled = groups = self.finish(batch)
        seconds = batch.seconds
        if self._opts.dynamic_sampling:
            more, more_seconds = self._sample_in_place_of_ties(groups, step, version)
            sampled, seconds = groups + more, seconds + more_seconds
            groups = sorted(sampled, key=lambda group: group.tied)[: len(groups)]  # the untied ones first

        self._order.record(sampled)
        metrics |= self._report.of(sampled)
        metrics |= self._episodes.report(sampled, self.weights, self._warnings)
        metrics |= self.spent("judge/")
        metrics["rollout/staleness"] = fmean(step - 1 - group.version for group in groups)
        metrics |= {"time/rollout": seconds, "time/wait": perf_counter() - began}
        return groups

    def held_out(
        self, prompts: Prompts, rows: list[int], sampling: Sampling, weights: Weights, step: int
    ) -> list[Group]:
        """Scored groups for an evaluation."""
        self._scorer.now_at(step, self._steps)
        self.latest.clear()
        return self.finish(self.start(prompts, rows, sampling, weights, "eval", step))

    def spent(self, prefix: str) -> dict[str, float]:
        """All ranks' calls of a judge, and their tokens, since this was last asked."""
        counts = ranks.gather(self._scorer.spent())
        return {prefix + name: sum(theirs[name] for theirs in counts) for name in counts[0]}

    def position(self) -> dict[str, Any]:
        """Where the data stands. Batches that were sampled ahead are sampled again after a resume."""
        queued = [*(batch.rows for batch in self._queue), *self._owed]
        return {
            **self._order.state(),
            "queued": queued,
            "ordering": self._prompts.ordering(self._opts),
        }

    def take(self, count: int) -> list[int]:
        """The next rows to train on: fewer at the end of an epoch, and none after the last."""
        return self._order.take(count)

    def _fill_queue(self, step: int, steps: int, version: int) -> None:
        """Start the batches of this step and of those that may be sampled ahead, unless they are on their way."""
        last = min(step + self._opts.max_staleness, steps)
        # The short step that ends an epoch may lose as many replies as a full one, and any step may lose one.
        full = self._full_step * self._sampling.n
        for ahead in range(step + len(self._queue), last + 1):
            rows = self._owed.popleft() if self._owed else self.take(self._opts.rollout_batch_size)
            if rows:
                self._queue.append(self._start_training(rows, ahead, version, spare=max(1, full // 4)))

    def _sample_in_place_of_ties(self, groups: list[Group], step: int, version: int) -> tuple[list[Group], float]:
        """DAPO's dynamic sampling: further groups until as many are untied as the step began with; and the seconds."""
        more: list[Group] = []
        seconds = 0.0
        for attempt in range(self._opts.dynamic_sampling_tries):
            untied = sum(not group.tied for group in groups + more)
            rows = self.take(len(groups) - untied)
            if not rows:
                break
            batch = self._start_training(rows, (step, attempt), version, _SPARE)
            more += self.finish(batch)
            seconds += batch.seconds
        return more, seconds

    def _start_training(self, rows: list[int], key: Any, version: int, spare: int) -> PendingBatch:
        return self.start(self._prompts, rows, self._sampling, self.weights, key, version, spare)

    def start(
        self,
        prompts: Prompts,
        rows: list[int],
        sampling: Sampling,
        weights: Weights,
        key: Any,
        version: int,
        spare: int = _SPARE,
    ) -> PendingBatch:
        """Hand this rank's share of `rows` to the engine. `key` varies the seeds."""
        batch, seeds = PendingBatch(rows, len(rows) * sampling.n, spare), batches.seeds(self._opts.seed, key, rows)
        places = [place for place in range(len(rows)) if self._speakers[place % len(self._speakers)] == ranks.rank()]
        try:
            requests = [Request(prompts[rows[place]], seeds[place]) for place in places]
            self._episodes.begin(requests, prompts, sampling)
        except RunError as error:  # it is raised in `finish`, where the other ranks hear of it
            batch.error = error
            return batch
        for place, request in zip(places, requests, strict=True):
            batch.add(place, self._scored(request, weights, version))
        self._engine.submit(requests, sampling)
        return batch

    def finish(self, batch: PendingBatch) -> list[Group]:
        """Wait for a batch, and give every rank all of it."""
        groups = batch.wait()
        self.latest += groups
        self._report.show_tracebacks(groups)
        batch.check(groups)
        self._episodes.complete(groups)
        return groups

    async def _scored(self, request: Request, weights: Weights, version: int) -> Group:
        """One group, as soon as it is sampled, while the engine goes on with the others."""
        opts = self._opts
        replies = await asyncio.shield(asyncio.wrap_future(request.replies))  # the future is not ours to cancel
        weights_of_each = await self._episodes.score(request, replies, weights, self._scorer.score_group)
        rewards.weigh(replies, weights_of_each)
        for reply in replies:
            if opts.overlong_buffer and opts.overlong_buffer_len and reply.reward is not None:
                longest = max(sequence.length for _, sequence in reply.sequences(request.prompt))
                penalty = rewards.overlong(longest, opts.generate_max_len, opts.overlong_buffer_len)
                reply.rewards["overlong"] = penalty
                reply.reward += penalty
        return Group(request.prompt, replies, version)
