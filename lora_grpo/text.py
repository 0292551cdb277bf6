"""A text file's bytes to text, whichever system saved it.

Only Unicode is told from the bytes. A code page is never guessed, since a wrong guess would change prompts in silence.
"""

import json
import re
from pathlib import Path

from lora_grpo.errors import RunError


def read_text(file: Path, flag: str = "the file", encoding: str = "", advice: str = "save it as UTF-8") -> str:
    """A text file with plain line ends. Without an `encoding` it is UTF-8, -16 or -32. `flag` names it in an error."""
    try:
        data = file.expanduser().read_bytes()
        encoding = encoding or json.detect_encoding(data)
        text = data.decode(encoding)
    except OSError as error:
        raise RunError(f"cannot read {flag} {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = _plain(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        byte = error.object[error.start]
        raise RunError(f"{file}, line {line}: the byte 0x{byte:02x} is not {encoding}: {advice}") from error
    return _plain(text)


def _plain(text: str) -> str:
    """With Unix line ends, and without a byte order mark or DOS's end of file."""
    return re.sub(r"\r+\n?", "\n", text).removeprefix("\ufeff").rstrip("\x1a")
