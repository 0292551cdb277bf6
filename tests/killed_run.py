"""Run the jobs of a JSON file in turn, each as real ranks with a fault at a chosen moment: killed_run.py JOBS.

The ranks are forked, which saves importing torch for each. As torchrun does, this sends SIGTERM to
the others when one has failed. A job has `flags`, `ranks`, and maybe a `fault`: on its `rank`, once
step `after` is trained, the `call`-th call of `function` is preceded by an `action` from below.
"""

import gc
import itertools
import json
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import torch

import ckpt
import train_colocate
from lora_grpo import ranks
from lora_grpo.errors import reported_once
from lora_grpo.runtime import heartbeat
from options import Options


def hang(*args, **kwargs):
    """As a long kernel does: the main thread never comes back to the loop."""
    threading.Event().wait()


def stop(name):
    os.kill(os.getpid(), getattr(signal, name))
    hang()


def interrupt_twice():
    ckpt.save_file = hang
    while True:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)


ACTIONS = {name: lambda name=name: stop(name) for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGSTOP")}
ACTIONS["interrupt_twice"] = interrupt_twice
ACTIONS["allocate"] = lambda: torch.empty(2**60, dtype=torch.uint8)


def plant(rank, after, function, call, action):
    owner, _, name = function.rpartition(".")
    owner, calls, snapshot = pkgutil.resolve_name(owner), itertools.count(1), ckpt.Saver.snapshot
    real = getattr(owner, name)

    def faulty(*args, **kwargs):
        if next(calls) == call:
            ACTIONS[action]()
        return real(*args, **kwargs)

    def arm(saver, step, **more):
        arriving = snapshot(saver, step, **more)  # it is still on its way when the fault comes
        if step == after and action == "SIGSTOP":
            heartbeat._BEAT_SECONDS = 0.02
        if step == after and ranks.rank() == rank:
            setattr(owner, name, faulty)
        return arriving

    ckpt.Saver.snapshot = arm


def be_rank(rank, job, port, folder):
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if job["ranks"] > 1:
        (folder / str(rank)).mkdir()
        place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=job["ranks"], LOCAL_WORLD_SIZE=job["ranks"])
        place |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_ERROR_FILE=folder / f"{rank}/error.json")
        os.environ.update({name: str(value) for name, value in place.items()})
    if job.get("fault"):
        plant(**job["fault"])
    with reported_once():
        train_colocate.main(Options.parse(job["flags"]))
        ranks.stop()
    os._exit(0)


def wait_for(pids):
    statuses = {}
    while len(statuses) < len(pids):
        pid, status = os.wait()
        statuses[pid] = os.waitstatus_to_exitcode(status)
        for other in set(pids) - set(statuses) if statuses[pid] else ():
            os.kill(other, signal.SIGTERM)
            os.kill(other, signal.SIGCONT)
    return [statuses[pid] for pid in pids]


def main(file):
    torch.set_num_threads(1)
    os.environ.pop("OMP_NUM_THREADS", None)
    signal.signal(signal.SIGTERM, lambda *args: sys.exit(1))
    for module in ("torch._dynamo", "transformers.models.llama.modeling_llama", "transformers.AutoTokenizer"):
        pkgutil.resolve_name(module)  # each rank would import these for itself
    gc.freeze()  # and its collector would copy every page of ours
    started, results = [], {}
    try:
        for name, job in json.loads(file.read_text()).items():
            folder = file.with_name(f"job {name}")
            folder.mkdir()
            with socket.socket() as reserved:  # bound but not listening: rank 0 can take it, and nobody else gets it
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                reserved.bind(("127.0.0.1", 0))
                for rank in range(job["ranks"]):
                    started.append(os.fork())
                    if started[-1] == 0:
                        started.clear()
                        signal.signal(signal.SIGTERM, signal.SIG_DFL)
                        be_rank(rank, job, reserved.getsockname()[1], folder)
                statuses = wait_for(started[-job["ranks"] :])
            run = Path(Options.parse(job["flags"]).save_path)
            saved = sorted(int(path.name[11:-5]) for path in run.glob("global_step*_lora"))
            results[name] = dict(statuses=statuses, saved=saved, output=(folder / "output").read_text())
            results[name]["hidden"] = [path.name for path in run.glob(".partial*")]
    finally:
        for group in started:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
    file.with_name("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
