"""The process's one event loop, on a thread of its own. Episodes, rewards and HTTP requests are its coroutines."""

import asyncio
import atexit
import functools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_NAME = "event loop"
_under_way: set[Future[Any]] = set()  # asyncio holds its tasks weakly


def start(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    _under_way.add(future)
    future.add_done_callback(_under_way.discard)
    return future


def run(work: Coroutine[Any, Any, _T]) -> _T:
    if threading.current_thread().name == _NAME:
        raise RuntimeError("the event loop cannot wait for itself: make this call with `await asyncio.to_thread(...)`")
    return start(work).result()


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


os.register_at_fork(after_in_child=_loop.cache_clear)  # the thread stays behind
