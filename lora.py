"""LoRA through PEFT: targets, injection, initialisation and a summary.

This file imports nothing else of the recipe, so it works alone in another script:

    model = lora.inject(model, lora.Settings(rank=16, targets=("q_proj", "v_proj"), init="pissa"))
    print(lora.summary(model))

A layer goes by the base model's own name for it. One matrix of all routed experts counts as a layer too, named as
its parameter is (`...experts.down_proj`).
"""

import importlib.util
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from torch import Tensor, nn

_INITS = "true|false|gaussian|orthogonal|olora|pissa|pissa_niter_[0-9]+|eva|corda|loftq"
_EXPERT_MATRICES = ("gate_up_proj", "down_proj")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")


class LoraError(ValueError):
    """Settings or a file that do not fit."""

    for_user = True


@dataclass(frozen=True)
class Settings:
    """What the LoRA flags say. It is checked as it is made, so a mistake needs no model to be found."""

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
    def is_residual_init(self) -> bool:
        """The first adapter is cut out of the base weights, so that their sum is the original model."""
        return self.init.startswith(("pissa", "olora", "corda"))

    @property
    def rewrites_base(self) -> bool:
        return self.is_residual_init or self.init == "loftq"

    @property
    def calibrates(self) -> bool:
        return self.init in ("eva", "corda")

    @property
    def _suits_experts(self) -> bool:
        """PEFT has neither dropout nor the other initialisations for them."""
        return not self.dropout and self.init in ("true", "false", "gaussian")


def blocks(model: Any) -> nn.ModuleList:
    """The language model's transformer layers."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def linear(model: Any) -> list[str]:
    """Full names of the linear layers in the blocks of a model that has no adapter yet."""
    inside = set(blocks(model).modules())
    return [name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear)]


def experts(model: Any) -> dict[str, Any]:
    """The modules that hold routed experts in transformers' common form, by their names in the base model."""
    found = {_base_name(name): module for name, module in model.named_modules() if hasattr(module, "is_transposed")}
    return {name: module for name, module in found.items() if name.endswith(".experts") and module.has_gate}


def _is_expert(layer: str) -> bool:
    owner, _, matrix = layer.rpartition(".")
    return owner.endswith(".experts") and matrix in _EXPERT_MATRICES


def _base_name(name: str) -> str:
    """PEFT moves whatever it adapts one level down."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def targets(model: Any, settings: Settings) -> list[str]:
    """Full names of the layers to adapt, among the linear layers and the experts in the language model's blocks."""
    modules, possible = dict(model.named_modules()), [*linear(model), *experts(model)]
    if not possible:
        raise LoraError(
            f"this {model.config.model_type} model has no nn.Linear layer in its blocks, and other kinds, such as "
            "GPT-2's Conv1D, cannot be adapted here: choose another --pretrain"
        )
    chosen: set[str] = set()
    for pattern in settings.targets:
        found = _all_linear(modules, possible, settings) if pattern == "all-linear" else _named(pattern, possible)
        if not found:
            exists = any(_matches(pattern, name) for name in modules)
            kinds = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".{*}.", name) for name in possible))
            problem = "names a layer that cannot be adapted and synced" if exists else "matches no layer"
            raise LoraError(f"--target_modules {pattern} {problem}. Those that can be adapted: {kinds}")
        chosen.update(found)
    _check_suits([modules[name] for name in chosen], settings)

    names = []
    for name in (name for name in modules if name in chosen):
        is_linear = isinstance(modules[name], nn.Linear)
        names += [name] if is_linear else [f"{name}.{matrix}" for matrix in _EXPERT_MATRICES]
    return names


def _all_linear(modules: dict[str, nn.Module], possible: list[str], settings: Settings) -> list[str]:
    """Without routers: a small change in one sends tokens to other experts, and the engine's may round otherwise."""
    is_mixture = any(name.endswith(".experts") for name in modules)
    names = [name for name in possible if not (is_mixture and _ROUTER.search(name))]
    return [name for name in names if settings._suits_experts or isinstance(modules[name], nn.Linear)]


def _named(pattern: str, possible: list[str]) -> list[str]:
    """The layers that one word of --target_modules names."""
    if _is_expert(f".{pattern}"):  # a block's experts are adapted in both matrices or in neither
        pattern = pattern.rpartition(".")[0]
    return [pattern] if pattern in possible else [name for name in possible if _matches(pattern, name)]


def _check_suits(chosen: list[Any], settings: Settings) -> None:
    if not settings._suits_experts and not all(isinstance(module, nn.Linear) for module in chosen):
        raise LoraError("experts take no --lora_dropout, and only true, false or gaussian as --init_lora_weights")
    if settings.rewrites_base or settings.calibrates:
        narrowest = min(min(module.in_features, module.out_features) for module in chosen)
        if settings.rank > narrowest:
            raise LoraError(f"{settings.init} needs a --lora_rank of at most {narrowest}, the narrowest layer's width")


