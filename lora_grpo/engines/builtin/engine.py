"""The built-in engine's weights, and how many rows a call decodes together.

It reads no file: it starts as a skeleton, and multiplies with the very tensors that a sync hands it. So with
`--sync_method adapter` the base is held once for trainer and engine, and a sync sends only A and B. Where a second
copy is allowed, it also joins and packs the weights, which is faster.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_grpo import adapters, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.engines.builtin import fused, kv_cache
from lora_grpo.engines.builtin.graphs import Graphs
from lora_grpo.engines.builtin.plain_batch import PlainBatch
from lora_grpo.engines.builtin.scheduler import Capacity, Decoding, even_rows
from lora_grpo.engines.builtin.shared_batch import SharedBatch, example_token, long_prefix
from lora_grpo.errors import RunError
from lora_grpo.model import matmul, patches, prefix_sharing
from lora_grpo.model.head import Head
from lora_grpo.model.linear import Frozen
from lora_grpo.model.loading import Base
from lora_grpo.model.paths import PlainPath
from lora_grpo.model.segments import Segment
from lora_grpo.records import Request, Sampling

_CPU_ROWS, _GPU_ROWS = 64, 512  # enough to keep the matrix unit busy
_LOGIT_BYTES = 24  # that a step holds for each logit, while it draws a token
_KEPT_SHARE = 1 / 32  # of a card. A smaller cache stays while the trainer works, and with it the graphs


class BuiltinEngine:
    """See `engine.Engine`."""

    servers, external = 1, False

    def __init__(
        self,
        base: Base,
        linear: Collection[str],
        experts: Collection[str],
        background: bool,
        may_copy: bool,
        cache_bytes: int,
    ) -> None:
        """`linear` and `experts` name those layers of the model's blocks.

        With `background` it samples in a thread, while the trainer goes on. With `may_copy` it may hold its weights in
        another layout than it was sent.
        """
        self.exact, self._model = base.dtype == torch.float32, base.skeleton()
        self._overlay = patches.for_sampling(self._model, experts, base.experts_hook)
        self._worker = ThreadPoolExecutor(1) if background else None
        self._live: tuple[Adapter, float] | None = None  # for the next requests, if it is not being served yet
        self._load_error: Exception | None = None  # after one, the weights are no version's
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(ranks.device()))
        self._products: list[fused.Product] = []
        if not base.fallback_reason:
            prefix_sharing.share(self._model)
            self._products = fused.fuse(self._model)
        self._copies = may_copy and not base.fallback_reason  # on the plain path, anything may read a layer's weight
        unfused = set(linear) - {name for product in self._products for name in product.layers}
        frozen = (name for name in unfused if isinstance(self._model.get_submodule(name), Frozen))
        self._packed = {adapters.weight_name(name) for name in frozen if self._copies}
        # A wait for the device in the trainer's thread would break a capture in the engine's.
        self.graphs = Graphs(enabled=ranks.device().type == "cuda" and not background)
        self._sampler = BatchSampler(self._model, base, self.graphs, self._copies, cache_bytes)

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        adapter, self._live = self._live, None
        if self._worker:
            self._worker.submit(self._run, requests, sampling, adapter)
        else:
            self._run(requests, sampling, adapter)
        if self._load_error:  # on a rank without requests, no future would tell of it
            raise self._load_error

    @torch.inference_mode()
    def _run(self, requests: Sequence[Request], sampling: Sampling, adapter: tuple[Adapter, float] | None) -> None:
        """Any error goes into the requests' futures, since this may be the background thread."""
        try:
            if adapter:
                self._serve(*adapter)
        except Exception as error:
            self._load_error = error
        try:
            if self._load_error:
                raise self._load_error
            if requests:
                self._sampler.sample(requests, sampling)
        except Exception as error:
            for request in requests:
                if not request.replies.done():
                    request.replies.set_exception(error)

    def _serve(self, adapter: Adapter, scale: float) -> None:
        """Each version goes into the tensors of the first, so graphs outlive a sync."""
        for product in self._products:
            product.take(adapter, scale)
        if self._overlay.adapter:
            self._overlay.overwrite(adapter)
            adapter.clear()
        else:
            self._overlay.set(adapter, scale)

    def begin_update(self) -> None:
        if self._worker:
            self._worker.submit(lambda: None).result()  # it works in order, so this waits until it is idle
        self._sampler.forget()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        weights = {name: weight.to(ranks.device()) for name, weight in weights.items()}
        weights |= {name: matmul.packed(weights[name]) for name in self._packed & weights.keys()}
        if unknown := self._model.load_state_dict(weights, strict=False, assign=True).unexpected_keys:
            raise RunError(f"the sync is broken: the built-in engine has no weight named {unknown[0]}")
        for product in self._products:
            if self._copies and product.is_complete():  # now, or its old copy would last until the sync ends
                product.join()

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        save_file({name: weight.to("cpu", copy=True) for name, weight in weights.items()}, file)

    def load_from_disk(self, folder: Path) -> None:
        for file in folder.iterdir():
            self.load_weights({name: weight.clone() for name, weight in load_file(file).items()})

    def end_update(self) -> None:
        if self._copies:
            for product in self._products:
                product.join()

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        self._live = ({name: matrix.to(ranks.device(), copy=True) for name, matrix in adapter.items()}, scale)

    def discard(self, names: Collection[str]) -> None:
        self._sampler.forget()
        weights = self._model.state_dict().items()
        gone = {name: torch.empty(w.shape, dtype=w.dtype, device="meta") for name, w in weights if name in names}
        self._model.load_state_dict(gone, strict=False, assign=True)
        for product in self._products:
            product.discard(names)

    def sleep(self) -> None:
        self.discard(dict(self._model.named_parameters(remove_duplicate=False)))

    def wake(self, part: str) -> None:
        pass

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False, cancel_futures=True)


