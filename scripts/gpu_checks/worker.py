"""Under torchrun: train each command line of a JSON file in turn, and mark it as done.

Importing torch and starting SGLang take longer than a check, so the runs share both.
"""

import faulthandler
import gc
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import train_colocate
from lora_grpo import ranks
from lora_grpo.engines.sglang import process
from lora_grpo.engines.sglang.process import OwnServer
from lora_grpo.errors import RunError, reported_once
from lora_grpo.model import equivalence
from options import Options


class SharedServer(OwnServer):
    """It ends with this process."""

    _running: "SharedServer | None" = None

    @classmethod
    def get(cls, *args: Any) -> "SharedServer":
        """In place of `OwnServer(...)`. Only the first call starts one."""
        if not cls._running:
            cls._running = cls(*args)
            OwnServer.wait_until_ready(cls._running)
        return cls._running

    async def ask(self, path: str, *args: Any, **kwargs: Any) -> Any:
        answer = await super().ask(path, *args, **kwargs)
        if path == "/release_memory_occupation" and ranks.device().type == "cpu":
            await super().ask("/weights_checker", {"action": "reset_tensors"})  # lose them, as a GPU does
        return answer

    def wait_until_ready(self) -> None:
        pass  # `get` has waited; by now it may be serving under another name

    def stop(self) -> None:
        pass


def main(jobs: Path) -> None:
    command_lines = json.loads(jobs.read_text())
    with_adapter = [opts for opts in map(Options.parse, command_lines) if opts.sync_method == "adapter"]
    gc.freeze()  # so that no collection below walks what was imported
    flags, fallback_reason = process.flags, equivalence.fallback_reason

    def flags_for_every_run(base: Any, layers: list[str], opts: Any) -> list[str]:
        return flags(base, layers, replace(next(iter(with_adapter), opts), enable_engine_sleep=True, max_staleness=0))

    def shared_path_or_stop(*args: Any) -> str:
        """Every family here shares prompts. The plain path would give the right numbers, and hide that it cannot."""
        if reason := fallback_reason(*args):
            raise RunError(f"the shared path failed: {reason}")
        return ""

    # This process runs nothing else, so these are never put back.
    process.OwnServer = SharedServer.get  # type: ignore[misc, assignment]
    process.flags, equivalence.fallback_reason = flags_for_every_run, shared_path_or_stop  # type: ignore[assignment]
    for number, command_line in enumerate(command_lines):
        gc.collect()  # the last run's sharded model is freed here, not by a thread in the middle of this one
        print(f"=== train_colocate.py {' '.join(command_line)}", flush=True)
        train_colocate.main(Options.parse(command_line))
        ranks.barrier()
        jobs.with_name(f"done{number}").touch()
    ranks.stop()


if __name__ == "__main__":
    faulthandler.enable()
    with reported_once():
        main(Path(sys.argv[1]))
