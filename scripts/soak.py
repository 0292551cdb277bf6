"""Stop a 2-rank run again and again at seeded random moments, resume it, and check that nothing was lost.

    python scripts/soak.py [--hits 30] [--engine builtin|sglang] [--seed 0]

It builds its own tiny model, so it needs no network. docs/reference/checkpoints.md says what is promised.
"""

import argparse
import itertools
import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
# Two updates a step, a reference adapter, dropout and an engine that lags: all that a checkpoint must bring back.
FLAGS = (
    "--dtype fp32 --lora_rank 4 --lora_dropout 0.1 --rollout_batch_size 4 --n_samples_per_prompt 4 "
    "--train_batch_size 8 --generate_max_len 12 --actor_learning_rate 1e-3 --use_kl_loss --sync_interval 2 "
    "--save_steps 5 --eval_steps 3 --max_eval_samples 8 --save_best --save_trajectories --load_checkpoint"
)
REWARD = "import zlib\n\ndef noise(response, answer, row):\n    return zlib.crc32(response.encode()) % 100 / 100\n"
ENDLESS = 10**6  # steps, so that no launch ends before its hit
PATIENCE = 600  # seconds for anything to happen
CRASH = re.compile(r"double free|corrupted|invalid pointer|terminate called|SIGSEGV|SIGABRT|Fatal Python error")


class Failure(Exception):
    """A promise was broken."""


@dataclass
class Hit:
    signal: signal.Signals
    target: str  # "launcher", "rank 0", "rank 1" or "engine"
    steps: int  # that the launch logs first; with 0, the hit comes during start-up
    share: float  # of a further step's time, or of start-up's

    @property
    def allows_saving(self) -> bool:
        return (self.signal, self.target) != (signal.SIGKILL, "rank 0")

    def __str__(self) -> str:
        moment = f"after {self.steps + self.share:.2f} steps" if self.steps else f"at {self.share:.0%} of start-up"
        return f"{self.signal.name} to {self.target} {moment}"


