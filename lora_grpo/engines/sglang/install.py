"""Whether the installed SGLang can serve a model, told from its files: importing it would take long."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path
from typing import Any

import torch

from lora_grpo import ranks
from lora_grpo.errors import notice
from lora_grpo.model.loading import Base, stored_quantisation

VERSION = "1.0.1"
# `pip install --no-deps sglang` lacks these modules. The first are in sglang_cpu/requirements.txt.
_NEEDED = ("fastapi", "uvicorn", "zmq", "msgspec", "aiohttp")
_NEEDED_ON_GPU = ("sgl_kernel", "flashinfer", "torch_memory_saver")
_GPU_ONLY = ("gpt_oss", "gemma4", "qwen3_5_moe")  # it has no pure-PyTorch path for their attention or shared expert
_WITHOUT_WINDOWS = ("mistral", "mixtral", "phi3", "qwen2", "qwen3")  # its code for these ignores `sliding_window`
_IN_FOUR_BITS = ("llama", "qwen2", "qwen3")  # it quantises the same layers of these as transformers does


def why_unusable(model_type: str) -> str:
    """Why no server could start here for this family; empty if one could."""
    on_gpu = ranks.device().type == "cuda"
    spec = importlib.util.find_spec("sglang")
    if not (spec and spec.origin):
        return "SGLang is not installed (see docs/reference/engines.md)"
    needed = _NEEDED + _NEEDED_ON_GPU if on_gpu else _NEEDED
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        return f"SGLang is installed without {', '.join(missing)} (see docs/reference/engines.md)"
    if not on_gpu and model_type.startswith(_GPU_ONLY):
        return f"SGLang needs a GPU for {model_type}"
    return ""


def why_inexact(config: Any, longest: int, has_images: bool) -> str:
    """Why SGLang would compute something else than transformers, on sequences of up to `longest` tokens."""
    if has_images and config.model_type == "gemma3":
        return "SGLang's usual attention does not let the tokens of a Gemma 3 image see each other"
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
    if text.model_type.startswith(_WITHOUT_WINDOWS) and slides and window and window < longest:
        return (
            f"SGLang ignores this model's window of {window} tokens, and --prompt_max_len and --generate_max_len "
            f"add up to {longest}"
        )
    return ""


def why_not_quantised(base: Base, sleeps_or_shards: bool) -> str:
    """Why SGLang would not hold the same base as the trainer, where that is or was quantised."""
    if not base.four_bits:
        method = stored_quantisation(base.config).get("quant_method")
        return f"SGLang would compute in {method}, while the trainer dequantises the model" if method else ""
    if ranks.device().type != "cuda" or base.config.model_type not in _IN_FOUR_BITS:
        return f"SGLang takes 4 bits only on a GPU, and for {', '.join(_IN_FOUR_BITS)}"
    return "SGLang in 4 bits takes neither --enable_engine_sleep nor --engine_tp_size" if sleeps_or_shards else ""


def why_unavailable(config: Any, dtype: torch.dtype) -> str:
    """Why the installed SGLang cannot serve this model on this device; empty if it can."""
    if ranks.device().type == "cuda":
        if torch.cuda.get_device_capability() < (8, 0):
            return "SGLang's GPU kernels take neither fp32 nor, on a GPU this old, bf16"
        if dtype == torch.float32:
            return "SGLang's GPU kernels do not take --dtype fp32"
    if reason := why_unusable(config.model_type):
        return reason
    spec: Any = importlib.util.find_spec("sglang")
    architecture = (config.architectures or [config.model_type])[0]
    entry = re.compile(rf"^EntryClass = [^=]*\b{architecture}\b", re.MULTILINE)
    if not any(entry.search(file.read_text()) for file in Path(spec.origin).parent.glob("srt/models/**/*.py")):
        return f"SGLang has no implementation of {architecture}"
    check_version(importlib.metadata.version("sglang"))
    return ""


def check_version(found: str) -> None:
    if found != VERSION:
        notice(f"Warning: SGLang {found} was found, but only {VERSION} is supported: pip install sglang=={VERSION}")
