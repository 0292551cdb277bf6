"""The policy: the sharded model, and the state of its adapter.

There is one model in the trainer. The reference policy, and an older version that sampled a reply, are the same base
under another adapter, so `Policy.using` copies that adapter in for a while. Each rank copies only its own shards.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lora_grpo import adapters, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.model.linear import Overlay
from lora_grpo.model.loading import Base


class CpuOffload:
    """--offload_base: the blocks' frozen weights wait in host memory while an engine has the GPU.

    They never change, so the host's copy is made once. It begins with the weights away.
    """

    def __init__(self, blocks: nn.ModuleList) -> None:
        frozen = [w for w in blocks.parameters() if not (w.requires_grad or isinstance(w, DTensor))]
        self._on_host = {weight: weight.data.to("cpu", copy=True) for weight in frozen}
        self._blocks = blocks
        self._hooks: list[Any] = []
        self.leave()

    def leave(self) -> None:
        """The model can still score replies: each block then comes to the device for its own turn."""
        if not self._hooks:
            for block in self._blocks:
                self._drop(block)
                self._hooks += [block.register_forward_pre_hook(self._fetch), block.register_forward_hook(self._drop)]
            ranks.free_gpu_cache()

    def come_back(self) -> None:
        """Keep the weights on the device until the next `leave`."""
        if self._hooks:
            while self._hooks:
                self._hooks.pop().remove()
            self._fetch(self._blocks)

    def _fetch(self, module: nn.Module, *_: Any) -> None:
        for weight in self._on_host.keys() & module.parameters():
            weight.data = self._on_host[weight].to(ranks.device(), copy=True)

    def _drop(self, module: nn.Module, *_: Any) -> None:
        for weight in self._on_host.keys() & module.parameters():
            weight.data = self._on_host[weight]


@dataclass
class Policy:
    """`policy.load_policy` builds it."""

    base: Base
    model: Any  # the transformers model, with PEFT's layers in it
    blocks: Any  # its transformer layers
    adapter: Adapter  # its trainable parameters, sharded
    scale: float
    fingerprint: dict[str, str]  # of the base weights as they were read
    overlay: Overlay  # where a teacher's adapter goes
    start: Adapter | None = None  # the adapter of step 0, unless that one changes nothing
    start_is_base: bool = False  # the base weights were rewritten, and need `start` to be the base model again
    offload: CpuOffload | None = None  # with --offload_base

    @property
    def layers(self) -> list[str]:
        return adapters.layers(self.adapter)

    def snapshot(self) -> Adapter:
        return adapters.copied(self.adapter)

    def switched_off(self) -> Adapter:
        """The adapter with zeros for B."""
        return {name: matrix if adapters.is_a(name) else matrix.zero_() for name, matrix in self.snapshot().items()}

    def bare(self) -> Adapter:
        """The adapter under which the model is the base."""
        return self.start if self.start and self.start_is_base else self.switched_off()

    def sharded(self, adapter: Adapter) -> Adapter:
        """Whole tensors, which every rank has, cut as the adapter's own of the same names are."""
        return {name: _cut_like(matrix, self.adapter[name]) for name, matrix in adapter.items()}

    @torch.no_grad()
    def load(self, adapter: Adapter) -> None:
        """Copy in the values of an adapter that is sharded as this one is."""
        for name, matrix in self.adapter.items():
            _shard_of(matrix).copy_(_shard_of(adapter[name]))

    @contextmanager
    def using(self, adapter: Adapter) -> Iterator[None]:
        """Another adapter for a while. PEFT's own switch would flip `requires_grad` behind FSDP2's back."""
        own = self.snapshot()
        try:
            self.load(own if adapter is self.adapter else adapter)
            yield
        finally:
            self.load(own)

    @contextmanager
    def dropping_out(self) -> Iterator[None]:
        """With --lora_dropout on. The model's own dropout stays off."""
        dropouts = [module.lora_dropout for module in self.blocks.modules() if hasattr(module, "lora_dropout")]
        for dropout in dropouts:
            dropout.train()
        try:
            yield
        finally:
            for dropout in dropouts:
                dropout.eval()


def _cut_like(tensor: Tensor, like: Any) -> Tensor:
    return distribute_tensor(tensor.to(like.device, copy=True), like.device_mesh, like.placements, src_data_rank=None)


def _shard_of(tensor: Any) -> Tensor:
    return tensor.to_local().detach()
