"""Checkpoints: a plain PEFT adapter with its tokenizer, and beside it what resuming needs.

After every step the ranks start a snapshot. It reaches rank 0 in the background, which can then write it alone,
on schedule or when the run is stopped. A folder is written under a hidden name and renamed when it is whole; only
then are older ones removed. Tensors are stored whole, so any rank count can resume. docs/checkpoints.md has the format.
"""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import fsdp
import lora
from lora_grpo import adapters, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.cli import stored
from lora_grpo.errors import RunError, notice
from lora_grpo.logs import card, tokenizer_export
from lora_grpo.model.loading import Base
from lora_grpo.model.sharded import Policy
from lora_grpo.runtime import files, saved
from lora_grpo.runtime.emergency import EmergencyCheckpoint
from lora_grpo.runtime.saved import Checkpoint
from options import Options
from sync import Sync
from trainer import Trainer

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Snapshot:
    """A checkpoint in rank 0's memory. It shares nothing with the trainer, which may go on meanwhile."""

    state: dict[str, Any]
    tensors: dict[str, Adapter]  # by kind: adapter, start, engine, and each moment


Arriving = Callable[[], Snapshot | None]  # every rank calls it once, from any thread; rank 0 alone gets the snapshot


class Saver:
    """All ranks call its methods together. `position` tells where the data stands."""

    def __init__(
        self,
        trainer: Trainer,
        settings: lora.Settings,
        opts: Options,
        rescue: EmergencyCheckpoint,
        position: Callable[[], Any],
        sync: Sync | None = None,
        resumed: Checkpoint | None = None,
    ) -> None:
        self._trainer, self._settings, self._opts, self._rescue = trainer, settings, opts, rescue
        self._position, self._sync = position, sync
        policy = trainer.policy
        self._config = _peft_config(policy, settings)
        facts = card.facts(policy.base, opts) | card.earlier_training(opts, resumed.state if resumed else None)
        self._tokenizer = (
            tokenizer_export.tokenizer_files(policy.base, opts, facts["system"]) if ranks.rank() == 0 else {}
        )
        self._template = tokenizer_export.template_copy(opts)
        self._state = stored.launch(opts) | {
            "format_version": saved.FORMAT_VERSION,
            "base": {"name": policy.base.name} | policy.fingerprint,
            "shape": shape(policy.base, settings, policy.layers),
            "tokenizer": sorted(self._tokenizer),
            "card": facts,
        }

    def snapshot(self, step: int, **more: Any) -> Arriving:
        """Start to copy the run as it stands between two steps."""
        ranks.now_in(f"the saving of step {step}")
        self.wait()  # one travels at a time
        policy, moments, sync = self._trainer.policy, self._trainer.optimizer.state, self._sync
        _require_finite(policy.adapter, step)
        version = sync.version if sync and self._opts.sync_interval > 1 else step  # only then may the engine lag
        parts = {"adapter": policy.adapter, "start": policy.start or {}}
        parts["engine"] = sync.adapters[version] if sync and version != step else {}
        for kind in _MOMENTS:
            parts[kind] = {name: moments[half][kind] for name, half in policy.adapter.items() if half in moments}
        names = {kind: list(part) for kind, part in parts.items()}
        # AdamW counts on the GPU. Reading that here would wait for the device.
        updates = next(iter(moments.values()))["step"].to("cpu", copy=True, non_blocking=True) if moments else 0
        copies = ranks.copy_to_first([fsdp.local(tensor) for part in parts.values() for tensor in part.values()])
        state = {"step": step, "engine_version": version, "data": self._position(), **more}
        if self._trainer.loss_scale:
            state["loss_scale"] = asdict(self._trainer.loss_scale)

        def arrive() -> Snapshot | None:
            if not (by_rank := copies()):
                return None
            whole = (torch.cat(shards) if len(shards) > 1 else shards[0] for shards in zip(*by_rank, strict=True))
            tensors = {kind: {name: next(whole) for name in names[kind]} for kind in names}
            return Snapshot(state | {"updates": int(updates)} | self._state, tensors)

        return arrive

    def keep(self, arriving: Arriving, log: Callable[[], None]) -> None:
        """In the background: hold the snapshot for `save_periodic`, or for a stop, and then call `log`."""
        self._rescue.keep(arriving, self._write_periodic, log)

    def wait(self) -> None:
        """Until the last step is held and logged."""
        self._rescue.settle()

    def save_periodic(self) -> None:
        self.wait()
        self._rescue.save()
        ranks.barrier()

    def save_best(self, step: int, score: dict[str, Any], held_out: dict[str, Any] | None = None) -> None:
        if snapshot := self.snapshot(step, score=score, held_out=held_out)():
            self._write(snapshot, Path(self._opts.save_path) / saved.BEST)
        ranks.barrier()

    def save_final(self, step: int, held_out: dict[str, Any] | None = None) -> Path:
        path = Path(self._opts.save_path) / saved.FINAL
        if snapshot := self.snapshot(step, held_out=held_out)():
            with self._rescue.lock:
                _keep_earlier_final(path, step)
                self._write(snapshot, path)
                self._rescue.forget()
        ranks.barrier()
        return path

    def _write_periodic(self, snapshot: Snapshot) -> Path:
        step = snapshot.state["step"]
        path = Path(self._opts.ckpt_path) / f"global_step{step}_lora"
        self._write(snapshot, path)
        _rotate(path.parent, step, self._opts.max_ckpt_num)
        return path

    def _write(self, snapshot: Snapshot, path: Path) -> None:
        rest = dict(snapshot.tensors)
        adapter = rest.pop("adapter")
        if self._settings.is_residual_init:
            adapter = _for_original_base(adapter, rest["start"])
        weights = {name: half.contiguous() for name, half in adapters.to_peft(adapter).items()}
        tensors = {f"{kind}/{name}": tensor for kind, part in rest.items() for name, tensor in part.items()}
        with self._rescue.lock, files.whole_folder(path, saved.OWN_FILES) as folder:
            self._config.save_pretrained(folder)
            save_file(weights, folder / saved.WEIGHTS, {"format": "pt"})
            save_file(tensors, folder / saved.TENSORS)
            # Without an index, SGLang reads every safetensors file here, and takes Adam's moments for the adapter.
            index = {"metadata": {}, "weight_map": dict.fromkeys(weights, saved.WEIGHTS)}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
            files.write_all(folder, self._tokenizer | self._template)
            state = snapshot.state
            if path.name in (saved.FINAL, saved.BEST):  # which people upload
                state = card.without_private(state, self._opts)
                card.write(folder, state)
            (folder / saved.STATE).write_text(json.dumps(state, indent=1))


