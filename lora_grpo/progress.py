"""On a terminal, one line that says what rank 0 is doing and how far it has come. A log file never holds it.

The work only notes where it is. A thread reads that and draws, so the line's clock ticks during a long kernel too.
"""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

_T = TypeVar("_T")
_SECONDS = 0.2  # between two drawings
_COUNTED = "{desc}  {elapsed}  |{bar:20}| {n}/{total} {unit}  "
_UNCOUNTED = "{desc}  {elapsed}  "


@dataclass(eq=False)
class _Stage:
    name: str
    unit: str = ""
    count: Callable[[], tuple[int, int]] = lambda: (0, 0)  # how many are done, and of how many


class _Line:
    def __init__(self) -> None:
        from tqdm import tqdm  # only now, so that --help needs no package beyond Python's own

        self.bar = tqdm(file=sys.stdout, leave=False, dynamic_ncols=True, bar_format="{desc}")
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, name="progress", daemon=True)
        self._thread.start()

    def _draw(self) -> None:
        bar, drawn = self.bar, None
        while not self._closed.wait(_SECONDS):
            stage = _stage
            bar.desc, bar.unit = stage.name.removeprefix("the "), stage.unit
            if stage is not drawn:
                drawn, bar.bar_format = stage, _UNCOUNTED
                bar.reset()
            bar.n, bar.total = stage.count()
            bar.bar_format = _COUNTED if bar.total else _UNCOUNTED
            bar.refresh()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.bar.close()


_stage = _Stage("start-up")
_lines: list[_Line] = []  # at most one


def show() -> None:
    if not _lines and os.environ.get("RANK", "0") == "0" and sys.stdout.isatty():
        _lines.append(_Line())


def hide() -> None:
    while _lines:
        _lines.pop().close()


@contextmanager
def shown() -> Iterator[None]:
    show()
    try:
        yield
    finally:
        hide()


def cleared() -> AbstractContextManager[Any]:
    """What is printed within this block stands above the line."""
    return next((line.bar.external_write_mode() for line in _lines), nullcontext())


def now_in(stage: str) -> None:
    global _stage
    _stage = _Stage(stage)


def follow(futures: Collection[Future[Any]], unit: str) -> None:
    """Count these, and any that join them, as they are done."""
    _stage.unit, _stage.count = unit, lambda: (sum(future.done() for future in list(futures)), len(futures))


def counted(items: Sequence[_T], unit: str) -> Iterator[_T]:
    for done, item in enumerate(items):
        _stage.unit, _stage.count = unit, lambda done=done: (done, len(items))  # type: ignore[misc]
        yield item
