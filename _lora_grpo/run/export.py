"""A checkpoint merged into its base model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import peft
import torch

import lora
import models
from _lora_grpo.run import files

if TYPE_CHECKING:
    from ckpt import Checkpoint
    from models import Base


def merge(base: Base, checkpoint: Checkpoint, folder: Path) -> None:
    """Write a plain transformers model, with the tokenizer or processor."""
    model = replace(base, dtype=torch.float32).weights()
    if "base" in checkpoint.state:  # a Checkpoint made by hand, around a plain PEFT folder, has no state
        checkpoint.check_base(base.name, models.fingerprint(model))
    # By their full names: the first release saved short ones, which PEFT also applies to a model's experts.
    config = peft.LoraConfig.from_pretrained(checkpoint.path)
    if lora.experts(model) and not config.target_parameters:
        config.target_modules = set(checkpoint.layers())
    adapted = peft.PeftModel.from_pretrained(model, checkpoint.path, config=config, torch_device="cpu")
    merged = adapted.merge_and_unload()
    with files.whole_folder(folder, ".partial_merged") as partial:
        merged.to(base.dtype).save_pretrained(partial)
        (base.images.processor if base.images else base.tokenizer).save_pretrained(partial)
