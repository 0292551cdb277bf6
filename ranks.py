"""The process group: NCCL on GPUs or gloo on CPUs for tensors, and always gloo for waiting.

A rank that waits inside NCCL spins on the GPU that the engine needs, and gives up after ten
minutes. So Python objects and barriers go over a gloo group with a long timeout.
"""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")
_PATIENCE = timedelta(hours=24)
_gloo: Any = None


def start() -> None:
    """Join torchrun's ranks, or be the only one. Calling it again does nothing."""
    global _gloo
    if _gloo is not None:
        return
    if device().type == "cuda":
        torch.cuda.set_device(device())
    elif local_size() > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default idles the other cores
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_size()))
    if not dist.is_initialized():
        alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if device().type == "cuda" else "gloo", **alone)
    _gloo = dist.new_group(backend="gloo", timeout=_PATIENCE)


def stop() -> None:
    global _gloo
    if _gloo is not None:
        barrier()
        _gloo = None
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank()


def size() -> int:
    return dist.get_world_size()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def device() -> torch.device:
    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def barrier() -> None:
    dist.barrier(_gloo)


def gather(value: _T) -> list[_T]:
    """Every rank's value, in rank order. This rank's own is the object itself, not a copy."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, _gloo)
        values[rank()] = value
    return values


def free_gpu_cache() -> None:
    """Hand torch's spare GPU memory back, on every rank, before anyone goes on."""
    if device().type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    barrier()
