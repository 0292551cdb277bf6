"""An event loop in a thread of its own, for callers that are not coroutines."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


class Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._is_stopped = False
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="episodes", daemon=True).start()

    def schedule(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        with self._lock:
            if not self._is_stopped:
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        coroutine.close()
        late: Future[_T] = Future()
        late.set_exception(RuntimeError("the run is over"))
        return late

    def stop(self) -> None:
        """Whatever still waits is cancelled."""
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
