"""How much memory the run has used, and whether the machine is about to run out."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import ranks

_CGROUP = Path("/sys/fs/cgroup")
_LOW_SHARE, _LOW_BYTES = 0.05, 2 * 10**9  # less than both of these is nearly nothing, on a laptop and on a server


def peak_gb() -> float:
    """The most that any rank has held so far: torch's tensors on a GPU, else the whole process. All ranks call this."""
    if ranks.device().type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max(ranks.gather(peak)) / 1e9


def nearly_full() -> bool:
    """Of the machine's memory, or its container's. Past that, the system kills a process before it can say a word."""
    machine = psutil.virtual_memory()
    limits = [(machine.available, machine.total)]
    with suppress(OSError, ValueError, KeyError):  # no container, or one with no limit
        total = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        limits.append((total - int(used["anon"]) - int(used["shmem"]), total))
    return any(free < min(_LOW_SHARE * total, _LOW_BYTES) for free, total in limits)
