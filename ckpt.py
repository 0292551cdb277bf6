"""Checkpoints: a plain PEFT adapter, and beside it what resuming needs.

All ranks start a `snapshot` together. It reaches rank 0 in the background, which can `write` it later, alone.
A folder is written under a hidden name and renamed when it is whole; only then are older ones
removed. Tensors are stored whole, so any rank count can resume. docs/checkpoints.md has the format.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

import fsdp
import lora
import ranks
from _lora_grpo.run import files
from errors import RunError, notice
from lora import Adapter

if TYPE_CHECKING:
    from models import Base
    from options import Options
    from policy_model import Policy
    from sync import Sync
    from trainer import Trainer

FORMAT_VERSION = 1
FINAL, BEST = "final_ckpt", "best_ckpt"
_WEIGHTS, _STATE, _TENSORS = "adapter_model.safetensors", "resume.json", "resume.safetensors"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_OWN_FILES = r"adapter_config\.json|adapter_model\.safetensors|resume\.(json|safetensors)"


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
        tensors = lora.from_peft(load_file(self.path / _WEIGHTS))
        if lora.Settings(init=self.state["shape"]["--init_lora_weights"]).carves_base:
            return {name: tensor.chunk(2, _rank_axis(name))[0] for name, tensor in tensors.items()}
        return tensors

    def layers(self) -> list[str]:
        with safe_open(self.path / _WEIGHTS, "pt") as file:
            return lora.adapted(lora.from_peft(dict.fromkeys(file.keys(), torch.empty(0))))

    def tensors(self, kind: str) -> Adapter:
        """`start`, `engine` or one of Adam's moments; empty if the run had none."""
        with safe_open(self.path / _TENSORS, "pt") as file:
            keys = [key for key in file.keys() if key.startswith(f"{kind}/")]  # noqa: SIM118
            return {key.partition("/")[2]: file.get_tensor(key) for key in keys}

    def tokenizer_files(self) -> dict[str, bytes]:
        """Those that were saved with it, by name."""
        return {name: (self.path / name).read_bytes() for name in self.state.get("tokenizer", ())}

    def check_fits(self, base: Base, settings: lora.Settings, layers: list[str], ordering: dict[str, Any]) -> None:
        saved = self.state["shape"] | self.state["data"]["ordering"]
        now = _shape(base, settings, layers) | ordering
        changed = [key for key in now if key in saved and saved[key] != now[key]]  # an older release saved fewer
        if changed:
            differences = "; ".join(f"{key} was {saved[key]} and is now {now[key]}" for key in changed)
            raise RunError(
                f"{self.path} belongs to another set-up: {differences}. "
                "To begin a new run from its adapter, use --pretrained_lora_path."
            )

    def check_base(self, name: str, fingerprint: str) -> None:
        saved = self.state["base"]
        if saved["fingerprint"] != fingerprint:
            raise RunError(f"{self.path} was trained on {saved['name']}; --pretrain {name} has other weights")


@dataclass
class Snapshot:
    """A checkpoint in rank 0's memory. It shares nothing with the trainer, which may go on meanwhile."""

    state: dict[str, Any]
    config: Any  # PEFT's
    adapter: Adapter  # as it fits the original base
    tensors: Adapter  # under `<kind>/<name>`
    files: dict[str, bytes]  # the tokenizer's or processor's, by name

    @property
    def step(self) -> int:
        return self.state["step"]


# Saving


def periodic_path(opts: Options, step: int) -> Path:
    return Path(opts.ckpt_path) / f"global_step{step}_lora"


def snapshot(
    trainer: Trainer, sync: Sync, step: int, state: dict[str, Any], tokenizer: dict[str, bytes]
) -> Callable[[], Snapshot | None]:
    """Every rank calls this between two steps, and then the result, from any thread. Rank 0 alone gets a snapshot."""
    policy, moments = trainer.policy, trainer.optimizer.state
    _require_finite(policy.adapter, step)
    parts = {"adapter": policy.adapter, "start": policy.start or {}}
    parts["engine"] = sync.adapters[sync.version] if sync.version != step else {}
    for kind in _MOMENTS:
        parts[kind] = {name: moments[weight][kind] for name, weight in policy.adapter.items() if weight in moments}
    shards = {f"{kind}/{name}": fsdp.local(tensor) for kind, part in parts.items() for name, tensor in part.items()}
    names, copies = list(shards), ranks.copy_to_first(list(shards.values()))
    state = state | {
        "format_version": FORMAT_VERSION,
        "step": step,
        "updates": int(next(iter(moments.values()))["step"]) if moments else 0,
        "engine_version": sync.version,
        "base": {"name": policy.base.name, "fingerprint": policy.fingerprint},
        "shape": _shape(policy.base, policy.settings, policy.layers),
        "tokenizer": sorted(tokenizer),
    }

    def finish() -> Snapshot | None:
        if not (by_rank := copies()):
            return None
        joined = (torch.cat(pieces) if len(pieces) > 1 else pieces[0] for pieces in zip(*by_rank, strict=True))
        tensors = dict(zip(names, joined, strict=True))
        adapter = {name: tensors.pop(f"adapter/{name}") for name in policy.adapter}
        start = {name: tensors[f"start/{name}"] for name in policy.start or ()}
        return Snapshot(state, *_for_original_base(policy, adapter, start), tensors, tokenizer)

    return finish


