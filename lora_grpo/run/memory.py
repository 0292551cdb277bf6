"""How much memory the run has used, what else would fit, and whether the machine is about to run out."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lora_grpo import ranks
from lora_grpo.layers.passes import Pass
from lora_grpo.run.footprint import Sizes

_CGROUP = Path("/sys/fs/cgroup")
_LOW_SHARE, _LOW_BYTES = 0.05, 2 * 10**9  # less than both of these is nearly nothing, on a laptop and on a server
_USABLE = 0.95  # of a GPU's memory; the rest is lost between the allocator's blocks


def peak_gb() -> float:
    """The most that any rank has held so far: torch's tensors on a GPU, else the whole process. All ranks call this."""
    if ranks.device().type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max(ranks.gather(peak)) / 1e9


def fits_whole_base(sizes: Sizes, passes: list[Pass], gradient_checkpointing: bool) -> bool:
    """Whether every rank has room for all blocks, beside the largest of its passes. All ranks call this."""
    tokens = max(sum(len(segment.ids) for segment in batch.segments) for batch in passes)
    needed = sizes.block_bytes + sizes.activations(tokens, gradient_checkpointing)
    # Half is left for what this leaves out: the head, the optimizer, and an engine that samples meanwhile.
    return all(ranks.gather(needed < free() / 2))


def room() -> tuple[float, float, float]:
    """For a run that starts now: this rank's device's free bytes, the most that it could get, and the host's."""
    free_on_host, of_host = (min(some) / ranks.local_size() for some in zip(*_host_limits(), strict=True))
    if ranks.device().type == "cuda":
        return _USABLE * free(), torch.cuda.mem_get_info()[1], free_on_host
    return free_on_host, of_host + psutil.swap_memory().total / ranks.local_size(), free_on_host


def free() -> float:
    """The bytes that this rank could still allocate on its device."""
    if ranks.device().type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return min(left for left, _ in _host_limits()) / ranks.local_size()


def nearly_full() -> bool:
    """Past this, the system kills a process before it can say a word."""
    return any(left < min(_LOW_SHARE * total, _LOW_BYTES) for left, total in _host_limits())


def _host_limits() -> list[tuple[int, int]]:
    """The free and the total bytes of the machine, and of its container."""
    machine = psutil.virtual_memory()
    limits = [(machine.available, machine.total)]
    with suppress(OSError, ValueError, KeyError):  # no container, or one with no limit
        total = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        limits.append((total - int(used["anon"]) - int(used["shmem"]), total))
    return limits
