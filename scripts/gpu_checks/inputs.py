"""The random models and the data that the checks train on."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from safetensors.torch import load, save

from gpu_checks import tiny
from lora_grpo.engines.sglang import naming

LONG_WINDED = "long_winded"  # Qwen3 with a real model's heads of 128, whose replies never stop
_WIDENING = 4  # from heads of 16 to heads of 64, the narrowest that SGLang's fastest kernels take
_WIDTHS = ("hidden_size", "intermediate_size", "head_dim", "hidden_size_per_layer_input")
_QUESTIONS = [("is <image> like <image>?", ["0.png", "1.png"]), ("no picture here", []), ("what is it?", ["2.png"])]


@functools.cache
def model(family: str, folder: Path, wide: bool = False, seed: int = 0) -> Path:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    path = folder / f"{family}_{seed}{'_wide' if wide else ''}"
    if family == LONG_WINDED:
        return _long_winded(path, seed)
    tiny.build(family, path, seed)
    if wide:
        _remake_for_sglang(family, path, seed)
    return path


def _long_winded(path: Path, seed: int) -> Path:
    """Its stop token lies just beyond its vocabulary."""
    stop = tiny.BOS + len(tiny.SPECIAL) - 1
    sizes = dict(vocab_size=stop, head_dim=128, num_attention_heads=2, num_key_value_heads=1)
    tiny.save(transformers.Qwen3Config(**tiny.TEXT | sizes), path, seed)
    transformers.AutoTokenizer.from_pretrained(path, eos_token=tiny.SPECIAL[-1]).save_pretrained(path)
    transformers.GenerationConfig(eos_token_id=stop).save_pretrained(path)
    return path


def _remake_for_sglang(family: str, path: Path, seed: int) -> None:
    """Wider, and as the family was published where transformers' defaults differ and SGLang relies on that."""
    config = transformers.AutoConfig.from_pretrained(path)
    if family == "gemma3":
        config.vision_config.vision_use_head = False
    if family.startswith("qwen3_5"):
        config.vision_config.deepstack_visual_indexes = []
        config.text_config.partial_rotary_factor = config.text_config.rope_parameters["partial_rotary_factor"]
    processor = transformers.AutoProcessor.from_pretrained(path) if family in tiny.VISION_FAMILIES else None
    tiny.save(type(config).from_dict(_widened(config.to_dict())), path, seed, processor)
    if family == "gemma3":
        file = path / "model.safetensors"
        file.write_bytes(save(naming.with_gemma3_tower(load(file.read_bytes())), {"format": "pt"}))


def _widened(config: dict[Any, Any]) -> dict[Any, Any]:
    wider = dict(config)
    for name, value in config.items():
        if isinstance(value, dict):
            wider[name] = _widened(value)
        elif value and str(name).endswith(_WIDTHS):
            wider[name] = value * _WIDENING
        elif name == "mrope_section":
            wider[name] = [part * _WIDENING for part in value]
        elif name == "initializer_range":
            wider[name] = value / _WIDENING**0.5  # so that activations keep their size
    return wider


@functools.cache
def data(folder: Path, sees: bool) -> Path:
    """Three rows; for a model that sees, with two images, none and one."""
    for number, shape in enumerate([(60, 150), (170, 90), (100, 64)]):
        pixels = np.random.default_rng(number).integers(0, 255, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    rows = [
        {"problem": text, "images": images} if sees else {"problem": text.replace("<image>", "this")}
        for text, images in _QUESTIONS
    ]
    file = folder / ("pictures.jsonl" if sees else "text.jsonl")
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
