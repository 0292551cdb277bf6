"""The base model as transformers gives it: its config, tokenizer, processor and weights."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

import logprobs
import ranks
from errors import RunError, first_line
from options import Options
from vision import FAMILIES, Images


@dataclass
class Base:
    """All of a model but its weights, which is enough to check the data and the options."""

    name: str
    config: Any
    tokenizer: Any
    images: Images | None
    dtype: torch.dtype
    stop_ids: tuple[int, ...]

    @property
    def shares_prompts(self) -> bool:
        return not logprobs.why_not_shared(self.config)

    def weights(self) -> Any:
        """The model on the CPU."""
        try:
            return self._auto_class().from_pretrained(self.name, dtype=self.dtype, **self._attention()).eval()
        except OSError as error:
            raise RunError(f"--pretrain {self.name}: cannot load the weights: {first_line(error)}") from error

    def skeleton(self) -> Any:
        """The model with real buffers, but parameters that take no memory."""
        config = type(self.config).from_dict(self.config.to_dict())
        with init_empty_weights(include_buffers=False):
            model = self._auto_class().from_config(config, dtype=self.dtype, **self._attention())
        model.tie_weights()
        return model.eval()

    def _auto_class(self) -> Any:
        return transformers.AutoModelForImageTextToText if self.images else transformers.AutoModelForCausalLM

    def _attention(self) -> dict[str, str]:
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return {"attn_implementation": "eager"} if capped else {}  # fused attention would drop the cap in silence


def describe(opts: Options) -> Base:
    transformers.logging.disable_progress_bar()
    name = opts.pretrain
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise RunError(f"--pretrain {name}: there is no such folder")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        sees = hasattr(config, "vision_config")
        if sees and (config.model_type not in FAMILIES or logprobs.why_not_shared(config)):
            raise RunError(
                f"--pretrain {name}: vision models must be one of {', '.join(FAMILIES)}, with full attention"
            )
        images = Images(transformers.AutoProcessor.from_pretrained(name), opts.max_pixels) if sees else None
        tokenizer = images.processor.tokenizer if images else transformers.AutoTokenizer.from_pretrained(name)
    except (ImportError, OSError, ValueError) as error:
        raise RunError(
            f"--pretrain {name} is not a model folder or Hub model that loads: {first_line(error)}"
        ) from error
    ends = config.get_text_config().eos_token_id
    with suppress(OSError):
        ends = transformers.GenerationConfig.from_pretrained(name).eos_token_id
    stop_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    bf16 = opts.dtype == "bf16" or (opts.dtype == "auto" and _has_fast_bf16())
    return Base(name, config, tokenizer, images, torch.bfloat16 if bf16 else torch.float32, tuple(sorted(stop_ids)))


def _has_fast_bf16() -> bool:
    """Emulated bf16 is ten times slower than fp32, or worse. Of CPUs, only those with AMX gain throughout."""
    if ranks.device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    with suppress(OSError):
        return "amx_bf16" in Path("/proc/cpuinfo").read_text()
    return False
