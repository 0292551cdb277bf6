"""One HTTP client for all SGLang servers: a pool of connections and an event loop, on one thread.

A step has thousands of requests, each silent for minutes, so a request is a coroutine and not a thread.
aiohttp is imported at first use, since a run with the built-in engine does not need it.
"""

import asyncio
import atexit
import functools
import io
import json
import socket
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 2  # SGLang closes a connection that has been idle for 5


def start(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    """Run a coroutine on the client's thread."""
    return asyncio.run_coroutine_threadsafe(work, _loop())


def run(work: Coroutine[Any, Any, _T]) -> _T:
    return start(work).result()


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
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="sglang-client", daemon=True)
    thread.start()
    atexit.register(_shut_down, loop, thread)
    return loop


@functools.cache
def _session() -> Any:
    """It ignores the environment's proxies, so none of them gets our key. `Pool` bounds the connections."""
    import aiohttp

    connections = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_socket)
    return aiohttp.ClientSession(connector=connections)


def _socket(address: Any) -> socket.socket:
    """A long request is silent, so keep-alives hold its connection open and show when it is lost."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return made


def _shut_down(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def close() -> None:
        await _session().close()

    if thread.is_alive():  # a forked child has no such thread
        run(close())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
