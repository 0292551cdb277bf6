"""The SGLang servers that one rank speaks to: which gets a group, which has which adapter, and which is down.

A whole group goes to one server, which then has its prompt and its episodes in its cache. A server that
fails or stalls is dropped, and the others redo the calls that it owed. All state lives on the
event loop's thread; only `add` and `close` are for the trainer's.
"""

import asyncio
import resource
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lora_grpo import event_loop
from lora_grpo.engines.sglang.server import Server, ServerError
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.records import Reply, Request

MOST_IN_FLIGHT = 512  # calls to one server, each on a socket: as many as it runs replies at once
_QUIET_SECONDS = 15  # a busy server that is quiet this long is asked whether it is well
_STALL_CHECKS = 3  # and has stalled if it fails that often in a row
_SPEED_MEMORY = 0.7  # the share of a server's record that outlasts a sync, since speeds change
_SLOW_NETWORK = 5e6  # bytes a second

_Adapter = tuple[dict[str, Any], Callable[[], str]]  # its config, and a function that gives one shard's tensors


@dataclass(eq=False)
class Host:
    """What we know of one server."""

    server: Server
    shards: int = 1
    repeatable: bool = True  # it gives the same tokens for the same seed
    model: str = ""  # of a user's server, which is taken back if it returns with this model
    down: ServerError | None = None
    adapters: set[str] = field(default_factory=set)
    groups: int = 0  # that it is sampling
    calls: set[asyncio.Task[Any]] = field(default_factory=set)  # to /generate, sent or waiting for a slot
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MOST_IN_FLIGHT))
    tokens: float = 1.0  # sampled lately, over ...
    seconds: float = 1e-3  # ... this much busy time
    heard: float = 0.0  # when it last answered, or got work after being idle

    @property
    def backlog(self) -> float:
        """Proportional to the time until it is free."""
        return self.groups * self.seconds / self.tokens


@dataclass(eq=False)
class Job:
    """One group, from its first turn to the end of its last episode."""

    request: Request
    adapter: str | None  # the version that samples all of it
    host: Host | None = None


