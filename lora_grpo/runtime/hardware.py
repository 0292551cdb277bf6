"""What this machine can do: whether torch can use its GPU, and which of torch's kernels suit a run."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import torch

from lora_grpo import ranks
from lora_grpo.cli import idle
from lora_grpo.errors import RunError, first_line, notice

if TYPE_CHECKING:
    from options import Options

_AMPERE = (8, 0)  # the first GPUs with bf16 and FlashAttention
# oneDNN and torch each keep a plan for 1,024 shapes, which takes hundreds of MB. Few of ours come again.
_CPU_PLANS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
# In 4 bits, weights are unpacked and freed all the time. In glibc's heap they would leave gaps larger than the model.
_IN_HEAP_4BIT, _IN_HEAP_USUALLY = 6 * 2**20, 32 * 2**20  # bytes of a block. The second is where glibc ends up by itself
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def tuned_for_device(opts: Options) -> Iterator[None]:
    """torch's choice of kernels for a run. Afterwards it is as it was."""
    check_gpu_is_usable()
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    with ExitStack() as stack:
        for name in _CPU_PLANS.keys() - os.environ.keys():
            os.environ[name] = _CPU_PLANS[name]
            stack.callback(os.environ.pop, name, None)
        if opts.load_in_4bit and not _on_gpu():
            _keep_in_heap(_IN_HEAP_4BIT)
            stack.callback(_keep_in_heap, _IN_HEAP_USUALLY)
        # cuDNN plans its attention again for each new shape, and ours never repeat. The next choice is FlashAttention.
        stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        cuda.enable_cudnn_sdp(False)
        # A vision tower's fp32 convolution would round its inputs to 10 bits.
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
        # Newer torches send some calls, such as `bmm` and `rms_norm`, to kernels that they compile at run time. That
        # needs a compiler, and may happen inside the capture of a graph.
        if native := getattr(torch.backends, "python_native", None):
            compiled = {name for language in native.all_dsls for name in native.get_dsl_operations(language)}
            stack.enter_context(native.operations_disabled(*compiled))
        yield


def name_idle_flags(opts: Options) -> None:
    for line in idle.on_device(opts, _on_gpu(), has_flash_attention(), ranks.size()):
        notice(line)


def _keep_in_heap(largest: int) -> None:
    """A larger block goes back to the system as soon as it is freed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, largest)
        mallopt(_M_TRIM_THRESHOLD, 2 * _IN_HEAP_USUALLY)


def check_gpu_is_usable() -> None:
    """Stop where the machine has a GPU that torch cannot use. The run would crash, or take the CPU in silence."""
    if _on_gpu():
        _check_kernels()
        return
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden_on_purpose or not (gpus := nvidia_gpus()):
        return
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA"
    else:
        cause = f"torch was built for CUDA {torch.version.cuda}"
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause += f", and says: {first_line(error)}"
    raise RunError(
        f"nvidia-smi sees a GPU ({gpus[0]}) that torch cannot use: {cause.rstrip('.')}. Install a torch that fits "
        "the driver (see docs/reference/engines.md), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
    )


def check_dtype(dtype: torch.dtype) -> None:
    """Without bf16 in the hardware, the first decode step would crash."""
    if dtype == torch.bfloat16 and _on_gpu() and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise RunError(
            "the run's dtype is bf16, which needs a GPU of compute capability 8.0 or more: give --dtype fp16, or "
            "--dtype auto, which is fp32 for the families that overflow fp16"
        )


def _check_kernels() -> None:
    major, minor = torch.cuda.get_device_capability(ranks.device())
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    # A binary (sm) serves the later cards of its own generation, and PTX (compute) serves all later cards.
    fits = [int(code) <= 10 * major + minor and (kind == "compute" or int(code) // 10 == major) for kind, code in built]
    if built and not any(fits):
        raise RunError(
            f"torch {torch.__version__} has no kernels for this GPU (sm_{major}{minor}), only for "
            f"{', '.join(torch.cuda.get_arch_list())}. Install a build of torch that has them "
            "(https://pytorch.org/get-started/locally/), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )


def has_flash_attention() -> bool:
    """And with it, bf16."""
    return _on_gpu() and torch.cuda.get_device_capability() >= _AMPERE


def nvidia_gpus() -> list[str]:
    """The name and driver of each GPU, as nvidia-smi has them."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
        return [", driver ".join(line.rsplit(", ", 1)) for line in listing.splitlines()]
    return []


def _on_gpu() -> bool:
    return ranks.device().type == "cuda"
