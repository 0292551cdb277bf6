"""A heartbeat between the ranks, so that a frozen rank or a cut link ends the run, with its last step saved.

torch's own timeouts cannot do that. Ranks wait for each other while one samples, which may rightly take hours, and
NCCL's timeout aborts the process before anything is written. So every rank counts up a key in torch's key-value store,
which works while a collective is stuck. Silence is measured in this rank's own ticks, so a job that was suspended as a
whole finds nobody late.
"""

import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from lora_grpo import errors, progress, ranks
from lora_grpo.runtime.emergency import End

_BEAT_SECONDS = 1.0
_SILENT_BEATS = 30  # until a rank that does not answer is named
_DEAD_BEATS = 300  # until the run ends for it: before NCCL's ten minutes


@contextmanager
def beating(end: End) -> Iterator[None]:
    """Every rank must enter this together."""
    if ranks.size() == 1:
        yield
        return
    heartbeat = _Heartbeat(end)
    ranks.barrier()  # every rank's first beat is there to read
    threads = [threading.Thread(target=work, daemon=True) for work in (heartbeat.exchange, heartbeat.watch)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        heartbeat.done.set()
        threads[0].join(_SILENT_BEATS * _BEAT_SECONDS)  # it may hang on a store whose machine is gone


class _Heartbeat:
    """Two threads, since over a link that is cut the store neither answers nor fails."""

    def __init__(self, end: End) -> None:
        self.done = threading.Event()
        self._end, self._rank, self._count = end, ranks.rank(), 0
        self._store = dist.distributed_c10d._get_default_store().clone()  # a connection of its own
        self._beats = [b""] * ranks.size()  # each rank's last: its count, and where it is
        self._beat()

    def exchange(self) -> None:
        while not self.done.wait(_BEAT_SECONDS):
            try:
                self._beat()
                self._beats = self._store.multi_get([f"heartbeat/{rank}" for rank in range(len(self._beats))])
            except dist.DistError as error:
                self._end(f"error: the first machine no longer answers: {errors.first_line(error)}", 1)

    def watch(self) -> None:
        last, missed = self._beats, [0] * len(self._beats)
        while not self.done.wait(_BEAT_SECONDS):
            beats = self._beats
            missed = [ticks + 1 if new == old else 0 for ticks, new, old in zip(missed, beats, last, strict=True)]
            last, longest = beats, max(missed)
            if longest not in (_SILENT_BEATS, _DEAD_BEATS):
                continue
            silent = [rank for rank, ticks in enumerate(missed) if ticks > longest // 2]
            who = ", ".join(f"rank {rank} {beats[rank].decode().partition(' ')[2]}" for rank in silent)
            if self._rank in silent:  # even its own beats do not come back
                who = "the first machine"
            message = f"no answer for {longest * _BEAT_SECONDS:.0f} s from {who}. "
            message += f"Rank {self._rank} waits in {ranks.stage()}."
            if longest == _DEAD_BEATS:
                self._end(f"error: {message}", 1)
            elif all(rank in silent for rank in range(self._rank)):  # the first that still answers speaks
                with progress.cleared():  # `notice` is for rank 0, which may be the silent one
                    print(f"Warning: {message}", file=sys.stderr, flush=True)

    def _beat(self) -> None:
        self._count += 1
        place = f"(on {socket.gethostname()}, last seen in {ranks.stage()})"
        self._store.set(f"heartbeat/{self._rank}", f"{self._count} {place}")
