"""Keep our top-level modules and a user's files apart where they have one name, such as rewards.py or metrics.py.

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
_users: dict[Path, _Folder] = {}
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


def import_file(file: Path) -> ModuleType:
    """A user's file, which may import the files beside it whatever their names."""
    script = sys.modules["__main__"]
    if Path(getattr(script, "__file__", "")).resolve() == file:
        return script  # running it again would start a second run
    above_packages = next(path for path in file.parents if not (path / "__init__.py").exists())
    for path in (file.parent, above_packages):
        if path not in _users:
            _add_folder(path)
    folder, source = _users[file.parent], file.read_bytes()
    folder.names.add(file.stem)
    imports_relatively = re.search(rb"^\s*from \.", source, re.M)
    if file.stem.isidentifier() and _found_at(file.stem) == file and not imports_relatively:
        name = file.stem  # so that a neighbour that imports it gets this copy
    else:
        name = f"{_package(folder)}.{file.stem.replace('.', '_')}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=None)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(loader.source_to_code(source, str(file)), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_users(file: str) -> bool:
    """Whether a source file lies beside one that `import_file` was given."""
    path = Path(file)
    return not path.is_relative_to(_OUR_FOLDER / "_lora_grpo") and any(f.holds(path) for f in _users.values())


def _add_folder(path: Path) -> None:
    folder = _users[path] = _Folder(path, set())
    sys.path.append(str(path))  # last, so that nothing in it replaces what we or a library import
    for entry in path.iterdir():
        name = entry.name.removesuffix(".py")
        if not name.isidentifier() or name.startswith("__") or name in sys.stdlib_module_names:
            continue
        if entry.suffix == ".py" or (entry.is_dir() and any(entry.glob("*.py"))):
            folder.names.add(name)
            found = _found_at(name)
            is_loose = entry.is_dir() and not (entry / "__init__.py").exists()
            # As in Python, a folder without __init__.py gives way to a package: datasets/ holds data.
            if found and found.parent != path and not (is_loose and found.is_dir()):
                _hide(folder, name)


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
    if not any(known.hidden for known in (_ours, *_users.values())):
        _plain_import, builtins.__import__ = builtins.__import__, _import
    folder.hidden.add(name)


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    top, folders = name.partition(".")[0], (_ours, *_users.values())
    if not level and globals and globals.get("__file__") and any(top in folder.hidden for folder in folders):
        importer = Path(globals["__file__"]).resolve()
        is_ours = _ours.holds(importer) or importer in _edits
        for home in [_ours] if is_ours else [folder for folder in _users.values() if folder.holds(importer)]:
            if top in home.hidden and importer != home.path / f"{top}.py":  # rewards.py may import our `rewards`
                module = _plain_import(f"{_package(home)}.{name}", globals, locals, fromlist or ())
                return module if fromlist else sys.modules[f"{home.package}.{top}"]
    return _plain_import(name, globals, locals, fromlist or (), level)