def _matches(pattern: str, name: str) -> bool:
    """By suffix, with `{*}` or `*` for one part of the name. A vision model's infix may be left out."""
    suffix = r"(.*\.)?" + "[^.]+".join(map(re.escape, re.split(r"\{\*\}|\*", pattern)))
    return any(re.fullmatch(suffix, form) for form in (name, re.sub(r"\.(language|text)_model\.", ".", name)))


def peft_config(settings: Settings, names: Sequence[str]) -> Any:
    """PEFT's config for the layers that `targets` gave. It adapts experts as parameters, not as modules."""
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
        target_modules=[name for name in names if not _is_expert(name)],
        target_parameters=[name for name in names if _is_expert(name)] or None,
        init_lora_weights={"true": True, "false": False}.get(settings.init, settings.init),
        task_type="CAUSAL_LM",
        **extras.get(settings.init, {}),
    )


def saved_config(model: Any, settings: Settings, names: Sequence[str]) -> Any:
    """A config with which plain PEFT adapts these very layers of `model`, and initialises nothing again.

    LoftQ is the exception: it relies on that to round the base.
    """
    config = peft_config(settings if settings.init == "loftq" else replace(settings, init="true"), names)
    kinds = {name.rpartition(".")[2] for name in names}
    of_those_kinds = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in kinds}
    # Servers understand short names best. But where there are experts, PEFT takes `up_proj` to mean theirs too.
    if of_those_kinds == set(names) and not experts(model):
        config.target_modules = kinds
    config.inference_mode = True
    return config


def inject(
    model: Any, settings: Settings, *, calibration: Sequence[Tensor] = (), start: dict[str, Tensor] | None = None
) -> Any:
    """`model` as a PEFT model with an fp32 adapter.

    EVA and CorDA run the model on `calibration`: token ids, each [1, tokens], with more tokens than
    the rank. `start` is the first adapter of an earlier run, and takes the place of initialising.
    """
    names = targets(model, settings)
    config = peft_config(settings, names)
    if start is not None and settings.init != "loftq":  # LoftQ must quantise the base again
        config = peft_config(Settings(settings.rank, settings.alpha, settings.dropout), names)
    elif settings.calibrates and not calibration:
        raise LoraError(f"{settings.init} needs calibration batches")
    # A residual init takes its first adapter out of these weights.
    original = {name: model.get_submodule(name).weight.detach().clone() for name in names if settings.is_residual_init}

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
    with torch.no_grad():  # PEFT has subtracted BA already; doing it here gives a fresh and a resumed run the same bits
        for name, weight in original.items():
            a, b = adapter[f"{name}.lora_A.weight"], adapter[f"{name}.lora_B.weight"]
            model.get_submodule(name).base_layer.weight.copy_(weight.float().addmm(b, a, alpha=-settings.scale))
    return wrapped


def layers(model: nn.Module) -> dict[str, Any]:
    """PEFT's layers, by the names of what they adapt."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            matrix = getattr(module, "parameter_name", None)
            found[f"{_base_name(name)}.{matrix}" if matrix else _base_name(name)] = module
    return found


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """The adapter's own parameters, not copies."""
    return {
        f"{name}.{matrix}.weight": getattr(layer, matrix)["default"].weight
        for name, layer in layers(model).items()
        for matrix in ("lora_A", "lora_B")
    }


def count(model: nn.Module) -> int:
    """Its parameters. In 4 bits a byte holds two, and the other integers are their scales."""
    plain = sum(weight.numel() for weight in model.parameters() if weight.is_floating_point())
    return plain + sum(2 * weight.numel() for weight in model.parameters() if weight.dtype == torch.uint8)


def summary(model: Any) -> str:
    """Two lines on a PEFT model: what is adapted, and how many parameters that takes."""
    config, names = model.peft_config["default"], layers(model)
    kinds = ", ".join(dict.fromkeys(".".join(name.split(".")[-2 if _is_expert(name) else -1 :]) for name in names))
    total, own = count(model), sum(weight.numel() for weight in parameters(model).values())
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    if has_experts and not any(".experts." in name for name in names):
        kinds += "; not the routed experts, which all-linear adapts without dropout or a special initialisation"
    return (
        f"LoRA: rank {config.r}, alpha {config.lora_alpha}, dropout {config.lora_dropout}, "
        f"init {str(config.init_lora_weights).lower()}, on {len(names)} layers ({kinds})\n"
        f"Parameters: {trainable:,} trainable of {total:,} in total; {own:,} are LoRA's"
    )
