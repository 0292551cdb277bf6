"""One SGLang HTTP server: start it, call it, notice that it died or stalled, and stop it."""

import importlib.metadata
import importlib.util
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests

from errors import RunError, notice

VERSION = "1.0.1"
_START_SECONDS, _CALL_SECONDS, _HEALTH_SECONDS = 1800, 600, 30
_TORCHRUN = re.compile(r"TORCHELASTIC_.*|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME")
# A long request is silent, so keep-alives hold its connection open and show when it is lost.
_SOCKET = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
_SOCKET += [(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)] if sys.platform == "linux" else []


class ServerError(RunError):
    """A server refused a call, or did not answer it."""


def why_unavailable(config: Any) -> str:
    """Why the installed SGLang cannot serve this model; empty if it can. Importing SGLang would take long."""
    spec = importlib.util.find_spec("sglang")
    if not (spec and spec.origin):
        return "SGLang is not installed (see docs/engines.md)"
    architecture = (config.architectures or [config.model_type])[0]
    entry = re.compile(rf"^EntryClass = [^=]*\b{architecture}\b", re.MULTILINE)
    if not any(entry.search(file.read_text()) for file in Path(spec.origin).with_name("srt").glob("models/**/*.py")):
        return f"SGLang has no implementation of {architecture}"
    check_version(importlib.metadata.version("sglang"))
    return ""


def check_version(found: str) -> None:
    if found != VERSION:
        notice(f"Warning: SGLang {found} was found, but only {VERSION} is supported: pip install sglang=={VERSION}")


class Server:
    """A server that is already running. We never stop it."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self._key = url.rstrip("/"), key
        self.lock = threading.RLock()  # held by calls that must not meet a health check

    def call(self, path: str, body: Any = None, timeout: float | None = _CALL_SECONDS) -> Any:
        """GET, or POST `body`. SGLang reports some failures with status 200, so the reply is read too."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with requests.Session() as session:
                session.trust_env = False  # no proxy gets our key
                adapter: Any = session.get_adapter(self.url)
                adapter.init_poolmanager(1, 1, socket_options=_SOCKET)
                method = "GET" if body is None else "POST"
                response = session.request(method, self.url + path, json=body, headers=headers, timeout=(10, timeout))
        except requests.RequestException as error:
            raise self.failure(f"did not answer {path} ({type(error).__name__})") from error
        answer: Any = response.text
        with suppress(ValueError):
            answer = response.json()
        if not response.ok or (isinstance(answer, dict) and answer.get("success") is False):
            hint = "; is $SGLANG_ADMIN_API_KEY its --admin-api-key?" if response.status_code in (401, 403) else ""
            raise self.failure(f"refused {path} (HTTP {response.status_code}): {response.text[:500]}{hint}")
        return answer

    def healthy(self) -> bool:
        """Whether it has produced any token within about 20 seconds."""
        with self.lock, suppress(ServerError):
            self.call("/health_generate", timeout=_HEALTH_SECONDS)
            return True
        return False

    def failure(self, what: str) -> ServerError:
        return ServerError(f"SGLang at {self.url} {what}")

    def stop(self) -> None:
        pass


class OwnServer(Server):
    """A server that we start, on loopback, and that cannot outlive this process."""

    def __init__(self, flags: Sequence[str], log: Path, on_cpu: bool, threads: int) -> None:
        # Bound but not listening: the server can take this port, and nobody else is offered it meanwhile.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        port = self._port.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}", secrets.token_urlsafe(32))
        self._log, self._name, self._folder = log, f"lora-grpo-{secrets.token_hex(8)}", tempfile.mkdtemp()
        env = {name: value for name, value in os.environ.items() if not _TORCHRUN.fullmatch(name)}
        env = {name: value for name, value in env.items() if "expandable_segments" not in value}  # it breaks sleep
        env |= {"SGLANG_ADMIN_API_KEY": self._key, "OMP_NUM_THREADS": str(threads)}  # `ps` would show a flag
        # Its shards meet through a file and loopback; torch's TCP store would listen on every interface.
        env |= {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._folder}/store"}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        module = [str(Path(__file__).parents[2] / "sglang_cpu")] if on_cpu else ["-m", "sglang.launch_server"]
        address = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", self._name]
        with log.open("a") as file:
            self.process = subprocess.Popen(
                [sys.executable, *module, *address, *flags],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        # The pipe closes however we end, SIGKILL included, and then this kills the server's process group.
        script = f"read _; kill -9 -{self.process.pid} 2>/dev/null"
        self._reaper = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            # The name is checked without the key, which must not go to another's server.
            with suppress(ServerError):
                info = Server(self.url, "").call("/model_info", timeout=5)
                if isinstance(info, dict) and info.get("served_model_name") == self._name:
                    Server(self.url, "").call("/health", timeout=30)
                    return
            time.sleep(0.5)
        raise self.failure("did not start")

    def failure(self, what: str) -> ServerError:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-25:])
        return ServerError(f"SGLang at {self.url} {what}. The end of {self._log}:\n{tail}")

    def stop(self) -> None:
        self._reaper.communicate()
        self.process.wait()
        self._port.close()
        shutil.rmtree(self._folder, ignore_errors=True)
