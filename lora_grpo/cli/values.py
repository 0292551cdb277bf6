"""A value from the command line, a file or Python, as the type that its option declares.

Secrets never become options, so that nothing that logs or saves those sees them: a URL's login is set apart here, and
a W&B key moves to the environment.
"""

import json
import numbers
import os
import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from lora_grpo.errors import RunError

_LOGIN = re.compile(r"(?P<before>\w+://)(?P<login>\S*)@(?P<address>[^@\s]*)")
_by_url: dict[str, str] = {}


def set_apart(word: str) -> str:
    """A URL without its login. Any other text stays as it is."""
    if not (found := _LOGIN.fullmatch(word)):
        return word
    _by_url[found["before"] + found["address"]] = found["login"]
    return found["before"] + found["address"]


def of(url: str) -> str:
    """The `user:password` that was set apart from this URL, if any."""
    return _by_url.get(url, "")


_SWITCH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_BY_COMMAS = ("prompt_data", "prompt_data_probs")  # text that lists several things
_BY_SPACES = ("rewards", "tools", "engine_url")  # lists whose items hold no space, unless it is in a file's name
_MOST_DIGITS = 30
FOLDERS = ("save_path", "ckpt_path", "checkpoint")  # no shell has expanded their ~ in a config, or after an =
FROM_PYTHON = "from Python: "  # how a run saves a function, a class or rows


def convert(name: str, kind: Any, value: Any) -> Any:
    """`value` as `kind`, the annotation of the option `name`."""
    if name == "use_wandb":
        return wandb_switch(value)
    if kind is Any or kind == tuple[Any, ...]:
        return _with_objects(name, kind, value)
    if get_origin(kind) is tuple:
        return _texts(name, value)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise RunError(f"--{name}: invalid choice {reprlib.repr(value)} (choose from {', '.join(get_args(kind))})")
        return value
    if NoneType in get_args(kind):
        return convert(name, get_args(kind)[0], value)
    if kind is bool:
        return switch(name, value)
    return _text(name, value) if kind is str else _number(name, kind, value)


def saved(value: Any, kind: Any) -> Any:
    """An option's value as JSON holds it."""
    if get_origin(kind) is tuple:
        return [saved(item, get_args(kind)[0]) for item in value]
    if kind is not Any or isinstance(value, str):
        return value
    if isinstance(value, tuple) and value and callable(value[0]):  # a reward and its weight
        return f"{saved(value[0], Any)}={value[1]}"
    return FROM_PYTHON + getattr(value, "__name__", type(value).__name__)


def _with_objects(name: str, kind: Any, value: Any) -> Any:
    """For an option that takes, from Python, the things themselves in place of their names."""
    if name == "rewards" and isinstance(value, Mapping):
        value = list(value.items())
    if hasattr(value, "__array__"):  # comparing one with a default gives no single answer
        raise RunError(f"{name} is a {type(value).__name__}: give a list, such as a DataFrame's to_dict('records')")
    is_list = isinstance(value, list | tuple)
    if kind is Any:
        is_named = _is_text(value) or (is_list and value and all(map(_is_text, value)))
        return _text(name, value) if is_named else value
    if _is_text(value):
        return _texts(name, value)
    is_rows = is_list and value and isinstance(value[0], Mapping)
    return tuple(_item(name, item) for item in (value if is_list and not is_rows else [value]))


def _item(name: str, item: Any) -> Any:
    if name == "rewards" and isinstance(item, list | tuple) and len(item) == 2:
        return "=".join(_text(name, part) for part in item) if _is_text(item[0]) else tuple(item)
    return _text(name, item) if _is_text(item) else item


def _is_text(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | numbers.Real)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, str | int) or str(value).lower() not in _SWITCH:
        raise _refusal(name, value, "true or false, or nothing")
    return _SWITCH[str(value).lower()]


def wandb_switch(value: Any) -> bool | str:
    """On, off or "offline". An API key moves to the environment, so that nothing that logs options sees it."""
    word = str(value).lower()
    if re.fullmatch(r"[\w-]{40,}", word):
        os.environ["WANDB_API_KEY"] = value
        return True
    # W&B's own words for its modes are understood, and LightRFT's launchers turn it off with an empty key.
    meanings: dict[str, bool | str] = {**_SWITCH, "online": True, "disabled": False, "": False}
    meanings |= {"offline": "offline", "dryrun": "offline"}
    if word not in meanings:  # it may be part of a key, so it is not repeated
        raise RunError("--use_wandb takes true, false, offline, or an API key of at least 40 characters")
    return meanings[word]


def _number(name: str, kind: type, value: Any) -> float:
    wanted = "a whole number" if kind is int else "a number"
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise _refusal(name, value, wanted)
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise _refusal(name, value, wanted) from None
    if kind is float and not number.is_snan():
        return float(number)
    if not number.is_finite() or number.adjusted() > _MOST_DIGITS or number != int(number):
        raise _refusal(name, value, wanted)
    return int(number)


def _text(name: str, value: Any) -> str:
    if name in _BY_COMMAS and isinstance(value, list | tuple):
        return ",".join(_text(f"{name}'s item", item) for item in value)
    if name == "chat_template_kwargs" and isinstance(value, Mapping):
        return json.dumps(value, default=str)
    if name == "init_lora_weights" and isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bool) or not _is_text(value):
        raise _refusal(name, value, "text")
    return os.path.expanduser(value) if name in FOLDERS and isinstance(value, str | os.PathLike) else str(value)


def _texts(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        return tuple(_text(name, item) for item in value)
    text = _text(name, value)
    if name in _BY_SPACES and not os.path.isfile(text.rpartition(":")[0]):
        return tuple(text.split())
    return (text,)


def _refusal(name: str, value: Any, wanted: str) -> RunError:
    return RunError(f"--{name} is {reprlib.repr(value)}, but takes {wanted}")
