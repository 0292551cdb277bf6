"""On a terminal, one tqdm line that says what rank 0 is doing and how far it has come. A log file never holds it."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

_T = TypeVar("_T")
_COUNTED = "{desc}  {elapsed}  |{bar:20}| {n}/{total} {unit}  "
_bar: Any = None


def now_in(stage: str) -> None:
    """A new line, in place of the last."""
    global _bar
    hide()
    if os.environ.get("RANK", "0") == "0" and sys.stdout.isatty():
        from tqdm import tqdm  # only now, so that --help needs no package beyond Python's own

        _bar = tqdm(desc=stage.removeprefix("the "), file=sys.stdout, leave=False, bar_format="{desc}", mininterval=0)


def hide() -> None:
    global _bar
    bar, _bar = _bar, None
    if bar is not None:
        bar.close()


def cleared() -> AbstractContextManager[Any]:
    """What is printed within this block stands above the line."""
    return nullcontext() if _bar is None else _bar.external_write_mode()


def follow(future: Future[Any], unit: str) -> None:
    """Count one more piece of this stage's work, which is done when the future is."""
    if (bar := _expecting(1, unit)) is not None:
        future.add_done_callback(lambda _: bar.update())


def counted(items: Sequence[_T], unit: str) -> Iterator[_T]:
    """The same for each item of a loop."""
    bar = _expecting(len(items), unit)
    for item in items:
        yield item
        if bar is not None:
            bar.update()


def _expecting(more: int, unit: str) -> Any:
    if (bar := _bar) is not None and more:
        bar.total, bar.unit, bar.bar_format = (bar.total or 0) + more, unit, _COUNTED
        bar.refresh()
    return bar
