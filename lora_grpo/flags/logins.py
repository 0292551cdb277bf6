"""The user and password of a URL, kept out of the options, so that nothing that logs or saves those sees them."""

import re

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