class Pool:
    def __init__(self) -> None:
        self.hosts: list[Host] = []
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._adapters: dict[str, _Adapter] = {}  # those in use
        self._watchers: list[Future[None]] = []
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)

    def add(self, host: Host) -> None:
        self.hosts.append(host)
        self._watchers.append(event_loop.start(self._watch(host)))
        event_loop.allow_sockets(MOST_IN_FLIGHT * len(self.hosts))

    def close(self) -> None:
        """Leave a user's servers as they were, and stop our own."""
        for watcher in self._watchers:
            watcher.cancel()
        event_loop.run(self._leave())
        for host in self.hosts:
            host.server.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)

    # Sampling

    async def run(self, job: Job, sample: Callable[[], Awaitable[list[Reply]]]) -> None:
        """Run `sample`, which calls `generate`, and give its result to the job's request."""
        self._jobs[job] = asyncio.current_task()  # type: ignore[assignment]
        try:
            job.request.replies.set_result(await sample())
        except asyncio.CancelledError:
            job.request.replies.set_exception(RunError("sampling was stopped"))
        except Exception as error:
            job.request.replies.set_exception(error)
        finally:
            del self._jobs[job]
            if job.host:
                job.host.groups -= 1

    async def generate(self, job: Job, body: dict[str, Any]) -> tuple[list[dict[str, Any]], Server]:
        """The answers to one call, and who gave them. If the job's server is lost, another takes the job over."""
        for _ in range(len(self.hosts) + 1):  # one more, for a server that has come back
            host = self._host_for(job)
            if not host.calls:
                host.heard = time.monotonic()
            call = asyncio.create_task(self._generate_on(host, body | {"lora_path": job.adapter}))
            host.calls.add(call)
            try:
                await asyncio.wait([call])
            finally:
                host.calls.discard(call)
                call.cancel()
            if not call.cancelled():  # as it is when its server is dropped
                try:
                    return call.result(), host.server
                except ServerError as error:
                    self._drop(host, error)
        raise _none_left(self.hosts)

    def _host_for(self, job: Job) -> Host:
        """The server that has the job's cache, or else the one that should be free soonest."""
        if job.host and not job.host.down:
            return job.host
        allowed = self.hosts if job.request.server is None else [self.hosts[job.request.server]]
        up = [host for host in allowed if not host.down]
        if not up:
            raise _none_left(allowed)
        if job.host:
            job.host.groups -= 1
        job.host = min(up, key=lambda host: host.backlog)
        job.host.groups += 1
        return job.host

    async def _generate_on(self, host: Host, body: dict[str, Any]) -> list[dict[str, Any]]:
        if not host.repeatable:  # a seed would buy nothing, and takes SGLang's slow sampler
            body["sampling_params"] = body["sampling_params"] | {"sampling_seed": None}
        async with host.slots:
            await self._ensure_adapter(host, body["lora_path"])
            answer = await host.server.ask("/generate", body, timeout=None)  # `_watch` notices a stall
        answers = answer if isinstance(answer, list) else [answer]
        now = time.monotonic()
        host.tokens += sum(one["meta_info"]["completion_tokens"] for one in answers)
        host.seconds += now - host.heard
        host.heard = now
        return answers

    async def drain(self) -> None:
        """Wait for every group, with all of its episodes."""
        while self._jobs:
            await asyncio.wait(self._jobs.values())

    # Failures

    def _drop(self, host: Host, cause: ServerError) -> None:
        """Stop using a server, and have the others redo its work."""
        if not host.down and len(self.hosts) > 1:
            notice(f"Warning: {first_line(cause)}. Its work goes to the other servers.")
        host.down = host.down or cause
        for call in host.calls:
            call.cancel()

    async def _watch(self, host: Host) -> None:
        """Drop a server that stalls, and take a user's back when it returns."""
        misses = 0
        while True:
            await asyncio.sleep(1)
            if host.down and host.model and await _has_returned(host):
                host.adapters, host.down, misses = set(), None, 0  # its next request brings the adapter
                notice(f"SGLang at {host.server.url} is back.")
            elif host.calls and time.monotonic() - host.heard > _QUIET_SECONDS:
                misses = 0 if await host.server.healthy() else misses + 1
                if misses >= _STALL_CHECKS:
                    self._drop(host, host.server.failure("has stalled"))
                elif not misses:
                    await asyncio.sleep(_QUIET_SECONDS)

    async def _leave(self) -> None:
        for task in self._jobs.values():
            task.cancel()
        await self.drain()
        for host in self.hosts:
            if host.model and not host.down:
                with suppress(ServerError):
                    await _unload(host, host.adapters, timeout=5)

    # Weights

    async def call(self, path: str, body: dict[str, Any]) -> None:
        """Make a call that every server must take."""
        for host in self.hosts:
            async with host.server.lock:
                if host.down:
                    raise host.down
                await host.server.ask(path, body)

    async def add_adapter(self, name: str, adapter: _Adapter) -> None:
        """Load it everywhere, and unload those that no group in flight names."""
        in_use = {job.adapter for job in self._jobs}
        self._adapters = {old: known for old, known in self._adapters.items() if old in in_use} | {name: adapter}
        await asyncio.gather(*(self._switch(host, name) for host in self.hosts if not host.down))
        if all(host.down for host in self.hosts):
            raise _none_left(self.hosts)

    async def _switch(self, host: Host, name: str) -> None:
        try:
            await _unload(host, host.adapters - set(self._adapters))
            await self._ensure_adapter(host, name)
        except ServerError as error:
            self._drop(host, error)
        host.tokens *= _SPEED_MEMORY
        host.seconds *= _SPEED_MEMORY

    async def _ensure_adapter(self, host: Host, name: str | None) -> None:
        if not name or name in host.adapters:
            return
        async with host.server.lock:
            if name in host.adapters:
                return
            config, payload = self._adapters[name]
            shards = [payload() for _ in range(host.shards)]
            body = {"lora_name": name, "config_dict": config, "serialized_named_tensors": shards}
            patience = 60 + len(self.hosts) * sum(map(len, shards)) / _SLOW_NETWORK
            try:
                await host.server.ask("/load_lora_adapter_from_tensors", body, patience)
            except ServerError as error:
                if "already" not in first_line(error):  # a server that was only out of reach still has it
                    raise
            host.adapters.add(name)


async def _has_returned(host: Host) -> bool:
    with suppress(ServerError):
        info = await host.server.ask("/model_info", timeout=5)
        return info["model_path"] == host.model and await host.server.healthy()
    return False


async def _unload(host: Host, names: Collection[str], timeout: float = 60) -> None:
    for name in list(names):
        await host.server.ask("/unload_lora_adapter", {"lora_name": name}, timeout)
        host.adapters.discard(name)


def _none_left(hosts: list[Host]) -> RunError:
    return RunError("no SGLang server is left. " + "\n".join(str(host.down) for host in hosts if host.down))
