"""The command line, built from the fields of `Options`. It imports no torch, so --help answers at once."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import Field
from typing import Any, Literal, NoReturn, get_args, get_origin

from lora_grpo.cli import peers, values
from lora_grpo.errors import RunError

# --help opens with these. Every other flag stands under its option's own group.
_FIRST = {
    "the flags that most runs need": """pretrain prompt_data eval_holdout rewards lora_rank actor_learning_rate
        rollout_batch_size n_samples_per_prompt generate_max_len max_steps save_path mode""",
    "two names from LightRFT that mislead": "num_episodes max_epochs",
}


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


def sections(options: Sequence[Field[Any]]) -> dict[str, list[Field[Any]]]:
    """The options under their titles, in the order of --help."""
    left = {option.name: option for option in options}
    found = {title: [left.pop(name) for name in names.split() if name in left] for title, names in _FIRST.items()}
    for option in left.values():
        found.setdefault(option.metadata["group"], []).append(option)
    return found


def _parser(options: Sequence[Field[Any]], about: str | None) -> _Parser:
    """It only collects text: `Options.given` converts and checks the values."""
    parser = _Parser(
        usage="%(prog)s [flags]",
        description=about,
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    groups = {}
    for title, section in sections(options).items():
        groups[title] = parser.add_argument_group(title)
        for option in section:
            groups[title].add_argument(f"--{option.name}", **argument(option))
    groups["mode"].add_argument(
        "--config", metavar="FILE", help="options in YAML or JSON, such as a run's options.json; flags override them"
    )
    groups["mode"].add_argument("-h", "--help", action="help", help="show this list")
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


def argument(option: Field[Any]) -> dict[str, Any]:
    """What argparse is told of an option."""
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
