"""How many rows a call decodes together, and how long their memory is kept."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lora_grpo.engines.builtin import kv_cache, prefill
from lora_grpo.engines.builtin.graphs import Graphs
from lora_grpo.engines.builtin.plain_batch import PlainBatch
from lora_grpo.engines.builtin.scheduler import Capacity, Decoding, even_rows
from lora_grpo.engines.builtin.shared_batch import SharedBatch
from lora_grpo.model import matmul, prefix_sharing
from lora_grpo.model.head import Head
from lora_grpo.model.loading import Base
from lora_grpo.model.paths import PlainPath
from lora_grpo.model.segments import Segment
from lora_grpo.records import Request, Sampling

_CPU_ROWS, _GPU_ROWS = 64, 512  # enough to keep the matrix unit busy
_LOGIT_BYTES = 24  # that a step holds for each logit, while it draws a token
_KEPT_SHARE = 1 / 32  # of a card. A smaller cache stays while the trainer works, and with it the graphs


def _room_to_keep(device: torch.device) -> float:
    return _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory if device.type != "cpu" else 0


class Sampler:
    def __init__(self, model: Any, base: Base, graphs: Graphs, may_copy: bool, cache_bytes: int) -> None:
        self._model, self._base, self._graphs, self._may_copy = model, base, graphs, may_copy
        self._cache_bytes = cache_bytes
        self._example: Segment | None = None
        self._kept: SharedBatch | None = None

    def forget(self) -> None:
        """Free the cache and the graphs. Call it when a tensor of the model is replaced, and not written into."""
        self._kept = None

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> None:
        n, tokenizer = sampling.n, self._base.tokenizer
        if self._base.fallback_reason:  # more cohorts than one would not share a single product
            PlainPath(self._base).refuse_images(request.prompt for request in requests)
            return Decoding(PlainBatch(self._model), tokenizer, requests, sampling, Capacity(n, n, n)).run()

        device, episodes = prefix_sharing.device(self._model), any(request.environments for request in requests)
        capacity = (self._gpu_capacity if kv_cache.few_shapes(device) else self._cpu_capacity)(requests, sampling)
        batch = self._batch(capacity.slots, sampling.max_tokens)
        batch.begin(episodes)
        Decoding(batch, tokenizer, requests, sampling, capacity).run()
        a_token, states = self._bytes_kept()
        if batch.tokens * a_token + batch.own.slots * states <= _room_to_keep(device):
            batch.begin(episodes=False)  # which lets go of the prompts
            self._kept = batch

    def _bytes_kept(self) -> tuple[int, int]:
        """For a token, and for a row's recurrent states. They are measured, since layers differ in what they keep."""
        self._example = token = self._example or prefill.example(self._model)
        a_token, states = (
            sum(x.nbytes for xs in kept.values() for x in xs) for kept in (token.keys_values, token.states)
        )
        return a_token, states

    def _prompt_tokens(self, requests: Sequence[Request]) -> tuple[int, int]:
        """Of the long beginning that all prompts share, if any, and of the longest prompt after it."""
        prompts = [request.prompt for request in requests]
        common = prefill.long_prefix(prompts, self._base.image_token)
        shared = common.end if common else 0
        return shared, max(len(prompt.ids) for prompt in prompts) - shared

    def _cpu_capacity(self, requests: Sequence[Request], sampling: Sampling) -> Capacity:
        """An estimate will do, since memory that no reply reaches costs nothing."""
        (a_token, states), (_, prompt), n = self._bytes_kept(), self._prompt_tokens(requests), sampling.n
        a_row = states + a_token * (sampling.max_tokens + 2 * prompt / n)  # a prompt is held as read, and on a shelf
        most = max(n, int(self._cache_bytes / a_row))
        rows = even_rows(len(requests), n, min(_CPU_ROWS, most))
        slots = (
            min(most, n * len(requests)) if requests[0].environments else rows
        )  # a row keeps its slot while it is away
        return Capacity(rows, slots, slots)

    def _gpu_capacity(self, requests: Sequence[Request], sampling: Sampling) -> Capacity:
        """The most groups whose allocations fit the budget, and at least one."""
        (a_token, states), (shared, prompt), n = self._bytes_kept(), self._prompt_tokens(requests), sampling.n
        own_prompt, vocabulary = requests[0].longest_own_prompt, self._model.get_input_embeddings().num_embeddings

        def with_slots_for(groups: int) -> Capacity:
            """As many groups again may have a few long replies left."""
            return Capacity(min(n * groups, max(n, _GPU_ROWS)), n * groups, min(2 * groups - 1, len(requests)))

        def needs(capacity: Capacity) -> int:
            prompts, longest = (capacity.slots, own_prompt) if own_prompt else (capacity.groups, prompt)
            tokens = kv_cache.tokens_on_gpu(capacity.slots, sampling.max_tokens, prompts, longest)
            tokens += kv_cache.tokens_on_gpu(0, 0, 1, max(shared, longest))  # a beginning that only some prompts share
            return a_token * tokens + states * capacity.slots + _LOGIT_BYTES * vocabulary * capacity.rows

        most = len(requests) if requests[0].environments else min(len(requests), max(1, _GPU_ROWS // n))
        choices = map(with_slots_for, range(most, 1, -1))
        return next((choice for choice in choices if needs(choice) <= self._cache_bytes), with_slots_for(1))

    def _batch(self, slots: int, tokens: int) -> SharedBatch:
        batch, self._kept = self._kept, None
        if batch and batch.own.slots >= slots and batch.own.tokens >= tokens:
            return batch
        del batch
        head = Head.of(self._model)
        if self._may_copy:
            head = replace(
                head, linear=partial(matmul.linear, weight=matmul.packed(head.linear.weight), bias=head.linear.bias)
            )
        assert self._example
        return SharedBatch(self._model, self._base, head, self._example, slots, tokens, self._graphs)
