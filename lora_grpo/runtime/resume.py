"""Which checkpoint a launch starts from, and what has changed since it was written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo import ranks
from lora_grpo.cli import stored, values
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import RunError, notice
from lora_grpo.logs import log
from lora_grpo.runtime import hosts, saved
from lora_grpo.runtime.saved import Checkpoint

if TYPE_CHECKING:
    from options import Options

_LAUNCH_ONLY = {"load_checkpoint", "save_path", "ckpt_path"}  # a resume may change these without a word


@contextmanager
def starting_point(opts: Options) -> Iterator[tuple[Options, Checkpoint | None]]:
    """The options, and the checkpoint that training continues or bench loads first: the same on every rank."""
    found = None
    if not opts.trains:
        if ranks.rank() == 0 and (opts.checkpoint or saved.occupied(opts) or _has_trained(opts)):
            found = chosen(opts)
    elif opts.load_checkpoint:
        found = _newest_to_continue(opts)
    elif saved.occupied(opts) or _has_trained(opts):
        raise RunError(
            f"{saved.occupied(opts) or opts.save_path} holds an earlier run's results. Continue it with "
            "--load_checkpoint, or choose another --save_path and --ckpt_path."
        )
    steps = ranks.gather(found.step if found else -1)
    sender = steps.index(max(steps))
    if opts.load_checkpoint or not opts.trains:
        opts = hosts.with_options_of(sender, opts)
    with hosts.sent_by(sender, found, Path(opts.save_path)) as found:
        if found and opts.trains:
            notice(f"Continuing from {f'rank {sender}' if sender else found.path}, after step {found.step}")
        elif opts.load_checkpoint:
            notice("No checkpoint yet: starting afresh")
        yield opts, found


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
    _check_owner(opts)
    if not newest and (folder := saved.occupied(opts)):
        raise RunError(f"{folder} cannot be resumed, and starting afresh would overwrite it: move it away")
    return newest


def _check_owner(opts: Options) -> None:
    """Refuse another run's checkpoints in --ckpt_path: this one would go on from them, and rotate them away."""
    folder = stored.newest(saved.periodic(opts))
    if not folder or Path(opts.ckpt_path).resolve() == Path(opts.save_path).resolve():
        return
    state = stored.state_of(folder)
    theirs = stored.origin(state.get("options", {}) | state)
    if theirs and theirs != stored.launch(opts)["origin"]:
        raise RunError(
            f"{folder} belongs to the run that began in {theirs}. To continue that run, give its --save_path; for a "
            "new run, choose another --ckpt_path."
        )


def _check_ckpt_path(opts: Options, newest: Checkpoint | None) -> None:
    """Refuse to go back to an earlier step only because --ckpt_path is not the last launch's."""
    earlier = stored.last_launch(Path(opts.save_path))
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
    now, last = stored.launch(opts), stored.last_launch(Path(opts.save_path))
    options = last | resumed.state.get("options", {})  # a shared checkpoint holds only some, and an old one none
    unknown = _LAUNCH_ONLY | (set() if last or "files" in resumed.state else now["options"].keys() - options)
    defaults = {option.name: option.default for option in fields(opts)}  # for those that are newer than the run
    changes = []
    for name, value in now["options"].items():
        was = defaults[name] if options.get(name) is None else options[name]
        if options and name not in unknown and _shown(was) != _shown(value):
            changes.append(f"--{name} was {_shown(was)} and is now {_shown(value)}")
    for file, digest in (last | resumed.state).get("files", {}).items():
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
        value = values.set_apart(value)  # an earlier release saved them
        return value if value.split() == [value] else repr(value)
    return f"{value:.15g}"
