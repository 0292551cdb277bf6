"""What a run says when something is off: one notice, or one error, however many ranks there are."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class RunError(Exception):
    """A fault that the user can mend. It is shown as one message, without a traceback."""

    for_user = True  # `lora.LoraError` says the same without importing this file


def notice(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        encoding = sys.stdout.encoding or "utf-8"  # a console may lack a reply's characters
        print(message.encode(encoding, "replace").decode(encoding), flush=True)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def reported_once() -> Iterator[None]:
    """End the process on any error. On each machine, only the first rank to fail says why."""
    try:
        yield
    except KeyboardInterrupt:
        notice("Interrupted. --load_checkpoint continues from the newest checkpoint.")
        os._exit(130)
    except Exception as error:
        if not _first_to_fail():
            time.sleep(2)  # torchrun kills every rank once one exits, so let the first one speak
        elif getattr(error, "for_user", False):
            print(f"error: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # a plain exit would wait for threads that are still sampling or scoring


def _first_to_fail() -> bool:
    try:
        # torchrun gives each rank <folder of this attempt>/<rank>/error.json.
        (Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1] / "reported").touch(exist_ok=False)
    except FileExistsError:
        return False
    except (KeyError, IndexError, OSError):
        pass
    return True
