"""Options from a file: `--config`, and those that a resume, bench and export inherit from a run."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from errors import RunError, notice

_LARGEST = 2**20  # bytes of a file of options

# A run's options that steer one launch or describe its machines are not inherited.
_OF_ONE_LAUNCH = {"mode", "checkpoint", "bench_latest", "load_checkpoint", "engine_tp_size", "engine_url"}
_OF_TRAINING = {"save_best", "use_wandb", "max_staleness", "enable_engine_sleep"}

# A flag overrides these options of a file too, since they would contradict it.
_DISPLACES = {
    "system_prompt": "system_prompt_file",
    "system_prompt_file": "system_prompt",
    "prompt_data": "prompt_data_probs",
    "checkpoint": "bench_latest",
    "bench_latest": "checkpoint",
}


def read(path: Path) -> dict[str, Any]:
    """A JSON or YAML file of options by name."""
    import datafiles  # only now, so that --help needs no package beyond Python's own

    try:
        if path.expanduser().stat().st_size > _LARGEST:
            raise ValueError("it is larger than 1 MiB")
        text = datafiles.read_text(path, "the options in")
        found = json.loads(text) if path.suffix.lower() == ".json" else _yaml(text)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise RunError(f"cannot read the options in {path}: {reason}") from error
    if not isinstance(found, dict):
        raise RunError(f"{path} must hold options by name, such as `lora_rank: 16`")
    return {str(name).removeprefix("--"): value for name, value in found.items()}


def _yaml(text: str) -> Any:
    """Single values stay the text that was typed, as on a command line: YAML would read `no` and `010` otherwise."""
    import yaml

    try:
        typed, texts = yaml.safe_load(text), yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(str(error).replace(' in "<unicode string>",', "")) from error
    if not isinstance(typed, dict):
        return {} if typed is None else typed
    for name, value in typed.items():
        if value is not None and not isinstance(value, dict):
            typed[name] = texts.get(name, value)
    return typed


def is_from_a_run(options: Mapping[str, Any]) -> bool:
    return "versions" in options


def overridden(options: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A file's options, with flags on top."""
    displaced = {_DISPLACES[name] for name in _DISPLACES if flags.get(name) and flags[name] != options.get(name)}
    return {name: value for name, value in options.items() if name not in displaced} | dict(flags)


def unresolved(saved: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A run's options without the values that only followed from others, so that they follow the flags now."""
    followed = {
        "ckpt_path": saved.get("save_path"),  # which also lets a run's folder move
        "lora_alpha": 2 * saved.get("lora_rank", 0),
        "train_batch_size": saved.get("rollout_batch_size", 0) * saved.get("n_samples_per_prompt", 0),
        "overlong_buffer_len": max(1, saved.get("generate_max_len", 0) // 5),
        "num_episodes": None if saved.get("max_steps") else 1,
        "sync_method": "adapter" if saved.get("dtype") == "bf16" or saved.get("max_staleness") else "merged",
        "loss_agg_mode": "seq-mean-token-mean" if saved.get("use_gspo") else "token-mean",
    }
    dropped = {name for name, value in followed.items() if saved.get(name) == value}
    if flags.get("engine_url"):
        dropped |= {"engine_type", "sync_method"}
    if flags.get("num_episodes") and not saved.get("num_episodes"):
        dropped.add("max_steps")  # the flag says how long the run is now
    if flags.get("mode", "train") == "train" and flags.get("save_path", saved.get("save_path")) != saved.get(
        "save_path"
    ):
        dropped.add("ckpt_path")  # a new run must not write among the old one's checkpoints
    return {name: value for name, value in saved.items() if name not in dropped}


def of_run(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options of the run that a resume, bench or export is pointed at; none if there is no run."""
    folder, checkpoint, mode = flags.get("save_path"), flags.get("checkpoint"), flags.get("mode", "train")
    if folder and (Path(folder) / "options.json").exists():
        return read(Path(folder) / "options.json")
    if checkpoint and Path(checkpoint).is_dir():
        beside = Path(checkpoint).resolve().parent / "options.json"
        return _without_paths(_of_newest(Path(checkpoint).glob("resume.json")) or beside.exists() and read(beside))
    if folder and (saved := _of_newest(Path(flags.get("ckpt_path") or folder).glob("[!.]*/resume.json"))):
        return _without_paths(saved)  # only the checkpoints were kept
    if mode == "export" and not checkpoint:
        raise RunError(
            "--mode export needs the --save_path of a run, or a folder as --checkpoint; "
            f"there is no {Path(folder or '') / 'options.json'}"
        )
    if folder and mode != "train":
        notice(f"{folder} holds no run's options.json, so only the flags count.")
    return {}


def _of_newest(state_files: Iterable[Path]) -> dict[str, Any]:
    states = []
    for file in state_files:
        with suppress(ValueError):  # a damaged checkpoint is named when it is loaded
            states.append(json.loads(file.read_bytes()))
    return max(states, key=lambda state: state["step"]).get("options", {}) if states else {}


def _without_paths(saved: Any) -> dict[str, Any]:
    return {name: value for name, value in (saved or {}).items() if name not in ("save_path", "ckpt_path")}


def inherited(saved: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """Those of a run's options that hold for resuming, benching or exporting it."""
    left_out = _OF_ONE_LAUNCH if mode == "train" else _OF_ONE_LAUNCH | _OF_TRAINING
    kept = {name: value for name, value in saved.items() if name not in left_out}
    if saved.get("engine_url"):
        kept.pop("engine_type", None)
    if mode == "export":
        kept["dtype"] = "fp32"  # which is exact, unless --dtype asks for less
    return kept
