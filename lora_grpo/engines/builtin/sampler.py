"""How many rows a call decodes together, and how long their memory is kept."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lora_grpo.engines.builtin import prefill
from lora_grpo.engines.builtin.decoding import Decoding, even_rows
from lora_grpo.engines.builtin.graphs import Graphs
from lora_grpo.engines.builtin.plain_batch import PlainBatch
from lora_grpo.engines.builtin.shared_batch import SharedBatch
from lora_grpo.layers import decoder, matmul
from lora_grpo.layers.head import Head
from lora_grpo.layers.models import Base
from lora_grpo.layers.paths import PlainPath
from lora_grpo.layers.segments import Segment
from lora_grpo.records import Request, Sampling

_CPU_ROWS, _GPU_ROWS = 64, 512  # enough to keep the matrix unit busy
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
        if self._base.why_plain:  # more cohorts than one would not share a single product
            PlainPath(self._base).refuse_images(request.prompt for request in requests)
            return Decoding(PlainBatch(self._model), tokenizer, requests, sampling, n, n).run()

        device, episodes = decoder.device(self._model), any(request.worlds for request in requests)
        a_row = self._bytes_a_row(requests, sampling)
        most = max(n, int(self._cache_bytes / a_row))
        wanted = even_rows(len(requests), n, min(_CPU_ROWS if device.type == "cpu" else _GPU_ROWS, most))
        slots = min(most, n * len(requests)) if episodes else wanted  # a row keeps its slot while it is away

        batch = self._batch(slots, sampling.max_tokens)
        batch.begin(episodes)
        Decoding(batch, tokenizer, requests, sampling, wanted, slots).run()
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

    def _bytes_a_row(self, requests: Sequence[Request], sampling: Sampling) -> float:
        a_token, states = self._bytes_kept()
        prompts = [request.prompt for request in requests]
        common = prefill.long_beginning(prompts, self._base.image_token)
        prompt = max(len(prompt.ids) for prompt in prompts) - (common.end if common else 0)
        if decoder.device(self._model).type == "cpu":  # a prompt is held as it was read, and on a shelf
            return states + a_token * (sampling.max_tokens + 2 * prompt / sampling.n)
        # Here the limit is hard. A shelf may be half empty, and each of an agent's rows may have a prompt of its own.
        return states + a_token * (sampling.max_tokens + 3 * max(prompt / sampling.n, requests[0].longest_own_prompt))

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
