"""Keep our top-level modules apart from their namesakes beside a user's script, such as rewards.py or metrics.py.

Python holds one module of a name. Where two folders claim it, the file that lost is imported under a
private package, and the `import` statements of the files beside it are sent there. While no name is
claimed twice, Python's importing is left as it is.
"""

import builtins
import hashlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

_OUR_FOLDER = Path(__file__).resolve().parents[1]


@dataclass
class _Folder:
    """Modules that lie side by side, and mean each other when they import a name."""

    path: Path
    names: set[str]
    hidden: set[str] = field(default_factory=set)  # those that a plain import would not find

    @property
    def package(self) -> str:
        return "_beside_" + hashlib.sha256(bytes(self.path)).hexdigest()[:8]  # the same on every rank, for pickle

    def holds(self, file: Path) -> bool:
        return file.is_relative_to(self.path) and file.relative_to(self.path).parts[0].removesuffix(".py") in self.names


_ours = _Folder(_OUR_FOLDER, {"_lora_grpo"})
_edits: set[Path] = set()  # a fork's copies of our modules, which import as ours do
_plain_import = builtins.__import__


def protect_ours() -> None:
    """Have our modules find each other past a user's files that come earlier on the path."""
    for file in _OUR_FOLDER.glob("*.py"):
        _ours.names.add(file.stem)
        found = _found_at(file.stem)
        if found is None or found == file.resolve():
            continue
        if _is_edit(found, file):
            _edits.add(found)
        else:
            _hide(_ours, file.stem)


def _is_edit(theirs: Path, ours: Path) -> bool:
    """A fork's copy is meant to replace our module. It defines most of the same names, which a namesake does not."""
    if not theirs.is_file():
        return False
    wanted, offered = (set(re.findall(rb"^(?:def|class) ([^\W_]\w*)", f.read_bytes(), re.M)) for f in (ours, theirs))
    return len(wanted & offered) > len(wanted) / 2


def _found_at(name: str) -> Path | None:
    """The file or the package's folder that a plain `import name` gives."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a name that no module can have, or a module that was made by hand
        return None
    if not (spec and spec.has_location and spec.origin):
        return None
    file = Path(spec.origin).resolve()
    return file.parent if file.stem == "__init__" else file


def _package(folder: _Folder) -> str:
    if folder.package not in sys.modules:
        spec = importlib.machinery.ModuleSpec(folder.package, None, is_package=True)
        spec.submodule_search_locations = [str(folder.path)]
        sys.modules[folder.package] = importlib.util.module_from_spec(spec)
    return folder.package


def _hide(folder: _Folder, name: str) -> None:
    global _plain_import
    if not folder.hidden:
        _plain_import, builtins.__import__ = builtins.__import__, _import
    folder.hidden.add(name)


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    top = name.partition(".")[0]
    if not level and globals and globals.get("__file__") and top in _ours.hidden:
        importer = Path(globals["__file__"]).resolve()
        if (_ours.holds(importer) or importer in _edits) and importer != _ours.path / f"{top}.py":
            module = _plain_import(f"{_package(_ours)}.{name}", globals, locals, fromlist or ())
            return module if fromlist else sys.modules[f"{_ours.package}.{top}"]
    return _plain_import(name, globals, locals, fromlist or (), level)
