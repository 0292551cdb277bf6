"""Replies through the model's own attention and cache, for models that cannot share a prefix.

It is slow, and exact for any causal model: only rows of equal length are decoded together, so nothing is padded.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lora_grpo.engines.builtin import sampler
from lora_grpo.engines.builtin.scheduler import Row
from lora_grpo.model import prefix_sharing
from lora_grpo.records import Prompt, Sampling, Turn


class _Cohort:
    """Rows with one cache. Not every kind of cache can drop a row, so all read a token whenever one does."""

    def __init__(self, model: Any, ids: list[int], size: int) -> None:
        self._model, self._cache, self.size, self.length = model, None, size, len(ids)
        self._unread = torch.tensor([ids] * size).to(prefix_sharing.device(model))

    def logits(self, tokens: list[int] | None = None) -> Tensor:
        """After the first ids, or after one more token in each row."""
        if tokens:
            self._unread = torch.cat([self._unread, torch.tensor(tokens).to(self._unread.device)[:, None]], 1)
            self.length += 1
        cached: dict[str, Any] = {} if self._cache is None else {"past_key_values": self._cache}
        output = self._model(input_ids=self._unread, **cached, use_cache=True, logits_to_keep=1)
        self._cache = output.get("past_key_values")
        if self._cache is not None:  # a model that gives none reads everything again
            self._unread = self._unread[:, :0]
        return output.logits[:, -1]


class PlainBatch:
    """See `scheduler.Batch`. A group is a cohort. Episodes do not keep in step, so each is one of its own."""

    ahead = 1

    def __init__(self, model: Any) -> None:
        self._model, self.device, self.noise_width = model, prefix_sharing.device(model), sampler.noise_width(model)
        self._places: dict[Row, tuple[_Cohort, int]] = {}  # each row's cohort, and its index there

    def read(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> Tensor:
        alike, found = defaultdict(list), {}
        for row in rows:
            alike[row if row.environment else row.request].append(row)
        for members in alike.values():
            ids = members[0].turn.prompt.ids + members[0].turn.reply.ids
            if members[0] in self._places:
                cohort = self._places[members[0]][0]
                for token in ids[cohort.length :]:  # one at a time, since some caches take no more once they hold any
                    logits = cohort.logits([token])
            else:
                cohort = _Cohort(self._model, ids, len(members))
                logits = cohort.logits()
            for index, row in enumerate(members):
                self._places[row], found[row] = (cohort, index), logits[index]
        return torch.stack([found[row] for row in rows])

    def steps(self, rows: Sequence[Row], noise: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        places = [self._places[row] for row in rows]
        fed = {cohort: [0] * cohort.size for cohort, _ in places}
        for row, (cohort, index) in zip(rows, places, strict=True):
            fed[cohort][index] = row.turn.reply.ids[-1]
        of_cohort = {cohort: cohort.logits(tokens) for cohort, tokens in fed.items()}
        logits = torch.stack([of_cohort[cohort][index] for cohort, index in places])
        tokens, logps = sampler.tokens(logits, noise[0], sampling.temperature, sampling.top_p)
        return tokens[None], logps[None]

    def pause(self, row: Row) -> None:
        pass

    def switch(self, row: Row, turn: Turn) -> None:
        self.drop(row)

    def drop(self, row: Row) -> None:
        self._places.pop(row, None)
