"""What this machine can do: which engine samples, and which tuning flags have an effect."""

import torch

import lora
import ranks
import sglang_engine
from _lora_grpo.sglang import server
from errors import RunError, notice
from models import Base
from options import Options


def uses_sglang(opts: Options, base: Base, settings: lora.Settings, layers: list[str]) -> bool:
    if opts.engine_url:
        if settings.rewrites_base:
            raise RunError(
                f"--init_lora_weights {settings.init} rewrites the base weights, and servers at --engine_url take "
                "only an adapter: choose another initialisation, or drop --engine_url"
            )
    elif opts.engine_type == "builtin" or (opts.engine_type == "auto" and ranks.device().type != "cuda"):
        return False
    elif reason := server.why_unavailable(base.config):
        if opts.engine_type == "sglang":
            raise RunError(f"{reason}: use --engine_type builtin")
        notice(f"{reason}, so the built-in engine samples instead.")
        return False
    elif ranks.local_size() % opts.engine_tp_size:
        raise RunError(f"--engine_tp_size {opts.engine_tp_size} must divide this machine's {ranks.local_size()} ranks")
    if opts.sync_method == "adapter":
        sglang_engine.check_adapter(layers)
    return True


def tune_for_device(opts: Options) -> None:
    on_gpu, own_sglang = ranks.device().type == "cuda", opts.engine_type == "sglang" and not opts.engine_url
    has_flash = on_gpu and opts.dtype == "bf16" and torch.cuda.get_device_capability() >= (8, 0)
    if opts.flash_attn and has_flash:
        torch.backends.cuda.enable_cudnn_sdp(False)  # torch's next choice is FlashAttention
    idle = {
        "--flash_attn": opts.flash_attn and not has_flash,
        "--adam_offload": opts.adam_offload and not on_gpu,
        "--enable_engine_sleep": opts.enable_engine_sleep and not on_gpu,
        "--engine_mem_util": opts.engine_mem_util and not (on_gpu and own_sglang),
        "--engine_tp_size": opts.engine_tp_size > 1 and not own_sglang,
    }
    if flags := [flag for flag, unused in idle.items() if unused]:
        notice(f"No gain from {', '.join(flags)} with this device, dtype and engine.")
