"""Continuous batching: replies leave the batch as they end, and waiting prompts take their places.

A row is one reply or episode while it is sampled. An episode is away while its environment answers, and comes back to
its cache. On a GPU several steps run before the host looks at their tokens, and those past the end of a turn are
thrown away. The scheduler holds no keys or values: it asks a `Batch` for logits and tokens.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from lora_grpo.engines.builtin import sampler
from lora_grpo.engines.builtin.sampler import RequestRng
from lora_grpo.records import Environment, Prompt, Reply, Request, Sampling, Turn


@dataclass(eq=False)
class Row:
    request: Request
    rng: RequestRng
    environment: Environment | None
    turn: Turn
    turn_start: int = 0  # in the reply's ids

    @property
    def left(self) -> int:
        """Tokens that the turn may still have."""
        return self.turn_start + self.turn.max_tokens - len(self.turn.reply.ids)


class Batch(Protocol):
    """The caches of the rows. A row holds its own from its first `read` until it is dropped."""

    device: torch.device
    noise_width: int  # random numbers for one token
    ahead: int  # steps that may run before the host looks at their tokens

    def read(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> Tensor:
        """Take in what these rows have not read yet, and give the logits after it. `to_come` is a hint."""

    def steps(self, rows: Sequence[Row], noise: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """The next tokens and log-probs, [steps, rows], after the last one in each row's reply."""

    def pause(self, row: Row) -> None:
        """Its turn has ended, and `read` may go on from there."""

    def switch(self, row: Row, turn: Turn) -> None:
        """Its next turn is on another path, so it keeps at most what that has in common with this one."""

    def drop(self, row: Row) -> None: ...


_REFILL_STEPS = 8  # rows join no more often than this, since joining costs a pass of its own
# Rounding depends on which rows are decoded together. Waiting this long for the environments keeps that,
# and so every bit, the same from run to run. Once an answer has been slower, nothing waits again.
_GRACE_SECONDS = 0.5


