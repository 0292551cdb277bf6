"""The options that a run and its checkpoints store. Reading them needs no torch.

A periodic checkpoint holds all of its launch's. `final_ckpt/` and `best_ckpt/` are made to be shared, so they hold
only those that the model card shows, and list the names of the others as `private`.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

STATE, FINAL, BEST = "resume.json", "final_ckpt", "best_ckpt"
TEMPLATE = "run_template.jinja"  # a checkpoint's copy of the run's --chat_template
# What an adapter was trained under, and does worse without.
NEEDS = ("pretrain", "load_in_4bit", "system_prompt", "chat_template", "chat_template_kwargs", "reply_prefix", "stop")
# Those that may name a file or a folder of this machine.
PLACES: tuple[str, ...] = (
    "pretrain",
    "pretrained_lora_path",
    "teacher",
    "reward_pretrain",
    "judge_model",
    "prompt_data",
    "eval_data",
)
PLACES += ("rewards", "tools", "environment", "agent", "system_prompt_file", "chat_template")
_NAME_FILES = ("rewards", "tools", "environment", "agent", "system_prompt_file", "chat_template", "judge_prompt")


def launch(opts: Any) -> dict[str, Any]:
    """What is recorded of a launch: its options, a digest of the files that they name, and the run's `origin`."""
    options, digests = opts.saved(), {}
    for option in _NAME_FILES:
        value = options[option]
        for spec in [value] if isinstance(value, str) else value:
            file = spec.rpartition(".py:")[0] + ".py" if ".py:" in spec else spec
            if os.path.isfile(path := os.path.expanduser(file)):  # a rubric may be too long for a file's name
                digests[file] = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return {"options": options, "files": digests, "origin": origin(last_launch(Path(opts.save_path)) or options)}


def origin(recorded: dict[str, Any]) -> str:
    """The folder in which a run began. It tells runs apart, and stays when the folder moves."""
    return recorded.get("origin") or (os.path.realpath(recorded["save_path"]) if recorded.get("save_path") else "")


def periodic_folders(ckpt_path: Path) -> list[Path]:
    """A crash while one is replaced leaves the old one as `.replaced`."""
    found = ckpt_path.glob("global_step*")
    return [path for path in found if re.fullmatch(r"global_step\d+_lora(\.replaced)?", path.name)]


def checkpoint_folders(save_path: Path, ckpt_path: Path) -> list[Path]:
    """All of a run's but the best one, whole or not. Of two with the same step, the later here is to be taken."""
    finals = [*sorted(save_path.glob(f"{FINAL}_step*[0-9]")), save_path / f"{FINAL}.replaced", save_path / FINAL]
    return periodic_folders(ckpt_path) + [path for path in finals if path.exists()]


def state_of(folder: Path) -> dict[str, Any]:
    """Empty for a folder that is no checkpoint of ours. A damaged one is named when it is loaded."""
    state = _object_in(folder / STATE)
    return state if "step" in state else {}


def newest(folders: Iterable[Path]) -> Path | None:
    steps = {folder: state["step"] for folder in folders if (state := state_of(folder))}
    return max(steps, key=steps.__getitem__, default=None)


def last_launch(run: Path) -> dict[str, Any]:
    """A run's options.json; empty if there is none."""
    return _object_in(run / "options.json")


def needs(folder: Path) -> dict[str, Any]:
    """A checkpoint's `NEEDS` as options, with its own copies in place of the run's files, as far as it has them."""
    if not (state := state_of(folder)):
        return {}
    options = state.get("options", {})
    found = {name: options[name] for name in NEEDS if name in options}
    if base := _object_in(folder / "adapter_config.json").get("base_model_name_or_path"):
        found["pretrain"] = base
    if "card" in state:
        found["system_prompt"] = state["card"]["system"]
    elif options.get("system_prompt_file"):
        found["system_prompt_file"] = options["system_prompt_file"]
    if "chat_template" in state.get("private", ()) or options.get("chat_template", "").lower() not in ("", "none"):
        copies = [file for file in (folder / TEMPLATE, folder / "chat_template.jinja") if file.exists()]
        found |= {"chat_template": str(copies[0].absolute())} if copies else {}
    return found


def options_of(folder: Path) -> tuple[dict[str, Any], list[str]]:
    """A checkpoint's options, completed from the run around it; and the names of the private ones that it lacks."""
    state, run = state_of(folder), folder.resolve().parent
    options, private = state.get("options", {}), state.get("private", [])
    if options and not private:
        return options, []
    periodic = newest(periodic_folders(run))
    if of_run := last_launch(run) or (periodic and state_of(periodic).get("options")):
        return of_run | options, []
    options |= needs(folder)
    return options, [name for name in private if name not in options and name != "system_prompt_file"]


def _object_in(file: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if isinstance(found := json.loads(file.read_bytes()), dict):
            return found
    return {}
