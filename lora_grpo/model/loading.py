"""The base model as transformers gives it: its config, tokenizer, processor and weights."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open

from lora_grpo import ranks
from lora_grpo.addons import four_bits
from lora_grpo.addons.vision.images import FAMILIES, Vision
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.model import adapter_files
from lora_grpo.model.hooks import Images

if TYPE_CHECKING:
    from options import Options

INDEX = "model.safetensors.index.json"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DEQUANTISED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}  # transformers does it as it loads them
# Families whose activations outgrow fp16, by how their `model_type` begins.
_OVERFLOW_FP16 = ("gemma", "glm", "gpt_oss", "qwen3_5", "qwen3_moe", "qwen3_next", "qwen3_vl_moe")


@dataclass
class Base:
    """All of a model but its weights, which is enough to check the data and the options."""

    name: str
    config: Any
    tokenizer: Any
    images: Images | None
    dtype: torch.dtype
    stop_ids: tuple[int, ...]
    fallback_reason: str = ""  # what the proof, once the weights are loaded, has against sharing prompts
    four_bits: Any = None  # transformers' settings, if the base is held in NF4

    @property
    def image_token(self) -> int | None:
        return self.config.image_token_id if self.images else None

    def weights(self) -> Any:
        """The model on the CPU. Only a download shows a progress bar."""
        hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        with ExitStack() as stack:
            stack.callback(transformers.logging.set_tqdm_hook, hook)
            if ranks.device().type == "cpu":
                stack.enter_context(patch("transformers.modeling_utils.safe_open", _open_unmapped))
            try:
                given = self._attention() | self.quantisation()
                model, report = self.auto_class().from_pretrained(
                    self.name, dtype=self.dtype, output_loading_info=True, **given
                )
            except OSError as error:
                raise RunError(f"cannot load the weights of {self.name}: {first_line(error)}") from error
        model.unexpected_keys = report["unexpected_keys"]
        if self.four_bits:
            four_bits.adopt(model)
        if stored_quantisation(self.config):
            model._weight_conversions = None  # or saving it would try to undo the unpacking
        return model.cpu().eval()

    def skeleton(self) -> Any:
        """The model with real buffers, but parameters that take no memory."""
        config = type(self.config).from_dict(self.config.to_dict())
        with init_empty_weights(include_buffers=False):
            model = self.auto_class().from_config(config, dtype=self.dtype, **self._attention())
        model.tie_weights()
        if self.four_bits:
            four_bits.in_skeleton(model, self.four_bits)
        return model.eval()

    def dequantise(self, model: Any) -> None:
        """Give a model from `weights` plain linear layers in fp32, if it has any in 4 bits."""
        four_bits.dequantise(model)

    def auto_class(self) -> Any:
        has_tower = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM

    def quantisation(self) -> dict[str, Any]:
        method = stored_quantisation(self.config).get("quant_method")
        if method in _DEQUANTISED:
            return {"quantization_config": getattr(transformers, _DEQUANTISED[method])(dequantize=True)}
        if self.four_bits and not method:  # a GPU quantises in a fraction of a CPU's time
            return {"quantization_config": self.four_bits, "device_map": {"": ranks.device()}}
        return {"device_map": {"": "cpu"}, "config": self.config} if method else {}

    def _attention(self) -> dict[str, Any]:
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return {"attn_implementation": "eager"} if capped else {}  # fused attention would drop the cap in silence


def was_skipped(model: Any, name: str) -> bool:
    """Whether `Base.weights` found no place for a tensor in the model's files."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return name in model.unexpected_keys or any(re.search(pattern, name) for pattern in patterns)


def _open_unmapped(file: str, **how: Any) -> Any:
    """A mapped file stays resident, as a second copy, until the last of its tensors has been converted."""
    return safe_open(file, **how | {"backend": "pread"})


def describe(opts: Options, flag: str = "--pretrain") -> Base:
    """The model that `opts.pretrain` names. `flag` is what the user called it."""
    name = _located(opts.pretrain, flag)
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        _check_trainable(config, f"{flag} {name}", opts.load_in_4bit)
        sees = config.model_type in FAMILIES and config.vision_config is not None
        images = Vision(transformers.AutoProcessor.from_pretrained(name), opts.max_pixels) if sees else None
        if images:
            tokenizer = images.processor.tokenizer
        else:  # with SGLang's packages installed, a Mistral model would get a tokenizer that has no chat template
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False)
    except (ImportError, OSError, ValueError) as error:
        if adapter_files.is_adapter(name):
            raise _adapter_not_model(f"{flag} {name}") from error
        raise RunError(f"{flag} {name} is not a model folder or Hub model that loads: {first_line(error)}") from error
    if getattr(config, "vision_config", None) and not images:
        notice(f"{name} is trained on text alone: images are supported for {', '.join(FAMILIES)}.")
    ends = config.get_text_config().eos_token_id
    with suppress(OSError):
        ends = transformers.GenerationConfig.from_pretrained(name).eos_token_id
    stop_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    dtype = DTYPES[_fastest_dtype(config) if opts.dtype == "auto" else opts.dtype]
    base = Base(name, config, tokenizer, images, dtype, tuple(sorted(stop_ids)))
    if _is_nf4(stored := stored_quantisation(config)):
        if tensors := weight_files(name):
            stored["llm_int8_skip_modules"] = four_bits.unquantised(base.skeleton(), tensors)
        base.four_bits = transformers.BitsAndBytesConfig.from_dict(stored)
    elif opts.load_in_4bit:
        base.four_bits = four_bits.settings(base.skeleton())
    return base