def write(taken: Snapshot, path: Path, keep: int | None = None) -> None:
    """Write a checkpoint's folder, and then leave only the newest `keep` periodic ones beside it."""
    with files.whole_folder(path, _OWN_FILES) as partial:
        taken.config.save_pretrained(partial)
        weights = {name: tensor.contiguous() for name, tensor in lora.to_peft(taken.adapter).items()}
        save_file(weights, partial / _WEIGHTS, {"format": "pt"})
        save_file(taken.tensors, partial / _TENSORS)
        (partial / _STATE).write_text(json.dumps(taken.state, indent=1))
        files.write_all(partial, taken.files)
    if keep:
        _rotate(path, taken.step, keep)


def keep_earlier_final(opts: Options, step: int) -> None:
    """Before a run that was extended to `step` replaces its final checkpoint, copy that to where nothing rotates."""
    folders = files.versions_of(Path(opts.save_path) / FINAL)
    if folders and (earlier := read(folders[-1])) and earlier.step != step:
        copy = earlier.path.with_name(f"{FINAL}_step{earlier.step}")
        files.copy_folder(earlier.path, copy, _OWN_FILES)
        notice(f"The earlier {FINAL} is now {copy}")


def _require_finite(adapter: Adapter, step: int) -> None:
    """Adam's moments need no look: an update whose gradient is not finite is refused."""
    is_finite = torch.stack([fsdp.local(half).sum() for half in adapter.values()]).isfinite().cpu()
    broken = next((name for name, is_fine in zip(adapter, is_finite.tolist(), strict=True) if not is_fine), "")
    if broken := max(ranks.gather(broken)):
        raise RunError(
            f"step {step} left NaN or infinity in {broken}, so it is not saved: "
            "lower --actor_learning_rate, or try --dtype fp32"
        )


def _rank_axis(name: str) -> int:
    return 0 if ".lora_A." in name else 1


def _for_original_base(policy: Policy, adapter: Adapter, start: Adapter) -> tuple[Any, Adapter]:
    """PEFT's config and tensors, such that loading them on the base as it was published gives the policy."""
    settings = policy.settings
    if settings.carves_base:
        # The policy is W + scale * (B A - B0 A0): an adapter of twice the rank on the original base.
        undo = {name: tensor if ".lora_A." in name else -tensor for name, tensor in start.items()}
        adapter = {name: torch.cat([tensor, undo[name]], _rank_axis(name)) for name, tensor in adapter.items()}
        settings = replace(settings, rank=2 * settings.rank, alpha=2 * settings.rank * settings.scale)
    config = lora.saved_config(policy.model, settings, policy.layers)
    config.base_model_name_or_path = policy.base.name
    return config, adapter


def _shape(base: Base, settings: lora.Settings, layers: list[str]) -> dict[str, Any]:
    config, kinds = base.config.get_text_config(), sorted({layer.rpartition(".")[2] for layer in layers})
    sizes = "x".join(str(getattr(config, key, 0)) for key in ("num_hidden_layers", "hidden_size", "intermediate_size"))
    blocks = sorted({int(number) for layer in layers for number in re.findall(r"\.(\d+)\.", layer)[:1]})
    return {
        "--pretrain": f"{config.model_type} {sizes}",
        "--lora_rank": settings.rank,
        "--lora_alpha": settings.scale * settings.rank,
        "--init_lora_weights": settings.init,
        "--target_modules": f"{len(layers)} layers ({', '.join(kinds)} in blocks {blocks})",
    }


def _rotate(newest: Path, step: int, keep: int) -> None:
    ours = {}
    for path in newest.parent.iterdir():
        name = re.fullmatch(r"global_step(\d+)_lora", path.name)
        if name and int(name[1]) <= step and (path / _STATE).exists():
            ours[int(name[1])] = path
    for old in sorted(ours)[:-keep]:
        files.remove_folder(ours[old], _OWN_FILES)


# Loading


def read(path: Path) -> Checkpoint | None:
    """The checkpoint in a folder; None, with a warning, unless it is whole."""
    try:
        state = json.loads((path / _STATE).read_text())
        if state["format_version"] > FORMAT_VERSION:
            raise RunError(
                f"{path} has checkpoint format version {state['format_version']}, and this release reads up to "
                f"version {FORMAT_VERSION}: update lora-grpo"
            )
        for name in (_WEIGHTS, _TENSORS):
            with safe_open(path / name, "pt"):  # checks the file's length against its header
                pass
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
    folders = files.versions_of(Path(opts.save_path) / BEST)
    return read(folders[-1]) if folders else None


def occupied(opts: Options) -> Path | None:
    """A checkpoint folder that a fresh run would overwrite or rotate away."""
    return next(iter(_folders(opts)), None)


def _folders(opts: Options) -> list[Path]:
    found = Path(opts.ckpt_path).glob("global_step*")
    periodic = [path for path in found if re.fullmatch(r"global_step\d+_lora(\.replaced)?", path.name)]
    extended = sorted(Path(opts.save_path).glob(f"{FINAL}_step*[0-9]"))
    return periodic + extended + files.versions_of(Path(opts.save_path) / FINAL)


def restore(checkpoint: Checkpoint, trainer: Trainer) -> None:
    """Bring back the adapter and the optimizer."""
    policy = trainer.policy
    checkpoint.check_base(policy.base.name, policy.fingerprint)
    policy.load(policy.sharded(checkpoint.adapter()))
    if checkpoint.state["updates"]:
        moments = {kind: policy.sharded(checkpoint.tensors(kind)) for kind in _MOMENTS}
        for name, weight in policy.adapter.items():
            updates = torch.tensor(float(checkpoint.state["updates"]), device=weight.device)
            trainer.optimizer.state[weight] = {"step": updates} | {kind: moments[kind][name] for kind in _MOMENTS}