def _require_finite(adapter: Adapter, step: int) -> None:
    """Adam's moments need no look: an update whose gradient is not finite is refused."""
    is_finite = torch.stack([fsdp.local(half).sum() for half in adapter.values()]).isfinite().cpu()
    broken = next((name for name, is_fine in zip(adapter, is_finite.tolist(), strict=True) if not is_fine), "")
    if broken := max(ranks.gather(broken)):
        raise RunError(
            f"step {step} left NaN or infinity in {broken}, so it is not saved: "
            "lower --actor_learning_rate, or try --dtype fp32"
        )


def _for_original_base(adapter: Adapter, start: Adapter) -> Adapter:
    """On a carved base the policy is W + scale * (B A - B0 A0): an adapter of twice the rank on the original."""
    undo = {name: half if adapters.is_a(name) else -half for name, half in start.items()}
    return {name: torch.cat([half, undo[name]], adapters.rank_axis(name)) for name, half in adapter.items()}


def _peft_config(policy: Policy, settings: lora.Settings) -> Any:
    if settings.is_residual_init:
        settings = replace(settings, rank=2 * settings.rank, alpha=2 * settings.rank * settings.scale)
    config = lora.saved_config(policy.model, settings, policy.layers)
    config.base_model_name_or_path = policy.base.name
    return config


def _rotate(folder: Path, step: int, keep: int) -> None:
    """Leave the newest `keep` periodic checkpoints up to `step`."""
    ours = {}
    for path in folder.iterdir():
        name = re.fullmatch(r"global_step(\d+)_lora", path.name)
        if name and int(name[1]) <= step and (path / saved.STATE).exists():
            ours[int(name[1])] = path
    for old in sorted(ours)[:-keep]:
        files.remove_folder(ours[old], saved.OWN_FILES)


def _keep_earlier_final(path: Path, step: int) -> None:
    """A run that was extended to `step` copies its first result to where nothing rotates."""
    if (earlier := saved.newest_version(path)) and earlier.step != step:
        copy = path.with_name(f"{path.name}_step{earlier.step}")
        files.copy_folder(earlier.path, copy, saved.OWN_FILES)
        notice(f"The earlier {path.name} is now {copy}")


# Resuming


def shape(base: Base, settings: lora.Settings, layers: list[str]) -> dict[str, Any]:
    """What a resume cannot change, by the flag that sets it."""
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


def settings_of(checkpoint: Checkpoint, settings: lora.Settings, skeleton: Any) -> lora.Settings:
    """In some stored runs, `all-linear` took a mixture of experts' routers and not its experts."""
    linear = lora.linear(skeleton)
    if "all-linear" in settings.targets and lora.experts(skeleton) and set(checkpoint.layers()) == set(linear):
        return replace(settings, targets=linear)
    return settings


def restore(checkpoint: Checkpoint, trainer: Trainer, opts: Options) -> None:
    """Bring back the adapter, and for a run that trains, the optimizer."""
    policy = trainer.policy
    checkpoint.check_base(policy.base.name, policy.fingerprint)
    policy.load(policy.sharded(checkpoint.adapter()))
    if trainer.loss_scale:
        trainer.loss_scale = replace(trainer.loss_scale, **checkpoint.state.get("loss_scale", {}))
    if not (opts.trains and checkpoint.state["updates"]):
        return
    updates, home = float(checkpoint.state["updates"]), torch.device("cpu") if opts.adam_offload else ranks.device()
    for weight in policy.adapter.values():
        trainer.optimizer.state[weight] = {"step": torch.tensor(updates, device=weight.device)}
    for kind in _MOMENTS:
        for name, moment in checkpoint.tensors(kind).items():  # only one at a time passes through the device
            trainer.optimizer.state[policy.adapter[name]][kind] = policy.sharded({name: moment})[name].to(home)


def live_version(checkpoint: Checkpoint | None, policy: Policy, opts: Options) -> tuple[int, Adapter | None]:
    """What the engine serves first, and its adapter unless that is the trainer's."""
    if not checkpoint:
        return 0, None
    version, last_sync = checkpoint.state["engine_version"], checkpoint.step - checkpoint.step % opts.sync_interval
    if last_sync <= version < checkpoint.step:  # between two syncs, it goes on with the weights that it had
        return version, policy.sharded(checkpoint.tensors("engine"))
    return checkpoint.step, None
