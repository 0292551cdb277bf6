"""The command line, built from the fields of `Options`. It imports no torch, so --help answers at once."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import Field
from typing import Any, Literal, NoReturn, get_args, get_origin

from lora_grpo.cli import peers, values
from lora_grpo.errors import RunError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message} (--help lists the flags)")


def flags(options: Sequence[Field[Any]], about: str | None, argv: Sequence[str] | None) -> dict[str, Any]:
    """Those that `argv` gives; by default, this process's arguments."""
    if argv is None:
        sys.argv[1:] = _without_secrets(sys.argv[1:])  # in place, since wandb records sys.argv
        argv = sys.argv[1:]
    namespace, rest = _parser(options, about).parse_known_args(_without_secrets(argv))
    if rest:
        # An unknown flag's value is among the rest too. verl's settings have no dashes, but an =.
        names = [word.partition("=")[0] for word in rest if word.startswith("--") or "=" in word]
        raise peers.unknown(names or rest[:1], ["config", *(option.name for option in options)])
    return vars(namespace)


def _parser(options: Sequence[Field[Any]], about: str | None) -> _Parser:
    """It only collects text: `Options.given` converts and checks the values."""
    parser = _Parser(
        usage="%(prog)s [flags]", description=about, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument(
        "--config", metavar="FILE", help="options in YAML or JSON, such as a run's options.json; flags override them"
    )
    titles = dict.fromkeys(option.metadata["group"] for option in options)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for option in options:
        groups[option.metadata["group"]].add_argument(f"--{option.name}", **_argument(option))
    groups["model"].add_argument(
        "--bf16", dest="dtype", nargs="?", const="bf16", type=_bf16, metavar="false", help="--dtype bf16"
    )
    lightrft = parser.add_argument_group("accepted from LightRFT's launch lines, and not needed")
    for name in peers.LIGHTRFT_SWITCHES:
        lightrft.add_argument(f"--{name}", action="store_true")
    for name in peers.LIGHTRFT_VALUES:
        lightrft.add_argument(f"--{name}")
    return parser


def _bf16(text: str) -> str:
    return "bf16" if text == "bf16" or values.switch("bf16", text) else "fp32"


def _argument(option: Field[Any]) -> dict[str, Any]:
    kind, text, default = option.type, option.metadata["help"], option.default
    if default is False:
        return {"nargs": "?", "const": True, "metavar": "false", "help": text}
    if default not in (None, "", ()):
        text += f" (default: {' '.join(default) if isinstance(default, tuple) else default})"
    if get_origin(kind) is Literal:
        return {"metavar": "{" + ",".join(get_args(kind)) + "}", "help": text}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "metavar": "TEXT", "help": text}
    kind = next(iter(get_args(kind)), kind)  # `int | None` is shown as int
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT"), "help": text}  # type: ignore[arg-type]


def _without_secrets(argv: Sequence[str]) -> list[str]:
    kept, flag = [], ""
    for word in argv:
        value = word
        if word.startswith("--"):
            flag, _, value = word.partition("=")
        if value and flag == "--engine_url":
            word = word.removesuffix(value) + values.set_apart(value)
        elif value and flag == "--use_wandb":
            word = word.removesuffix(value) + str(values.wandb_switch(value))
        kept.append(word)
    return kept
