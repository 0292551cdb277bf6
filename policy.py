"""The policy: the base model with its adapter, sharded over the ranks.

`describe` reads all of a model but its weights, so that the data and the options can be checked in seconds. It is also
where the model's add-ons are wired: each is imported only for a model that needs it, and leaves a hook on the `Base`
(see `lora_grpo/model/hooks.py`). `load_policy` then reads the weights, injects LoRA and applies FSDP2.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fsdp
import lora
from lora_grpo import adapters, ranks
from lora_grpo.errors import notice
from lora_grpo.imports import addon
from lora_grpo.model import adapter_files, loading, patches, paths
from lora_grpo.model.linear import Overlay
from lora_grpo.model.loading import Base
from lora_grpo.model.sharded import CpuOffload, Policy
from lora_grpo.runtime import memory, memory_estimate
from options import Options


def describe(opts: Options, flag: str = "--pretrain") -> Base:
    """The model that `opts.pretrain` names, without its weights. `flag` is what the user called it."""
    name, config = loading.read_config(opts.pretrain, flag)
    what = f"{flag} {name}"

    images = None
    if getattr(config, "vision_config", None):
        with addon(f"{what} is a vision model, which"):
            from lora_grpo.addons.vision.images import load_vision
        with loading.reading(name, flag):
            images = load_vision(name, config, opts.max_pixels)
    base = loading.read_base(name, flag, config, images, opts.dtype)

    if opts.load_in_4bit or loading.stored_quantisation(config):
        with addon("--load_in_4bit" if opts.load_in_4bit else f"{what} is quantised, which"):
            from lora_grpo.addons import four_bits
        base = four_bits.quantised(base, what, opts.load_in_4bit)

    if "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ()):
        with addon(f"{what} has recurrent layers, which"):
            from lora_grpo.addons import recurrent
        base = replace(base, layer_hooks=(*base.layer_hooks, recurrent.replace_layers))

    if lora.experts(base.skeleton()):  # the layers tell, while each family's config has another word for them
        with addon(f"{what} is a mixture of experts, which"):
            from lora_grpo.addons import experts
        base = replace(base, experts_hook=experts.adapted_forward)
    return base


def lora_settings(opts: Options) -> lora.Settings:
    return lora.Settings(
        opts.lora_rank, opts.lora_alpha, opts.lora_dropout, opts.target_modules, opts.init_lora_weights
    )


def load_policy(
    base: Base, settings: lora.Settings, opts: Options, resumed: Any = None, calibration: Sequence[Tensor] = ()
) -> Policy:
    """The base with the adapter of step 0, sharded. Only rank 0 reads the weights.

    A run that has `resumed` from a checkpoint also begins at step 0, which is its reference policy; `ckpt.restore`
    then loads the trained adapter. `calibration` is for the initialisations that look at data.
    """
    torch.manual_seed(opts.seed)
    fingerprint, has_moved = {}, False
    if ranks.rank() == 0:
        model = base.weights()
        fingerprint = loading.fingerprint(model)
        if not resumed and (settings.rewrites_base or settings.calibrates):
            model.to(ranks.device())  # decompositions are slow on a CPU
        wrapped = lora.inject(model, settings, calibration=calibration, start=resumed.start() if resumed else None)
        if opts.pretrained_lora_path and not resumed:
            adapter_files.check_base(opts.pretrained_lora_path, "--pretrained_lora_path", base.name, fingerprint)
            adapter_files.warm_start(lora.parameters(model), settings.rank, settings.scale, opts.pretrained_lora_path)
        notice(lora.summary(wrapped))
        has_moved = any(matrix.any() for name, matrix in lora.parameters(model).items() if not adapters.is_a(name))
    else:
        model = base.skeleton()
        lora.inject(model, replace(settings, init="true", targets=lora.targets(model, settings)))
    fingerprint, has_moved = ranks.broadcast((fingerprint, has_moved))

    overlay = shard(model, base, memory.savings(opts), memory_estimate.shards_base(opts))
    blocks, adapter = lora.blocks(model), lora.parameters(model)
    return Policy(
        base,
        model,
        blocks,
        adapter,
        settings.scale,
        fingerprint,
        overlay,
        start=adapters.copied(adapter) if has_moved or settings.rewrites_base else None,
        start_is_base=settings.rewrites_base,
        offload=CpuOffload(blocks) if opts.offload_base else None,
    )


def shard(
    model: Any, base: Base, savings: patches.MemoryOptions = patches.NO_MEMORY_OPTIONS, frozen: bool = True
) -> Overlay:
    """Give a model our faster layers, check that it can compute a shared token once, and apply FSDP2.

    With `frozen`, the base weights are sharded too. The overlay can lay a second adapter on the model for a while.
    """
    blocks = lora.blocks(model)
    overlay = patches.for_training(model, blocks, lora.layers(model), lora.experts(model), base.experts_hook, savings)
    paths.choose(model, blocks, base)
    fsdp.shard(model, blocks, base.dtype, ranks.device(), frozen)
    return overlay