def _room_to_keep(device: torch.device) -> float:
    return _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory if device.type != "cpu" else 0


class BatchSampler:
    """It sizes a batch for each call within `cache_bytes`, runs the scheduler on it, and keeps it if it is small."""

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
        if batch.tokens * a_token + batch.cache.slots * states <= _room_to_keep(device):
            batch.begin(episodes=False)  # which lets go of the prompts
            self._kept = batch

    def _bytes_kept(self) -> tuple[int, int]:
        """For a token, and for a row's recurrent states. They are measured, since layers differ in what they keep."""
        self._example = token = self._example or example_token(self._model)
        a_token, states = (
            sum(x.nbytes for xs in kept.values() for x in xs) for kept in (token.keys_values, token.states)
        )
        return a_token, states

    def _prompt_tokens(self, requests: Sequence[Request]) -> tuple[int, int]:
        """Of the long prefix that all prompts share, if any, and of the longest prompt after it."""
        prompts = [request.prompt for request in requests]
        common = long_prefix(prompts, self._base.image_token)
        shared = common.end if common else 0
        return shared, max(len(prompt.ids) for prompt in prompts) - shared

    def _cpu_capacity(self, requests: Sequence[Request], sampling: Sampling) -> Capacity:
        """An estimate will do, since memory that no reply reaches costs nothing."""
        (a_token, states), (_, prompt), n = self._bytes_kept(), self._prompt_tokens(requests), sampling.n
        # A prompt is held twice: as it was read, and in the prefix cache.
        a_row = states + a_token * (sampling.max_tokens + 2 * prompt / n)
        most = max(n, int(self._cache_bytes / a_row))
        rows = even_rows(len(requests), n, min(_CPU_ROWS, most))
        # An episode keeps its slot while it waits for its environment.
        slots = min(most, n * len(requests)) if requests[0].environments else rows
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
            tokens += kv_cache.tokens_on_gpu(0, 0, 1, max(shared, longest))  # a prefix that only some prompts share
            return a_token * tokens + states * capacity.slots + _LOGIT_BYTES * vocabulary * capacity.rows

        most = len(requests) if requests[0].environments else min(len(requests), max(1, _GPU_ROWS // n))
        choices = map(with_slots_for, range(most, 1, -1))
        return next((choice for choice in choices if needs(choice) <= self._cache_bytes), with_slots_for(1))

    def _batch(self, slots: int, tokens: int) -> SharedBatch:
        """The one that was kept if it is large enough. Else that is freed before another is allocated."""
        batch, self._kept = self._kept, None
        if batch and batch.cache.slots >= slots and batch.cache.tokens >= tokens:
            return batch
        del batch
        head = Head.of(self._model)
        if self._may_copy:
            head = replace(
                head, linear=partial(matmul.linear, weight=matmul.packed(head.linear.weight), bias=head.linear.bias)
            )
        assert self._example
        return SharedBatch(self._model, self._base, head, self._example, slots, tokens, self._graphs)