def weight_files(model: str | Path) -> dict[str, str]:
    """The safetensors file of each tensor of a folder or a Hub model."""
    with suppress(OSError), safe_open(transformers.utils.cached_file(model, "model.safetensors"), "pt") as tensors:
        return dict.fromkeys(tensors.keys(), "model.safetensors")
    with suppress(OSError):
        return json.loads(Path(transformers.utils.cached_file(model, INDEX)).read_bytes())["weight_map"]
    return {}


def _located(name: str, flag: str) -> str:
    """A Hub name as it is, and a folder by its whole path, so that a saved adapter finds its base from anywhere."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise RunError(f"{flag} {name}: there is no such folder")
        return name
    if (folder / "adapter_config.json").exists():
        if not (folder / "config.json").exists():
            raise _adapter_not_model(f"{flag} {name}")
        raise RunError(
            f"{flag} {name} holds an adapter beside the model, and transformers would load both. Move the adapter_* "
            "files to a folder of their own; --pretrained_lora_path then starts from them."
        )
    return str(folder.absolute())


def _adapter_not_model(what: str) -> RunError:
    return RunError(
        f"{what} is an adapter, not a model: give its base model as --pretrain, and this as --pretrained_lora_path"
    )


def stored_quantisation(config: Any) -> dict[str, Any]:
    """How a checkpoint's weights are quantised; empty if they are not."""
    own, of_text = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return own or of_text or {}


def _is_nf4(stored: dict[str, Any]) -> bool:
    return bool(stored.get("load_in_4bit")) and stored.get("bnb_4bit_quant_type") == "nf4"


def _check_trainable(config: Any, what: str, load_in_4bit: bool) -> None:
    stored = stored_quantisation(config)
    method = stored.get("quant_method", "by an unknown method")
    if stored and not _is_nf4(stored) and method not in _DEQUANTISED:
        raise RunError(
            f"{what} is quantised ({method}), and only NF4, FP8 and MXFP4 checkpoints can be read: use the "
            "unquantised model, with --load_in_4bit if it is too large"
        )
    if load_in_4bit and method in _DEQUANTISED:
        raise RunError(f"{what} is stored in {method}: drop --load_in_4bit, or use the unquantised model")
    if not four_bits.is_installed() and (load_in_4bit or _is_nf4(stored)):
        raise RunError(f"{what} in 4 bits needs one more package: pip install bitsandbytes")
    if config.is_encoder_decoder:
        raise RunError(f"{what} is an encoder-decoder model, and the recipe trains decoder-only ones")


def fingerprint(model: Any) -> dict[str, str]:
    """Tells base models apart, whatever their names, by the first numbers of every matrix.

    The loaded numbers are the same in any file format, and the stored ones in any dtype and in 4 bits.
    """
    loaded = [weight.detach().flatten()[:16] for weight in model.parameters() if weight.dim() == 2]
    stored = []
    for file in Path(transformers.utils.cached_file(model.name_or_path, "config.json")).parent.glob(
        "model*.safetensors"
    ):
        with safe_open(file, "pt") as tensors:
            slices = map(tensors.get_slice, tensors.keys())
            stored += [part[:1, :16].flatten().clone() for part in slices if len(part.get_shape()) == 2]
    return {"fingerprint": _digest(loaded)} | ({"stored": _digest(stored)} if stored else {})


def _digest(firsts: list[torch.Tensor]) -> str:
    return hashlib.sha256(repr(sorted(some.bfloat16().tolist() for some in firsts)).encode()).hexdigest()[:16]


def overflows_fp16(config: Any) -> bool:
    return config.model_type.startswith(_OVERFLOW_FP16)


def _fastest_dtype(config: Any) -> str:
    """Emulated bf16 is ten times slower than fp32, or worse. Of CPUs, only those with AMX gain throughout."""
    if ranks.device().type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp32" if overflows_fp16(config) else "fp16"
    with suppress(OSError):
        if "amx_bf16" in Path("/proc/cpuinfo").read_text():
            return "bf16"
    return "fp32"
