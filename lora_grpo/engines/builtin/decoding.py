"""Which replies are being decoded: they leave the batch as they end, and waiting prompts fill it again.

An episode leaves while its world answers, and comes back to its cache. A reply's random numbers come
from its own generator, so its tokens depend on neither its neighbours nor the rank that samples it.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_grpo import ranks
from lora_grpo.engines.builtin import draw
from lora_grpo.engines.builtin.plain_batch import PlainBatch
from lora_grpo.engines.builtin.shared_batch import SharedBatch
from lora_grpo.layers.models import Base
from lora_grpo.layers.paths import PlainPath
from lora_grpo.records import Reply, Request, Sampling, World

_CPU_ROWS, _GPU_ROWS = 64, 512  # enough to keep the matrix unit busy
_CPU_CACHE_BYTES, _GPU_CACHE_SHARE = 2**30, 0.25
_REFILL_STEPS = 8  # rows join no more often than this, since joining costs a pass of its own
# Rounding depends on which rows are decoded together. Waiting this long for the worlds' answers keeps that,
# and so every bit, the same from run to run. Once an answer has been slower, nothing waits again.
_GRACE_SECONDS = 0.5


@dataclass(eq=False)
class _Row:
    request: Request
    group: list[Reply]
    reply: Reply
    generator: np.random.Generator
    world: World | None
    turn_start: int = 0


@dataclass
class _Away:
    row: _Row
    cache: Any
    answer: Future[list[int]]


class Decoding:
    """One call of `submit`. `run` sets each request's future as its group ends."""

    def __init__(self, model: Any, base: Base, requests: Sequence[Request], sampling: Sampling) -> None:
        self._tokenizer, self._sampling = base.tokenizer, sampling
        self._requests = sorted(requests, key=lambda request: -len(request.prompt.ids))  # like lengths pad least
        prompts, episodes = [request.prompt for request in self._requests], any(r.worlds for r in requests)
        if base.why_plain:
            PlainPath(base).refuse_images(prompts)
            self._batch: PlainBatch | SharedBatch = PlainBatch(model, prompts, sampling, episodes)
        else:
            self._batch = SharedBatch(model, base, prompts, sampling)
        self._waiting = deque(range(len(requests)))
        self._rows: list[_Row] = []
        self._away: list[_Away] = []
        self._ended: Counter[Request] = Counter()
        self._patient = True

        rows, memory = _limits()
        self._most_rows = max(sampling.n, self._batch.most_rows(memory))  # those that are away count too
        most_prompts = max(1, min(rows, self._most_rows) // sampling.n)
        batches = math.ceil(len(requests) / most_prompts)
        self._wanted_rows = sampling.n * math.ceil(len(requests) / batches)  # even batches, with no small last one

    def run(self) -> None:
        logits: list[Tensor] = []  # of `_rows`, in parts
        while self._waiting or self._rows or self._away:
            logits += self._refill()
            for _ in range(_REFILL_STEPS):
                if self._rows:
                    logits = self._step(logits[0] if len(logits) == 1 else torch.cat(logits))

    def _step(self, logits: Tensor) -> list[Tensor]:
        """Draw a token for each row, and give the next logits of those whose turn goes on."""
        tokens, logps = draw.tokens(logits, [row.generator for row in self._rows], self._sampling)
        going = []
        for number, (row, token, logp) in enumerate(zip(self._rows, tokens.tolist(), logps.tolist(), strict=True)):
            row.reply.add_sampled([token], [logp])
            row.reply.finished = token in self._sampling.stop_ids or self._wrote_stop_text(row)
            if not row.reply.finished and len(row.reply.ids) < self._sampling.max_tokens:
                going.append(number)
            elif row.world:
                self._away.append(_Away(row, self._batch.pause(number), row.world.answer(row.reply)))
            else:
                self._end(row)
        if len(going) < len(self._rows):
            order = _with_fewest_moves(going)
            self._batch.keep(order)
            self._rows, tokens = [self._rows[number] for number in order], tokens[order]
        return [self._batch.step(tokens)] if self._rows else []

    def _wrote_stop_text(self, row: _Row) -> bool:
        if not self._sampling.stop_texts:
            return False
        most_tokens = max(len(text.encode()) for text in self._sampling.stop_texts)  # a token is at least a byte
        tail = self._tokenizer.decode(row.reply.ids[max(row.turn_start, len(row.reply.ids) - most_tokens - 1) :])
        return any(text in tail for text in self._sampling.stop_texts)

    def _end(self, row: _Row) -> None:
        self._ended[row.request] += 1
        if self._ended[row.request] == len(row.group):
            row.request.replies.set_result(row.group)

    def _refill(self) -> list[Tensor]:
        """The logits of the rows that join: episodes that have their answer, then new prompts."""
        if self._patient and self._away:
            self._patient = not wait([away.answer for away in self._away], _GRACE_SECONDS).not_done
        logits = self._take_back() + self._take_new()
        if self._away and not self._rows:
            wait([away.answer for away in self._away], return_when=FIRST_COMPLETED)
        return logits

    def _take_back(self) -> list[Tensor]:
        everyone, self._away = self._away, []
        caches, unread = [], []
        for away in everyone:
            row, reply = away.row, away.row.reply
            if not away.answer.done():
                self._away.append(away)
            elif answer := away.answer.result():
                caches.append(away.cache)
                unread.append([reply.ids[-1], *answer])  # the last token of a turn was drawn, but not read
                reply.add_answer(answer)
                row.turn_start = len(reply.ids)
                self._rows.append(row)
            else:
                self._end(row)
        return [self._batch.rejoin(caches, unread)] if caches else []

    def _take_new(self) -> list[Tensor]:
        n = self._sampling.n
        room = min(self._wanted_rows, self._most_rows - len(self._away)) - len(self._rows)
        numbers = [self._waiting.popleft() for _ in range(min(room // n, len(self._waiting)))]
        for request in (self._requests[number] for number in numbers):
            group = [Reply([], [], False) for _ in range(n)]
            for sample, reply in enumerate(group):
                world = request.worlds[sample] if request.worlds else None
                self._rows.append(_Row(request, group, reply, np.random.default_rng([request.seed, sample]), world))
        return [self._batch.join(numbers)] if numbers else []


def _limits() -> tuple[int, int]:
    """How many rows are worth decoding together, and how many bytes their caches may take."""
    if ranks.device().type == "cpu":
        return _CPU_ROWS, _CPU_CACHE_BYTES
    return _GPU_ROWS, int(torch.cuda.get_device_properties(ranks.device()).total_memory * _GPU_CACHE_SHARE)


def _with_fewest_moves(rows: list[int]) -> list[int]:
    """The same rows, with the last ones moved into the gaps, so that the others' caches stay where they are."""
    stays = set(rows)
    movers = (row for row in rows if row >= len(rows))
    return [place if place in stays else next(movers) for place in range(len(rows))]
