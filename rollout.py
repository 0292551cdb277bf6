"""Prompts to scored groups through an engine, now or ahead of time.

Batches are handed to the engine `--max_staleness` steps before they are trained on, with the
weights that are live at that moment. That is the whole of the bounded queue, and with 0 it is the
plain synchronous loop. Only the main thread talks to other ranks.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any

import grpo
import ranks
import rewards
from engine import Engine, Group, Reply, Request, Sampling
from errors import notice
from models import Base
from options import Options
from prompts import Order, Prompt, Prompts
from rewards import Rewards

_PATIENCE = 3  # bad steps in a row before a warning


@dataclass
class Batch:
    """Groups on their way. `mine` maps a place in the batch to its request and its replies' scores to come."""

    rows: list[int]
    version: int
    mine: dict[int, tuple[Request, Future[list[Future[float]]]]] = field(default_factory=dict)
    began: float = field(default_factory=perf_counter)
    seconds: float = 0.0  # until the last score


class Rollout:
    def __init__(
        self, engine: Engine, base: Base, prompts: Prompts, scorer: Rewards, opts: Options, position: Any = None
    ) -> None:
        """`position` is what `position()` gave in the run that this one continues."""
        self._engine, self._base, self._prompts, self._scorer, self._opts = engine, base, prompts, scorer, opts
        taken, self._owed = (position["taken"], deque(position["queued"])) if position else (0, deque())
        self._order = Order(prompts.indices, opts.num_episodes, opts.seed, not opts.no_shuffle, taken)
        self._queue: deque[Batch] = deque()
        self._pool = ThreadPoolExecutor(opts.reward_workers)
        self._speakers = [rank for rank, servers in enumerate(ranks.gather(engine.servers)) if servers]
        stops = () if opts.ignore_eos else base.stop_ids
        self._sampling = Sampling(opts.n_samples_per_prompt, opts.generate_max_len, opts.temperature, opts.top_p, stops)
        self._streaks = {"tied": 0, "cut": 0}

    def position(self) -> dict[str, Any]:
        """Where the data stands. Batches that were sampled ahead are sampled again after a resume."""
        queued = [*(batch.rows for batch in self._queue), *self._owed]
        return {"taken": self._order.position, "queued": queued, "ordering": self._prompts.ordering(self._opts)}

    def exhausted(self) -> bool:
        return not (self._queue or self._owed or self._order.has_more())

    def collect(self, step: int, steps: int, version: int) -> tuple[list[Group], dict[str, float]]:
        """`sample`, with each reply's advantage filled in."""
        groups, metrics = self.sample(step, steps, version)
        for group in groups:
            values = grpo.advantages([reply.reward for reply in group.replies], self._opts.advantage_estimator)
            for reply, advantage in zip(group.replies, values, strict=True):
                reply.advantage = advantage
        return groups, metrics

    def sample(self, step: int, steps: int, version: int) -> tuple[list[Group], dict[str, float]]:
        """The groups of `step` with their rewards, the same on every rank; and their metrics."""
        opts, began = self._opts, perf_counter()
        for ahead in range(step + len(self._queue), min(step + opts.max_staleness, steps) + 1):
            if rows := self._owed.popleft() if self._owed else self._order.take(opts.rollout_batch_size):
                self._queue.append(self._start_training(rows, version, ahead))
        batches = [self._queue.popleft()]
        sampled = self.finish(batches[0])
        wanted = len(sampled)
        for attempt in range(opts.dynamic_sampling_tries if opts.dynamic_sampling else 0):
            if not (rows := self._order.take(wanted - sum(not group.tied for group in sampled))):
                break
            batches.append(self._start_training(rows, version, (step, attempt)))
            sampled += self.finish(batches[-1])
        groups = sorted(sampled, key=lambda group: group.tied)[:wanted] if opts.dynamic_sampling else sampled
        metrics = self._metrics(sampled) | {"rollout/staleness": fmean(step - 1 - group.version for group in groups)}
        return groups, metrics | {"time/rollout": sum(b.seconds for b in batches), "time/wait": perf_counter() - began}

    def _start_training(self, rows: list[int], version: int, key: Any) -> Batch:
        return self.start(self._prompts, rows, self._sampling, self._scorer.weights, key, version)

    def start(
        self, prompts: Prompts, rows: list[int], sampling: Sampling, parts: dict[str, float], key: Any, version: int
    ) -> Batch:
        """Hand this rank's share of `rows` to the engine. `parts` weighs the rewards, and `key` varies the seeds."""
        batch = Batch(rows, version)
        for place, row in enumerate(rows):
            if self._speakers[place % len(self._speakers)] == ranks.rank():
                digest = hashlib.blake2b(repr((self._opts.seed, key, row)).encode(), digest_size=7).digest()
                request = Request(prompts[row], int.from_bytes(digest, "big"))
                batch.mine[place] = request, Future()
                score = partial(self._score, request.prompt, parts)
                request.replies.add_done_callback(partial(self._score_group, score, batch.mine[place][1]))
        self._engine.submit([request for request, _ in batch.mine.values()], sampling)
        return batch

    def finish(self, batch: Batch) -> list[Group]:
        """Wait for a batch, and give every rank all of it."""
        mine, ended = {}, batch.began
        for place, (request, scores) in batch.mine.items():
            mine[place] = Group(request.prompt, request.replies.result(), batch.version)
            ended = max(ended, *(score.result() for score in scores.result()))
        everyone = ranks.gather((mine, ended - batch.began))
        batch.seconds = max(seconds for _, seconds in everyone)
        found = {place: group for theirs, _ in everyone for place, group in theirs.items()}
        return [found[place] for place in range(len(batch.rows))]

    def _score_group(self, score: Callable[[Reply], float], scores: Future[Any], replies: Future[list[Reply]]) -> None:
        """Runs as soon as one group is sampled, while the engine goes on with the others."""
        scores.set_result([] if replies.exception() else [self._pool.submit(score, r) for r in replies.result()])

    def _score(self, prompt: Prompt, parts: dict[str, float], reply: Reply) -> float:
        """Fill in a reply's text and rewards, and return the time."""
        opts = self._opts
        # Special tokens stay, since some models' <think> is one.
        reply.text = self._base.tokenizer.decode([token for token in reply.ids if token not in self._base.stop_ids])
        about: dict[str, Any] = {"where": prompt.where, "prompt": prompt.text, "finished": reply.finished}
        for name in parts:
            reply.rewards[name] = self._scorer.score(name, reply.text, prompt.answer, prompt.row, **about)
        reply.reward = sum(weight * reply.rewards[name] for name, weight in parts.items())
        if opts.overlong_buffer and opts.overlong_buffer_len:
            reply.rewards["overlong"] = rewards.overlong(
                len(reply.ids), opts.generate_max_len, opts.overlong_buffer_len
            )
            reply.reward += reply.rewards["overlong"]
        return perf_counter()

    def _metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        replies = [reply for group in groups for reply in group.replies]
        metrics = {f"rollout/reward_{name}": fmean(r.rewards[name] for r in replies) for name in replies[0].rewards}
        metrics["rollout/reward"] = reward = fmean(reply.reward for reply in replies)
        metrics["rollout/response_len"] = fmean(len(reply.ids) for reply in replies)
        metrics["rollout/truncated"] = cut = fmean(not reply.finished for reply in replies)
        metrics["rollout/tied_groups"] = tied = fmean(group.tied for group in groups)
        self._warn(
            "tied",
            tied == 1,
            f"every group has been tied for {_PATIENCE} steps (mean reward {reward:.2g}), so there is nothing to learn "
            "from. The task is too hard or too easy, or the reward cannot read the replies: look at them with "
            "--save_trajectories, add a partial reward to --rewards, or raise --n_samples_per_prompt.",
        )
        self._warn(
            "cut",
            cut > 0.5 and not self._opts.ignore_eos,
            f"most replies have been cut off at {self._opts.generate_max_len} tokens for {_PATIENCE} steps, and one "
            "that is cut off before its answer earns nothing. Raise --generate_max_len, or ask for less in "
            "--system_prompt.",
        )
        return metrics

    def _warn(self, kind: str, bad: bool, message: str) -> None:
        if kind in self._streaks:
            self._streaks[kind] = self._streaks[kind] + 1 if bad else 0
            if self._streaks[kind] == _PATIENCE:
                del self._streaks[kind]
                notice(f"Warning: {message}")
