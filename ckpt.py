"""Checkpoints: finding, reading, writing and resuming them.

A checkpoint is a plain PEFT adapter with its tokenizer, and beside it what resuming needs. Tensors are stored whole,
so any rank count can resume. docs/reference/checkpoints.md has the format.

What is unusual is when it is made. After every step the ranks start a snapshot, which reaches rank 0 in the
background. Rank 0 can then write it alone: on schedule, or when the run is stopped and the others are stuck or dead.
A folder is written under a hidden name and renamed when it is whole; only then are older ones removed.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

import fsdp
import lora
from lora_grpo import adapters, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.cli import stored, values
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import RunError, notice
from lora_grpo.logs import card, log, tokenizer_export
from lora_grpo.model.loading import Base
from lora_grpo.model.sharded import Policy
from lora_grpo.runtime import files, hosts
from lora_grpo.runtime.emergency import EmergencyCheckpoint
from options import Options
from sync import Sync
from trainer import Trainer

FORMAT_VERSION = 1
FINAL, BEST = stored.FINAL, stored.BEST
WEIGHTS, STATE, TENSORS = "adapter_model.safetensors", stored.STATE, "resume.safetensors"
OWN_FILES = r"adapter_config\.json|adapter_model\.safetensors|resume\.(json|safetensors)"  # if it has no list of them
_MOMENTS = ("exp_avg", "exp_avg_sq")
_LAUNCH_ONLY = {"load_checkpoint", "save_path", "ckpt_path"}  # a resume may change these without a word


# Finding and reading


@dataclass
class Checkpoint:
    """One on disk. Its tensors are read when they are asked for."""

    path: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return self.state["step"]

    def adapter(self) -> Adapter:
        """The trained adapter, without the part that undoes a residual initialisation."""
        tensors = adapters.from_peft(load_file(self.path / WEIGHTS))
        if self.state["shape"]["--init_lora_weights"].startswith(("pissa", "olora", "corda")):
            return {name: tensor.chunk(2, adapters.rank_axis(name))[0] for name, tensor in tensors.items()}
        return tensors

    def start(self) -> Adapter:
        """The adapter of step 0. A run that stored none began at the bare base."""
        return self.tensors("start") or {
            name: matrix if adapters.is_a(name) else torch.zeros_like(matrix) for name, matrix in self.adapter().items()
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


def _folders(opts: Options) -> list[Path]:
    return stored.checkpoint_folders(Path(opts.save_path), Path(opts.ckpt_path))


def chosen(opts: Options) -> Checkpoint:
    """The checkpoint that --checkpoint names; by default, the newest."""
    name = opts.checkpoint
    if name == "best":
        if found := best(opts):
            return found
        raise RunError(f"--checkpoint best: {opts.save_path} has no {BEST}, which a run keeps with --save_best")
    if name and not name.isdecimal():
        return _in_folder(Path(name).expanduser())
    kept = find(opts)
    if not name and kept:
        return kept[-1]
    if not name:
        raise RunError(f"--mode {opts.mode} found no checkpoint in {opts.ckpt_path}")
    by_step = {checkpoint.step: checkpoint for checkpoint in (best(opts), *kept) if checkpoint}
    if int(name) not in by_step:
        steps = ", ".join(map(str, sorted(by_step))) or "none"
        raise RunError(f"--checkpoint {name}: {opts.ckpt_path} has no such step. The steps that were kept: {steps}")
    return by_step[int(name)]


def to_bench(opts: Options) -> list[Path]:
    """The folders that bench scores: the one that the flags choose, or else all, oldest first."""
    found = [] if opts.checkpoint else find(opts)
    if opts.checkpoint or (opts.bench_latest and found):
        return [chosen(opts).path]
    if (kept := best(opts)) and kept.step not in {0, *(checkpoint.step for checkpoint in found)}:
        found = sorted([kept, *found], key=lambda checkpoint: checkpoint.step)
    return [checkpoint.path for checkpoint in found]


def _in_folder(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise RunError(f"--checkpoint {folder}: there is no such folder. Give best, a step or a checkpoint's folder.")
    if checkpoint := read(folder):
        return checkpoint
    raise RunError(
        f"--checkpoint {folder} is not a checkpoint of this recipe, such as a run's {FINAL}. "
        "To score another PEFT adapter, use --mode bench with --pretrained_lora_path."
    )


# Writing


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
            "format_version": FORMAT_VERSION,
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
            parts[kind] = {name: moments[matrix][kind] for name, matrix in policy.adapter.items() if matrix in moments}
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

    def save_if_best(self, step: int, score: dict[str, Any], high_is_good: bool, held_out: dict[str, Any]) -> None:
        """Keep this step as the best one if its `score` beats that one's. The earlier of two equals stays."""
        if not ranks.broadcast(ranks.rank() == 0 and self._beats_best(score, step, high_is_good)):
            return
        if snapshot := self.snapshot(step, score=score, held_out=held_out)():
            self._write(snapshot, Path(self._opts.save_path) / BEST)
        ranks.barrier()

    def save_final(self, step: int, held_out: dict[str, Any] | None = None) -> Path:
        path = Path(self._opts.save_path) / FINAL
        if snapshot := self.snapshot(step, held_out=held_out)():
            with self._rescue.lock:
                _keep_earlier_final(path, step)
                self._write(snapshot, path)
                self._rescue.forget()
        ranks.barrier()
        return path

    def _beats_best(self, score: dict[str, Any], step: int, high_is_good: bool) -> bool:
        if not (kept := best(self._opts)):
            return True
        earlier = kept.state["score"]
        same_measure = (earlier["of"], earlier["rewards"]) == (score["of"], score["rewards"])
        if not same_measure or (step == 0 and not self._opts.load_checkpoint):
            moved = files.Archive(Path(self._opts.save_path)).move(kept.path)
            notice(f"{kept.path} was chosen by another run or measure, and is now {moved}")
            return True
        return score["value"] > earlier["value"] if high_is_good else score["value"] < earlier["value"]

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
        weights = {name: matrix.contiguous() for name, matrix in adapters.to_peft(adapter).items()}
        tensors = {f"{kind}/{name}": tensor for kind, part in rest.items() for name, tensor in part.items()}
        with self._rescue.lock, files.whole_folder(path, OWN_FILES) as folder:
            self._config.save_pretrained(folder)
            save_file(weights, folder / WEIGHTS, {"format": "pt"})
            save_file(tensors, folder / TENSORS)
            # Without an index, SGLang reads every safetensors file here, and takes Adam's moments for the adapter.
            index = {"metadata": {}, "weight_map": dict.fromkeys(weights, WEIGHTS)}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
            files.write_all(folder, self._tokenizer | self._template)
            state = snapshot.state
            if path.name in (FINAL, BEST):  # which people upload
                state = card.without_private(state, self._opts)
                card.write(folder, state)
            (folder / STATE).write_text(json.dumps(state, indent=1))


