"""Decode steps as CUDA graphs: one launch for a token, in place of some hundreds.

The first step of a shape runs plainly, which also loads its kernels, and is then captured. A graph holds addresses,
so whoever frees or replaces a tensor that a step reads must drop the step.
"""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lora_grpo.engines.builtin.step import Step
from lora_grpo.errors import first_line, notice
from lora_grpo.model.patches import swapped

_TOLERANCE = 1e-3  # a replay launches the very kernels of the plain step


class Graphs:
    """It runs steps. The first replay is checked against the plain step, and any failure turns graphs off."""

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.proved, self._has_looked = enabled, False, False
        self._replays: WeakKeyDictionary[Step, Callable[[], None]] = WeakKeyDictionary()
        self._pool: Any = None
        self._stream: Any = None

    def run(self, step: Step) -> None:
        if not self.enabled:
            step()
        elif step not in self._replays:
            self._begin(step)
        elif self.proved:
            self._replays[step]()
        else:
            self._prove(step)

    def _begin(self, step: Step) -> None:
        if self._has_looked:  # only once, at start-up: later, the waits of a reward model's thread would count
            step()
        elif _waits_for_device(step):  # a capture would fail, and that can leave torch's random numbers unusable
            return self._give_up("this model's layers read values back to the host")
        self._has_looked = True
        try:
            self._replays[step] = self._capture(step)
        except RuntimeError as error:
            self._give_up(f"a step cannot be captured ({first_line(error)})")

    def _capture(self, step: Step) -> Callable[[], None]:
        """This records the step, and runs none of it. After a failure, `torch.cuda.graph` would stay on its stream."""
        torch.cuda.empty_cache()  # a capture can neither use the allocator's spare memory nor free that of old graphs
        if not self._replays:  # a pool of temporaries ends with the last of its graphs
            self._pool = torch.cuda.graph_pool_handle()
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay

    def _prove(self, step: Step) -> None:
        """Replay the token after the captured one, take that back, and compare with the plain step, which stands."""
        before = [tensor.clone() for tensor in step.changes()]
        self._replays[step]()
        replayed = [tensor.clone() for tensor in step.changes()]
        for tensor, value in zip(step.changes(), before, strict=True):
            tensor.copy_(value)
        step()
        gap = torch.stack([(a - b).abs().max().float() for a, b in zip(replayed, step.changes(), strict=True)]).max()
        self.proved = bool(gap <= _TOLERANCE)
        if not self.proved:
            self._give_up(f"a replay differs from the plain step by {gap:.2g}")

    def _give_up(self, why: str) -> None:
        self.enabled = False
        self._replays.clear()
        notice(f"The built-in engine samples without CUDA graphs, and so more slowly: {why}.")


def _waits_for_device(step: Step) -> bool:
    """Run the step, and say whether the host had to wait in it."""
    mode = torch.cuda.get_sync_debug_mode()
    # Outside a capture, transformers reads a mask back to the host, which would count against the step.
    as_in_a_capture = swapped(torch.cuda, "is_current_stream_capturing", lambda: True)
    with as_in_a_capture, warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing CUDA operation" in str(warning.message) for warning in caught)
