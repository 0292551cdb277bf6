"""FSDP2 for a model with a LoRA adapter: sharding it, and the little that other code needs to know of shards.

Rank 0 alone has read the weights, and hands them out a layer at a time. The embeddings, the head and
the vision tower stay whole on every rank: they are frozen, FSDP2 would keep the first two gathered
for a whole pass anyway, and ranks do not have the same number of images to run the tower on.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in torch 2.11


def shard(model: Any, blocks: nn.ModuleList, dtype: torch.dtype, device: torch.device, frozen: bool = True) -> None:
    """Every rank calls this with the same model, whose parameters need values on rank 0 only.

    Without `frozen`, only the adapter is sharded: for ranks that must hold the base whole anyway, to sample from it.
    """
    size = dist.get_world_size()
    frozen = frozen and size > 1  # one rank has nobody to share them with, and gathering would only copy them
    mesh = init_device_mesh(device.type, (size,))
    # The adapter is stored and reduced in fp32, but gathered, and so multiplied, in the base's dtype.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    in_blocks = set(blocks.parameters())
    _receive([weight for weight in model.parameters() if weight not in in_blocks], dtype, device)
    for block in blocks:
        _receive(block.parameters(), dtype, device)
        ignored = {weight for weight in block.parameters() if not (weight.requires_grad or frozen)}
        fully_shard(block, mesh=mesh, mp_policy=precision, ignored_params=ignored, reshard_after_forward=True)
    _receive_buffers(model, device)
    rest = {weight for weight in model.parameters() if not isinstance(weight, DTensor)}
    fully_shard(model.get_decoder(), mesh=mesh, mp_policy=precision, ignored_params=rest)


def _receive(weights: Iterable[nn.Parameter], frozen_dtype: torch.dtype, device: torch.device) -> None:
    """Give every rank the values of rank 0, on its device. The adapter is in fp32."""
    for weight in weights:
        dtype = torch.float32 if weight.requires_grad else frozen_dtype
        if not weight.is_floating_point():  # packed in 4 bits
            dtype = weight.dtype
        if weight.is_meta:
            data = torch.empty(weight.shape, dtype=dtype, device=device)
        else:
            data = weight.data.to(device, dtype).contiguous()
        dist.broadcast(data, 0)
        torch.utils.swap_tensors(weight, nn.Parameter(data, weight.requires_grad))  # ties survive


def _receive_buffers(model: nn.Module, device: torch.device) -> None:
    owners = [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]
    if not owners:  # torch cannot broadcast an empty list
        return
    dtypes = [getattr(module, name).dtype for module, name in owners]
    dist.broadcast_object_list(dtypes, 0)  # loading keeps some in fp32, which building from a config does not
    for (module, name), dtype in zip(owners, dtypes, strict=True):
        setattr(module, name, getattr(module, name).to(device, dtype).contiguous())
        dist.broadcast(getattr(module, name), 0)


@contextmanager
def kept_whole(blocks: nn.ModuleList) -> Iterator[None]:
    """Gather the frozen weights once, for all passes within this block. Only the adapter is gathered in each."""
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(_kept_whole(block))
        yield


@contextmanager
def _kept_whole(block: Any) -> Iterator[None]:
    shards = [weight for weight in block.parameters() if weight.requires_grad]
    block.set_reshard_after_forward(False)
    block.set_reshard_after_backward(False)
    try:
        with block.register_forward_pre_hook(partial(_gather_again, shards)):  # it runs after FSDP2's own
            yield
    finally:
        block.set_reshard_after_forward(True)
        block.set_reshard_after_backward(True)
        block.reshard()


@torch.no_grad()
def _gather_again(shards: list[Any], block: nn.Module, inputs: Any) -> None:
    """FSDP2 keeps all of a block gathered or none, so its copy of the adapter would miss every update."""
    if copies := [weight.data for weight in block.parameters() if weight.requires_grad]:
        for copy, gathered in zip(copies, _gathered(shards, copies[0].dtype), strict=True):
            copy.copy_(gathered)


@torch.no_grad()
def whole(tensor: Tensor) -> Tensor:
    """All of a sharded tensor. Every rank must call this together."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh.size() == 1:
        return local(tensor)
    if not tensor.placements[0].is_shard():  # a norm, of which each rank has a share
        return tensor.full_tensor()
    return _gathered([tensor], tensor.dtype)[0]


def _gathered(sharded: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each of them whole, in one collective.

    `full_tensor` would use gloo's coalesced gather, after which two of its threads can free the same memory.
    """
    size, shards = dist.get_world_size(), [local(tensor).flatten() for tensor in sharded]
    widths = [math.ceil(len(tensor) / size) * math.prod(tensor.shape[1:]) for tensor in sharded]  # with the padding
    everyones = shards[0].new_empty(size, sum(widths), dtype=dtype)
    mine = everyones[dist.get_rank()]
    for place, shard in zip(mine.split(widths), shards, strict=True):
        place[: len(shard)] = shard
    _all_gather(everyones.flatten(), mine)
    pairs = zip(sharded, everyones.split(widths, 1), strict=True)
    return [parts.flatten()[: tensor.numel()].view(tensor.shape) for tensor, parts in pairs]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, not a copy."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
