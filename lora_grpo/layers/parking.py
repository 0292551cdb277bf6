"""--offload_base: the blocks' frozen weights wait in host memory while an engine has the GPU."""

from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from lora_grpo import ranks


class Parking:
    """They never change, so the host's copy is made once. It begins with the weights away."""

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
