"""Prompts to scored groups through an engine, now or ahead of time.

Batches are handed to the engine `--max_staleness` steps before they are trained on, with the
weights that are live at that moment. That is the whole of the bounded queue, and with 0 it is the
plain synchronous loop. Only the main thread talks to other ranks.
"""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, Any

import grpo
import ranks
import rewards
from _lora_grpo.run.rollout_report import Report
from engine import Engine, Group, Reply, Request, Sampling
from errors import RunError
from models import Base
from options import Options
from prompts import Prompts
from rewards import Rewards

if TYPE_CHECKING:
    from episodes import Episodes


@dataclass
class Batch:
    """Groups on their way. `mine` maps a place in the batch to its request, and to when that was scored."""

    rows: list[int]
    version: int
    mine: dict[int, tuple[Request, Future[float]]] = field(default_factory=dict)
    began: float = field(default_factory=perf_counter)
    seconds: float = 0.0  # until the last score
    error: RunError | None = None  # on this rank


class Rollout:
    def __init__(
        self,
        engine: Engine,
        base: Base,
        prompts: Prompts,
        scorer: Rewards,
        opts: Options,
        position: Any = None,
        episodes: Episodes | None = None,
    ) -> None:
        """`position` is what `position()` gave in the run that this one continues."""
        self._engine, self._base, self._prompts, self._scorer, self._opts = engine, base, prompts, scorer, opts
        self._episodes = episodes
        self._order = prompts.order(opts, position["taken"] if position else 0)
        self._owed: deque[list[int]] = deque(position["queued"] if position else ())  # rows that were sampled ahead
        self._queue: deque[Batch] = deque()
        self._speakers = [rank for rank, servers in enumerate(ranks.gather(engine.servers)) if servers]
        self._sampling = Sampling(opts.n_samples_per_prompt, opts.generate_max_len, opts.temperature, opts.top_p)
        if not opts.ignore_eos:
            self._sampling = replace(self._sampling, stop_ids=base.stop_ids, stop_texts=tuple(opts.stop))
        self._report = Report(opts, prompts.sources, has_tools=bool(episodes and episodes.schemas))

    def sample(self, step: int, steps: int, version: int) -> tuple[list[Group], dict[str, float]]:
        """The groups of `step` with their rewards, the same on every rank; and their metrics."""
        began = perf_counter()
        self._scorer.progress.global_step, self._scorer.progress.max_steps = step - 1, steps
        self._fill_queue(step, steps, version)
        batch = self._queue.popleft()
        sampled = groups = self.finish(batch)
        seconds = batch.seconds
        if self._opts.dynamic_sampling:
            more, more_seconds = self._sample_in_place_of_ties(groups, step, version)
            sampled, seconds = groups + more, seconds + more_seconds
            groups = sorted(sampled, key=lambda group: group.tied)[: len(groups)]

        metrics = self._report.of(sampled)
        metrics["rollout/staleness"] = fmean(step - 1 - group.version for group in groups)
        return groups, metrics | {"time/rollout": seconds, "time/wait": perf_counter() - began}

    def position(self) -> dict[str, Any]:
        """Where the data stands. Batches that were sampled ahead are sampled again after a resume."""
        queued = [*(batch.rows for batch in self._queue), *self._owed]
        return {"taken": self._order.position, "queued": queued, "ordering": self._prompts.ordering(self._opts)}

    def exhausted(self) -> bool:
        return not (self._queue or self._owed or self._order.has_more())

    def _fill_queue(self, step: int, steps: int, version: int) -> None:
        """Start the batches of this step and of those that may be sampled ahead, unless they are on their way."""
        last = min(step + self._opts.max_staleness, steps)
        for ahead in range(step + len(self._queue), last + 1):
            rows = self._owed.popleft() if self._owed else self._order.take(self._opts.rollout_batch_size)
            if rows:
                self._queue.append(self._start_training(rows, ahead, version))

    def _sample_in_place_of_ties(self, groups: list[Group], step: int, version: int) -> tuple[list[Group], float]:
        """DAPO's dynamic sampling: further groups until as many are untied as the step began with; and the seconds."""
        more: list[Group] = []
        seconds = 0.0
        for attempt in range(self._opts.dynamic_sampling_tries):
            untied = sum(not group.tied for group in groups + more)
            rows = self._order.take(len(groups) - untied)
            if not rows:
                break
            batch = self._start_training(rows, (step, attempt), version)
            more += self.finish(batch)
            seconds += batch.seconds
        return more, seconds

    def _start_training(self, rows: list[int], key: Any, version: int) -> Batch:
        return self.start(self._prompts, rows, self._sampling, self._scorer.weights, key, version)

    def start(
        self, prompts: Prompts, rows: list[int], sampling: Sampling, parts: dict[str, float], key: Any, version: int
    ) -> Batch:
        """Hand this rank's share of `rows` to the engine. `parts` weighs the rewards, and `key` varies the seeds."""
        batch, seeds = Batch(rows, version), self._seeds(key, rows)
        places = [place for place in range(len(rows)) if self._speakers[place % len(self._speakers)] == ranks.rank()]
        try:
            requests = [Request(prompts[rows[place]], seeds[place]) for place in places]
            if self._episodes:
                self._episodes.begin(requests, prompts, sampling)
        except RunError as error:
            batch.error = error
            return batch
        for place, request in zip(places, requests, strict=True):
            scored: Future[float] = Future()
            batch.mine[place] = request, scored
            request.replies.add_done_callback(partial(self._start_scoring, request, parts, scored))
        self._engine.submit(requests, sampling)
        return batch

    def finish(self, batch: Batch) -> list[Group]:
        """Wait for a batch, and give every rank all of it. If it failed on one rank, all raise, and so all clean up."""
        mine: dict[int, Group] = {}
        try:
            mine = self._wait_for(batch)
        except RunError as error:
            batch.error = error
        everyone = ranks.gather((mine, batch.seconds, batch.error and str(batch.error)))
        groups: dict[int, Group] = {}
        for theirs, seconds, failure in everyone:
            if failure:
                raise RunError(failure) from batch.error
            groups |= theirs
            batch.seconds = max(batch.seconds, seconds)
        return [groups[place] for place in range(len(batch.rows))]

    def _wait_for(self, batch: Batch) -> dict[int, Group]:
        """This rank's groups by their places. The first to fail ends the wait."""
        for scored in as_completed(scored for _, scored in batch.mine.values()):
            batch.seconds = max(batch.seconds, scored.result() - batch.began)
        requests = {place: request for place, (request, _) in batch.mine.items()}
        if self._episodes:
            self._episodes.end(list(requests.values()))  # only now, since a reward may read an environment
        return {place: Group(one.prompt, one.replies.result(), batch.version) for place, one in requests.items()}

    def _seeds(self, key: Any, rows: list[int]) -> list[int]:
        """One for each row. A small source may stand in a batch twice, and then gets other replies the second time."""
        seeds: list[int] = []
        earlier: Counter[int] = Counter()
        for row in rows:
            name = (self._opts.seed, key, row, earlier[row]) if earlier[row] else (self._opts.seed, key, row)
            seeds.append(int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=7).digest(), "big"))
            earlier[row] += 1
        return seeds

    # The two callbacks below run as soon as one group is ready, while the engine goes on with the others.

    def _start_scoring(
        self, request: Request, parts: dict[str, float], scored: Future[float], sampled: Future[list[Reply]]
    ) -> None:
        try:
            replies = sampled.result()
            if not request.worlds:  # an episode has read its own turns
                for reply in replies:
                    self._decode(reply)
            environments = self._episodes.environments(request) if self._episodes else ()
            scoring = self._scorer.score_group(request.prompt, replies, list(parts), environments)
        except Exception as error:
            scored.set_exception(error)
        else:
            scoring.add_done_callback(partial(self._add_up, replies, parts, scored))

    def _add_up(
        self, replies: list[Reply], parts: dict[str, float], scored: Future[float], scoring: Future[Any]
    ) -> None:
        opts = self._opts
        if error := scoring.exception():
            scored.set_exception(error)
            return
        rewards.weigh(replies, parts)
        if opts.overlong_buffer and opts.overlong_buffer_len:
            for reply in replies:
                penalty = rewards.overlong(reply.length, opts.generate_max_len, opts.overlong_buffer_len)
                reply.rewards["overlong"] = penalty
                reply.reward += penalty
        scored.set_result(perf_counter())

    def _decode(self, reply: Reply) -> None:
        """Special tokens stay in the text, since some models' <think> is one."""
        said = [token for token in reply.ids if token not in self._base.stop_ids]
        reply.text = self._opts.reply_prefix + self._base.tokenizer.decode(said)
        reply.messages = [{"role": "assistant", "content": reply.text}]

    def collect(self, step: int, steps: int, version: int) -> tuple[list[Group], dict[str, float]]:
        """`sample`, with the advantages assigned."""
        groups, metrics = self.sample(step, steps, version)
        grpo.assign_advantages(groups, self._opts)
        return groups, metrics
