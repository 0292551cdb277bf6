"""An SGLang server that we start: its process, and then its command line and its environment.

It listens on loopback alone, under a key that only we know. It cannot outlive us, even if we are killed. When it fails,
the error names the likely cause from its log, since SGLang's own last words are rarely the first thing that went wrong.
"""

from __future__ import annotations

import importlib.util
import math
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lora_grpo import adapters, ranks
from lora_grpo.engines.sglang import naming
from lora_grpo.engines.sglang.server import Server, ServerError
from lora_grpo.errors import notice
from lora_grpo.model.loading import Base

if TYPE_CHECKING:
    from options import Options

_TORCHRUN = re.compile(r"TORCHELASTIC_.*|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME")
_FEWEST_RUNNING = 128  # an evaluation sends more replies than a small step
_MOST_RUNNING = 512  # the largest batch that SGLang itself captures a CUDA graph for, on any GPU
_HOPPER, _BLACKWELL = 9, 10
_START_SECONDS = 1800
_TAIL_LINES = 25
# What the log shows, and what that means. The first that matches is told.
_CAUSES = {
    r"driver on your system is too old|driver version is insufficient": (
        "the NVIDIA driver is too old for this CUDA (see docs/reference/engines.md)"
    ),
    r"(\S+): cannot open shared object file": "the library {0} is missing: add its folder to LD_LIBRARY_PATH",
    r"version .(GLIBC\w*_[\d.]+). not found": "this system's C library lacks {0} (see docs/reference/engines.md)",
    r"no kernel image is available": "SGLang's kernels were not built for this GPU: use --engine_type builtin",
    r"Could not find nvcc|nvcc: (?:not found|No such)|nvcc fatal": (
        "no nvcc that fits torch's CUDA was found: set CUDA_HOME to such a toolkit"
    ),
    r"Failed to find C compiler|(?:c\+\+|g\+\+|gcc): (?:not found|No such)|Python\.h: No such": (
        "SGLang compiles kernels as it starts: install a C++ compiler and Python's headers"
    ),
    r"(?i)not enough (?:gpu )?memory|leave no GPU memory|increase --mem-fraction-static": (
        "its share of the GPU is too small for the model: raise --engine_mem_util or --engine_tp_size"
    ),
    r"CUDA out of memory|OutOfMemoryError": "the GPU is full: lower --engine_mem_util, or add --enable_engine_sleep",
    r"pidfd_getfd": "CUDA IPC is not allowed here: use --sync_method adapter or checkpoint",
    r"No space left on device|Bus error": "a disk or /dev/shm is full: in a container, raise --shm-size",
    r"is not divisible by|% \w*tp_size == 0": "the model cannot be split that way: lower --engine_tp_size",
    r"error: (unrecognized arguments.*|argument .*)": "it does not take its flags ({0}): check its version",
    r"(?m)^ModuleNotFoundError: No module named '(\w+)": "the package {0} is missing (see docs/reference/engines.md)",
}


class OwnServer(Server):
    """Making it starts the process. Call `wait_until_ready` before any other call, and `stop` at the end."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        # Bound but not listening: the server can take this port, and nobody else is offered it meanwhile.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        port = self._port.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}", secrets.token_urlsafe(32))
        self._name = f"lora-grpo-{secrets.token_hex(8)}"
        self._log = log
        folder = tempfile.mkdtemp()
        private = {
            "SGLANG_ADMIN_API_KEY": self._key,  # `ps` would show a flag
            # Its shards meet through a file and loopback; torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        with log.open("ab") as file:
            self._log_start = file.tell()  # what an earlier launch wrote is no evidence about this one
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port), "--served-model-name", self._name],
                env={**env, **private},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._reaper = _reaper(self.process.pid, folder)

    def wait_until_ready(self) -> None:
        """Ours is known by the random name that it serves, since another's may have taken the port."""
        keyless = Server(self.url, "")  # the key must not go to another's server
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ServerError):
                info = keyless.call("/model_info", timeout=5)
                if isinstance(info, dict) and info.get("served_model_name") == self._name:
                    keyless.call("/health", timeout=30)
                    return
            time.sleep(0.5)
        raise self.failure("did not start")

    def failure(self, what: str) -> ServerError:
        with self._log.open("rb") as file:
            file.seek(self._log_start)
            log = file.read().decode(errors="replace")
        cause = likely_cause(log, self.process.poll())
        headline = f"SGLang at {self.url} {what}" + (f". Likely cause: {cause}" if cause else "")
        tail = "\n".join(log.splitlines()[-_TAIL_LINES:])
        return ServerError(f"{headline}\nThe end of {self._log}:\n{tail}")

    def stop(self) -> None:
        self._reaper.communicate()
        self.process.wait()
        self._port.close()


def likely_cause(log: str, status: int | None) -> str:
    """Why a server failed, in one line, from its log and its exit status; empty if they do not tell."""
    # As it starts, SGLang logs its flags, and the import errors of models that it then does without.
    log = re.sub(r"(?m)^.*(server_args=|Ignore import error).*$", "", log)
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, log):
            return cause.format(*found.groups())
    if raised := re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", log):
        return raised[0][:300]  # later ones are the other processes' complaints about the first
    if status == -9:
        return "it was killed, perhaps for lack of host memory"
    return ""


def _reaper(group: int, folder: str) -> subprocess.Popen[bytes]:
    """A shell that kills a process group when our pipe to it closes, as it does however we end."""
    script = 'read _; kill -9 "-$1" 2>/dev/null; rm -rf "$2"'
    command = ["sh", "-c", script, "reaper", str(group), folder]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert reaper.stdin
    return reaper


# The command line and the environment


def command(base: Base, layers: list[str], opts: Options) -> list[str]:
    """Without a GPU, SGLang starts through `sglang_cpu/`, which holds the workarounds that it needs there."""
    on_gpu = ranks.device().type == "cuda"
    module = ["-m", "sglang.launch_server"] if on_gpu else [str(Path(__file__).parents[3] / "sglang_cpu")]
    return [sys.executable, *module, *flags(base, layers, opts)]


def flags(base: Base, layers: list[str], opts: Options) -> list[str]:
    """SGLang's flags for this run. Those in $SGLANG_EXTRA_FLAGS come last, and so they win."""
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
