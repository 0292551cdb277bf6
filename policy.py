"""The policy: the base model with its adapter, sharded over the ranks."""

from dataclasses import replace
from typing import Any

import torch

import fsdp
import lora
from lora_grpo import ranks
from lora_grpo.errors import notice
from lora_grpo.model import adapter_files, loading, patches, paths
from lora_grpo.model.loading import Base
from lora_grpo.model.sharded import Policy
from lora_grpo.runtime import memory, memory_estimate
from lora_grpo.runtime.saved import Checkpoint
from options import Options


def describe(opts: Options, flag: str = "--pretrain") -> Base:
    """The model that `opts.pretrain` names, without its weights. `flag` is what the user called it."""
    return loading.describe(opts, flag)


def lora_settings(opts: Options) -> lora.Settings:
    return lora.Settings(
        opts.lora_rank, opts.lora_alpha, opts.lora_dropout, opts.target_modules, opts.init_lora_weights
    )


def load_policy(
    base: Base, settings: lora.Settings, opts: Options, resumed: Checkpoint | None = None, calibration: Any = ()
) -> Policy:
    """The base with the adapter of step 0, sharded. Only rank 0 reads the weights."""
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
        has_moved = any(half.any() for name, half in lora.parameters(model).items() if ".lora_B." in name)
    else:
        model = base.skeleton()
        lora.inject(model, replace(settings, init="true", targets=lora.targets(model, settings)))
    fingerprint, has_moved = ranks.broadcast((fingerprint, has_moved))

    overlay = shard(model, base, memory.savings(opts), memory_estimate.shards_base(opts))
    policy = Policy(base, model, lora.blocks(model), lora.parameters(model), settings.scale, fingerprint, overlay)
    policy.start = policy.snapshot() if has_moved or settings.rewrites_base else None
    policy.start_is_base = settings.rewrites_base
    return policy


def shard(
    model: Any, base: Base, savings: patches.MemoryOptions = patches.NO_MEMORY_OPTIONS, frozen: bool = True
) -> patches.Overlay:
    """Give a model our faster layers, prove that it can compute a shared token once, and apply FSDP2."""
    blocks = lora.blocks(model)
    overlay = patches.for_training(model, blocks, lora.layers(model), lora.experts(model), savings)
    paths.choose(model, blocks, base)
    fsdp.shard(model, blocks, base.dtype, ranks.device(), frozen)
    return overlay
