"""A thread on every rank that tells the others where its rank is, so that a run never hangs in silence.

The beats go through torch's key-value store, which works while a collective is stuck. Time is
counted in this rank's own beats, so a job that was suspended as a whole finds nobody late.
"""

import json
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import torch.distributed as dist

from lora_grpo import errors, progress, ranks
from lora_grpo.runtime import memory
from lora_grpo.runtime.emergency import End

_BEAT_SECONDS = 1.0
_SILENT_BEATS = 30  # until a rank that does not answer is named
_DEAD_BEATS = 300  # until the run ends for it: before NCCL's ten minutes, which abort with nothing saved
_LATE_BEATS = 600  # between notices of a rank that answers but keeps the others waiting; sampling may take that long


@dataclass
class _Beat:
    number: int
    host: str
    place: str  # as in `ranks.stage`
    meetings: int  # as in `ranks.meetings`
    waited: int  # beats at the last of them


@contextmanager
def beating(end: End) -> Iterator[None]:
    """Every rank must enter this together."""
    pulse, done = _Pulse(end), threading.Event()
    ranks.barrier()  # every rank's first beat is there to read

    def run() -> None:
        while not done.wait(_BEAT_SECONDS):
            pulse.beat()

    def watch() -> None:
        """Over a link that is cut, the store neither answers nor fails."""
        last, missed = -1, 0
        while not done.wait(_BEAT_SECONDS):
            last, missed = pulse.number, missed + 1 if pulse.number == last else 0
            if missed == _DEAD_BEATS and ranks.size() > 1:
                end(f"error: no answer for {missed * _BEAT_SECONDS:.0f} s from the first machine", 1)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        thread.join(_SILENT_BEATS * _BEAT_SECONDS)  # it may hang on a store whose machine is gone


class _Pulse:
    def __init__(self, end: End) -> None:
        self._end, self._rank, self._size = end, ranks.rank(), ranks.size()
        self._store = dist.distributed_c10d._get_default_store().clone()  # a connection of its own
        self._own = _Beat(0, socket.gethostname(), "", 0, 0)
        self._numbers = [-1] * self._size  # each rank's last beat
        self._missed = [0] * self._size  # and how many of ours it has stood still for
        self._warned_of_memory = ranks.local_rank() > 0  # one rank speaks for a machine
        self._publish()

    @property
    def number(self) -> int:
        return self._own.number

    def beat(self) -> None:
        if not self._warned_of_memory and memory.nearly_full():
            self._warned_of_memory = True
            _warn(f"memory is nearly full on {self._own.host}, and the system may kill the run. {errors.LESS_MEMORY}")
        if self._size == 1:
            return
        try:
            self._publish()
            found = self._store.multi_get([f"pulse/{rank}" for rank in range(self._size)])
        except dist.DistError as error:
            self._end(f"error: the first machine no longer answers: {errors.first_line(error)}", 1)
            return
        beats = [_Beat(**json.loads(text)) for text in found]
        for rank, beat in enumerate(beats):
            self._missed[rank] = self._missed[rank] + 1 if beat.number == self._numbers[rank] else 0
            self._numbers[rank] = beat.number
        self._name_the_silent(beats)
        self._name_the_late(beats)

    def _publish(self) -> None:
        own, (meetings, waiting) = self._own, ranks.meetings()
        waited = own.waited + 1 if waiting and meetings == own.meetings else 0
        self._own = _Beat(own.number + 1, own.host, ranks.stage(), meetings, waited)
        self._store.set(f"pulse/{self._rank}", json.dumps(asdict(self._own)))

    def _name_the_silent(self, beats: list[_Beat]) -> None:
        longest = max(self._missed)
        if longest not in (_SILENT_BEATS, _DEAD_BEATS):
            return
        silent = [rank for rank, missed in enumerate(self._missed) if missed > longest // 2]
        message = (
            f"no answer for {longest * _BEAT_SECONDS:.0f} s from {_whereabouts(silent, beats)}. "
            f"Rank {self._rank} waits in {self._own.place}."
        )
        if longest == _DEAD_BEATS:
            self._end(f"error: {message}", 1)
        elif all(rank in silent for rank in range(self._rank)):  # the first that still answers speaks
            _warn(message)

    def _name_the_late(self, beats: list[_Beat]) -> None:
        own = self._own
        if not own.waited or own.waited % _LATE_BEATS:
            return
        late = [rank for rank, beat in enumerate(beats) if beat.meetings < own.meetings]
        if late and all(rank in late for rank in range(self._rank)):
            _warn(
                f"rank {self._rank} has waited {own.waited * _BEAT_SECONDS:.0f} s in {own.place} "
                f"for {_whereabouts(late, beats)}."
            )


def _whereabouts(some_ranks: list[int], beats: list[_Beat]) -> str:
    return ", ".join(f"rank {rank} (on {beats[rank].host}, last seen in {beats[rank].place})" for rank in some_ranks)


def _warn(message: str) -> None:
    with progress.cleared():  # `notice` is for rank 0, which may be the silent one
        print(f"Warning: {message}", file=sys.stderr, flush=True)
