"""--mode export: a checkpoint merged into its base model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import peft
import torch

from lora_grpo import adapters, ranks
from lora_grpo.errors import notice
from lora_grpo.layers import models, nf4
from lora_grpo.layers.models import Base
from lora_grpo.run import card, files, resume, serving
from lora_grpo.run.saved import Checkpoint
from lora_grpo.run.session import with_paths

if TYPE_CHECKING:
    from options import Options

_OWN_FILES = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|\w*config\.json|tokenizer\.json|chat_template\.jinja"


def export(opts: Options) -> None:
    """Merge the newest checkpoint, or the one that --checkpoint names."""
    ranks.start()
    opts = with_paths(opts)
    if ranks.rank() == 0:
        checkpoint, folder = resume.chosen(opts), Path(opts.save_path) / "merged"
        _merge(models.describe(opts), checkpoint, opts, folder)
        notice(f"Merged {checkpoint.path} into {folder}")


def _merge(base: Base, checkpoint: Checkpoint, opts: Options, folder: Path) -> None:
    """Write a plain transformers model, with the tokenizer or processor."""
    tokenizer = checkpoint.tokenizer_files() or serving.tokenizer_files(base, opts)
    # The four bits are those that the run had only if they are made from the same dtype.
    trained_in = checkpoint.state.get("options", {}).get("dtype") if base.four_bits else "fp32"
    model = replace(base, dtype=models.DTYPES.get(trained_in, torch.float32)).weights()
    checkpoint.check_base(base.name, models.fingerprint(model))
    nf4.dequantise(model.float())
    # By their full names: some stored runs have short ones, which PEFT also applies to a model's experts.
    config = peft.LoraConfig.from_pretrained(checkpoint.path)
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    if has_experts and not config.target_parameters:
        config.target_modules = set(checkpoint.layers())
    adapted = peft.PeftModel.from_pretrained(model, checkpoint.path, config=config, torch_device="cpu")
    merged = adapted.merge_and_unload()
    if base.dtype != torch.float32:
        for name in map(adapters.weight_name, checkpoint.layers()):
            weight = merged.get_parameter(name)
            weight.data = adapters.rounded(weight.data, name, base.dtype)
    with files.whole_folder(folder, _OWN_FILES) as partial:
        merged.to(base.dtype).save_pretrained(partial)
        files.write_all(partial, tokenizer)
        state = {"card": card.facts(base, opts, in_run=False)} | checkpoint.state  # an older one has no facts
        card.write(partial, state, merged=True)
