"""What a run says when something is off: one notice, or one error, however many ranks there are."""

import errno
import json
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from lora_grpo import progress

LESS_MEMORY = (
    "To train in less, lower --micro_train_tokens or --lora_rank, or add --gradient_checkpointing or more ranks. "
    "To sample in less, lower --generate_max_len, --prompt_max_len, --max_pixels or --n_samples_per_prompt. "
    "On a GPU, also add --enable_engine_sleep or --adam_offload, or lower --engine_mem_util."
)
FP16_OVERFLOW = "this model's activations outgrow fp16. Use --dtype fp32."
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# torch and safetensors raise most of these as plain errors, which only their words tell apart.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|unable to) allocate|not enough memory|alloc_failed|bad_alloc", re.I
)
_NO_DISK = re.compile("|".join(os.strerror(code) for code in _DISK_ERRORS))
_NO_PEER = re.compile(r"Connection (closed|reset) by peer|gloo.*Broken pipe|remote process exited")

_owns_process = False


class RunError(Exception):
    """A fault that the user can mend. It is shown as one message, without a traceback."""

    for_user = True  # `lora.LoraError` says the same without importing this file


def notice(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        encoding = sys.stdout.encoding or "utf-8"  # a console may lack a reply's characters
        with progress.cleared():
            print(message.encode(encoding, "replace").decode(encoding), flush=True)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def reported_once() -> Iterator[None]:
    """End the process on any error. On each machine, only the first rank to fail says why."""
    global _owns_process
    _owns_process = True
    try:
        yield
    except KeyboardInterrupt:
        report("Interrupted.")
        exit_now(130)
    except Exception as error:
        cause = _explanation(error)
        if not report(f"error: {cause}" if cause else traceback.format_exc()):
            time.sleep(2)  # torchrun kills every rank once one exits, so let the first one speak
        exit_now(1)
    finally:
        _owns_process = False


def owns_process() -> bool:
    """Whether the run is the whole program, and not a call from a notebook or a script that will go on."""
    return _owns_process


def report(message: str) -> bool:
    """Say why the run ends, unless another rank of this machine has. True if this one did."""
    with suppress(OSError):
        progress.hide()
    if not _first_to_fail():
        return False
    try:  # our own launcher prints this file last, below whatever torchrun has to say
        Path(os.environ["LORA_GRPO_ERROR_FILE"]).write_text(f"{message}\n", errors="replace")
    except (KeyError, OSError):
        with suppress(OSError):  # the terminal, or the `tee` that reads us, may be gone
            print(message, file=sys.stderr)
        _tell_torchrun(message)
    return True


def exit_now(status: int) -> NoReturn:
    """A plain exit would wait for threads that are still sampling or scoring."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _explanation(error: Exception) -> str:
    """One message for a fault of the user's or the machine's; none for a bug, which keeps its traceback."""
    text = str(error)
    if getattr(error, "for_user", False):
        return text
    if isinstance(error, ModuleNotFoundError) and error.name in ("datasets", "openai"):  # which few runs need
        return f"this run needs one more package: pip install {error.name}"
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return f"out of memory: {first_line(error)}\n{LESS_MEMORY}"
    if _NO_DISK.search(text):
        return f"{first_line(error)}. Make room on that disk, or choose a folder that can be written."
    if os.strerror(errno.EACCES) in text:
        return f"{first_line(error)}. This user may not read or write it: check its owner and its mode."
    if _NO_PEER.search(text):
        return "another rank has ended, and its own output or torchrun's says why. Signal 9 often means out of memory."
    return ""


def _tell_torchrun(message: str) -> None:
    """torchrun ends with a long traceback of its own, and then shows what a rank has left in this file."""
    if message.startswith("error: "):
        cause = message.removeprefix("error: ")
        found = {"message": cause, "extraInfo": {"py_callstack": cause, "timestamp": str(int(time.time()) - 1)}}
        with suppress(KeyError, OSError):  # dated a second back, since the earliest failure is shown last
            Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps({"message": found}))


def _first_to_fail() -> bool:
    try:
        # torchrun gives each rank <folder of this attempt>/<rank>/error.json.
        (Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1] / "reported").touch(exist_ok=False)
    except FileExistsError:
        return False
    except (KeyError, IndexError, OSError):
        pass
    return True
