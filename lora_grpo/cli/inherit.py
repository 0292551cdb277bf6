"""The options that a resume, bench, export or `--config OLD/options.json` takes over from a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_grpo.cli import stored
from lora_grpo.cli.config import read
from lora_grpo.cli.values import FROM_PYTHON
from lora_grpo.errors import RunError, notice

TRAINING = ("train", "sft")  # the modes that write a run

# A run's options that steer one launch or describe its machines are not inherited.
_OF_ONE_LAUNCH = {"checkpoint", "bench_latest", "load_checkpoint", "engine_tp_size", "engine_url"}
OF_ONE_MACHINE = ("save_path", "ckpt_path", "engine_tp_size", "engine_url")
_OF_TRAINING = {"mode", "save_best", "use_wandb", "max_staleness", "enable_engine_sleep", "offload_base"}
NOT_IN_CHAT = ("rewards", "reward_pretrain", "teacher", "environment", "agent")

# A flag overrides these options of a file too, since they would contradict it.
_DISPLACES = {
    "system_prompt": "system_prompt_file",
    "system_prompt_file": "system_prompt",
    "prompt_data": "prompt_data_probs",
    "checkpoint": "bench_latest",
    "bench_latest": "checkpoint",
}


def is_from_a_run(options: Mapping[str, Any]) -> bool:
    return "versions" in options


def overridden(options: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A file's options, with flags on top."""
    displaced = {_DISPLACES[name] for name in _DISPLACES if flags.get(name) and flags[name] != options.get(name)}
    return {name: value for name, value in options.items() if name not in displaced} | dict(flags)


def with_needs_of(source: str, of_adapter: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the adapter that a run starts from, wherever the `chosen` ones do not say otherwise."""
    options = overridden(of_adapter, chosen)
    brought = {name: options[name] for name in options if name in (*stored.NEEDS, "system_prompt_file")}
    if words := [_as_flag(name, value) for name, value in brought.items() if name not in chosen]:
        notice(f"{source} brings {' '.join(words)}")
    return options


def _as_flag(name: str, value: Any) -> str:
    items = () if value is True else value if isinstance(value, tuple) else (value,)
    return " ".join([f"--{name}", *(repr(item if len(item) <= 200 else f"{item[:200]}...") for item in items)])


def unresolved(saved: Mapping[str, Any], derived: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A run's options without the values that only followed from others, so that they follow the flags now."""
    dropped = {name for name, value in derived.items() if saved.get(name) == value}
    changed = {name for name, value in flags.items() if value != saved.get(name)}
    if saved.get("ckpt_path") == saved.get("save_path"):
        dropped.add("ckpt_path")  # which also lets a run's folder move
    trains = flags.get("mode", "train") in TRAINING
    if "save_path" in changed and trains:
        dropped.add("ckpt_path")  # a new run, or a copy, must not rotate the old one's checkpoints
    if flags.get("engine_url"):
        dropped.add("engine_type")
    if changed & {"engine_url", "max_staleness", "dtype", "load_in_4bit", "engine_type", "target_modules"}:
        dropped.add("sync_method")
    if "pretrained_lora_path" in changed and flags["pretrained_lora_path"] and trains:
        dropped |= {"lora_rank", "lora_alpha", "target_modules"}  # the new adapter has its own
        dropped |= {name for name in stored.NEEDS if not saved.get(name)}
    if "num_episodes" in changed and not saved.get("num_episodes"):
        dropped.add("max_steps")  # the flag says how long the run is now
    return {name: value for name, value in saved.items() if name not in dropped}


def require_objects(options: Mapping[str, Any]) -> None:
    """A run that got functions or rows from Python has saved only their names."""
    lacking = [
        f"--{name} was {item}"
        for name, value in options.items()
        for item in (value if isinstance(value, tuple) else [value])
        if isinstance(item, str) and item.startswith(FROM_PYTHON)
    ]
    if lacking:
        raise RunError(f"the run's {'; '.join(lacking)}. Such objects are not saved: give them again to Options.given")


def of_run(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options of the run that a resume, bench or export is pointed at; none if there is no run."""
    folder, checkpoint, mode = flags.get("save_path"), flags.get("checkpoint"), flags.get("mode", "train")
    if folder and (Path(folder) / "options.json").exists():
        options = read(Path(folder) / "options.json")
        if mode not in TRAINING and (loaded := _checkpoint_in(Path(folder), options | dict(flags))):
            # The last launch may have tried another base, and trained nothing.
            options |= {name: value for name, value in stored.needs(loaded).items() if name == "load_in_4bit"}
        return options
    # Only the checkpoints were kept, or one was copied out of its run.
    if (folder or checkpoint) and (loaded := _checkpoint_in(Path(folder or ""), flags)):
        options, lacking = stored.options_of(loaded)
        _require_private([name for name in lacking if name not in flags], loaded, mode)
        dropped = ("save_path", "ckpt_path", *(NOT_IN_CHAT if lacking and mode == "export" else ()))
        return {name: value for name, value in options.items() if name not in dropped}
    if mode == "export" and not checkpoint:
        raise RunError(
            "--mode export needs the --save_path of a run, or a folder as --checkpoint; "
            f"there is no {Path(folder or '') / 'options.json'}"
        )
    if folder and mode not in TRAINING:
        notice(f"{folder} holds no run's options.json, so only the flags count.")
    return {}


def _checkpoint_in(run: Path, options: Mapping[str, Any]) -> Path | None:
    """The folder that --checkpoint names; by default, the newest."""
    name = options.get("checkpoint") or ""
    if name and name != "best" and not name.isdecimal():
        return Path(name)
    kept = stored.checkpoint_folders(run, Path(options.get("ckpt_path") or run))
    if name.isdecimal():
        return next((one for one in (*kept, run / stored.BEST) if stored.state_of(one).get("step") == int(name)), None)
    return stored.newest([run / stored.BEST] if name else kept)


def _require_private(lacking: list[str], checkpoint: Path, mode: str) -> None:
    """Without them, the defaults would stand in for the run's data or rewards in silence."""
    unused = ["pretrained_lora_path"]
    if mode == "chat":
        unused += [*NOT_IN_CHAT, "eval_data", "judge_url", "judge_model", "judge_prompt"]
    if mode != "export" and (flags := [f"--{name}" for name in lacking if name not in unused]):
        raise RunError(
            f"{checkpoint} is made to be shared, so it does not hold the run's {', '.join(flags)}, and the run's "
            "options.json is not beside it: give those flags again"
        )


def inherited(saved: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """Those of a run's options that hold for resuming, benching or exporting it."""
    left_out = _OF_ONE_LAUNCH if mode in TRAINING else _OF_ONE_LAUNCH | _OF_TRAINING
    kept = {name: value for name, value in saved.items() if name not in left_out}
    if saved.get("engine_url"):
        kept.pop("engine_type", None)
    if mode == "chat":
        if world := next((name for name in ("environment", "agent") if saved.get(name)), ""):
            notice(f"The run's {world} is not started: you play its part, without its own prompts and tools.")
        kept = {name: value for name, value in kept.items() if name not in NOT_IN_CHAT}
    if mode == "export":
        kept["dtype"] = "fp32"  # which is exact, unless --dtype asks for less
    return kept
