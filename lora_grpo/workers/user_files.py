"""Load the user's functions and classes in the host. A file's folder comes first on the path, as a script's does.

Most of this is about names. The user's files may be called what ours are (`rewards.py`), what a library is
(`math_verify.py`), or what those in another of their folders are (`utils.py`). Libraries keep their names. A file whose
name is taken is imported through an alias of its folder. docs/reference/rewards.md has what users see.
"""

import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import pickle
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lora_grpo.workers.faults import Refusal, is_library

OURS = Path(__file__).resolve().parents[2]  # the folder of the recipe's top-level files

loaded: list[Any] = []  # functions and classes; a place here is a handle
instances: dict[int, Any] = {}  # of the environment, by their keys
aliases = Path()  # the host sets it to a folder on the path that it may write in

_modules: dict[Path, ModuleType] = {}
_names: dict[Path, set[str]] = {}  # what can be imported from each of the user's folders
_pickles = io.BytesIO()
_unpickler = pickle.Unpickler(_pickles)  # one for all, so that a tool and a reward share their globals


def load_pickled(data: bytes) -> None:
    start = _pickles.tell()
    _pickles.write(data)
    _pickles.seek(start)
    loaded.append(_unpickler.load())


def load_named(file: Path, name: str) -> None:
    """A file runs once, however many functions are taken from it."""
    if file not in _modules:
        _modules[file] = _import(file)
    _take(_modules[file], name)


def load_imported(module: str, name: str) -> None:
    """From an installed package, or from one in the working folder."""
    top = module.partition(".")[0]
    if Path(top).is_dir() or Path(f"{top}.py").is_file():
        _put_first(Path.cwd())
    _take(importlib.import_module(module), name)


def _take(module: ModuleType, name: str) -> None:
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise Refusal(f"has no function or class {name}", f"it has {', '.join(own) or 'none'}")
    loaded.append(getattr(module, name))


def unload() -> None:
    """Let the files' globals go while the libraries that they use are whole, or a process pool complains at exit."""
    for module in _modules.values():
        vars(module).clear()


def _import(file: Path) -> ModuleType:
    """Run a file, under its own name if `import` would find it by that, and else under an alias."""
    above_packages = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    shared = set() if is_library(str(above_packages)) else _put_first(above_packages)
    shared |= _put_first(file.parent)
    source, name = file.read_bytes(), file.stem
    has_own_rewards = name != "rewards" and "rewards" in _names[file.parent] | _names.get(above_packages, set())
    if re.search(rb"^(from rewards import|import rewards)\b", source, re.M) and not has_own_rewards:
        shared |= _put_first(_our_rewards())
    is_taken = name in shared or getattr(sys.modules.get(name), "__file__", str(file)) != str(file)
    if is_taken or _found_at(name) != file or re.search(rb"^\s*from \.", source, re.M):
        name = f"{_alias(file.parent)}.{name.replace('.', '_')}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(source, file, "exec"), vars(sys.modules[name]))  # a cached copy can miss a quick edit
    for other in shared - {loaded.__name__ for loaded in _modules.values()}:
        sys.modules[other] = None  # type: ignore[assignment]  # a later `import` might mean either, so it fails
    return sys.modules[name]


@functools.cache
def _our_rewards() -> Path:
    """A folder with our rewards.py alone, which can go before a namesake in another of the user's folders."""
    (aliases / "ours").mkdir()
    (aliases / "ours" / "rewards.py").symlink_to(OURS / "rewards.py")
    return aliases / "ours"


def _put_first(folder: Path) -> set[str]:
    """Have imports find the folder's modules. Gives the names that another of the user's folders has too."""
    loose = set()
    if folder not in _names:
        packages = [entry for entry in folder.glob("*/") if any(entry.glob("*.py"))]
        loose = {entry.name for entry in packages if not (entry / "__init__.py").exists()}
        names = {entry.stem for entry in (*folder.glob("*.py"), *packages)}
        _names[folder] = {name for name in names if name.isidentifier() and not name.startswith("__")}
    sys.path.insert(0, str(folder))
    theirs = {name for names in _names.values() for name in names}
    taken = {name for name in theirs if _is_librarys(name)}
    if taken:  # verl's math_verify.py imports math_verify
        sys.path.sort(key=lambda entry: not _holds_libraries(entry))
    own = _names[folder] - taken
    shared = {name for other, names in _names.items() if other != folder for name in names & own}
    for name in [name for name in sys.modules if name.partition(".")[0] in shared]:
        del sys.modules[name]
    for name in loose & own:  # without an __init__.py, rewards/ would lose to our rewards.py
        if _found_at(name):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(folder / name)]
    return shared


def _holds_libraries(entry: str) -> bool:
    return is_library(entry) and Path(entry) not in _names  # the user may name a file within an installed package


def _is_librarys(name: str) -> bool:
    """Installed single files do not count, since ours may be among them."""
    libraries = filter(_holds_libraries, sys.path)
    return name in sys.stdlib_module_names or any(Path(entry, name, "__init__.py").exists() for entry in libraries)


def _found_at(name: str) -> Path | None:
    """The single file that `import name` would run."""
    if not name.isidentifier() or name in sys.stdlib_module_names:
        return None
    spec = importlib.machinery.PathFinder.find_spec(name)
    return Path(spec.origin) if spec and spec.origin and not spec.submodule_search_locations else None


def _alias(folder: Path) -> str:
    """The folder as a package. It is a real file, so that a pool of spawned processes finds it too."""
    name = "_beside_" + hashlib.sha256(bytes(folder)).hexdigest()[:8]
    (aliases / f"{name}.py").write_text(f"__path__ = [{str(folder)!r}]\n")
    importlib.invalidate_caches()
    return importlib.import_module(name).__name__
