"""Make a run fit its device: estimate its peak before any weights load, and choose the savings that it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lora_grpo.layers.patches import Savings

if TYPE_CHECKING:
    from options import Options

_FEWEST_MLP_TOKENS = 1024  # smaller slices would save little


def savings(opts: Options) -> Savings:
    """Only a pass that outgrows the usual size, for the sake of one long reply, is sliced."""
    usual = opts.micro_train_tokens or max(4096, 2 * opts.prompt_max_len)
    return Savings(opts.gradient_checkpointing, opts.offload_activations, max(usual, _FEWEST_MLP_TOKENS))


def shards_base(opts: Options) -> bool:
    """Not where each rank's engine multiplies with the trainer's own frozen weights, which must then be whole."""
    return opts.engine_type != "builtin" or opts.sync_method != "adapter" or opts.enable_engine_sleep
