"""The policy: the base model with its adapter, loaded, patched and sharded, and the adapter's state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import fsdp
import lora
import models
import ranks
from _lora_grpo.layers import patches, paths, proof
from errors import notice
from lora import Adapter
from models import Base


@dataclass
class Policy:
    base: Base
    settings: lora.Settings
    model: Any  # the transformers model, with PEFT's layers in it
    adapter: Adapter  # its trainable parameters, sharded
    fingerprint: str  # of the base weights as they were read
    start: Adapter | None = None  # the adapter of step 0, unless that one changes nothing
    overlay: patches.Overlay = field(default_factory=patches.Overlay)  # where a teacher's adapter goes

    @property
    def layers(self) -> list[str]:
        return lora.adapted(self.adapter)

    def snapshot(self) -> Adapter:
        return {name: weight.detach().clone() for name, weight in self.adapter.items()}

    def switched_off(self) -> Adapter:
        """The adapter with zeros for B."""
        return {n: w.detach().clone() if ".lora_A." in n else torch.zeros_like(w) for n, w in self.adapter.items()}

    def sharded(self, adapter: Adapter) -> Adapter:
        """Whole tensors, which every rank has, cut as the adapter's own are."""
        return {name: fsdp.shard_like(adapter[name], weight) for name, weight in self.adapter.items()}

    @torch.no_grad()
    def load(self, adapter: Adapter) -> None:
        for name, weight in self.adapter.items():
            fsdp.local(weight).copy_(fsdp.local(adapter[name]))

    @contextmanager
    def using(self, adapter: Adapter) -> Iterator[None]:
        """Another adapter for a while. PEFT's own switch would flip `requires_grad` behind FSDP2's back."""
        own = self.snapshot()
        self.load(own if adapter is self.adapter else adapter)
        try:
            yield
        finally:
            self.load(own)

    def set_dropout(self, on: bool) -> None:
        if self.settings.dropout:
            for layer in lora.layers(self.model).values():
                layer.lora_dropout.train(on)


def load_policy(
    base: Base,
    settings: lora.Settings,
    *,
    warm_start: str = "",
    start: Adapter | None = None,
    calibration: Sequence[Tensor] = (),
    gradient_checkpointing: bool = False,
) -> Policy:
    """`start` is the first adapter of the run that this one continues."""
    fingerprint, moved = "", False
    if ranks.rank() == 0:
        model = base.weights()
        fingerprint = models.fingerprint(model)
        if start is None and (settings.rewrites_base or settings.calibrates):
            model.to(ranks.device())  # decompositions are slow on a CPU
        wrapped = lora.inject(model, settings, calibration=calibration, start=start)
        if warm_start:
            notice(lora.warm_start(wrapped, warm_start))
        notice(lora.summary(wrapped))
        moved = any(half.any() for name, half in lora.parameters(model).items() if ".lora_B." in name)
    else:
        model = base.skeleton()
        lora.inject(model, replace(settings, init="true", targets=lora.targets(model, settings)))
    fingerprint, moved = ranks.gather((fingerprint, moved))[0]
    overlay = prepare(model, base, gradient_checkpointing)
    policy = Policy(base, settings, model, lora.parameters(model), fingerprint, overlay=overlay)
    policy.start = policy.snapshot() if moved or settings.rewrites_base else None
    return policy


def prepare(model: Any, base: Base, gradient_checkpointing: bool = False) -> patches.Overlay:
    """Patch a model, find out which path it takes, and shard it. Only rank 0's copy needs weights."""
    overlay = patches.Overlay()
    patches.for_training(model.eval(), overlay, gradient_checkpointing)
    base.why_plain = ranks.gather(proof.why_not(model, ranks.device()) if ranks.rank() == 0 else "")[0]
    if base.why_plain:
        notice(f"{base.name} takes the plain path, which shares no prompt: {base.why_plain}.")
    paths.of(base).prepare(model)
    fsdp.shard(model, lora.blocks(model), base.dtype, ranks.device())
    return overlay