class Launch:
    """One torchrun, and every process that descends from it."""

    def __init__(self, flags: list[str], log: Path) -> None:
        self.log, self._mark = log, secrets.token_hex(8)
        self._seen: set[psutil.Process] = set()
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        with log.open("w") as file:
            self.launcher = psutil.Popen(
                [*torchrun, "--nproc-per-node=2", str(ROOT / "train_colocate.py"), *flags],
                env=os.environ | {"LORA_GRPO_SOAK": self._mark},
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.alive():
            with suppress(psutil.Error):
                process.kill()

    def alive(self) -> list[psutil.Process]:
        """An orphan is known by the mark in its environment."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LORA_GRPO_SOAK") == self._mark:
                    self._seen |= {process, *process.children(recursive=True)}
        found = []
        for process in self._seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)

    def find(self, target: str) -> psutil.Process | None:
        if target == "launcher":
            return self.launcher
        for process in self.launcher.children(recursive=target == "engine"):
            with suppress(psutil.Error):
                if target == "engine" and "--served-model-name" in process.cmdline():
                    return process
                if target == f"rank {process.environ().get('RANK')}":
                    return process
        return None

    def steps(self) -> int:
        return len(re.findall(r"^step \d+/", self.log.read_text(errors="replace"), re.MULTILINE))

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"the run never came to {what}: see {self.log}")
            time.sleep(0.02)

    def wait_for_end(self) -> int:
        """The launcher's status, once no process is left."""
        deadline = time.monotonic() + PATIENCE
        while self.launcher.poll() is None or self.alive():
            if time.monotonic() > deadline:
                raise Failure(f"these processes are left: {self.alive()}; see {self.log}")
            time.sleep(0.2)
        if crash := CRASH.search(self.log.read_text(errors="replace")):
            raise Failure(f"a process crashed ({crash[0]}): see {self.log}")
        return self.launcher.returncode


def draw_hits(count: int, engine: str, seed: int) -> list[Hit]:
    """Every pair of signal and target comes up before any comes twice."""
    generator = random.Random(seed)
    hits: list[Hit] = []
    targets = ["launcher", "rank 0", "rank 1"] + (["engine"] if engine == "sglang" else [])
    pairs = list(itertools.product((signal.SIGKILL, signal.SIGTERM, signal.SIGINT), targets))
    while len(hits) < count:
        for number, target in generator.sample(pairs, len(pairs)):
            steps = generator.randint(0 if hits else 1, 4)  # the first launch shows how long start-up takes
            hits.append(Hit(number, target, steps, generator.random()))
    return hits[:count]


def rows(run: Path) -> list[dict[str, float]]:
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def last_logged(run: Path) -> int:
    return int(max((row["step"] for row in rows(run)), default=0))


def last_saved(run: Path) -> int:
    return max((json.loads(file.read_text())["step"] for file in run.glob("global_step*/resume.json")), default=0)


def strike(launch: Launch, hit: Hit, run: Path, startup_seconds: float) -> None:
    if hit.steps:
        launch.wait_for(lambda: launch.steps() >= hit.steps, f"its step {hit.steps}")
        time.sleep(hit.share * rows(run)[-1]["time/step"])
    else:
        time.sleep(hit.share * startup_seconds)
    launch.wait_for(lambda: launch.find(hit.target), f"starting its {hit.target}")
    launch.alive()  # takes note of everyone, while they still have parents
    if target := launch.find(hit.target):
        target.send_signal(hit.signal)
    if launch.wait_for_end() == 0:
        raise Failure(f"the run ended with status 0: see {launch.log}")
    if launch.steps() and hit.allows_saving and last_saved(run) != last_logged(run):
        raise Failure(f"step {last_logged(run)} was finished, but {last_saved(run)} is saved: see {launch.log}")


def run_to_end(flags: list[str], log: Path) -> None:
    with Launch(flags, log) as launch:
        if launch.wait_for_end():
            raise Failure(f"a run that nothing hit has failed: see {log}")


def check_logged_once(run: Path, steps: int) -> None:
    found = [row["step"] for row in rows(run)]
    if found != list(range(steps + 1)):
        raise Failure(f"the logged steps are {found}, not 0 to {steps}")
    evaluated = [row["step"] for row in rows(run) if any(tag.startswith("eval/") for tag in row)]
    if evaluated != sorted({*range(0, steps, 3), steps}):
        raise Failure(f"the evaluated steps are {evaluated}")


def check_same(run: Path, unbroken: Path) -> None:
    patterns = ("final_ckpt/*.safetensors", "best_ckpt/*.safetensors", "trajectories/step*", "evaluations/step*")
    for file in itertools.chain.from_iterable(map(unbroken.glob, patterns)):
        other = run / file.relative_to(unbroken)
        if not other.exists() or other.read_bytes() != file.read_bytes():
            raise Failure(f"{other} differs from {file}")


def soak(folder: Path, hits: list[Hit], engine: str) -> None:
    from gpu_checks import tiny  # here, since it imports torch, which --help can do without

    model = tiny.build("llama", folder / "model")
    (folder / "reward.py").write_text(REWARD)

    def flags(name: str, steps: int) -> list[str]:
        paths = ["--pretrain", model, "--save_path", folder / name, "--rewards", f"{folder / 'reward.py'}:noise"]
        return [*map(str, paths), *FLAGS.split(), "--engine_type", engine, "--max_steps", str(steps)]

    run, startup_seconds = folder / "hit", 0.0
    for number, hit in enumerate(hits, 1):
        with Launch(flags("hit", ENDLESS), folder / f"launch{number}.log") as launch:
            if number == 1:
                began = time.monotonic()
                launch.wait_for(launch.steps, "its first step")
                startup_seconds = time.monotonic() - began
            strike(launch, hit, run, startup_seconds)
        print(f"hit {number}/{len(hits)}: {hit}; logged {last_logged(run)}, saved {last_saved(run)}", flush=True)

    steps = last_logged(run) + 2
    run_to_end(flags("hit", steps), folder / "last.log")
    check_logged_once(run, steps)
    print(f"ok: each of {steps} steps is logged once, and no process was left")
    if engine == "builtin":
        run_to_end(flags("unbroken", steps), folder / "unbroken.log")
        check_same(run, folder / "unbroken")
        print("ok: the adapters, the optimizer and every reply equal the unbroken run's, bit for bit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hits", type=int, default=30)
    parser.add_argument("--engine", choices=("builtin", "sglang"), default="builtin")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to make a folder for the runs and their logs")
    args = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # only a CPU repeats itself bit for bit
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background, our children would ignore it
    if args.folder:
        args.folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir=args.folder))
    print(f"Runs and logs: {folder}", flush=True)
    try:
        soak(folder, draw_hits(args.hits, args.engine, args.seed), args.engine)
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")


if __name__ == "__main__":
    main()
