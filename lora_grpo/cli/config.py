"""A JSON or YAML file to options by name. Whatever the format would drop or alter in silence is refused."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lora_grpo.errors import RunError
from lora_grpo.escapes import lost_backslash
from lora_grpo.text import read_text

_LARGEST = 2**20  # bytes
_FREE_TEXTS = ("system_prompt", "prompt_template", "reply_prefix", "stop")
# A `#` that is likely meant as text: with no space after it, as in `#### 18` or `#1`, or in the middle of a phrase.
_HASH_IN_TEXT = re.compile(r"[ \t]+#\S|(?:(?<=\b[Tt]he)|(?<=\ba)|(?<=\bwith)|(?<=\bafter)|(?<=\b[Uu]se)) #")


def read(path: Path) -> dict[str, Any]:
    try:
        if path.expanduser().stat().st_size > _LARGEST:
            raise ValueError("it is larger than 1 MiB")
        text = read_text(path, "the options in")
        found = json.loads(text, object_pairs_hook=_each_once) if path.suffix.lower() == ".json" else _yaml(text)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise RunError(f"cannot read the options in {path}: {reason}") from error
    if not isinstance(found, dict):
        raise RunError(f"{path} must hold options by name, such as `lora_rank: 16`")
    options = {str(name).removeprefix("--"): value for name, value in found.items()}
    if "versions" not in options:  # a run's own options.json must load, so that a flag can mend it
        _check_backslashes(options, path)
    return options


def _check_backslashes(options: dict[str, Any], path: Path) -> None:
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and (problem := lost_backslash(item)):
                raise RunError(f"{path}, {name}: {problem}")


def _each_once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name.removeprefix("--") in found:
            raise ValueError(f"{name} is given twice: keep one, with several values as a list")
        found[name.removeprefix("--")] = value
    return found


def _yaml(text: str) -> Any:
    """Single values stay the text that was typed, as on a command line: YAML would read `no` and `010` otherwise."""
    import yaml

    try:
        typed, texts = yaml.safe_load(text), yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        problem = str(error).replace(' in "<unicode string>",', "")
        hint = " In single quotes, a backslash stays as it is." if "escape" in problem else ""
        raise ValueError(problem + hint) from error
    if not isinstance(typed, dict):
        return {} if typed is None else typed
    for name, node in _children(yaml.compose(text)).items():
        if node.id == "mapping":
            _children(node)
        elif name in _FREE_TEXTS:
            for item in node.value if node.id == "sequence" else [node]:
                if item.id == "scalar" and not item.style and _HASH_IN_TEXT.match(text, item.end_mark.index):
                    raise ValueError(
                        f"line {item.end_mark.line + 1}: YAML takes the # for a comment, and cuts {name} there. "
                        "Put the text in single quotes."
                    )
    for name, value in typed.items():
        if value is not None and not isinstance(value, dict):
            typed[name] = texts.get(name, value)
    return typed


def _children(mapping: Any) -> dict[str, Any]:
    return _each_once((str(key.value), node) for key, node in mapping.value)