def _require_finite(adapter: Adapter, step: int) -> None:
    """Adam's moments need no look: an update whose gradient is not finite is refused."""
    is_finite = torch.stack([fsdp.local(matrix).sum() for matrix in adapter.values()]).isfinite().cpu()
    broken = next((name for name, is_fine in zip(adapter, is_finite.tolist(), strict=True) if not is_fine), "")
    if broken := max(ranks.gather(broken)):
        raise RunError(
            f"step {step} left NaN or infinity in {broken}, so it is not saved: "
            "lower --actor_learning_rate, or try --dtype fp32"
        )


def _for_original_base(adapter: Adapter, start: Adapter) -> Adapter:
    """After a residual init, such as PiSSA, the policy is W + scale * (B A - B0 A0): twice the rank on W."""
    undo = {name: matrix if adapters.is_a(name) else -matrix for name, matrix in start.items()}
    return {name: torch.cat([matrix, undo[name]], adapters.rank_axis(name)) for name, matrix in adapter.items()}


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
        if name and int(name[1]) <= step and (path / STATE).exists():
            ours[int(name[1])] = path
    for old in sorted(ours)[:-keep]:
        files.remove_folder(ours[old], OWN_FILES)


def _keep_earlier_final(path: Path, step: int) -> None:
    """A run that was extended to `step` copies its first result to where nothing rotates."""
    if (earlier := newest_version(path)) and earlier.step != step:
        copy = path.with_name(f"{path.name}_step{earlier.step}")
        files.copy_folder(earlier.path, copy, OWN_FILES)
        notice(f"The earlier {path.name} is now {copy}")


# Resuming


@contextmanager
def starting_point(opts: Options) -> Iterator[tuple[Options, Checkpoint | None]]:
    """The options, and the checkpoint that training continues or bench loads first: the same on every rank."""
    found = None
    if not opts.trains:
        if ranks.rank() == 0 and (opts.checkpoint or occupied(opts) or _has_trained(opts)):
            found = chosen(opts)
    elif opts.load_checkpoint:
        found = _newest_to_continue(opts)
    elif occupied(opts) or _has_trained(opts):
        raise RunError(
            f"{occupied(opts) or opts.save_path} holds an earlier run's results. Continue it with "
            "--load_checkpoint, or choose another --save_path and --ckpt_path."
        )
    steps = ranks.gather(found.step if found else -1)
    sender = steps.index(max(steps))
    if opts.load_checkpoint or not opts.trains:
        opts = hosts.with_options_of(sender, opts)
    with hosts.sent_by(sender, found, (WEIGHTS, TENSORS), Path(opts.save_path)) as found:
        if found and opts.trains:
            notice(f"Continuing from {f'rank {sender}' if sender else found.path}, after step {found.step}")
        elif opts.load_checkpoint:
            notice("No checkpoint yet: starting afresh")
        yield opts, found


def _has_trained(opts: Options) -> bool:
    rows = log.logged_rows(Path(opts.save_path))
    return any(row["step"] and not log.is_of_bench(row) for row in rows)


def _newest_to_continue(opts: Options) -> Checkpoint | None:
    kept = find(opts)
    newest = kept[-1] if kept else None
    _check_ckpt_path(opts, newest)
    _check_owner(opts)
    if not newest and (folder := occupied(opts)):
        raise RunError(f"{folder} cannot be resumed, and starting afresh would overwrite it: move it away")
    return newest


def _check_owner(opts: Options) -> None:
    """Refuse another run's checkpoints in --ckpt_path: this one would go on from them, and rotate them away."""
    folder = stored.newest(stored.periodic_folders(Path(opts.ckpt_path)))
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
    there = find(replace(opts, ckpt_path=folder))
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
