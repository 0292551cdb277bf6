#!/usr/bin/env python3
"""Check that the recipe computes the right thing on this machine. It needs no network and no weights.

Each check trains a tiny random model through the recipe's command line, and compares what the run wrote
with plain transformers and PEFT on the CPU. gpu_checks/checks.py lists them.
"""

import argparse
import os
import signal
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--all", action="store_true", help="add the slow checks, such as each family in SGLang")
    parser.add_argument("--only", nargs="+", metavar="PATTERN", help="these checks, slow ones too, as in 'sglang/*'")
    parser.add_argument("--profile", action="store_true", help="in place of the checks, time training and sampling")
    parser.add_argument("--report", type=Path, default=Path("runs/check_gpu.txt"), help="default: %(default)s")
    return parser.parse_args()


def main() -> int:
    args = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the runs under way are ended too
    sys.path.insert(0, str(ROOT))
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.modules["fla"] = None  # type: ignore[assignment]  # transformers would hand it the oracle's CPU tensors
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    # These import torch, which must find the variables above.
    from gpu_checks import checks, machine, profile, runner, sampling
    from gpu_checks.report import Report

    def is_wanted(name: str, slow: bool = False) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in args.only) if args.only else args.all or not slow

    chosen = [check for check in checks.every(args.device) if is_wanted(check.name, check.slow)]
    graphs = [name for name in sampling.GRAPHS if is_wanted(name)]
    if not (chosen or graphs):
        names = [*(check.name for check in checks.every(args.device)), *sampling.GRAPHS]
        sys.exit(f"error: --only matches none of {', '.join(names)}")

    report = Report(args.report)
    report.say(machine.description())
    with tempfile.TemporaryDirectory(prefix="check_gpu_") as folder:
        if args.device == "cuda" and (reason := machine.why_no_gpu()):
            report.failed("gpu", reason)
        elif args.profile:
            profile.run(Path(folder), report)
            sampling.profile(Path(folder), report)
        else:
            runner.run(chosen, Path(folder), report)
            sampling.check_graphs(graphs, Path(folder), report)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
