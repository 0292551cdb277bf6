"""Bytes to text."""

import re
from pathlib import Path

from lora_grpo.errors import RunError, notice

_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "cp932")  # Excel's in the West, and for Cyrillic, Chinese and Japanese
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", *_CODE_PAGES)


def read_text(file: Path, flag: str = "the file") -> str:
    """A text file in any of the usual encodings, with plain line ends. `flag` names it in an error."""
    import chardet  # only now, so that --help needs no package beyond Python's own

    try:
        data = file.expanduser().read_bytes()
    except OSError as error:
        raise RunError(f"cannot read {flag} {file}: {error.strerror}") from error
    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None
    )
    encoding = found["encoding"]
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeError as error:
        raise RunError(f"{file} is not text in an encoding that is known here: save it as UTF-8") from error
    if encoding in _CODE_PAGES:
        notice(f"{file} is read as {encoding}. If its letters look wrong, save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")
