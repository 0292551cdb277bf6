"""Watching the processes that a test has started."""

import time
from contextlib import suppress

import psutil


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def server_of(trainer):
    """The main process of the SGLang server that a run has started."""
    children = alive(trainer.children(recursive=True))
    return next(child for child in children if "sglang.launch_server" in child.cmdline())
