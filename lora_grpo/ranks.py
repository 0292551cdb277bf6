"""The process group: NCCL on GPUs or gloo on CPUs for tensors, and always gloo for waiting.

A rank that waits inside NCCL spins on the GPU that the engine needs, and gives up after ten
minutes. So Python objects and barriers go over a gloo group with a long timeout.
"""

import ipaddress
import math
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from lora_grpo import progress
from lora_grpo.errors import RunError

_T = TypeVar("_T")
_PATIENCE = timedelta(hours=24)
_gloo: Any = None
_copies: Any = None  # a second gloo group, for `copy_to_first`, which runs beside the next step
_stage = "start-up"


def start() -> None:
    """Join torchrun's ranks, or be the only one. Calling it again does nothing."""
    global _gloo, _copies
    if _gloo is not None:
        return
    if device().type == "cuda":
        torch.cuda.set_device(device())
    elif local_size() > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default idles the other cores
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_size()))
    if not dist.is_initialized():
        _join()
    _gloo, _copies = (dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2))


def stop() -> None:
    global _gloo, _copies
    if _gloo is not None:
        barrier()
        _gloo = _copies = None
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


def broadcast(value: _T, sender: int = 0) -> _T:
    """The value of the rank `sender`."""
    values = [value]
    if size() > 1:
        dist.broadcast_object_list(values, sender, _gloo)
    return values[0]


def copy_to_first(tensors: list[Tensor]) -> Callable[[], list[list[Tensor]]]:
    """Start to copy tensors of one dtype, as they are now, without waiting and without using GPU memory.

    Every rank then calls the result, from any thread. On rank 0 it gives each rank's tensors; elsewhere, nothing.
    """
    shapes = gather([tuple(tensor.shape) for tensor in tensors])
    own = [_cpu_copy(tensor) for tensor in tensors]
    copied = torch.cuda.Event(blocking=True) if device().type == "cuda" else None
    if copied:
        copied.record()

    def finish() -> list[list[Tensor]]:
        if copied:
            copied.synchronize()
        if rank() > 0:
            dist.send(torch.cat([tensor.flatten() for tensor in own]), 0, _copies)
            return []
        copies = [own]
        for sender in range(1, size()):
            sizes = [math.prod(shape) for shape in shapes[sender]]
            flat = torch.empty(sum(sizes), dtype=own[0].dtype)
            dist.recv(flat, sender, _copies)
            copies.append([part.view(shape) for part, shape in zip(flat.split(sizes), shapes[sender], strict=True)])
        return copies

    return finish


def _cpu_copy(tensor: Tensor) -> Tensor:
    if device().type == "cpu":  # this takes no memory until the original is next written, after a step's passes
        return torch._lazy_clone(tensor)
    # The GPU makes the copy before any later update. What --adam_offload has moved off it is never written in place.
    return tensor.to("cpu", non_blocking=True)


def now_in(stage: str) -> None:
    """Note what this rank is doing, for the message if it hangs. Reading its stack from another thread can crash it."""
    global _stage
    _stage = stage
    progress.now_in(stage)


def stage() -> str:
    return _stage


def wait_for_device() -> None:
    """Until this returns, a `non_blocking` copy to the CPU may be incomplete."""
    if device().type == "cuda":
        torch.cuda.synchronize()


def free_gpu_cache() -> None:
    """Hand torch's spare GPU memory back, on every rank, before anyone goes on."""
    wait_for_device()
    if device().type == "cuda":
        torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    barrier()


def _join() -> None:
    backend = "nccl" if device().type == "cuda" else "gloo"
    if "RANK" not in os.environ:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    _check_launcher()
    store, own_rank, world_size = next(dist.rendezvous("env://"))  # kept, since rank 0 may be its server
    if world_size > local_size():
        _keep_gloo_off_loopback(store, own_rank, world_size)
    dist.init_process_group(backend)


def _check_launcher() -> None:
    """If torchrun was killed while this rank was starting, torch would go on calling it for many minutes."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get("GROUP_RANK") == "0":
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            socket.create_connection((host, port), timeout=60).close()
        except OSError as error:
            raise RunError(f"torchrun does not answer at {host}:{port} ({error})") from error


def _keep_gloo_off_loopback(store: dist.Store, own_rank: int, world_size: int) -> None:
    """gloo listens at the host name's address, which many systems set to loopback, out of other machines' reach."""
    # The master may know even itself by loopback alone, so the ranks tell each other where they find it.
    store.set(f"master_address/{own_rank}", _address_of(os.environ["MASTER_ADDR"]))
    found = [store.get(f"master_address/{other}").decode() for other in range(world_size)]
    masters = [address for address in (found[own_rank], *found) if not _is_loopback(address)]
    if not masters or "GLOO_SOCKET_IFNAME" in os.environ or not _is_loopback(_address_of(socket.gethostname())):
        return
    with socket.socket(socket.AF_INET6 if ":" in masters[0] else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((masters[0], int(os.environ["MASTER_PORT"])))  # this sends nothing; it only picks a route
        own_address = route.getsockname()[0]
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return
    raise RunError(f"this machine's name leads to loopback: set GLOO_SOCKET_IFNAME to the way to {masters[0]}")


def _address_of(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except socket.gaierror:
        return "127.0.0.1"  # as gloo does


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
