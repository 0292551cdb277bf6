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
class Replica:
    """One server as the pool knows it: its health, its adapters and its load."""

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
    replica: Replica | None = None


class ServerPool:
    """A router. A group goes to the server that should be free soonest, by its load and its speed of late."""

    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._adapters: dict[str, _Adapter] = {}  # those in use
        self._watchers: list[Future[None]] = []
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)

    def add(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self._watchers.append(event_loop.start(self._watch(replica)))
        event_loop.allow_sockets(MOST_IN_FLIGHT * len(self.replicas))

    def close(self) -> None:
        """Leave a user's servers as they were, and stop our own."""
        for watcher in self._watchers:
            watcher.cancel()
        event_loop.run(self._leave())
        for replica in self.replicas:
            replica.server.stop()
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
            if job.replica:
                job.replica.groups -= 1

    async def generate(self, job: Job, body: dict[str, Any]) -> tuple[list[dict[str, Any]], Server]:
        """The answers to one call, and who gave them. If the job's server is lost, another takes the job over."""
        for _ in range(len(self.replicas) + 1):  # one more, for a server that has come back
            replica = self._replica_for(job)
            if not replica.calls:
                replica.heard = time.monotonic()
            call = asyncio.create_task(self._generate_on(replica, body | {"lora_path": job.adapter}))
            replica.calls.add(call)
            try:
                await asyncio.wait([call])
            finally:
                replica.calls.discard(call)
                call.cancel()
            if not call.cancelled():  # as it is when its server is dropped
                try:
                    return call.result(), replica.server
                except ServerError as error:
                    self._drop(replica, error)
        raise _none_left(self.replicas)

    def _replica_for(self, job: Job) -> Replica:
        """The server that has the job's cache, or else the one that should be free soonest."""
        if job.replica and not job.replica.down:
            return job.replica
        allowed = self.replicas if job.request.server is None else [self.replicas[job.request.server]]
        up = [replica for replica in allowed if not replica.down]
        if not up:
            raise _none_left(allowed)
        if job.replica:
            job.replica.groups -= 1
        job.replica = min(up, key=lambda replica: replica.backlog)
        job.replica.groups += 1
        return job.replica

    async def _generate_on(self, replica: Replica, body: dict[str, Any]) -> list[dict[str, Any]]:
        if not replica.repeatable:  # a seed would buy nothing, and takes SGLang's slow sampler
            body["sampling_params"] = body["sampling_params"] | {"sampling_seed": None}
        async with replica.slots:
            await self._ensure_adapter(replica, body["lora_path"])
            answer = await replica.server.ask("/generate", body, timeout=None)  # `_watch` notices a stall
        answers = answer if isinstance(answer, list) else [answer]
        now = time.monotonic()
        replica.tokens += sum(one["meta_info"]["completion_tokens"] for one in answers)
        replica.seconds += now - replica.heard
        replica.heard = now
        return answers

    async def drain(self) -> None:
        """Wait for every group, with all of its episodes."""
        while self._jobs:
            await asyncio.wait(self._jobs.values())

    # Failures

    def _drop(self, replica: Replica, cause: ServerError) -> None:
        """Stop using a server, and have the others redo its work."""
        if not replica.down and len(self.replicas) > 1:
            notice(f"Warning: {first_line(cause)}. Its work goes to the other servers.")
        replica.down = replica.down or cause
        for call in replica.calls:
            call.cancel()

    async def _watch(self, replica: Replica) -> None:
        """Drop a server that stalls, and take a user's back when it returns."""
        misses = 0
        while True:
            await asyncio.sleep(1)
            if replica.down and replica.model and await _has_returned(replica):
                replica.adapters, replica.down, misses = set(), None, 0  # its next request brings the adapter
                notice(f"SGLang at {replica.server.url} is back.")
            elif replica.calls and time.monotonic() - replica.heard > _QUIET_SECONDS:
                misses = 0 if await replica.server.healthy() else misses + 1
                if misses >= _STALL_CHECKS:
                    self._drop(replica, replica.server.failure("has stalled"))
                elif not misses:
                    await asyncio.sleep(_QUIET_SECONDS)

    async def _leave(self) -> None:
        for task in self._jobs.values():
            task.cancel()
        await self.drain()
        for replica in self.replicas:
            if replica.model and not replica.down:
                with suppress(ServerError):
                    await _unload(replica, replica.adapters, timeout=5)

    # Weights

    async def call(self, path: str, body: dict[str, Any]) -> None:
        """Make a call that every server must take."""
        for replica in self.replicas:
            async with replica.server.lock:
                if replica.down:
                    raise replica.down
                await replica.server.ask(path, body)

    async def add_adapter(self, name: str, adapter: _Adapter) -> None:
        """Load it everywhere, and unload those that no group in flight names."""
        in_use = {job.adapter for job in self._jobs}
        self._adapters = {old: known for old, known in self._adapters.items() if old in in_use} | {name: adapter}
        await asyncio.gather(*(self._switch(replica, name) for replica in self.replicas if not replica.down))
        if all(replica.down for replica in self.replicas):
            raise _none_left(self.replicas)

    async def _switch(self, replica: Replica, name: str) -> None:
        """One server's part of `add_adapter`. If it fails, the others go on without it."""
        try:
            await _unload(replica, replica.adapters - set(self._adapters))
            await self._ensure_adapter(replica, name)
        except ServerError as error:
            self._drop(replica, error)
        replica.tokens *= _SPEED_MEMORY
        replica.seconds *= _SPEED_MEMORY

    async def _ensure_adapter(self, replica: Replica, name: str | None) -> None:
        """Load it unless the server has it. One that has come back, or takes over an older group, may not."""
        if not name or name in replica.adapters:
            return
        async with replica.server.lock:
            if name in replica.adapters:
                return
            config, payload = self._adapters[name]
            shards = [payload() for _ in range(replica.shards)]
            body = {"lora_name": name, "config_dict": config, "serialized_named_tensors": shards}
            patience = 60 + len(self.replicas) * sum(map(len, shards)) / _SLOW_NETWORK
            try:
                await replica.server.ask("/load_lora_adapter_from_tensors", body, patience)
            except ServerError as error:
                if "already" not in first_line(error):  # a server that was only out of reach still has it
                    raise
            replica.adapters.add(name)


async def _has_returned(replica: Replica) -> bool:
    with suppress(ServerError):
        info = await replica.server.ask("/model_info", timeout=5)
        return info["model_path"] == replica.model and await replica.server.healthy()
    return False


async def _unload(replica: Replica, names: Collection[str], timeout: float = 60) -> None:
    for name in list(names):
        await replica.server.ask("/unload_lora_adapter", {"lora_name": name}, timeout)
        replica.adapters.discard(name)


def _none_left(replicas: list[Replica]) -> RunError:
    return RunError("no SGLang server is left. " + "\n".join(str(replica.down) for replica in replicas if replica.down))
