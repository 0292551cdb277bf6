"""The policy: a PEFT model whose transformer layers are sharded with FSDP2.

Rank 0 alone reads the weights, and hands them out a layer at a time. The embeddings, the head and
the vision tower stay whole on every rank: they are frozen, FSDP2 would keep the first two gathered
for a whole pass anyway, and ranks do not have the same number of images to run the tower on.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

import logprobs
import lora
import ranks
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

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(".lora_A.weight") for name in self.adapter if ".lora_A." in name]

    def snapshot(self) -> Adapter:
        return {name: weight.detach().clone() for name, weight in self.adapter.items()}

    def switched_off(self) -> Adapter:
        return {name: weight.detach() * (".lora_A." in name) for name, weight in self.adapter.items()}

    def sharded(self, adapter: Adapter) -> Adapter:
        """Whole tensors, which every rank has, cut as the adapter's own are."""
        return {name: shard_like(adapter[name], weight) for name, weight in self.adapter.items()}

    @torch.no_grad()
    def load(self, adapter: Adapter) -> None:
        for name, weight in self.adapter.items():
            local(weight).copy_(local(adapter[name]))

    @contextmanager
    def using(self, adapter: Adapter) -> Iterator[None]:
        """Another adapter for a while. PEFT's own switch would flip `requires_grad` behind FSDP2's back."""
        own = self.snapshot()
        self.load(own if adapter is self.adapter else adapter)
        yield
        self.load(own)

    def set_dropout(self, on: bool) -> None:
        if self.settings.dropout:
            for layer in lora.layers(self.model).values():
                layer.lora_dropout.train(on)


def whole(tensor: Tensor) -> Tensor:
    """All of a sharded tensor. Every rank must call this together."""
    with torch.no_grad():
        return local(tensor.full_tensor() if isinstance(tensor, DTensor) and ranks.size() > 1 else tensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, not a copy."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def shard_like(tensor: Tensor, like: Tensor) -> Tensor:
    assert isinstance(like, DTensor)
    return distribute_tensor(tensor.to(like.device, copy=True), like.device_mesh, like.placements, src_data_rank=None)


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
        fingerprint = _fingerprint(model)
        if start is None and (settings.rewrites_base or settings.calibrates):
            model.to(ranks.device())  # decompositions are slow on a CPU
        wrapped = lora.inject(model, settings, calibration=calibration, start=start)
        if warm_start:
            notice(lora.warm_start(wrapped, warm_start))
        notice(lora.summary(wrapped))
        moved = any(half.any() for name, half in lora.parameters(model).items() if ".lora_B." in name)
    else:
        model = base.skeleton()
        lora.inject(model, lora.Settings(settings.rank, settings.alpha, settings.dropout, settings.targets))
    model.eval()
    fingerprint, moved = ranks.gather((fingerprint, moved))[0]
    for layer in lora.layers(model).values():
        layer.forward = partial(_lora_forward, layer)
    if base.shares_prompts:
        logprobs.share_prompts(model)
    else:
        notice(f"{base.name} takes the plain path, which shares no prompt: {logprobs.why_not_shared(base.config)}.")
    if gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        for block in lora.blocks(model):
            block.training = True  # the block's flag alone: it turns on recomputation, and no dropout
    elif base.shares_prompts:
        for mlp in (block.get_submodule("mlp") for block in lora.blocks(model)):
            mlp.forward = partial(_mlp_forward, mlp)
    _shard(model, base.dtype)
    policy = Policy(base, settings, model, lora.parameters(model), fingerprint)
    policy.start = policy.snapshot() if moved or settings.rewrites_base else None
    return policy


def _fingerprint(model: Any) -> str:
    """Tells base models apart, whatever their names and dtypes, by the first numbers of every matrix."""
    firsts = (weight.detach().flatten()[:16].bfloat16().tolist() for weight in model.parameters() if weight.dim() == 2)
    return hashlib.sha256(repr(sorted(firsts)).encode()).hexdigest()[:16]


def _shard(model: Any, dtype: torch.dtype) -> None:
    device, blocks = ranks.device(), lora.blocks(model)
    mesh = init_device_mesh(device.type, (ranks.size(),))
    # The adapter is stored and reduced in fp32, but gathered, and so multiplied, in the base's dtype.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def receive(weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            kind = torch.float32 if weight.requires_grad else dtype
            data = (
                torch.empty(weight.shape, dtype=kind, device=device) if weight.is_meta else weight.data.to(device, kind)
            )
            dist.broadcast(data, 0)
            torch.utils.swap_tensors(weight, nn.Parameter(data, weight.requires_grad))  # ties survive

    in_blocks = {id(weight) for weight in blocks.parameters()}
    receive(weight for weight in model.parameters() if id(weight) not in in_blocks)
    for block in blocks:
        receive(block.parameters())
        # One rank has nobody to share frozen weights with, and gathering them would only copy them.
        ignored = {weight for weight in block.parameters() if not weight.requires_grad and ranks.size() == 1}
        fully_shard(block, mesh=mesh, mp_policy=precision, ignored_params=ignored, reshard_after_forward=True)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device).contiguous())
            dist.broadcast(getattr(module, name), 0)
    rest = {weight for weight in model.parameters() if not isinstance(weight, DTensor)}
    fully_shard(model.get_decoder(), mesh=mesh, mp_policy=precision, ignored_params=rest)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """What PEFT's layer computes, without its casts and temporaries."""
    rows, base = x.reshape(-1, x.shape[-1]), layer.base_layer
    low = F.linear(layer.lora_dropout["default"](rows), layer.lora_A["default"].weight) * layer.scaling["default"]
    # The large product comes last, so that a recomputation, which needs only its inputs, stops before it.
    return F.linear(low, layer.lora_B["default"].weight, base.bias).addmm_(rows, base.weight.T).view(*x.shape[:-1], -1)


def _mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    """A gated MLP that keeps two of its four wide activations, and makes the others again in the backward pass."""

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    return checkpoint(rest, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False)
