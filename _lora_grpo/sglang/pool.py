"""The SGLang servers that one rank speaks to: which gets a group, which has which adapter, and which is down.

A whole group goes to one server, so that its prompt is cached once. A server that fails or stalls
is dropped, and the others redo its groups.
"""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from _lora_grpo.sglang.server import Server, ServerError
from engine import Reply, Request
from errors import RunError, first_line, notice

_QUIET_SECONDS, _STALL_CHECKS = 15, 3  # a busy server that is quiet this long is asked; it may fail that often


@dataclass
class Job:
    body: dict[str, Any]  # for /generate
    read: Callable[[dict[str, Any], Server], Reply]  # one of the answers to it
    tries: int = 0


@dataclass(eq=False)
class Host:
    """What we know of one server."""

    server: Server
    shards: int = 1
    model: str = ""  # of a user's server, which is taken back if it returns with this model
    down: ServerError | None = None
    adapters: set[str] = field(default_factory=set)
    jobs: dict[Request, Job] = field(default_factory=dict)
    tokens: float = 1.0  # sampled lately, over ...
    seconds: float = 1e-3  # ... this much busy time
    heard: float = 0.0  # when it last finished a group, or got work after being idle


class Pool:
    def __init__(self) -> None:
        self.hosts: list[Host] = []
        self._changed = threading.Condition()  # guards every host's `jobs`
        self._closed = threading.Event()
        self._adapters: dict[str, tuple[dict[str, Any], Callable[[], str]]] = {}  # those in use; see `add_adapter`

    def add(self, host: Host) -> None:
        self.hosts.append(host)
        threading.Thread(target=self._watch, args=(host,), daemon=True).start()

    def dispatch(self, request: Request, job: Job) -> None:
        """Start a group on the server that should be free soonest."""
        with self._changed:
            hosts = self.hosts if request.server is None else [self.hosts[request.server]]
            if not (up := [host for host in hosts if not host.down]) or job.tries > len(hosts):
                request.replies.set_exception(_none_left(hosts))
                return
            host = min(up, key=lambda host: len(host.jobs) * host.seconds / host.tokens)
            host.heard = host.heard if host.jobs else time.monotonic()
            host.jobs[request] = job = replace(job, tries=job.tries + 1)
        threading.Thread(target=self._generate, args=(host, request, job), daemon=True).start()

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not any(host.jobs for host in self.hosts))

    def call(self, path: str, body: dict[str, Any]) -> None:
        """Make a call that every server must take."""
        for host in self.hosts:
            with host.server.lock:
                if host.down:
                    raise host.down
                host.server.call(path, body)

    def add_adapter(self, name: str, config: dict[str, Any], payload: Callable[[], str]) -> None:
        """Load it everywhere, and unload those that no group in flight names. `payload` gives one shard's tensors."""
        self._adapters[name] = config, payload
        with self._changed:
            in_use = {name, *(job.body["lora_path"] for host in self.hosts for job in host.jobs.values())}
        for host in self.hosts:
            try:
                if not host.down:
                    _unload(host, host.adapters - in_use)
                    self._ensure_adapter(host, name)
                    host.tokens, host.seconds = host.tokens * 0.7, host.seconds * 0.7  # speeds change
            except ServerError as error:
                self._drop(host, error)
        if all(host.down for host in self.hosts):
            raise _none_left(self.hosts)
        self._adapters = {key: how for key, how in self._adapters.items() if key in in_use}

    def close(self) -> None:
        """Leave a user's servers as they were, and stop our own."""
        self._closed.set()
        for host in self.hosts:
            if host.model and not host.down:
                with suppress(ServerError):
                    _unload(host, host.adapters, timeout=5)
            host.server.stop()

    def _generate(self, host: Host, request: Request, job: Job) -> None:
        result: list[Reply] | Exception
        try:
            self._ensure_adapter(host, job.body["lora_path"])
            answer = host.server.call("/generate", job.body, timeout=None)  # `_watch` notices a stall
            result = [job.read(one, host.server) for one in (answer if isinstance(answer, list) else [answer])]
        except Exception as error:
            result = error
        with self._changed:
            if host.jobs.get(request) is not job:
                return  # it was given to another server meanwhile
            if isinstance(result, ServerError):
                return self._drop(host, result)
            del host.jobs[request]
            self._changed.notify_all()
            if isinstance(result, Exception):
                return request.replies.set_exception(result)
            host.tokens += sum(len(reply.ids) for reply in result)
            host.seconds, host.heard = host.seconds + time.monotonic() - host.heard, time.monotonic()
        request.replies.set_result(result)

    def _drop(self, host: Host, cause: ServerError) -> None:
        """Stop using a server, and have the others redo its work."""
        with self._changed:
            if not host.down and len(self.hosts) > 1:
                notice(f"Warning: {first_line(cause)}. Its work goes to the other servers.")
            host.down, jobs, host.jobs = cause, host.jobs, {}
            for request, job in jobs.items():
                self.dispatch(request, job)
            self._changed.notify_all()

    def _watch(self, host: Host) -> None:
        """Drop a server that stalls, and take a user's back when it returns."""
        misses = 0
        while not self._closed.wait(1):
            if host.down and host.model:
                with suppress(ServerError):
                    info = host.server.call("/model_info", timeout=5)
                    if info["model_path"] == host.model and host.server.healthy():
                        host.adapters, host.down, misses = set(), None, 0  # its next request brings the adapter
                        notice(f"SGLang at {host.server.url} is back.")
            elif host.jobs and time.monotonic() - host.heard > _QUIET_SECONDS:
                misses = 0 if host.server.healthy() else misses + 1
                if misses >= _STALL_CHECKS:
                    self._drop(host, host.server.failure("has stalled"))
                self._closed.wait(0 if misses else _QUIET_SECONDS)

    def _ensure_adapter(self, host: Host, name: str | None) -> None:
        if not name or name in host.adapters:
            return
        with host.server.lock:
            if name in host.adapters:
                return
            config, payload = self._adapters[name]
            shards = [payload() for _ in range(host.shards)]
            body = {"lora_name": name, "config_dict": config, "serialized_named_tensors": shards}
            patience = 60 + sum(map(len, shards)) / 5e6  # a slow network's rate
            try:
                host.server.call("/load_lora_adapter_from_tensors", body, patience)
            except ServerError as error:
                if "already" not in first_line(error):  # a server that was only out of reach still has it
                    raise
            host.adapters.add(name)


def _unload(host: Host, names: Collection[str], timeout: float = 60) -> None:
    for name in list(names):
        host.server.call("/unload_lora_adapter", {"lora_name": name}, timeout)
        host.adapters.discard(name)


def _none_left(hosts: list[Host]) -> RunError:
    return RunError("no SGLang server is left. " + "\n".join(str(host.down) for host in hosts if host.down))
