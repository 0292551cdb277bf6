"""The command line and the environment of a server that we start."""

from __future__ import annotations

import importlib.util
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lora_grpo import adapters, ranks
from lora_grpo.engines.sglang import naming
from lora_grpo.errors import notice
from lora_grpo.model.loading import Base

if TYPE_CHECKING:
    from options import Options

_TORCHRUN = re.compile(r"TORCHELASTIC_.*|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME")
_FEWEST_RUNNING = 128  # an evaluation sends more replies than a small step
_MOST_RUNNING = 512  # the largest batch that SGLang itself captures a CUDA graph for, on any GPU
_HOPPER, _BLACKWELL = 9, 10


def command(base: Base, layers: list[str], opts: Options) -> list[str]:
    on_gpu = ranks.device().type == "cuda"
    module = ["-m", "sglang.launch_server"] if on_gpu else [str(Path(__file__).parents[3] / "sglang_cpu")]
    return [sys.executable, *module, *flags(base, layers, opts)]


def flags(base: Base, layers: list[str], opts: Options) -> list[str]:
    words = ["--model-path", base.name, "--dtype", str(base.dtype).removeprefix("torch.")]
    words += ["--tp-size", str(opts.engine_tp_size)]
    words += ["--random-seed", str((opts.seed + ranks.rank()) % 2**32)]  # no two servers draw the same noise
    if base.four_bits:
        words += ["--quantization", "bitsandbytes", "--load-format", "bitsandbytes"]
    if opts.sync_method == "adapter":
        # With `all`, SGLang would also slow down the experts and the embeddings.
        kinds = sorted(set(map(adapters.kind, layers)) & naming.PROJECTIONS)
        words += ["--enable-lora", "--max-lora-rank", str(opts.lora_rank), "--lora-target-modules", *kinds]
        words += ["--max-device-loras", str(opts.max_staleness + 2)]
    if ranks.device().type == "cuda":
        words += _gpu_flags(base, opts)
    elif "linear_attention" in (getattr(base.config.get_text_config(), "layer_types", None) or ()):
        words += ["--disable-radix-cache"]  # on a CPU it cannot cache a recurrent state
    return words + shlex.split(os.environ.get("SGLANG_EXTRA_FLAGS", ""))


def _gpu_flags(base: Base, opts: Options) -> list[str]:
    # The server sees the same GPUs under the same numbers as we do, so CUDA IPC handles need no translation.
    words = ["--base-gpu-id", str(ranks.local_rank())]
    words += ["--mem-fraction-static", str(opts.engine_mem_util)]
    words += ["--max-running-requests", str(_running_requests(opts))]
    text = base.config.get_text_config()
    if opts.enable_engine_sleep:
        words += ["--enable-memory-saver"]
        if getattr(text, "hidden_size_per_layer_input", 0):
            # Gemma 4's two scales for these inputs are neither weights nor buffers there: no sync restores them.
            words += ["--enable-weights-cpu-backup"]
    if getattr(text, "use_bidirectional_attention", None) == "vision":
        words += ["--chunked-prefill-size", "-1"]  # Gemma 4's image tokens must all see each other
    if not _has_nvcc():
        notice(
            "No nvcc of CUDA {}.{} or newer was found, so SGLang does without FlashInfer, which compiles with it. "
            "CUDA_HOME can name one.".format(*_oldest_nvcc())
        )
        words += ["--sampling-backend", "pytorch"]
        if torch.cuda.get_device_capability()[0] != _HOPPER:  # there it picks FlashAttention 3, which comes compiled
            words += ["--attention-backend", "triton"]
        elif base.config.model_type.startswith("qwen3_vl"):  # but for this family it would decode with FlashInfer
            words += ["--attention-backend", "fa3"]
    return words


def _running_requests(opts: Options) -> int:
    """The replies that one server has at once. SGLang captures CUDA graphs up to this size, and runs no more."""
    servers = ranks.size() // opts.engine_tp_size
    groups = math.ceil(opts.rollout_batch_size / servers) * (opts.max_staleness + 1)
    return min(max(groups * opts.n_samples_per_prompt, _FEWEST_RUNNING), _MOST_RUNNING)


def _has_nvcc() -> bool:
    """Whether the system's toolkit, found as SGLang finds it, can build its kernels."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    with suppress(OSError, subprocess.SubprocessError):
        if release := re.search(r"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "--version"], text=True)):
            return (int(release[1]), int(release[2])) >= _oldest_nvcc()
    return False


def _oldest_nvcc() -> tuple[int, int]:
    """The first that knows both C++20 and this GPU."""
    return (12, 8) if torch.cuda.get_device_capability()[0] >= _BLACKWELL else (12, 0)


def environment() -> dict[str, str]:
    """Ours, less what would make the server join torchrun's ranks or break its sleep."""
    env = {name: value for name, value in os.environ.items() if not _TORCHRUN.fullmatch(name)}
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments" in env.get(name, ""):
            del env[name]
    env["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    if ranks.device().type == "cuda":
        # The memory saver is preloaded and needs libcudart before torch has loaded pip's copy.
        _append(env, "LD_LIBRARY_PATH", sorted({str(file.parent) for file in _from_pip("lib/libcudart.so*")}))
        _append(env, "PATH", [str(Path(sys.executable).parent)])  # for ninja, where the venv is not activated
        # SGLang's own kernels make do with the nvcc that pip brings, but it prefers the system's, however old.
        if not _has_nvcc() and (compilers := _from_pip("bin/nvcc")):
            env["CUDA_HOME"] = str(compilers[-1].parents[1])
    return env


def _from_pip(pattern: str) -> list[Path]:
    """Files of NVIDIA's wheels."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    return sorted(file for root in roots or () for file in Path(root).glob(f"*/{pattern}"))


def _append(env: dict[str, str], name: str, folders: list[str]) -> None:
    env[name] = os.pathsep.join(filter(None, [env.get(name), *folders]))
