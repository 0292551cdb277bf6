"""One HTTP client for all SGLang servers: a pool of connections on the event loop.

A step has thousands of requests, each silent for minutes, so a request is a coroutine and not a thread.
aiohttp is imported at first use, since a run with the built-in engine does not need it.
"""

import atexit
import functools
import io
import json
import os
import socket
import sys
from typing import Any

from lora_grpo.event_loop import run

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 2  # SGLang closes a connection that has been idle for 5


async def request(url: str, body: Any, headers: dict[str, str], timeout: float | None) -> tuple[int, str]:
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
    """It ignores the environment's proxies, so none of them gets our key. `Pool` bounds the connections."""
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
        run(_session().close())
