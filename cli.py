"""The command line, built from `options.Options`. It imports no torch, so --help answers at once."""

import argparse
import json
import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from errors import RunError, notice
from options import ARITHMETIC, ARITHMETIC_DEFAULTS, ARITHMETIC_STEPS, Options

# LightRFT's flags that are not needed here: the pattern of values that we can honour (None for a
# switch), and why no other.
_LIGHTRFT: dict[str, tuple[Any, str] | None] = {
    "fsdp": None,
    "apply_chat_template": None,
    "rm_use_engine": None,
    "mixed_mm_data": None,
    "text_only": None,
    "print_replay_buffer_stats": None,
    "zero_stage": (lambda value: value == "3", "FSDP2 always shards as stage 3 does"),
    "reward_pretrain": (lambda value: value.strip() in ("", "{}"), "there are no reward models; see --rewards"),
    "micro_rollout_batch_size": (str.isdigit, "it is not a number"),
}
# Bench and export inherit a run's options, but not those that steer that one launch.
_NOT_INHERITED = {"load_checkpoint", "bench_latest", "use_wandb", "max_staleness"}
_NOT_INHERITED |= {"enable_engine_sleep", "engine_tp_size", "engine_url"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message} (--help lists the flags)")


def parse(argv: Sequence[str] | None = None) -> Options:
    """The options that `argv` asks for; by default, this process's arguments."""
    if argv is None:
        sys.argv[1:] = _without_wandb_key(sys.argv[1:])  # in place, since wandb records sys.argv
        argv = sys.argv[1:]
    namespace, unknown = _parser().parse_known_args(_without_wandb_key(argv))
    if unknown:
        flag = unknown[0].split("=")[0]
        close = get_close_matches(flag, [f"--{option.name}" for option in fields(Options)], n=1)
        raise RunError(f"unknown argument {flag}; " + (f"did you mean {close[0]}?" if close else "see --help"))
    given = vars(namespace)
    _drop_lightrft_flags(given)
    values = _defaults(given) | given
    values.update({name: tuple(value) for name, value in values.items() if isinstance(value, list)})
    return Options(**values)


def _parser() -> _Parser:
    parser = _Parser(
        usage="%(prog)s [flags]", description=Options.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    titles = dict.fromkeys(option.metadata["group"] for option in fields(Options))
    groups = {title: parser.add_argument_group(title) for title in titles}
    for option in fields(Options):
        groups[option.metadata["group"]].add_argument(f"--{option.name}", **_argument(option))
    groups["model"].add_argument("--bf16", dest="dtype", action="store_const", const="bf16", help="--dtype bf16")
    lightrft = parser.add_argument_group("accepted from LightRFT's launch lines, and not needed")
    for name, rule in _LIGHTRFT.items():
        lightrft.add_argument(f"--{name}", action="store" if rule else "store_true")
    return parser


def _argument(option: Field[Any]) -> dict[str, Any]:
    kind, text, default = option.type, option.metadata["help"], option.default
    if kind is bool:
        return {"action": "store_true", "help": text}
    if default not in (None, "", ()):
        text += f" (default: {' '.join(default) if isinstance(default, tuple) else default})"
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "help": text}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "metavar": "TEXT", "help": text}
    kind = next(iter(get_args(kind)), kind)  # `int | None` is read as int
    return {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT"), "help": text}  # type: ignore[arg-type]


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that depend on other flags."""
    defaults: dict[str, Any] = {}
    if given.get("mode", "train") != "train":
        defaults = _saved_options(given)
    elif given.get("prompt_data", ARITHMETIC) == ARITHMETIC:
        defaults = ARITHMETIC_DEFAULTS | ({} if "num_episodes" in given else {"max_steps": ARITHMETIC_STEPS})
    if given.get("max_staleness") or given.get("engine_url"):
        defaults["sync_method"] = "adapter"
    if given.get("use_gspo"):
        defaults["loss_agg_mode"] = "seq-mean-token-mean"
    return defaults


def _saved_options(given: dict[str, Any]) -> dict[str, Any]:
    path = Path(given.get("save_path", "")) / "options.json"
    try:
        saved = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise RunError(f"--mode {given['mode']} needs the --save_path of a run; cannot read {path}") from error
    dropped = set(_NOT_INHERITED)
    if saved.get("ckpt_path") == saved.get("save_path"):
        dropped.add("ckpt_path")  # so that the run's folder may have moved
    if given["mode"] == "export":
        saved["dtype"] = "fp32"  # unless asked: bf16 would round much of a small update away
    if saved.get("engine_url") or given.get("engine_url"):
        dropped.add("engine_type")
    return {f.name: saved[f.name] for f in fields(Options) if f.name in saved and f.name not in dropped}


def _drop_lightrft_flags(given: dict[str, Any]) -> None:
    found = [name for name in _LIGHTRFT if name in given]
    for name in found:
        value, rule = given.pop(name), _LIGHTRFT[name]
        if rule and not rule[0](value):
            raise RunError(f"--{name} {value} is not supported: {rule[1]}")
    if found:
        notice(f"Not needed here, so ignored: {' '.join('--' + name for name in found)}")


def _without_wandb_key(argv: Sequence[str]) -> list[str]:
    """Move the key of `--use_wandb KEY` to the environment, so that nothing that logs options sees it."""
    kept, rest = [], list(argv)
    while rest:
        word = rest.pop(0)
        flag, equals, key = word.partition("=")
        if flag == "--use_wandb" and (equals or (rest and not rest[0].startswith("--"))):
            word, key = flag, key if equals else rest.pop(0)
            if key.lower() in ("", "false"):  # LightRFT's launchers turn W&B off with an empty key
                continue
            if key.lower() != "true":
                os.environ["WANDB_API_KEY"] = key
        kept.append(word)
    return kept


def _main() -> None:
    """The `lora-grpo` command."""
    runpy.run_module("train_colocate", run_name="__main__")
