"""LoRA through PEFT: targets, injection, initialisation, warm start and a summary.

This file imports nothing else of the recipe, so it works alone in another script:

    model = lora.inject(model, lora.Settings(rank=16, targets=("q_proj", "v_proj"), init="pissa"))
    print(lora.summary(model))

An `Adapter` maps `<layer>.lora_A.weight` and `<layer>.lora_B.weight` to tensors, where `<layer>` is
the base model's own name for the layer.
"""

import importlib.util
import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from safetensors.torch import load_file
from torch import Tensor, nn

Adapter = dict[str, Tensor]
PEFT_PREFIX = "base_model.model."
_INITS = "true|false|gaussian|orthogonal|olora|pissa|pissa_niter_[0-9]+|eva|corda|loftq"


class LoraError(ValueError):
    """Settings or a file that do not fit."""

    for_user = True


@dataclass(frozen=True)
class Settings:
    rank: int = 64
    alpha: float | None = None  # twice the rank
    dropout: float = 0.0
    targets: Sequence[str] = ("all-linear",)
    init: str = "true"

    def __post_init__(self) -> None:
        targets = self.targets if isinstance(self.targets, str) else " ".join(self.targets)
        object.__setattr__(self, "targets", tuple(targets.replace(",", " ").split()))
        object.__setattr__(self, "init", str(self.init).lower())
        if type(self.rank) is not int or self.rank < 1:
            raise LoraError(f"--lora_rank must be a whole number from 1, not {self.rank}")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise LoraError(f"--lora_alpha must be above 0, not {self.alpha}")
        if not 0 <= self.dropout < 1:
            raise LoraError(f"--lora_dropout must be at least 0 and below 1, not {self.dropout}")
        if not self.targets:
            raise LoraError("--target_modules is empty")
        if not re.fullmatch(_INITS, self.init):
            choices = _INITS.replace("[0-9]+", "N").replace("|", ", ")
            raise LoraError(f"--init_lora_weights {self.init} is not one of {choices}")
        if self.init == "orthogonal" and self.rank % 2:
            raise LoraError("--init_lora_weights orthogonal needs an even --lora_rank")
        if self.init == "loftq" and not all(map(importlib.util.find_spec, ("bitsandbytes", "scipy"))):
            raise LoraError("--init_lora_weights loftq needs two more packages: pip install bitsandbytes scipy")

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank

    @property
    def carves_base(self) -> bool:
        """The first adapter is cut out of the base weights, so that their sum is the original model."""
        return self.init.startswith(("pissa", "olora", "corda"))

    @property
    def rewrites_base(self) -> bool:
        return self.carves_base or self.init == "loftq"

    @property
    def calibrates(self) -> bool:
        return self.init in ("eva", "corda")


def blocks(model: Any) -> nn.ModuleList:
    """The language model's transformer layers."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def targets(model: Any, settings: Settings, allowed: Collection[str] | None = None) -> list[str]:
    """Full names of the layers to adapt, among the linear layers inside the language model's blocks.

    `allowed` holds patterns of the caller's own, in place of that rule.
    """
    inside = set(blocks(model).modules()) if allowed is None else set()
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    possible = [n for n, module in linear.items() if module in inside or any(_matches(p, n) for p in allowed or ())]
    chosen: set[str] = set()
    for pattern in settings.targets:
        found = [name for name in possible if pattern == "all-linear" or _matches(pattern, name)]
        if not found:
            exists = any(_matches(pattern, name) for name, _ in model.named_modules())
            kinds = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".{*}.", name) for name in possible)) or "none"
            problem = "names a layer that cannot be adapted and synced" if exists else "matches no layer"
            raise LoraError(f"--target_modules {pattern} {problem}. Those that can be adapted: {kinds}")
        chosen.update(found)
    narrowest = min(min(linear[name].in_features, linear[name].out_features) for name in chosen)
    if (settings.rewrites_base or settings.calibrates) and settings.rank > narrowest:
        raise LoraError(f"{settings.init} needs a --lora_rank of at most {narrowest}, the narrowest layer's width")
    return [name for name in possible if name in chosen]


def _matches(pattern: str, name: str) -> bool:
    """By suffix, with `{*}` or `*` for one part of the name. A vision model's infix may be left out."""
    suffix = r"(.*\.)?" + "[^.]+".join(map(re.escape, re.split(r"\{\*\}|\*", pattern)))
    return any(re.fullmatch(suffix, form) for form in (name, re.sub(r"\.(language|text)_model\.", ".", name)))


def peft_config(settings: Settings, names: Sequence[str]) -> Any:
    alpha = settings.alpha or 2 * settings.rank
    extras = {
        "eva": {"eva_config": peft.EvaConfig(rho=1.0)},  # one rank for all layers, which SGLang needs
        "corda": {"corda_config": CordaConfig()},
        "loftq": {"loftq_config": peft.LoftQConfig()},
    }
    return peft.LoraConfig(
        r=settings.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=settings.dropout,
        target_modules=list(names),
        init_lora_weights={"true": True, "false": False}.get(settings.init, settings.init),
        task_type="CAUSAL_LM",
        **extras.get(settings.init, {}),
    )


