"""Adapters that others have saved: a PEFT folder, a Hub name or a bare weights file."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, snapshot_download
from safetensors.torch import load_file

from lora_grpo import adapters
from lora_grpo.adapters import Adapter, base_name, from_peft, is_expert, pair, weight_name
from lora_grpo.cli import stored
from lora_grpo.errors import RunError, first_line, notice

_WEIGHTS = "adapter_model.safetensors"
_NARROWING = ("exclude_modules", "layers_to_transform")


def flags_of(source: str) -> dict[str, Any]:
    """Its rank, alpha and targets as options, and for one of ours, what it needs. A bare file has no alpha."""
    tensors, config = _read_adapter(source)
    layers = [_without_infix(layer) for layer in adapters.layers(tensors)]
    if not layers:
        raise RunError(f"{source} holds no LoRA layer")
    # A config may name its layers by a regular expression, or leave some out. Its short names are easier to read.
    named, targets = config.get("target_modules"), layers
    is_narrowed = any(config.get(key) is not None for key in _NARROWING)
    if isinstance(named, list) and not is_narrowed and not any(map(is_expert, layers)):
        by_layer = [[name for name in named if f".{layer}".endswith(f".{_without_infix(name)}")] for layer in layers]
        targets = [min(names, default=layer) for layer, names in zip(layers, by_layer, strict=True)]
    rank = config.get("r") or min(len(half) for name, half in tensors.items() if adapters.is_a(name))
    flags = {"lora_rank": rank, "target_modules": tuple(dict.fromkeys(targets))}
    flags |= {name: value for name, value in stored.needs(located(source)).items() if value}
    return flags | ({"lora_alpha": _scale(config | {"r": rank}) * rank} if "lora_alpha" in config else {})


def check_base(source: str, flag: str, base: str, fingerprint: dict[str, str], lacks_4bit: bool = False) -> None:
    """Refuse one of our own adapters on other weights than it was trained on. Others' do not say what those were."""
    folder = located(source)
    if not (state := stored.state_of(folder)):
        return
    if not state["base"].items() & fingerprint.items():
        problem = f"was trained on {state['base']['name']}, and --pretrain {base} has other weights"
    elif lacks_4bit and stored.needs(folder).get("load_in_4bit"):
        problem = "was trained on the base in 4 bits, and this run has no --load_in_4bit"
    else:
        return
    raise RunError(
        f"{flag} {source} {problem}. To use it here on purpose, name its weights alone: {flag} {folder / _WEIGHTS}"
    )


def warm_start(own: Adapter, rank: int, scale: float, source: str) -> None:
    """Load one into a model's `own` parameters."""
    tensors, config = _read_adapter(source)
    tensors = {_without_infix(key): tensor for key, tensor in tensors.items()}
    wanted = {_without_infix(key): weight for key, weight in own.items()}
    if lacking := wanted.keys() - tensors:
        # The file may be from a run in which `all-linear` left the experts out. They then start from zero.
        if not all(is_expert(key.rpartition(".lora_")[0]) for key in lacking):
            raise RunError(f"{source} lacks {min(lacking)} ({len(lacking)} in all): --target_modules must match it")
        wanted = {key: weight for key, weight in wanted.items() if key not in lacking}
    if extra := tensors.keys() - wanted:
        raise RunError(f"{source} has an unexpected {min(extra)} ({len(extra)} in all): --target_modules must match it")
    for key, weight in wanted.items():
        if tensors[key].shape != weight.shape:
            raise RunError(
                f"{source}: {key} is {list(tensors[key].shape)}, but {list(weight.shape)} here: "
                "--lora_rank and --pretrain must match it"
            )
    # The same function under our alpha: B takes up the difference in scale.
    rescale = _scale({"r": rank, "lora_alpha": scale * rank} | config) / scale
    with torch.no_grad():
        for key, weight in wanted.items():
            weight.copy_(tensors[key].float() * (rescale if ".lora_B." in key else 1))
    scaled = f", with B scaled by {rescale:g} for our alpha" if rescale != 1 else ""
    notice(f"Loaded {len(wanted)} tensors of rank {rank} from {source}{scaled}")


def is_adapter(source: str) -> bool:
    """Whether a folder or Hub name holds a PEFT adapter, or a file is the weights in such a folder."""
    if (path := Path(source).expanduser()).exists():
        return ((path.parent if path.stem == "adapter_model" else path) / "adapter_config.json").exists()
    with suppress(Exception):  # no such name, or no network: loading it as a model will say which
        return file_exists(source, "adapter_config.json")
    return False


def read(source: str, model: Any, blocks: Any) -> tuple[Adapter, float]:
    """A PEFT folder or Hub name as an adapter of any rank on the blocks of `model`, and its scale."""
    tensors, config = _read_adapter(source)
    inside = set(blocks.parameters())
    shapes = {base_name(name): weight.shape for name, weight in model.named_parameters() if weight in inside}
    names = {_without_infix(name): name.removesuffix(".weight") for name in shapes}
    adapter = {}
    for key, half in tensors.items():
        theirs, _, rest = key.partition(".lora_")
        if (layer := names.get(_without_infix(weight_name(theirs)))) is None:
            raise RunError(f"{source} adapts {theirs}, which is no layer in the blocks of --pretrain")
        adapter[f"{layer}.lora_{rest}"] = half
    for layer in adapters.layers(adapter):
        (a, b), shape = pair(adapter, layer), shapes[weight_name(layer)]
        if sorted((len(b), a.shape[1])) != sorted(shape[-2:]):
            raise RunError(f"{source} is for another model than --pretrain: its {layer} has another shape")
    return adapter, _scale(config)


def _scale(config: dict[str, Any]) -> float:
    return config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])


def _without_infix(key: str) -> str:
    return key.replace("model.language_model.", "model.")  # transformers 4 named Qwen-VL's layers without it


def located(source: str) -> Path:
    """A Hub name is downloaded."""
    if (path := Path(source).expanduser()).exists():
        return path
    return Path(snapshot_download(source, allow_patterns=["adapter_*", stored.STATE, "*.jinja"]))


def _read_adapter(source: str) -> tuple[Adapter, dict[str, Any]]:
    try:
        path = located(source)
        if path.is_dir():
            safe, pickled = path / _WEIGHTS, path / "adapter_model.bin"
            path = pickled if pickled.exists() and not safe.exists() else safe
        if not path.stat().st_size:
            raise ValueError(f"{path.name} is empty")
        is_safe = path.suffix == ".safetensors"
        tensors: Any = load_file(path) if is_safe else torch.load(path, "cpu", weights_only=True)
        beside = path.with_name("adapter_config.json")
        config = json.loads(beside.read_text()) if path.stem == "adapter_model" and beside.exists() else {}
        adapter = from_peft(tensors.get("state_dict", tensors))
    except Exception as error:
        raise RunError(f"cannot read an adapter from {source}: {first_line(error)}") from error
    merge = "Merge it into its base with PEFT's merge_and_unload(), save that model, and use its folder instead"
    if config.get("use_dora") or any("lora_magnitude_vector" in key for key in adapter):
        raise RunError(f"{source} is a DoRA adapter, and only LoRA is supported. {merge}")
    if config.get("alpha_pattern") or config.get("rank_pattern"):
        raise RunError(f"{source} has a rank or a scale for each layer, and one for all is supported. {merge}")
    if re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights"))):
        raise RunError(f"{source} needs a rewritten base. {merge}")
    return adapter, config
