"""The base model as transformers gives it: its config, tokenizer, processor and weights."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate import init_empty_weights

from lora_grpo import ranks
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.layers import adapter_files
from lora_grpo.layers.vision import FAMILIES, Images

if TYPE_CHECKING:
    from options import Options


@dataclass
class Base:
    """All of a model but its weights, which is enough to check the data and the options."""

    name: str
    config: Any
    tokenizer: Any
    images: Images | None
    dtype: torch.dtype
    stop_ids: tuple[int, ...]
    why_plain: str = ""  # what the proof, once the weights are loaded, has against sharing prompts

    @property
    def image_token(self) -> int | None:
        return self.config.image_token_id if self.images else None

    def weights(self) -> Any:
        """The model on the CPU. Only a download shows a progress bar."""
        hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        try:
            return self._auto_class().from_pretrained(self.name, dtype=self.dtype, **self._attention()).eval()
        except OSError as error:
            raise RunError(f"cannot load the weights of {self.name}: {first_line(error)}") from error
        finally:
            transformers.logging.set_tqdm_hook(hook)

    def skeleton(self) -> Any:
        """The model with real buffers, but parameters that take no memory."""
        config = type(self.config).from_dict(self.config.to_dict())
        with init_empty_weights(include_buffers=False):
            model = self._auto_class().from_config(config, dtype=self.dtype, **self._attention())
        model.tie_weights()
        return model.eval()

    def _auto_class(self) -> Any:
        has_tower = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM

    def _attention(self) -> dict[str, str]:
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return {"attn_implementation": "eager"} if capped else {}  # fused attention would drop the cap in silence


def describe(opts: Options, flag: str = "--pretrain") -> Base:
    """The model that `opts.pretrain` names. `flag` is what the user called it."""
    name = _located(opts.pretrain, flag)
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        _check_trainable(config, f"{flag} {name}")
        sees = config.model_type in FAMILIES and config.vision_config is not None
        images = Images(transformers.AutoProcessor.from_pretrained(name), opts.max_pixels) if sees else None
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
    bf16 = opts.dtype == "bf16" or (opts.dtype == "auto" and _has_fast_bf16())
    return Base(name, config, tokenizer, images, torch.bfloat16 if bf16 else torch.float32, tuple(sorted(stop_ids)))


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


def _check_trainable(config: Any, what: str) -> None:
    for part in (config, config.get_text_config()):
        if quantised := getattr(part, "quantization_config", None):
            raise RunError(
                f"{what} is quantised ({quantised.get('quant_method', 'by an unknown method')}), and the recipe "
                "trains on bf16 or fp32 weights: use the unquantised model, or save a dequantised copy"
            )
    if config.is_encoder_decoder:
        raise RunError(f"{what} is an encoder-decoder model, and the recipe trains decoder-only ones")


def fingerprint(model: Any) -> str:
    """Tells base models apart, whatever their names and dtypes, by the first numbers of every matrix."""
    firsts = (weight.detach().flatten()[:16].bfloat16().tolist() for weight in model.parameters() if weight.dim() == 2)
    return hashlib.sha256(repr(sorted(firsts)).encode()).hexdigest()[:16]


def _has_fast_bf16() -> bool:
    """Emulated bf16 is ten times slower than fp32, or worse. Of CPUs, only those with AMX gain throughout."""
    if ranks.device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    with suppress(OSError):
        return "amx_bf16" in Path("/proc/cpuinfo").read_text()
    return False
