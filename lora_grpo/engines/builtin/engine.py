"""The built-in engine: it runs wherever torch runs. This file holds its weights, and `sampler.py` samples."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_grpo import adapters, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.engines.builtin import fused
from lora_grpo.engines.builtin.graphs import Graphs
from lora_grpo.engines.builtin.sampler import Sampler
from lora_grpo.errors import RunError
from lora_grpo.model import matmul, patches, prefix_sharing
from lora_grpo.model.linear import Frozen
from lora_grpo.model.loading import Base
from lora_grpo.records import Request, Sampling


class BuiltinEngine:
    """See `engine.Engine`. It starts with no weights, and multiplies with the very tensors that it is sent."""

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
        """`linear` and `experts` name those layers of the model's blocks. With `may_copy`, it joins and packs them."""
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
        self._sampler = Sampler(self._model, base, self.graphs, self._copies, cache_bytes)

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
        self._live = ({name: half.to(ranks.device(), copy=True) for name, half in adapter.items()}, scale)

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
