"""In place of SGLang's compiled kernels on a CPU: any name imports, and calling it is an error."""

import functools
import gc
import multiprocessing
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from .qwen3_5 import OPERATORS


def __getattr__(name: str) -> Callable[..., None]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"sgl_kernel.{name} is not available on a CPU")

    return missing


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """32 random bits for each seed, position and column. Not the real hash, so a GPU draws other tokens."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = [torch.Generator().manual_seed(hash(key) % 2**63) for key in keys]
    return torch.stack([torch.randint(2**32, columns.shape, generator=generator) for generator in generators])


def _unpinned(factory: Callable[..., torch.Tensor]) -> Any:
    return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)


# The LoRA code asks for pinned memory, which torch refuses without an accelerator. torch must list
# the real factories first, or `with torch.device("meta")` would miss them.
torch.utils._device._device_constructors()
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda self: self  # type: ignore[method-assign, assignment, misc]

for _name, _operator in OPERATORS.items():
    setattr(torch.ops.sgl_kernel, _name, _operator)

# A CUDA build of torch answers "cuda" here even without a GPU, and going to sleep would then crash.
torch.get_device_module = lambda device=None: torch.cpu  # type: ignore[assignment]

# SGLang spawns its processes, as CUDA demands, and each imports everything again. Forking halves the start.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda method, force=False: None

# On a CPU, every flush of the cache collects garbage, and so every sync would walk all that was imported.
gc.collect = functools.partial(gc.collect, 1)  # Python still collects the oldest objects when they have grown
