"""Run checks in as few processes as possible, and judge each as it ends. One that fails costs the others nothing."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from gpu_checks import oracle
from gpu_checks.checks import Check
from gpu_checks.report import Report
from lora_grpo.errors import first_line

_ROOT = Path(__file__).parents[2]
_SECONDS, _SECONDS_TO_COMPILE = 90, 900  # for one check
_LOG_LINES = 150


def run(checks: list[Check], root: Path, report: Report) -> None:
    for _, neighbours in itertools.groupby(checks, _process_for):
        waiting = []
        for check in neighbours:
            if reason := check.why_skipped():
                report.skipped(check.name, reason)
            else:
                waiting.append(check)
        while waiting:
            waiting = _run_until_one_breaks(waiting, root, report)


def _process_for(check: Check) -> tuple[int, str]:
    return check.ranks, check.family if check.engine == "sglang" else ""


def _run_until_one_breaks(checks: list[Check], root: Path, report: Report) -> list[Check]:
    """Returns the checks that are left for a new process."""
    folder = Path(tempfile.mkdtemp(dir=root))
    jobs, log = folder / "jobs.json", folder / "log"
    jobs.write_text(json.dumps([line for check in checks for line in check.command_lines(root)]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))}
    with log.open("w") as file:
        command = [*torchrun, f"--nproc-per-node={checks[0].ranks}", "-m", "scripts.gpu_checks.worker", str(jobs)]
        worker = subprocess.Popen(command, cwd=_ROOT, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        runs = 0
        for number, check in enumerate(checks):
            runs += len(check.runs)
            seconds = _SECONDS_TO_COMPILE if _compiles(check, is_first=number == 0) else _SECONDS
            if _wait_for(folder / f"done{runs - 1}", worker, seconds):
                _judge(check, root, report)
                continue
            output = log.read_text(errors="replace")
            output = output[max(0, output.rfind("=== train_colocate.py")) :]
            output = re.split(r"(?m)^.*torch/distributed/elastic/", output)[0]  # torchrun's own report adds nothing
            cause = f"not done after {seconds} s" if worker.poll() is None else _cause(output)
            report.failed(check.name, cause, _shortened(output))
            left = checks[number + 1 :]
            if "did not start" not in cause:
                return left
            for other in left:
                report.skipped(other.name, "its SGLang server did not start")
            break
        return []
    finally:
        worker.terminate()  # torchrun ends its ranks, and their servers end with them
        worker.wait()


def _compiles(check: Check, is_first: bool) -> bool:
    """SGLang builds kernels as its server starts, and flash-linear-attention at its first call."""
    return (check.engine == "sglang" and is_first) or (check.family.startswith("qwen3_5") and check.dtype == "bf16")


def _wait_for(mark: Path, worker: subprocess.Popen[bytes], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not mark.exists() and worker.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
    return mark.exists()


def _judge(check: Check, root: Path, report: Report) -> None:
    try:
        report.ok(check.name, check.judge(*map(oracle.Run, dict.fromkeys(check.folders(root)))))
    except oracle.Mismatch as mismatch:
        report.failed(check.name, str(mismatch))
    except Exception as error:
        report.failed(check.name, f"cannot be compared with plain PEFT: {first_line(error)}", traceback.format_exc())


def _cause(output: str) -> str:
    found = re.search(r"(?m)^(?:\[rank\d+\]: )?(error: .*|Fatal Python error.*|[\w.]+(?:Error|Exception)\b.*)", output)
    return found[1].removeprefix("error: ")[:400] if found else "its process died"


def _shortened(output: str) -> str:
    lines = output.splitlines()
    return "\n".join(lines if len(lines) <= _LOG_LINES else [lines[0], "...", *lines[-_LOG_LINES:]])
