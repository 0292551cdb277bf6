"""Adapters that others have saved: a PEFT folder, a Hub name or a bare weights file.

PEFT's own loader only warns of a tensor that finds no layer, and a run would then start from something else than was
asked for. Here `_read` gives the tensors under this model's names, and each use refuses what does not fit it: a warm
start must match the run's layers and rank, while a teacher may have any.
"""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, snapshot_download
from safetensors.torch import load_file

from lora_grpo import adapters
from lora_grpo.adapters import Adapter, base_name, from_peft, is_expert, pair
from lora_grpo.cli import stored
from lora_grpo.errors import RunError, first_line, notice

_WEIGHTS = "adapter_model.safetensors"
_NARROWING = ("exclude_modules", "layers_to_transform")


def flags_of(source: str) -> dict[str, Any]:
    """Its rank, alpha and targets as options, and for one of ours, what it needs. A bare file has no alpha."""
    tensors, config = _read(source)
    layers = adapters.layers(tensors)
    if not layers:
        raise RunError(f"{source} holds no LoRA layer")
    # A config may name its layers by a regular expression, or leave some out. Its short names are easier to read.
    named, targets = config.get("target_modules"), layers
    is_narrowed = any(config.get(key) is not None for key in _NARROWING)
    if isinstance(named, list) and not is_narrowed and not any(map(is_expert, layers)):
        by_layer = [[name for name in named if f".{layer}".endswith(f".{_without_infix(name)}")] for layer in layers]
        targets = [min(names, default=layer) for layer, names in zip(layers, by_layer, strict=True)]
    rank = config.get("r") or min(len(matrix) for name, matrix in tensors.items() if adapters.is_a(name))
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
    """Load one into a model's `own` parameters, so that the model computes what it did under that adapter."""
    tensors, config = _read(source, adapters.layers(own))
    wanted = own
    if lacking := wanted.keys() - tensors:
        # The file may be from a run in which `all-linear` left the experts out. They then start from zero.
        if not all(is_expert(_layer_of(key)) for key in lacking):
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
    inside = set(blocks.parameters())
    weights = ((base_name(name), weight) for name, weight in model.named_parameters() if weight in inside)
    shapes = {name.removesuffix(".weight"): weight.shape for name, weight in weights}
    adapter, config = _read(source, shapes)
    if unknown := [_layer_of(key) for key in adapter if _layer_of(key) not in shapes]:
        raise RunError(f"{source} adapts {unknown[0]}, which is no layer in the blocks of --pretrain")
    for layer in adapters.layers(adapter):
        a, b = pair(adapter, layer)
        if sorted((len(b), a.shape[1])) != sorted(shapes[layer][-2:]):
            raise RunError(f"{source} is for another model than --pretrain: its {layer} has another shape")
    return adapter, _scale(config)


def _layer_of(key: str) -> str:
    return key.partition(".lora_")[0]


def _scale(config: dict[str, Any]) -> float:
    return config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])


def _without_infix(key: str) -> str:
    return key.replace("model.language_model.", "model.")  # transformers 4 named Qwen-VL's layers without it


def located(source: str) -> Path:
    """A Hub name is downloaded."""
    if (path := Path(source).expanduser()).exists():
        return path
    return Path(snapshot_download(source, allow_patterns=["adapter_*", stored.STATE, "*.jinja"]))


def _read(source: str, layers: Iterable[str] = ()) -> tuple[Adapter, dict[str, Any]]:
    """Its tensors, and PEFT's config, which a bare file lacks. Those for a model's `layers` get that model's names."""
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
    names = {_without_infix(layer): layer for layer in layers}
    renamed = {}
    for key, matrix in adapter.items():
        layer, mark, rest = _without_infix(key).partition(".lora_")
        renamed[names.get(layer, layer) + mark + rest] = matrix
    return renamed, config
