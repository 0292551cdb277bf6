"""An SGLang server that we start: on loopback, unable to outlive us, and with a cause when it fails."""

import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lora_grpo.engines.sglang.server import Server, ServerError

_START_SECONDS = 1800
_TAIL_LINES = 25
# What the log shows, and what that means. The first that matches is told.
_CAUSES = {
    r"driver on your system is too old|driver version is insufficient": (
        "the NVIDIA driver is too old for this CUDA (see docs/engines.md)"
    ),
    r"(\S+): cannot open shared object file": "the library {0} is missing: add its folder to LD_LIBRARY_PATH",
    r"version .(GLIBC\w*_[\d.]+). not found": "this system's C library lacks {0} (see docs/engines.md)",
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
    r"(?m)^ModuleNotFoundError: No module named '(\w+)": "the package {0} is missing (see docs/engines.md)",
}


class OwnServer(Server):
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
