"""Checkpoints: a plain PEFT adapter, and beside it what resuming needs.

A folder is written under a hidden name and renamed when it is whole; only then are older ones
removed. Tensors are stored whole, so any rank count can resume. docs/checkpoints.md has the format.
"""

import json
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

import fsdp
import lora
import ranks
from errors import RunError, notice
from fsdp import Policy
from lora import PEFT_PREFIX, Adapter
from models import Base
from options import Options
from sync import Sync
from trainer import Trainer

FORMAT_VERSION = 1
_WEIGHTS, _STATE, _TENSORS = "adapter_model.safetensors", "resume.json", "resume.safetensors"
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return self.state["step"]

    def adapter(self) -> Adapter:
        """The trained adapter, without the half that undoes a carved base."""
        rank, tensors = self.state["shape"]["--lora_rank"], load_file(self.path / _WEIGHTS)
        return {k.removeprefix(PEFT_PREFIX): t[:rank] if ".lora_A." in k else t[:, :rank] for k, t in tensors.items()}

    def tensors(self, kind: str) -> Adapter:
        """`start`, `engine` or one of Adam's moments; empty if the run had none."""
        with safe_open(self.path / _TENSORS, "pt") as file:
            keys = [key for key in file.keys() if key.startswith(f"{kind}/")]  # noqa: SIM118
            return {key.partition("/")[2]: file.get_tensor(key) for key in keys}

    def check_fits(self, base: Base, settings: lora.Settings, layers: list[str], ordering: dict[str, Any]) -> None:
        saved, now = self.state["shape"] | self.state["data"]["ordering"], _shape(base, settings, layers) | ordering
        changed = [key for key in now if key in saved and saved[key] != now[key]]  # an older release saved fewer
        if differences := [f"{key} was {saved[key]} and is now {now[key]}" for key in changed]:
            raise RunError(
                f"{self.path} belongs to another set-up: {'; '.join(differences)}. "
                "To begin a new run from its adapter, use --pretrained_lora_path."
            )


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


def _folders(opts: Options) -> list[Path]:
    # A `.replaced` folder is whole too: it is what a crash leaves in the middle of a replacement.
    periodic = [
        p
        for p in Path(opts.ckpt_path).glob("global_step*")
        if re.fullmatch(r"global_step\d+_lora(\.replaced)?", p.name)
    ]
    return periodic + [
        p for name in ("final_ckpt.replaced", "final_ckpt") if (p := Path(opts.save_path) / name).exists()
    ]


def occupied(opts: Options) -> Path | None:
    """A checkpoint folder that a fresh run would overwrite or rotate away."""
    return next(iter(_folders(opts)), None)


def find(opts: Options) -> list[Checkpoint]:
    """The run's whole checkpoints, one for each step, oldest first."""
    found = {}
    for path in _folders(opts):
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
            found[state["step"]] = Checkpoint(path, state)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            notice(f"Warning: {path} is not a whole checkpoint, and is ignored ({error}).")
    return [found[step] for step in sorted(found)]


def save(trainer: Trainer, sync: Sync, position: Any, step: int, opts: Options, final: bool = False) -> Path:
    policy, moments = trainer.policy, trainer.optimizer.state
    path = Path(opts.save_path) / "final_ckpt" if final else Path(opts.ckpt_path) / f"global_step{step}_lora"
    parts = {"start": policy.start or {}, "engine": sync.adapters[sync.version] if sync.version != step else {}}
    parts |= {kind: {name: moments[w][kind] for name, w in policy.adapter.items() if w in moments} for kind in _MOMENTS}
    adapter, parts = _on_first_rank(policy.adapter), {kind: _on_first_rank(part) for kind, part in parts.items()}
    if ranks.rank() == 0:
        state = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "updates": max((int(state["step"]) for state in moments.values()), default=0),
            "engine_version": sync.version,
            "data": position,
            "base": {"name": policy.base.name, "fingerprint": policy.fingerprint},
            "shape": _shape(policy.base, policy.settings, policy.layers),
        }
        partial = _fresh_partial(path)
        try:
            _write_adapter(policy, adapter, parts["start"], partial)
            save_file({f"{kind}/{n}": t for kind, part in parts.items() for n, t in part.items()}, partial / _TENSORS)
            (partial / _STATE).write_text(json.dumps(state, indent=1))
            _put_in_place(partial, path)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise RunError(f"cannot write {path}: {error}. The earlier checkpoints are whole.") from error
        if not final:
            _rotate(path, step, opts.max_ckpt_num)
    ranks.barrier()
    return path


