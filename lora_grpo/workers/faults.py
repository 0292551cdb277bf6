"""What went wrong in the user's code, as text that may be logged or shown to the model.

An exception cannot leave the host, since its class may be the user's. A `Fault` goes in its place. It names the user's
own line, and holds nothing that looks like a key or a login: its text may end up in a shared log, or in a reply.
"""

import os
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SECRET_NAME = r"(?:key|token|secret|password|passwd|credentials?|authorization)"
_SECRETS = [
    re.compile(r"(?<=://)[^\s/]*(?=@)"),  # a URL's user and password
    re.compile(r"(?<=\S\?)[^\s'\"?=]*=[^\s'\"]*"),  # its query; some clients show only the path before it
    re.compile(r"(?<=\bBearer )[^\s'\"]+|(?<=\bBasic )[\w+/]{12,}=*|\b(?:sk-|hf_)[\w*-]{12,}"),
]
_NAMED_SECRET = re.compile(rf"({_SECRET_NAME}(?:=['\"]?|\\?['\"]: b?\\?['\"]))[^\s'\"&,]+", re.I)
_EXTERNAL = re.compile("Timeout|Connect(ion)?Error")  # in the name of a class
_LONGEST = 2000  # characters of an exception's own words


class Refusal(Exception):
    """We cannot use what the user's code gave. The message goes on from its name: "returned 'yes'"."""

    def __init__(self, did: str, advice: str, ends_run: bool = False) -> None:
        self.did, self.advice, self.ends_run = did, advice, ends_run


@dataclass
class Fault:
    did: str  # "raised KeyError('x')"
    detail: str = ""  # the user's line, or what is wanted instead
    kind: str = ""  # the exception's class, "timeout" or "crash"
    traceback: str = ""
    ends_run: bool = False
    is_external: bool = False  # an OSError or a timeout lies behind it

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        if isinstance(error, Refusal):
            return cls(without_secrets(error.did), f"; {error.advice}", ends_run=error.ends_run)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(frame.filename)]
        # The source is left out, since a key may be spelt out in it.
        lines = [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}' for frame in frames[-30:]]
        return cls(
            did=f"raised {words(error)}",
            detail=user_line((frame.filename, frame.lineno) for frame in reversed(frames)),
            kind=type(error).__name__,
            traceback="\n".join(["Traceback (most recent call last):", *lines, words(error)]),
            ends_run=isinstance(error, SystemExit),
            is_external=_is_external(error, set()),
        )

    @property
    def has_raised(self) -> bool:
        return bool(self.traceback)

    def message(self, what: str, where: str) -> str:
        return f"{what} {self.did}{f' on {where}' if where else ''}{self.detail}"


def _is_external(error: BaseException | None, seen: set[int]) -> bool:
    """HTTP clients wrap these in classes of their own, and task groups in a group."""
    if error is None or id(error) in seen:
        return False
    seen.add(id(error))
    if isinstance(error, OSError) or any(_EXTERNAL.search(kind.__name__) for kind in type(error).__mro__):
        return True
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return any(_is_external(other, seen) for other in (error.__cause__, *inner))


def words(error: BaseException) -> str:
    """As a traceback ends: "KeyError: 'x'"."""
    said = without_secrets(str(error))[:_LONGEST]
    return f"{type(error).__name__}: {said}" if said else type(error).__name__


def without_secrets(text: str) -> str:
    """With stars for the values of secret variables, URLs' logins and queries, and what looks like a key."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search(rf"{_SECRET_NAME}$", name, re.I):
            text = text.replace(value, "***")
    for pattern in _SECRETS:
        text = pattern.sub("***", text)
    return _NAMED_SECRET.sub(r"\1***", text)


def user_line(innermost_first: Iterable[tuple[str, object]]) -> str:
    """Of a stack's files and lines, the first that is neither a library's nor ours."""
    for file, line in innermost_first:
        if not (is_library(file) or _is_ours(file) or file.startswith(("<frozen", "<string"))):
            return f" ({file}, line {line})"
    return ""


def is_library(path: str) -> bool:
    is_installed = bool({"site-packages", "dist-packages"} & set(Path(path).parts))
    return is_installed or Path(path).is_relative_to(Path(os.__file__).parent)


def _is_ours(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE)
