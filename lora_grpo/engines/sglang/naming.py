"""The names under which SGLang knows a model's weights, and the adapters that it can serve."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor

from lora_grpo import adapters

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
PROJECTIONS = {*_ATTENTION, "gate_proj", "up_proj", "down_proj", "qkv_proj", "gate_up_proj"}


def published(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` would write them, which is what SGLang reads. `model` needs no weights of its own.

    transformers renames a vision model's parts as it loads them, and fuses experts that were published one by one.
    """
    from transformers.core_model_loading import revert_weight_conversion

    renamed = revert_weight_conversion(model, weights)
    return with_gemma3_tower(renamed) if model.config.model_type == "gemma3" else renamed


def with_gemma3_tower(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """It was published one level deeper than transformers now saves it."""
    tower = re.compile(r"^vision_tower\.(vision_model\.)?")
    return {tower.sub("vision_tower.vision_model.", name): weight for name, weight in weights.items()}


def why_not_adapter(layers: Collection[str]) -> str:
    """Why SGLang would reject an adapter on these layers, or load and then ignore it; empty if it would not."""
    blocks = defaultdict(set)
    for layer in layers:
        blocks[layer.rpartition(".")[0]].add(adapters.kind(layer))
    problem = next(filter(None, map(_problem, blocks.values())), "")
    if not problem:
        return ""
    others = f"--target_modules {' '.join(_ATTENTION)}" if "experts" in problem else "other --target_modules"
    return f"SGLang cannot serve {problem}: use --sync_method merged, or {others}"


def _problem(kinds: set[str]) -> str:
    """With the adapted layers of one attention or MLP."""
    if unknown := kinds - PROJECTIONS:
        return f"an adapter on {min(unknown)}"
    if kinds & {"q_proj", "k_proj", "v_proj"} and not kinds >= {"q_proj", "v_proj"}:
        return "an adapter on attention's inputs without both q_proj and v_proj"
    if "up_proj" in kinds and "gate_proj" not in kinds:
        return "an adapter on up_proj without gate_proj"
    return ""
