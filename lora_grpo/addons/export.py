"""--mode export: a checkpoint merged into its base model, as a folder that any server loads.

PEFT does the merge, in fp32. The rest of this file keeps what `save_pretrained` would lose: the run's chat template
and system prompt, the base's licence and tokenizer files, and tensors that transformers has no place for.
"""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft
import torch
import transformers
from huggingface_hub import ModelCard, snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

from lora_grpo import adapters
from lora_grpo.cli import stored
from lora_grpo.errors import RunError, notice
from lora_grpo.logs import card, tokenizer_export
from lora_grpo.model import loading
from lora_grpo.model.loading import Base
from lora_grpo.runtime import files

if TYPE_CHECKING:
    from ckpt import Checkpoint
    from options import Options

_OWN_FILES = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|\w*config\.json|tokenizer\.json|chat_template\.jinja"
# Files of the base that transformers does not write again: its terms, and what other programs read its tokenizer from.
_BESIDE = """[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]* NOTICE* *_POLICY* generation_config.json tokenizer.model* spiece.model
    *.tiktoken vocab.json vocab.txt merges.txt""".split()  # noqa: SIM905
_PROCESSOR = ["*processor_config.json"]  # of a vision model that was trained on text alone


def export(base: Base, checkpoint: Checkpoint, opts: Options) -> None:
    """Write `merged/` into the run's folder."""
    folder = Path(opts.save_path) / "merged"
    with tempfile.TemporaryDirectory() as copy:  # a live run may replace its checkpoint while the base loads
        shutil.copytree(checkpoint.path, copy, ignore=_all_but_the_adapter, dirs_exist_ok=True)
        if stored.state_of(Path(copy)) != checkpoint.state:
            raise RunError(f"the run has just replaced {checkpoint.path}: export again")
        _export(base, checkpoint, Path(copy), opts, folder)
    notice(f"Merged {checkpoint.path} into {folder}")


def _all_but_the_adapter(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not re.fullmatch(rf"adapter_.*|{stored.STATE}|.*\.jinja", name)]


def _export(base: Base, checkpoint: Checkpoint, copy: Path, opts: Options, folder: Path) -> None:
    """Write a plain transformers model, with the tokenizer or processor, and all else that the base came with."""
    options, needs = checkpoint.state.get("options", {}), stored.needs(copy)
    trained = replace(opts, **{name: value for name, value in needs.items() if name.startswith("chat_template")})
    state = {"card": card.facts(base, opts, in_run=False)} | checkpoint.state  # an older one has no facts
    tokenizer = tokenizer_export.tokenizer_files(base, trained, state["card"]["system"])
    # The four bits are those that the run had only if they are made from the same dtype.
    dtype = loading.DTYPES.get(options.get("dtype") if base.four_bits else "fp32", torch.float32)
    model = replace(base, dtype=dtype).weights()
    checkpoint.check_base(base.name, loading.fingerprint(model))
    base.dequantise(model.float())
    merged = _merged(model, replace(checkpoint, path=copy), base.dtype)

    source = _folder_of(base)
    if (source / "generation_config.json").exists():  # it is copied: transformers refuses to save many published ones
        merged.generation_config = transformers.GenerationConfig()
    with files.turn_at(folder), files.whole_folder(folder, _OWN_FILES) as partial:
        merged.save_pretrained(partial)
        _add_weights(partial, _skipped_weights(merged, source, base, partial))
        for pattern in _BESIDE + ([] if base.images else _PROCESSOR):
            for file in filter(Path.is_file, source.glob(pattern)):
                shutil.copyfile(file, partial / file.name)
        files.write_all(partial, tokenizer)
        card.write(partial, state, merged=True, licence=_licence(source))


def _merged(model: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    # By their full names: some stored runs have short ones, which PEFT also applies to a model's experts.
    config = peft.LoraConfig.from_pretrained(checkpoint.path)
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    if has_experts and not config.target_parameters:
        config.target_modules = set(checkpoint.layers())
    adapted = peft.PeftModel.from_pretrained(model, checkpoint.path, config=config, torch_device="cpu")
    merged = adapted.merge_and_unload()
    if dtype != torch.float32:
        for name in map(adapters.weight_name, checkpoint.layers()):
            weight = merged.get_parameter(name)
            weight.data = adapters.rounded(weight.data, name, dtype)
    return merged.to(dtype)


def _folder_of(base: Base) -> Path:
    """Of a Hub model, loading has fetched only the files that transformers reads."""
    if not Path(base.name).is_dir():
        with suppress(OSError):  # offline, the cache is all there is
            snapshot_download(base.name, allow_patterns=[*_BESIDE, *_PROCESSOR, "README.md"])
    return Path(transformers.utils.cached_file(base.name, "config.json")).parent


def _licence(source: Path) -> str | None:
    with suppress(OSError, ValueError):
        return ModelCard((source / "README.md").read_text("utf-8"), ignore_metadata_errors=True).data.get("license")
    return None


def _skipped_weights(model: Any, source: Path, base: Base, written: Path) -> dict[str, torch.Tensor]:
    """Those that transformers has no place for, such as Qwen3.5's `mtp.*`. The config still declares them."""
    found, there = {}, loading.weight_files(written)
    for name, file in loading.weight_files(source).items():
        if name not in there and loading.was_skipped(model, name):
            with safe_open(source / file, "pt") as tensors:
                found[name] = tensors.get_tensor(name)
    if found and any(weight.itemsize < 2 for weight in found.values()):
        notice(f"{min(found)} and {len(found) - 1} more tensors are left out: they are quantised, and never loaded.")
        return {}
    return {name: weight.to(base.dtype) if weight.is_floating_point() else weight for name, weight in found.items()}


def _add_weights(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    """As one more shard."""
    if not weights:
        return
    shard_of = loading.weight_files(folder)
    old = sorted(set(shard_of.values()))
    names = [f"model-{number:05}-of-{len(old) + 1:05}.safetensors" for number in range(1, len(old) + 2)]
    renamed = {file: (folder / file).rename(folder / name).name for file, name in zip(old, names, strict=False)}
    save_file(weights, folder / names[-1], {"format": "pt"})
    weight_map = {name: renamed[file] for name, file in shard_of.items()} | dict.fromkeys(weights, names[-1])
    size = sum((folder / name).stat().st_size for name in names)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / loading.INDEX).write_text(json.dumps(index, indent=2))
