"""One SGLang HTTP server: call it, and ask whether it is well.

A step has thousands of requests, each silent for minutes, so a request is a coroutine and not a thread, and all servers
share one HTTP client on the event loop. aiohttp is imported at first use, since other engines do not need it.
"""

import asyncio
import atexit
import base64
import functools
import io
import json
import os
import socket
import sys
import time
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from lora_grpo import event_loop
from lora_grpo.cli import values
from lora_grpo.errors import RunError, first_line, notice

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 2  # SGLang closes a connection that has been idle for 5
_CALL_SECONDS = 600
_HEALTH_SECONDS = 30
_KNOCK_SECONDS = 5  # between the checks that a server which owes an answer still takes connections
_SILENT_SECONDS = 60  # after which the user is told what the run waits for


class ServerError(RunError):
    """A server refused a call, or did not answer it."""


class Server:
    """A server that is already running. We never stop it."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self._key = url.rstrip("/"), key
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        if login := values.of(url):  # for a proxy in front of it
            if key:
                raise self.failure("has a login in --engine_url, but $SGLANG_ADMIN_API_KEY needs the same header")
            self._headers = {"Authorization": f"Basic {base64.b64encode(unquote(login).encode()).decode()}"}
        self.lock = asyncio.Lock()  # held by calls that must not meet a health check

    async def ask(self, path: str, body: Any = None, timeout: float | None = _CALL_SECONDS) -> Any:
        """GET, or POST `body`. SGLang reports some failures with status 200, so the reply is read too."""
        request = asyncio.create_task(_request(self.url + path, body, self._headers, timeout))
        try:
            if timeout is not None:  # without one it is sampling, which the pool watches for all calls at once
                await self._attend(request, path)
            status, text = await request
        except OSError as error:
            raise self.failure(f"did not answer {path} ({first_line(error)})") from error
        finally:
            request.cancel()
        answer: Any = text
        with suppress(ValueError):
            answer = json.loads(text)
        if status >= 400 or (isinstance(answer, dict) and answer.get("success") is False):
            hint = "; is $SGLANG_ADMIN_API_KEY its --admin-api-key?" if status in (401, 403) else ""
            raise self.failure(f"refused {path} (HTTP {status}): {text[:500]}{hint}")
        return answer

    async def _attend(self, request: asyncio.Task[Any], path: str) -> None:
        """Wait for the request's end, or raise a ConnectionError if the server stops taking connections.

        After SIGTERM, SGLang ends its scheduler and stops listening, but keeps our connection open for good.
        """
        began, told = time.monotonic(), False
        await asyncio.wait([request], timeout=_KNOCK_SECONDS)
        while not request.done():
            with suppress(TimeoutError):  # it is only busy
                await _request(self.url + "/model_info", None, {}, _KNOCK_SECONDS)
            if not told and time.monotonic() - began > _SILENT_SECONDS:
                notice(f"Waiting for SGLang at {self.url} to answer {path}.")
                told = True
            await asyncio.wait([request], timeout=_KNOCK_SECONDS)

    def call(self, path: str, body: Any = None, timeout: float | None = _CALL_SECONDS) -> Any:
        """`ask`, from any thread but the event loop's."""
        return event_loop.run(self.ask(path, body, timeout))

    async def healthy(self) -> bool:
        """Whether it has produced any token within about 20 seconds."""
        async with self.lock:
            with suppress(ServerError):
                await self.ask("/health_generate", timeout=_HEALTH_SECONDS)
                return True
        return False

    def failure(self, what: str) -> ServerError:
        """The error to raise. A server of our own adds what its log says."""
        return ServerError(f"SGLang at {self.url} {what}")

    def stop(self) -> None:
        pass


async def _request(url: str, body: Any, headers: dict[str, str], timeout: float | None) -> tuple[int, str]:
    """The status and text of a GET, or of a POST of `body`. With no answer it raises an OSError."""
    import aiohttp

    async def once() -> tuple[int, str]:
        method, data = ("GET", None) if body is None else ("POST", io.BytesIO(json.dumps(body).encode()))
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS)
        async with _session().request(method, url, data=data, headers=headers, timeout=limits) as response:
            return response.status, await response.text(errors="replace")

    headers = headers | {"Content-Type": "application/json"}
    try:
        try:
            return await once()
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            return await once()  # the server may have closed a pooled connection just as we took it
    except aiohttp.ClientError as error:
        raise ConnectionError(str(error)) from error


@functools.cache
def _session() -> Any:
    """It ignores the environment's proxies, so none of them gets our key. `ServerPool` bounds the connections."""
    import aiohttp

    atexit.register(_close, os.getpid())
    connections = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_socket)
    return aiohttp.ClientSession(connector=connections)


def _socket(address: Any) -> socket.socket:
    """A long request is silent, so keep-alives hold its connection open and show when it is lost."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return made


def _close(owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave the connections alone
        event_loop.run(_session().close())
