"""Which checkpoint a launch starts from, and what has changed since it was written."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo import ranks
from lora_grpo.data.prompts import Prompts
from lora_grpo.errors import RunError, notice
from lora_grpo.flags import logins
from lora_grpo.run import log, saved
from lora_grpo.run.saved import Checkpoint

if TYPE_CHECKING:
    from options import Options

_LAUNCH_ONLY = {"load_checkpoint", "save_path", "ckpt_path"}  # a resume may change these without a word
_NAME_FILES = ("rewards", "tools", "environment", "agent", "system_prompt_file", "chat_template", "judge_prompt")


def starting_point(opts: Options) -> Checkpoint | None:
    """The checkpoint that training continues, or that bench loads first. Every rank must call this together."""
    if not opts.trains:
        found = chosen(opts) if opts.checkpoint or saved.occupied(opts) or _has_trained(opts) else None
    elif opts.load_checkpoint:
        found = _newest_to_continue(opts)
    elif saved.occupied(opts) or _has_trained(opts):
        raise RunError(
            f"{saved.occupied(opts) or opts.save_path} holds an earlier run's results. Continue it with "
            "--load_checkpoint, or choose another --save_path and --ckpt_path."
        )
    else:
        found = None
    if len(set(ranks.gather(found and found.step))) > 1:
        raise RunError(f"the ranks see different checkpoints in {opts.ckpt_path}: it must be on a disk that all share")
    return found


def chosen(opts: Options) -> Checkpoint:
    """The checkpoint that --checkpoint names; by default, the newest."""
    name = opts.checkpoint
    if name == "best":
        if best := saved.best(opts):
            return best
        raise RunError(f"--checkpoint best: {opts.save_path} has no {saved.BEST}, which a run keeps with --save_best")
    if name and not name.isdecimal():
        return _in_folder(Path(name).expanduser())
    kept = saved.find(opts)
    if not name and kept:
        return kept[-1]
    if not name:
        raise RunError(f"--mode {opts.mode} found no checkpoint in {opts.ckpt_path}")
    by_step = {checkpoint.step: checkpoint for checkpoint in (saved.best(opts), *kept) if checkpoint}
    if int(name) not in by_step:
        steps = ", ".join(map(str, sorted(by_step))) or "none"
        raise RunError(f"--checkpoint {name}: {opts.ckpt_path} has no such step. The steps that were kept: {steps}")
    return by_step[int(name)]


def _in_folder(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise RunError(f"--checkpoint {folder}: there is no such folder. Give best, a step or a checkpoint's folder.")
    if checkpoint := saved.read(folder):
        return checkpoint
    raise RunError(
        f"--checkpoint {folder} is not a checkpoint of this recipe, such as a run's {saved.FINAL}. "
        "To score another PEFT adapter, use --mode bench with --pretrained_lora_path."
    )


def _has_trained(opts: Options) -> bool:
    rows = log.logged_rows(Path(opts.save_path))
    return any(row["step"] and not log.is_of_bench(row) for row in rows)


def _newest_to_continue(opts: Options) -> Checkpoint | None:
    kept = saved.find(opts)
    newest = kept[-1] if kept else None
    _check_ckpt_path(opts, newest)
    if newest:
        notice(f"Continuing from {newest.path}, after step {newest.step}")
    elif folder := saved.occupied(opts):
        raise RunError(f"{folder} cannot be resumed, and starting afresh would overwrite it: move it away")
    else:
        notice("No checkpoint yet: starting afresh")
    return newest


def _check_ckpt_path(opts: Options, newest: Checkpoint | None) -> None:
    """Refuse to go back to an earlier step only because --ckpt_path is not the last launch's."""
    earlier = _last_launch(opts)
    if "ckpt_path" not in earlier:
        return
    # Checkpoints that lay in the run's own folder have moved with it.
    folder = opts.save_path if earlier["ckpt_path"] == earlier.get("save_path") else earlier["ckpt_path"]
    if Path(folder).resolve() == Path(opts.ckpt_path).resolve():
        return
    there = saved.find(replace(opts, ckpt_path=folder))
    holds_newer = there and (not newest or there[-1].step > newest.step)
    if holds_newer or (not newest and _has_trained(opts)):
        raise RunError(
            f"the run in {opts.save_path} keeps its checkpoints in {folder}, not in {opts.ckpt_path}: "
            f"add --ckpt_path {folder}, or choose another --save_path to start afresh"
        )


def _last_launch(opts: Options) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((Path(opts.save_path) / "options.json").read_text())
    return {}


def launch(opts: Options) -> dict[str, Any]:
    """What a checkpoint records of the launch that wrote it: its options, and a digest of the files that they name."""
    options, digests = opts.saved(), {}
    for option in _NAME_FILES:
        value = options[option]
        for spec in [value] if isinstance(value, str) else value:
            file = spec.rpartition(".py:")[0] + ".py" if ".py:" in spec else spec
            if os.path.isfile(path := os.path.expanduser(file)):  # a rubric may be too long for a file's name
                digests[file] = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return {"options": options, "files": digests}


def check(resumed: Checkpoint, shape: dict[str, Any], train: Prompts, opts: Options) -> None:
    """Refuse a checkpoint of another model, adapter or data, and say what else has changed."""
    was = resumed.state["shape"] | resumed.state["data"]["ordering"]
    now = shape | (train.ordering(opts) if opts.trains else {})
    changed = [key for key in now if key in was and was[key] != now[key]]  # an older release saved fewer
    if changed and train.has_bad_rows and "tokenizer" not in resumed.state:
        # A checkpoint without a tokenizer may have been trained on rows that are now found to be bad.
        changed = [key for key in changed if key.startswith("--")]
        notice("Without the bad rows the data has another order, so some prompts may come again or be missed.")
    if changed:
        differences = "; ".join(f"{key} was {was[key]} and is now {now[key]}" for key in changed)
        raise RunError(
            f"{resumed.path} belongs to another set-up: {differences}. "
            "To begin a new run from its adapter, use --pretrained_lora_path."
        )
    if opts.trains:
        _tell_changes(resumed, opts)


def _tell_changes(resumed: Checkpoint, opts: Options) -> None:
    now = launch(opts)
    options = resumed.state.get("options") or _last_launch(opts)  # some stored checkpoints hold none
    defaults = {option.name: option.default for option in fields(opts)}  # for those that are newer than the run
    changes = []
    for name, value in now["options"].items():
        was = defaults[name] if options.get(name) is None else options[name]
        if options and name not in _LAUNCH_ONLY and _shown(was) != _shown(value):
            changes.append(f"--{name} was {_shown(was)} and is now {_shown(value)}")
    for file, digest in resumed.state.get("files", {}).items():
        if now["files"].get(file, digest) != digest:
            changes.append(f"{file} has been edited")
    if changes:
        notice("\n  ".join([f"Changed since step {resumed.step}:", *changes]))


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_shown, value)) or "not given"
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == "":
        return "not given"
    if isinstance(value, str):
        value = logins.set_apart(value)  # an earlier release saved them
        return value if value.split() == [value] else repr(value)
    return f"{value:.15g}"
