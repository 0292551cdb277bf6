"""Checkpoints on disk: finding and reading them. `ckpt.py` writes them."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from lora_grpo import adapters
from lora_grpo.adapters import Adapter
from lora_grpo.cli import stored
from lora_grpo.errors import RunError, notice
from lora_grpo.runtime import files

if TYPE_CHECKING:
    from options import Options

FORMAT_VERSION = 1
FINAL, BEST = "final_ckpt", "best_ckpt"
WEIGHTS, STATE, TENSORS = "adapter_model.safetensors", stored.STATE, "resume.safetensors"
OWN_FILES = r"adapter_config\.json|adapter_model\.safetensors|resume\.(json|safetensors)"


@dataclass
class Checkpoint:
    """A checkpoint on disk."""

    path: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return self.state["step"]

    def adapter(self) -> Adapter:
        """The trained adapter, without the half that undoes a carved base."""
        tensors = adapters.from_peft(load_file(self.path / WEIGHTS))
        if self.state["shape"]["--init_lora_weights"].startswith(("pissa", "olora", "corda")):
            return {name: tensor.chunk(2, adapters.rank_axis(name))[0] for name, tensor in tensors.items()}
        return tensors

    def start(self) -> Adapter:
        """The adapter of step 0. A run that stored none began at the bare base."""
        return self.tensors("start") or {
            name: half if adapters.is_a(name) else torch.zeros_like(half) for name, half in self.adapter().items()
        }

    def layers(self) -> list[str]:
        with safe_open(self.path / WEIGHTS, "pt") as file:
            return adapters.layers(adapters.from_peft(dict.fromkeys(file.keys(), torch.empty(0))))

    def tensors(self, kind: str) -> Adapter:
        """`start`, `engine` or one of Adam's moments; empty if the run had none."""
        with safe_open(self.path / TENSORS, "pt") as file:
            keys = [key for key in file.keys() if key.startswith(f"{kind}/")]  # noqa: SIM118
            return {key.partition("/")[2]: file.get_tensor(key) for key in keys}

    def check_base(self, name: str, fingerprint: dict[str, str]) -> None:
        saved = self.state["base"]
        if not saved.items() & fingerprint.items():
            raise RunError(f"{self.path} was trained on {saved['name']}; --pretrain {name} has other weights")


def read(path: Path) -> Checkpoint | None:
    """The checkpoint in a folder; None, with a warning, unless it is whole."""
    try:
        state = json.loads((path / STATE).read_text())
        if state["format_version"] > FORMAT_VERSION:
            raise RunError(
                f"{path} has checkpoint format version {state['format_version']}, and this release reads up to "
                f"version {FORMAT_VERSION}: update lora-grpo"
            )
        for name in (WEIGHTS, TENSORS):
            with (path / name).open("rb"), safe_open(path / name, "pt"):  # checks its length against its header
                pass
    except PermissionError as error:  # it may be whole, and the run would go back past it
        raise RunError(f"cannot read {error.filename}: {error.strerror}") from error
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        notice(f"Warning: {path} is not a whole checkpoint, and is ignored ({error}).")
        return None
    return Checkpoint(path, state)


def find(opts: Options) -> list[Checkpoint]:
    """The run's whole checkpoints, one for each step, oldest first. The best one is not among them."""
    found = {checkpoint.step: checkpoint for checkpoint in map(read, _folders(opts)) if checkpoint}
    return [found[step] for step in sorted(found)]


def best(opts: Options) -> Checkpoint | None:
    """What --save_best has kept."""
    return newest_version(Path(opts.save_path) / BEST)


def newest_version(path: Path) -> Checkpoint | None:
    folders = files.versions_of(path)
    return read(folders[-1]) if folders else None


def occupied(opts: Options) -> Path | None:
    """A checkpoint folder that a fresh run would overwrite or rotate away."""
    return next(iter(_folders(opts)), None)


def periodic(opts: Options) -> list[Path]:
    found = Path(opts.ckpt_path).glob("global_step*")
    return [path for path in found if re.fullmatch(r"global_step\d+_lora(\.replaced)?", path.name)]


def _folders(opts: Options) -> list[Path]:
    extended = sorted(Path(opts.save_path).glob(f"{FINAL}_step*[0-9]"))
    return periodic(opts) + extended + files.versions_of(Path(opts.save_path) / FINAL)
