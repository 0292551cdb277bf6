"""Import the recipe's top-level files although a user's own files may have their names, such as rewards.py."""

import importlib.machinery
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from lora_grpo.errors import RunError

_ours: dict[Path, ModuleType] = {}  # by file, since one that has a namesake is not kept in `sys.modules`


@contextmanager
def siblings(file: str) -> Iterator[None]:
    """Within this block, the files beside `file` have their names. After it, any that the user had are theirs again."""
    folder = Path(file).resolve().parent
    files = {path.stem: path for path in folder.glob("*.py") if path.stem != Path(file).stem}
    claimed = [name for name, path in files.items() if _found_at(name) not in (None, path.resolve())]
    theirs = {name: sys.modules.pop(name) for name in claimed if name in sys.modules}
    sys.modules.update({name: _ours[files[name]] for name in claimed if files[name] in _ours})
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        _ours.update({files[name]: sys.modules.pop(name) for name in claimed if name in sys.modules})
        sys.modules.update(theirs)


def _found_at(name: str) -> Path | None:
    """The file that `import name` gives now."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None) or "a folder without __init__.py"
    else:
        origin = getattr(importlib.machinery.PathFinder.find_spec(name), "origin", None)
    return Path(origin).resolve() if origin else None


@contextmanager
def addon(needed_by: str) -> Iterator[None]:
    """Around the import of an add-on, which a fork may have deleted. `needed_by` is the flag, or the kind of model."""
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("lora_grpo.addons"):
            raise
        raise RunError(f"{needed_by} needs an add-on that this copy of the recipe lacks: {error}") from None
