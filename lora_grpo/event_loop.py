"""The process's one event loop, on a thread of its own. Episodes, rewards and HTTP requests are its coroutines.

The main thread belongs to torch and to the other ranks. It hands work over with `start` or `run`, so thousands of
episodes can wait at once without a thread each. A coroutine must never block, or it holds up all of them.
"""

import asyncio
import atexit
import functools
import os
import resource
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_NAME = "event loop"
_one_loop = threading.Lock()  # a cache lets threads that come together each make their own
_under_way: set[Future[Any]] = set()  # asyncio holds its tasks weakly


def start(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    """Begin it, from any thread."""
    with _one_loop:
        future = asyncio.run_coroutine_threadsafe(work, _loop())
    _under_way.add(future)
    future.add_done_callback(_under_way.discard)
    return future


def run(work: Coroutine[Any, Any, _T]) -> _T:
    """Wait for its result, from any thread but the loop's own."""
    if threading.current_thread().name == _NAME:
        work.close()
        raise RuntimeError("the event loop cannot wait for itself: make this call with `await asyncio.to_thread(...)`")
    return start(work).result()


def allow_sockets(count: int) -> None:
    """Make room for them beside the usual 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + count
    if 0 < soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_NAME, daemon=True).start()
    return loop


async def _cancel_the_rest() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


@atexit.register
def _shut_down() -> None:
    if _under_way:  # or asyncio would complain of each
        run(_cancel_the_rest())


os.register_at_fork(before=_one_loop.acquire, after_in_parent=_one_loop.release, after_in_child=_one_loop.release)
os.register_at_fork(after_in_child=_loop.cache_clear)  # the thread stays behind