def _on_first_rank(adapter: Adapter) -> Adapter:
    gathered = ((name, fsdp.whole(shard.to(ranks.device()))) for name, shard in adapter.items())
    return {name: tensor.cpu() for name, tensor in gathered if ranks.rank() == 0}


def _write_adapter(policy: Policy, adapter: Adapter, start: Adapter, folder: Path) -> None:
    settings = policy.settings
    if settings.carves_base:
        # The policy is W + scale * (B A - B0 A0): an adapter of twice the rank on the original base.
        halves = {n: ([t, start[n]], 0) if ".lora_A." in n else ([t, -start[n]], 1) for n, t in adapter.items()}
        adapter = {name: torch.cat(tensors, dim) for name, (tensors, dim) in halves.items()}
        settings = replace(settings, rank=2 * settings.rank, alpha=2 * settings.rank * settings.scale)
    # PEFT initialises again as it loads. LoftQ relies on that to quantise the base; the others must not.
    config = lora.peft_config(settings if settings.init == "loftq" else replace(settings, init="true"), policy.layers)
    kinds = {layer.rpartition(".")[2] for layer in policy.layers}
    if {name for name, _ in policy.model.named_modules() if name.rpartition(".")[2] in kinds} == set(policy.layers):
        config.target_modules = kinds  # servers understand short names best
    config.base_model_name_or_path, config.inference_mode = policy.base.name, True
    config.save_pretrained(folder)
    save_file({PEFT_PREFIX + n: t.contiguous() for n, t in adapter.items()}, folder / _WEIGHTS, {"format": "pt"})


def _fresh_partial(path: Path) -> Path:
    partial = path.with_name(".partial_merged" if path.name == "merged" else ".partial_ckpt")  # both may be at work
    shutil.rmtree(partial, ignore_errors=True)
    return partial


def _put_in_place(partial: Path, path: Path) -> None:
    for file in partial.glob("*.safetensors"):
        file.chmod(partial.stat().st_mode & 0o666)  # safetensors would let only their owner read them
    for file in [*partial.iterdir(), partial]:
        _flush(file)
    replaced = path.with_name(f"{path.name}.replaced")
    if path.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        path.rename(replaced)
    partial.rename(path)
    _flush(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rotate(newest: Path, step: int, keep: int) -> None:
    names = ((re.fullmatch(r"global_step(\d+)_lora", path.name), path) for path in newest.parent.iterdir())
    ours = sorted(
        (int(name[1]), path) for name, path in names if name and int(name[1]) <= step and (path / _STATE).exists()
    )
    for _, path in ours[:-keep]:
        shutil.rmtree(path.rename(_fresh_partial(path)))  # so that a crash leaves no half of one


def restore(checkpoint: Checkpoint, trainer: Trainer) -> None:
    """Bring back the adapter and the optimizer."""
    policy, saved = trainer.policy, checkpoint.state["base"]
    if saved["fingerprint"] != policy.fingerprint:
        raise RunError(
            f"{checkpoint.path} was trained on {saved['name']}; --pretrain {policy.base.name} has other weights"
        )
    policy.load(policy.sharded(checkpoint.adapter()))
    if checkpoint.state["updates"]:
        moments = {kind: policy.sharded(checkpoint.tensors(kind)) for kind in _MOMENTS}
        for name, weight in policy.adapter.items():
            updates = torch.tensor(float(checkpoint.state["updates"]), device=weight.device)
            trainer.optimizer.state[weight] = {"step": updates} | {kind: moments[kind][name] for kind in _MOMENTS}


def export(base: Base, checkpoint: Checkpoint, folder: Path) -> None:
    """Write the base with an adapter merged in, as a plain transformers model."""
    model = replace(base, dtype=torch.float32).weights()
    merged = peft.PeftModel.from_pretrained(model, checkpoint.path, torch_device="cpu").merge_and_unload()
    partial = _fresh_partial(folder)
    try:
        merged.to(base.dtype).save_pretrained(partial)
        (base.images.processor if base.images else base.tokenizer).save_pretrained(partial)
        _put_in_place(partial, folder)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise RunError(f"cannot write {folder}: {error}") from error
