"""The built-in engine: it runs wherever torch runs. This file holds its weights; `decoding.py` samples."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_grpo import ranks
from lora_grpo.adapters import Adapter
from lora_grpo.engines.builtin.decoding import Decoding
from lora_grpo.errors import RunError
from lora_grpo.layers import matmul, patches, sharing
from lora_grpo.layers.linear import Frozen
from lora_grpo.layers.models import Base
from lora_grpo.records import Request, Sampling


class BuiltinEngine:
    """See `engine.Engine`. It starts with no weights, and copies only those that it packs for the CPU."""

    servers, external = 1, False

    def __init__(self, base: Base, linear: Collection[str], experts: Collection[str], background: bool = False) -> None:
        """`linear` and `experts` name those layers of the model's blocks."""
        self.exact, self._base = base.dtype == torch.float32, base
        self._model = base.skeleton()
        self._live: tuple[Adapter, float] = ({}, 0.0)  # the adapter and scale for new requests
        self._serving = patches.for_sampling(self._model, experts)  # and for those that are running
        self._worker = ThreadPoolExecutor(1) if background else None
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(ranks.device()))
        self._packed: set[str] = set()
        if not base.why_plain:  # then nothing but a linear layer's own forward reads its weight
            sharing.share(self._model)
            self._packed = {f"{name}.weight" for name in linear if isinstance(self._model.get_submodule(name), Frozen)}

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        if self._worker:
            self._worker.submit(self._run, requests, sampling, self._live)
        else:
            self._run(requests, sampling, self._live)

    @torch.inference_mode()
    def _run(self, requests: Sequence[Request], sampling: Sampling, adapter: tuple[Adapter, float]) -> None:
        try:
            self._serving.set(*adapter)
            if requests:
                Decoding(self._model, self._base, requests, sampling).run()
        except Exception as error:
            for request in requests:
                if not request.replies.done():
                    request.replies.set_exception(error)

    def begin_update(self) -> None:
        if self._worker:
            self._worker.submit(lambda: None).result()  # it works in order, so this waits until it is idle

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        weights = {name: weight.to(ranks.device()) for name, weight in weights.items()}
        weights |= {name: matmul.packed(weights[name]) for name in self._packed & weights.keys()}
        if unknown := self._model.load_state_dict(weights, strict=False, assign=True).unexpected_keys:
            raise RunError(f"the sync is broken: the built-in engine has no weight named {unknown[0]}")

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        save_file({name: weight.to("cpu", copy=True) for name, weight in weights.items()}, file)

    def load_from_disk(self, folder: Path) -> None:
        for file in folder.iterdir():
            self.load_weights({name: weight.clone() for name, weight in load_file(file).items()})

    def end_update(self) -> None:
        pass

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        self._live = ({name: half.to(ranks.device(), copy=True) for name, half in adapter.items()}, scale)

    def discard(self, names: Collection[str]) -> None:
        weights = self._model.state_dict().items()
        gone = {name: torch.empty(w.shape, dtype=w.dtype, device="meta") for name, w in weights if name in names}
        self._model.load_state_dict(gone, strict=False, assign=True)

    def sleep(self) -> None:
        self.discard(dict(self._model.named_parameters(remove_duplicate=False)))

    def wake(self, part: str) -> None:
        pass

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False, cancel_futures=True)
