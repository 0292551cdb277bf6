"""The base model as transformers gives it: its config, tokenizer and weights.

A `Base` is read once, without weights, and builds the model as often as it is needed: with weights on rank 0, and as
a skeleton for the other ranks and the engine, which are sent theirs. Both get the same layers from its hooks.
"""

import hashlib
import importlib.util
import json
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import modeling_utils

from lora_grpo import ranks
from lora_grpo.errors import RunError, first_line
from lora_grpo.model import adapter_files
from lora_grpo.model.hooks import ExpertsHook, Images, LayerHook, WeightFormat
from lora_grpo.model.patches import swapped

INDEX = "model.safetensors.index.json"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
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
    fallback_reason: str = ""  # why prefixes cannot be shared. It is known only once the weights are loaded
    four_bits: WeightFormat | None = None  # if the weights are held in NF4
    unpacking: WeightFormat | None = None  # if they are stored quantised, but held in `dtype`
    layer_hooks: tuple[LayerHook, ...] = ()
    experts_hook: ExpertsHook | None = None

    @property
    def _format(self) -> WeightFormat | None:
        return self.four_bits or self.unpacking

    @property
    def image_token(self) -> int | None:
        return self.config.image_token_id if self.images else None

    def weights(self) -> Any:
        """The model on the CPU. Only a download shows a progress bar."""
        hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        with ExitStack() as stack:
            stack.callback(transformers.logging.set_tqdm_hook, hook)
            if ranks.device().type == "cpu":
                stack.enter_context(swapped(modeling_utils, "safe_open", _open_unmapped))
            try:
                given = self._attention() | self.quantisation()
                model, report = self.auto_class().from_pretrained(
                    self.name, dtype=self.dtype, output_loading_info=True, **given
                )
            except OSError as error:
                raise RunError(f"cannot load the weights of {self.name}: {first_line(error)}") from error
        model.unexpected_keys = report["unexpected_keys"]
        if self._format:
            self._format.after_loading(model)
        for change in self.layer_hooks:
            change(model)
        return model.cpu().eval()

    def skeleton(self) -> Any:
        """The model with real buffers, but parameters that take no memory."""
        config = type(self.config).from_dict(self.config.to_dict())
        with init_empty_weights(include_buffers=False):
            model = self.auto_class().from_config(config, dtype=self.dtype, **self._attention())
        model.tie_weights()
        if self._format:
            self._format.in_skeleton(model)
        for change in self.layer_hooks:
            change(model)
        return model.eval()

    def dequantise(self, model: Any) -> None:
        """Give a model from `weights` plain linear layers in fp32, if it has any that are quantised."""
        if self._format:
            self._format.dequantise(model)

    def auto_class(self) -> Any:
        """With the vision tower if the family has one, even on text alone: the layers keep their usual names."""
        has_tower = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM

    def quantisation(self) -> dict[str, Any]:
        """The arguments of `from_pretrained` for quantised weights; empty for plain ones."""
        return self._format.load_arguments(self.config) if self._format else {}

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


def read_config(given: str, flag: str) -> tuple[str, Any]:
    """The lasting name of a folder or a Hub model, and its config. `flag` is what the user called it."""
    name = _located(given, flag)
    with reading(name, flag):
        config = transformers.AutoConfig.from_pretrained(name)
        _import_bitsandbytes_quietly()
    if config.is_encoder_decoder:
        raise RunError(f"{flag} {name} is an encoder-decoder model, and the recipe trains decoder-only ones")
    return name, config


def read_base(name: str, flag: str, config: Any, images: Images | None, dtype: str) -> Base:
    """What `read_config` found, with its tokenizer and its stop tokens. `dtype` is one of `DTYPES`, or `auto`."""
    if images:
        tokenizer = images.processor.tokenizer
    else:  # with SGLang's packages installed, a Mistral model would get a tokenizer that has no chat template
        with reading(name, flag):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False)
    ends = config.get_text_config().eos_token_id
    with suppress(OSError):
        ends = transformers.GenerationConfig.from_pretrained(name).eos_token_id
    stop_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    chosen = DTYPES[_fastest_dtype(config) if dtype == "auto" else dtype]
    return Base(name, config, tokenizer, images, chosen, tuple(sorted(stop_ids)))


@contextmanager
def reading(name: str, flag: str) -> Iterator[None]:
    """Around transformers' reading of a model's small files: whatever it raises becomes one message."""
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        if adapter_files.is_adapter(name):
            raise _adapter_not_model(f"{flag} {name}") from error
        raise RunError(f"{flag} {name} is not a model folder or Hub model that loads: {first_line(error)}") from error


def _import_bitsandbytes_quietly() -> None:
    """PEFT imports it wherever it is installed, and it would then ask for a CPU kernel that nothing here uses."""
    if importlib.util.find_spec("bitsandbytes"):
        with swapped(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True):
            importlib.import_module("bitsandbytes")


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


def fingerprint(model: Any) -> dict[str, str]:
    """Tells base models apart, whatever their names, by the first numbers of every matrix.

    The loaded numbers are the same in any file format, and the stored ones in any dtype and in 4 bits.
    """
    loaded = [weight.detach().flatten()[:16] for weight in model.parameters() if weight.dim() == 2]
    stored = []
    folder = Path(transformers.utils.cached_file(model.name_or_path, "config.json")).parent
    for file in folder.glob("model*.safetensors"):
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
