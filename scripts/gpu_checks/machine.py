"""What this machine has: for the head of the report, and for skipping checks."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
from contextlib import suppress

import torch

from lora_grpo.errors import RunError
from lora_grpo.runtime import hardware

_PACKAGES = ("torch", "transformers", "peft", "bitsandbytes", "triton", "sglang", "sglang-kernel", "flashinfer-python")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def description() -> str:
    versions = []
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    settings = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    return (
        f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores\n"
        f"{', '.join(versions)}\n"
        f"GPUs: {'; '.join(hardware.nvidia_gpus()) or 'none'}. torch's CUDA: {torch.version.cuda}. "
        f"nvcc: {shutil.which('nvcc')}. {' '.join(settings)}\n"
    )


def why_no_gpu() -> str:
    try:
        hardware.check_gpu_is_usable()
    except RunError as error:
        return str(error)
    return "" if torch.cuda.is_available() else "torch sees no GPU; --device cpu runs the same checks without one"


def why_one_rank() -> str:
    return "one GPU" if torch.cuda.device_count() == 1 else ""


def why_no_bf16() -> str:
    lacks_it = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "this GPU has no bf16" if lacks_it else ""


def why_no_nf4() -> str:
    return "" if importlib.util.find_spec("bitsandbytes") else "bitsandbytes is not installed"
