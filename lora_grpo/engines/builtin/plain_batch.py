"""Replies through the model's own attention and cache, for models that cannot share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lora_grpo.layers import decoder
from lora_grpo.records import Prompt, Sampling


class _Cohort:
    """Rows with one cache. Not every kind of cache can drop a row, so all read a token whenever one does."""

    def __init__(self, model: Any, prompt: Prompt, size: int) -> None:
        self._model, self._cache, self.size = model, None, size
        self._unread = torch.tensor([prompt.ids] * size).to(decoder.device(model))

    def logits(self, tokens: Tensor | None = None) -> Tensor:
        """After the prompt, or after one more token in each row."""
        if tokens is not None:
            self._unread = torch.cat([self._unread, tokens[:, None]], 1)
        cached: dict[str, Any] = {} if self._cache is None else {"past_key_values": self._cache}
        output = self._model(input_ids=self._unread, **cached, use_cache=True, logits_to_keep=1)
        self._cache = output.get("past_key_values")
        if self._cache is not None:  # a model that gives none reads everything again
            self._unread = self._unread[:, :0]
        return output.logits[:, -1]


class PlainBatch:
    """It has the methods of `SharedBatch`. Episodes do not keep in step, so each is a cohort of its own."""

    def __init__(self, model: Any, prompts: Sequence[Prompt], sampling: Sampling, episodes: bool) -> None:
        self._model, self._prompts, self._n = model, prompts, sampling.n
        self._cohort_size = 1 if episodes else sampling.n
        self._rows: list[tuple[_Cohort, int]] = []

    def most_rows(self, memory: int) -> int:
        return self._n  # more cohorts would not share a single product

    def join(self, numbers: Sequence[int]) -> Tensor:
        size = self._cohort_size
        cohorts = [_Cohort(self._model, self._prompts[i], size) for i in numbers for _ in range(self._n // size)]
        self._rows += [(cohort, seat) for cohort in cohorts for seat in range(size)]
        return torch.cat([cohort.logits() for cohort in cohorts])

    def pause(self, row: int) -> _Cohort:
        return self._rows[row][0]

    def rejoin(self, paused: Sequence[_Cohort], ids: Sequence[list[int]]) -> Tensor:
        found = []
        for cohort, unread in zip(paused, ids, strict=True):
            # One at a time, since some caches take no more once they hold anything.
            for token in torch.tensor(unread).to(decoder.device(self._model)):
                logits = cohort.logits(token[None])
            found.append(logits)
            self._rows.append((cohort, 0))
        return torch.cat(found)

    def keep(self, rows: list[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def step(self, tokens: Tensor) -> Tensor:
        fed = {cohort: tokens.new_zeros(cohort.size) for cohort, _ in self._rows}
        for (cohort, seat), token in zip(self._rows, tokens, strict=True):
            fed[cohort][seat] = token
        logits = {cohort: cohort.logits(its_tokens) for cohort, its_tokens in fed.items()}
        return torch.stack([logits[cohort][seat] for cohort, seat in self._rows])