def inject(
    model: Any,
    settings: Settings,
    *,
    allowed: Collection[str] | None = None,
    calibration: Sequence[Tensor] = (),
    start: Adapter | None = None,
) -> Any:
    """`model` as a PEFT model with an fp32 adapter.

    EVA and CorDA run the model on `calibration`: token ids, each [1, tokens], with more tokens than
    the rank. `start` is the first adapter of an earlier run, and takes the place of initialising.
    """
    names = targets(model, settings, allowed)
    config = peft_config(settings, names)
    if start is not None and settings.init != "loftq":  # LoftQ must quantise the base again
        config = peft_config(Settings(settings.rank, settings.alpha, settings.dropout), names)
    elif settings.calibrates and not calibration:
        raise LoraError(f"{settings.init} needs calibration batches")
    original = {name: model.get_submodule(name).weight.detach().clone() for name in names if settings.carves_base}

    def run(module: Any, *batches: Tensor) -> None:
        for ids in batches:
            module(input_ids=ids.to(model.device), use_cache=False)

    if config.init_lora_weights == "corda":
        preprocess_corda(model, config, run_model=lambda: run(model, *calibration))
    wrapped = peft.get_peft_model(model, config)
    if config.init_lora_weights == "eva":
        peft.initialize_lora_eva_weights(
            wrapped,
            calibration,
            forward_fn=run,
            prepare_model_inputs_fn=None,
            prepare_layer_inputs_fn=None,
            gather_distributed_inputs=False,
            show_progress_bar=False,
        )
    adapter = parameters(wrapped)
    for name, weight in adapter.items():
        weight.data = (weight.data if start is None else start[name].to(weight.device, copy=True)).float().contiguous()
    with torch.no_grad():  # PEFT has carved already; doing it here gives a fresh and a resumed run the same bits
        for name, weight in original.items():
            a, b = pair(adapter, name)
            model.get_submodule(name).base_layer.weight.copy_(weight.float().addmm(b, a, alpha=-settings.scale))
    return wrapped


def layers(model: nn.Module) -> dict[str, Any]:
    found = model.named_modules()
    return {n.removeprefix(PEFT_PREFIX): m for n, m in found if isinstance(m, peft.tuners.lora.LoraLayer)}


def parameters(model: nn.Module) -> Adapter:
    """The adapter's own parameters, not copies."""
    return {
        f"{name}.{half}.weight": getattr(layer, half)["default"].weight
        for name, layer in layers(model).items()
        for half in ("lora_A", "lora_B")
    }


def pair(adapter: Adapter, layer: str) -> tuple[Tensor, Tensor]:
    """A layer's A [rank, in] and B [out, rank]."""
    return adapter[f"{layer}.lora_A.weight"], adapter[f"{layer}.lora_B.weight"]


def count_parameters(model: nn.Module) -> dict[str, int]:
    return {
        "trainable": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "total": sum(weight.numel() for weight in model.parameters()),
        "lora": sum(weight.numel() for weight in parameters(model).values()),
    }


def summary(model: Any) -> str:
    config, counts, names = model.peft_config["default"], count_parameters(model), layers(model)
    kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    return (
        f"LoRA: rank {config.r}, alpha {config.lora_alpha}, dropout {config.lora_dropout}, "
        f"init {str(config.init_lora_weights).lower()}, on {len(names)} layers ({kinds})\n"
        f"Parameters: {counts['trainable']:,} trainable of {counts['total']:,} in total; {counts['lora']:,} are LoRA's"
    )


def warm_start(model: Any, source: str) -> str:
    """Load a PEFT folder, a Hub name or a bare weights file into the adapter, and say what was loaded."""
    tensors, config = _read_adapter(source)
    adapter, ours = parameters(model), model.peft_config["default"]
    tensors = {_plain_key(key): tensor for key, tensor in tensors.items()}
    wanted = {_plain_key(key): weight for key, weight in adapter.items()}
    for problem, keys in (("lacks", wanted.keys() - tensors), ("has an unexpected", tensors.keys() - wanted)):
        if keys:
            raise LoraError(f"{source} {problem} {min(keys)} ({len(keys)} in all): --target_modules must match it")
    for key, weight in wanted.items():
        if tensors[key].shape != weight.shape:
            raise LoraError(
                f"{source}: {key} is {list(tensors[key].shape)}, but {list(weight.shape)} here: "
                "--lora_rank and --pretrain must match it"
            )
    if config.get("alpha_pattern") or re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights"))):
        raise LoraError(f"{source} needs a scale for each layer or a rewritten base, which a warm start cannot give")
    # The same function under our alpha: B takes up the difference in scale.
    rescale = (
        config.get("lora_alpha", ours.lora_alpha) / ours.lora_alpha * (ours.r**0.5 if config.get("use_rslora") else 1)
    )
    with torch.no_grad():
        for key, weight in wanted.items():
            weight.copy_(tensors[key].float() * (rescale if ".lora_B." in key else 1))
    scaled = f", with B scaled by {rescale:g} for our alpha" if rescale != 1 else ""
    return f"Loaded {len(wanted)} tensors of rank {ours.r} from {source}{scaled}"


def _plain_key(key: str) -> str:
    key = re.sub(r"(\.lora_[AB])\.[^.]+\.weight$", r"\1.weight", key.removeprefix(PEFT_PREFIX))
    return key.replace("model.language_model.", "model.")  # transformers 4 named Qwen-VL's layers without it


def _read_adapter(source: str) -> tuple[Adapter, dict[str, Any]]:
    path = Path(source).expanduser()
    try:
        if not path.exists():
            path = Path(snapshot_download(source, allow_patterns="adapter_*"))
        if path.is_dir():
            safe, pickled = path / "adapter_model.safetensors", path / "adapter_model.bin"
            path = pickled if pickled.exists() and not safe.exists() else safe
        tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        beside = path.with_name("adapter_config.json")
        config = json.loads(beside.read_text()) if path.stem == "adapter_model" and beside.exists() else {}
        return dict(tensors.get("state_dict", tensors)), config
    except Exception as error:
        raise LoraError(f"cannot read an adapter from {source}: {str(error).splitlines()[0]}") from error
