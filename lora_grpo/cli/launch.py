"""torchrun, with a failed run's own message last. The launchers run this file, and `lora-grpo` calls `command`.

torchrun runs in this very process, so signals reach it, and through it the ranks, as they would without us.
"""

import argparse
import logging
import os
import runpy
import sys
import tempfile
from pathlib import Path


def command() -> None:
    """`lora-grpo [--nproc-per-node N] [flags]`: one rank in this process, or N under torchrun."""
    parser = argparse.ArgumentParser(prog="lora-grpo", add_help=False, allow_abbrev=False)
    parser.add_argument("--nproc-per-node", "--nproc_per_node")
    launch, flags = parser.parse_known_args()
    script = str(Path(__file__).resolve().parents[2] / "train_colocate.py")
    if launch.nproc_per_node and not {"-h", "--help"} & set(flags):
        sys.exit(torchrun(["--standalone", "--nproc-per-node", launch.nproc_per_node, script, *flags]))
    sys.argv[1:] = flags
    runpy.run_module("train_colocate", run_name="__main__")


def torchrun(arguments: list[str]) -> int:
    """Run torchrun, and return the exit status."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # it lists the ranks that it stops
    args = run.parse_args(arguments)
    if args.standalone and not args.local_addr:
        args.local_addr = "127.0.0.1"  # else the ranks look for each other under the host's name, which may not resolve
    with tempfile.NamedTemporaryFile(prefix="lora-grpo-error-") as file:
        os.environ["LORA_GRPO_ERROR_FILE"] = file.name  # `errors.reported_once` writes there
        status, ending = 0, ""
        try:
            run.run(args)
        except ChildFailedError as failed:
            _, first = failed.get_first_failure()
            rank = f"local rank {first.local_rank}"
            status, ending = 1, f"error: {rank} ended with status {first.exitcode}"
            if first.exitcode < 0:
                ending = f"error: {rank} was ended by {first.signal_name()}"
                if first.signal_name() == "SIGKILL":
                    ending += ", which is also what the system sends when memory runs out"
        except SignalException as stopped:
            status, ending = 128 + stopped.sigval, f"Stopped by {stopped.sigval.name}."
        report = Path(file.name).read_text(errors="replace").strip()
    if report or ending:
        print(report or ending, file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(torchrun(sys.argv[1:]))