def even_rows(groups: int, n: int, most_rows: int) -> int:
    """How many rows to decode together, so that the batches are even, with no small last one."""
    batches = math.ceil(groups / max(1, most_rows // n))
    return n * math.ceil(groups / batches)


@dataclass(frozen=True)
class Capacity:
    """How much is decoded together."""

    rows: int  # that are kept going
    slots: int  # the most rows, with those that are away
    groups: int  # the most that have begun and not ended. Each holds its prompt until its last reply ends


class Decoding:
    """One call of `submit`. `run` sets each request's future as its group ends."""

    def __init__(
        self, batch: Batch, tokenizer: Any, requests: Sequence[Request], sampling: Sampling, capacity: Capacity
    ) -> None:
        self._batch, self._tokenizer, self._sampling = batch, tokenizer, sampling
        self._wanted, self._slots, self._most_groups = capacity.rows, capacity.slots, capacity.groups
        self._waiting = deque(sorted(requests, key=lambda request: -len(request.prompt.ids)))  # like lengths pad least
        self._groups: dict[Request, list[Row]] = {}
        self._going: list[Row] = []
        self._away: dict[Row, Future[Turn | None]] = {}
        self._ended: Counter[Request] = Counter()
        self._patient = True

    def run(self) -> None:
        while self._waiting or self._going or self._away:
            self._refill()
            for _ in range(0, _REFILL_STEPS, self._batch.ahead):
                if self._going:
                    self._advance()

    def _advance(self) -> None:
        rows, self._going = self._going, []
        steps = min(self._batch.ahead, *(row.left for row in rows))
        self._take(rows, *self._batch.steps(rows, self._noise(rows, steps), self._sampling))

    def _noise(self, rows: Sequence[Row], steps: int) -> Tensor:
        return sampler.noise([row.rng for row in rows], steps, self._batch.noise_width, self._batch.device)

    def _take(self, rows: Sequence[Row], tokens: Tensor, logps: Tensor) -> None:
        """Give each row its tokens, [steps, rows], as far as its turn goes."""
        for row, ids, values in zip(rows, tokens.T.tolist(), logps.T.tolist(), strict=True):
            reply, end = row.turn.reply, self._end_among(row, ids)
            reply.add_sampled(ids[:end], values[:end])
            reply.finished = end is not None
            row.rng.used += end or len(ids)
            if not reply.finished and row.left:
                self._going.append(row)
            elif row.environment:
                self._batch.pause(row)
                self._away[row] = row.environment.next_turn()
            else:
                self._end(row)

    def _end_among(self, row: Row, ids: list[int]) -> int | None:
        """How many of these tokens the turn has, if one of them ends it."""
        end = next((count for count, token in enumerate(ids, 1) if token in self._sampling.stop_ids), None)
        if row.turn.stop_texts and self._has_stop_text(row, ids[:end]):
            return next(count for count in range(1, len(ids) + 1) if self._has_stop_text(row, ids[:count]))
        return end

    def _has_stop_text(self, row: Row, new: list[int]) -> bool:
        texts, old = row.turn.stop_texts, row.turn.reply.ids
        most_tokens = max(len(text.encode()) for text in texts)  # a token is at least a byte
        tail = self._tokenizer.decode(old[max(row.turn_start, len(old) - most_tokens) :] + new)
        return any(text in tail for text in texts)

    def _end(self, row: Row) -> None:
        self._batch.drop(row)
        self._ended[row.request] += 1
        if self._ended[row.request] == self._sampling.n:
            group = self._groups.pop(row.request)
            replies = [one.environment.reply if one.environment else one.turn.reply for one in group]
            row.request.replies.set_result(replies)

    def _refill(self) -> None:
        """Episodes that have their answer join, then new prompts. Each draws its turn's first token."""
        joining = self._come_back(self._wanted - len(self._going))
        room = min(self._wanted, self._slots - len(self._away)) - len(self._going) - len(joining)
        for _ in range(min(room // self._sampling.n, len(self._waiting), self._most_groups - len(self._groups))):
            joining += self._begin(self._waiting.popleft())
        joining += self._come_back(self._wanted - len(self._going) - len(joining))
        if joining:
            logits = self._batch.read(joining, [request.prompt for request in self._waiting])
            tokens, logps = sampler.tokens(
                logits, self._noise(joining, 1)[0], self._sampling.temperature, self._sampling.top_p
            )
            self._take(joining, tokens[None], logps[None])
        elif self._away and not self._going and not self._can_begin():
            wait(self._away.values(), return_when=FIRST_COMPLETED)

    def _can_begin(self) -> bool:
        has_room = self._slots - len(self._away) >= self._sampling.n and len(self._groups) < self._most_groups
        return bool(self._waiting) and has_room

    def _begin(self, request: Request) -> list[Row]:
        """The group's rows that can join at once. An episode begins away: its environment has the first word."""
        sampling, group = self._sampling, self._groups.setdefault(request, [])
        for sample, environment in enumerate(request.environments or [None] * sampling.n):
            turn = Turn(request.prompt, Reply([], [], False), sampling.max_tokens, sampling.stop_texts)
            group.append(Row(request, RequestRng(request.seed, sample), environment, turn))
        self._away |= {row: row.environment.next_turn() for row in group if row.environment}
        return [row for row in group if not row.environment]

    def _come_back(self, most: int) -> list[Row]:
        """Up to `most` episodes whose environment has answered with another turn. Those that it has ended leave."""
        if self._patient and self._away:
            self._patient = not wait(self._away.values(), _GRACE_SECONDS).not_done
        back: list[Row] = []
        for row in [row for row, answer in self._away.items() if answer.done()]:
            if len(back) >= most:
                break
            if not (turn := self._away.pop(row).result()):
                self._end(row)
                continue
            if turn.reply is not row.turn.reply:
                self._batch.switch(row, turn)
            row.turn, row.turn_start = turn, len(turn.reply.ids)
            back.append(row)
        return back
