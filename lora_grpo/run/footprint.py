"""How many bytes a rank will need, from the model's shapes and the options. `scripts/count_memory.py` checks it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from lora_grpo import adapters
from lora_grpo.layers.models import Base

if TYPE_CHECKING:
    from options import Options

_NF4_BYTES = 0.5 + 4 / 64  # a weight, with its share of a scale
_GPU_LOGITS = 1.7e9  # the head's slices
_SGLANG_OWN = 2.5e9  # beside its share: a CUDA context, graphs and activations
_SGLANG_CACHE = 4e9  # it queues what does not fit, so it needs no more than this, or than one sequence
_CPU_SLACK = 0.5e9  # what the allocator and oneDNN keep
_FEWEST_MLP_TOKENS = 1024  # smaller slices would save little


@dataclass(frozen=True)
class Sizes:
    """A model and its adapter, in numbers of elements."""

    itemsize: int
    four_bits: bool
    blocks: int  # how many there are
    width: int
    linear: int  # weights of the blocks' linear layers
    other: int  # the blocks' other weights, such as routed experts
    outside: int  # embeddings, head and vision tower
    largest: int  # of the linear layers
    adapter: int
    kept: int  # what a token keeps in one block for the backward pass
    in_mlp: int  # the MLP's share of that
    cache: int  # a token's keys and values, in all blocks

    @classmethod
    def of(cls, base: Base, skeleton: Any, blocks: Any, layers: list[str], rank: int) -> Sizes:
        text = base.config.get_text_config()
        linear = {name: module for name, module in blocks.named_modules() if isinstance(module, nn.Linear)}
        sizes = [module.in_features * module.out_features for module in linear.values()]
        own = {weight for module in linear.values() for name, weight in module.named_parameters() if name != "bias"}
        inside = set(blocks.parameters())
        routed = sum(sum(w.shape[1:]) for name, w in blocks.named_parameters() if adapters.is_expert(f".{name}"))
        routed *= getattr(text, "num_experts_per_tok", None) or 8
        in_mlp = routed + sum(module.out_features for name, module in linear.items() if ".mlp." in name)
        outputs = routed + sum(module.out_features + rank for module in linear.values())
        keys = sum(module.out_features for name, module in linear.items() if name.endswith(".k_proj"))
        return cls(
            itemsize=base.dtype.itemsize,
            four_bits=bool(base.four_bits),
            blocks=len(blocks),
            width=text.hidden_size,
            linear=sum(sizes),
            other=sum(weight.numel() for weight in inside - own),
            outside=sum(weight.numel() for weight in skeleton.parameters() if weight not in inside),
            largest=max(sizes, default=0),
            adapter=rank * sum(_both_sides(skeleton, layer) for layer in layers),
            kept=outputs // len(blocks) + 3 * text.hidden_size,  # and what the norms read and write
            in_mlp=in_mlp // len(blocks),
            cache=2 * (keys or _key_width(text) * len(blocks)),
        )

    @property
    def block_bytes(self) -> float:
        """Of all blocks' frozen weights."""
        return self.linear * (_NF4_BYTES if self.four_bits else self.itemsize) + self.other * self.itemsize

    def activations(self, tokens: int, checkpointing: bool, offload: bool = False, mlp_tokens: int = 2**31) -> float:
        """The most bytes that the blocks hold in the backward pass."""
        at_work = 2 * tokens * (self.kept - self.in_mlp + self.width) + 3 * min(tokens, mlp_tokens) * self.in_mlp
        waiting = 0 if offload else self.width if checkpointing else self.kept
        return (at_work + tokens * waiting * self.blocks + self.four_bits * self.largest) * self.itemsize


def _key_width(text: Any) -> int:
    """For families with no `k_proj`. Where there is one, it tells more: layers may differ, or keep no keys."""
    heads = getattr(text, "num_attention_heads", 1)
    return (getattr(text, "num_key_value_heads", None) or heads) * text.hidden_size // heads


def _both_sides(skeleton: Any, layer: str) -> int:
    if adapters.is_expert(layer):
        count, *sides = skeleton.get_parameter(layer).shape
        return count * sum(sides)
    module = skeleton.get_submodule(layer)
    return module.in_features + module.out_features


def mlp_tokens(opts: Options) -> int:
    """Only a pass that outgrows the usual size, for the sake of one long reply, goes through an MLP in slices."""
    return max(opts.pass_tokens(True, opts.prompt_max_len), _FEWEST_MLP_TOKENS)


def shards_base(opts: Options) -> bool:
    """Not where each rank's engine multiplies with the trainer's own frozen weights, which must then be whole."""
    return opts.engine_type != "builtin" or opts.sync_method != "adapter" or opts.enable_engine_sleep


@dataclass(frozen=True)
class Footprint:
    """Of one rank, when every reply has its full length."""

    sizes: Sizes
    opts: Options  # with no `auto` left
    prompt: int  # tokens of the longest
    ranks: int
    room: float  # bytes of the device; SGLang takes a share of them
    on_gpu: bool
    has_flash: bool
    teacher: float = 0  # bytes of its weights

    def peak(self) -> float:
        if not self.opts.trains:
            return self.sampling()
        if not self.opts.samples:
            return self.training()
        return max(self.sampling(), self.training())

    def sampling(self) -> float:
        """With the smallest key-value store that will do."""
        sizes, opts = self.sizes, self.opts
        held = self._base() + self._adapter(with_moments=not opts.adam_offload and opts.trains)
        if opts.offload_base:
            held -= sizes.block_bytes * (1 - 1 / sizes.blocks)
        if opts.engine_url:
            return held
        if opts.engine_type == "builtin" or not self.on_gpu:
            return held + self._engines_copy() + self.group_cache() + self._logits() / 2
        cache = max(self._sequence() * sizes.cache * sizes.itemsize, min(self.group_cache(), _SGLANG_CACHE))
        adapters_served = (opts.max_staleness + 2) * sizes.adapter * (opts.sync_method == "adapter")
        needed = (sizes.block_bytes + (sizes.outside + adapters_served) * sizes.itemsize + cache) / opts.engine_tp_size
        return max(held + self._sglangs_share() + _SGLANG_OWN, self._before_sglang() + needed / opts.engine_mem_util)

    def training(self) -> float:
        sizes, opts, tokens = self.sizes, self.opts, self.pass_tokens()
        held = self._base() + self._adapter(with_moments=True) + 4 * sizes.adapter / self.ranks
        blocks = sizes.activations(tokens, opts.gradient_checkpointing, opts.offload_activations, mlp_tokens(opts))
        at_work = sizes.activations(tokens, True, True, mlp_tokens(opts))
        head = self._logits() + tokens * sizes.width * (12 + 4 * sizes.itemsize)
        masks = tokens * self._sequence() * (sizes.itemsize + 2) if self.on_gpu and not self.has_flash else 0
        return held + blocks + max(0, head - at_work) + masks + self._engine_while_training()

    def on_host(self) -> float:
        """What a rank on a GPU keeps in main memory for its savings."""
        sizes, opts = self.sizes, self.opts
        inputs = self.pass_tokens() * sizes.width * sizes.itemsize * sizes.blocks
        moments = 8 * sizes.adapter / self.ranks
        return opts.offload_activations * inputs + opts.offload_base * sizes.block_bytes + opts.adam_offload * moments

    def group_cache(self) -> float:
        replies = self.opts.n_samples_per_prompt * self.opts.generate_max_len
        return (self.prompt + replies) * self.sizes.cache * self.sizes.itemsize

    def pass_tokens(self) -> int:
        opts = self.opts
        replies = min(opts.train_batch_size or 2**31, opts.micro_train_batch_size or 2**31)
        return max(self._sequence(), min(opts.pass_tokens(self.on_gpu, self.prompt), replies * self._sequence()))

    def _sequence(self) -> int:
        return self.prompt + self.opts.generate_max_len

    def _logits(self) -> float:
        return _GPU_LOGITS if self.on_gpu else _CPU_SLACK

    def _base(self) -> float:
        sizes, blocks = self.sizes, self.sizes.block_bytes
        if self.ranks > 1 and shards_base(self.opts):
            blocks = blocks / self.ranks + 3 * blocks / sizes.blocks  # some are gathered
        return blocks + sizes.outside * sizes.itemsize + self.teacher / self.ranks

    def _adapter(self, with_moments: bool) -> float:
        sizes, opts = self.sizes, self.opts
        versions = opts.max_staleness + 1 if opts.max_staleness or opts.sync_interval > 1 else 0
        has_start = bool(opts.pretrained_lora_path) or opts.init_lora_weights not in ("true", "gaussian")
        own = 4 * sizes.adapter * (1 + 2 * with_moments + versions + has_start) / self.ranks
        served = sizes.adapter * sizes.itemsize if opts.engine_type == "builtin" else 0
        snapshots = 0 if self.on_gpu or not opts.trains else 24 * sizes.adapter / self.ranks
        return own + served * (opts.max_staleness + 1) + snapshots

    def _engines_copy(self) -> float:
        opts = self.opts
        is_shared = opts.engine_type == "builtin" and opts.sync_method == "adapter"
        return 0 if is_shared and (self.ranks == 1 or not shards_base(opts)) else self.sizes.block_bytes

    def _engine_while_training(self) -> float:
        opts = self.opts
        if opts.engine_url or not opts.samples:
            return 0
        if opts.engine_type == "sglang" and self.on_gpu:
            return _SGLANG_OWN + (0 if opts.enable_engine_sleep else self._sglangs_share())
        if opts.max_staleness:
            return self._engines_copy() + self.group_cache()
        return self._engines_copy() if opts.sync_interval > 1 and not opts.enable_engine_sleep else 0

    def _before_sglang(self) -> float:
        return self._base() - self.opts.offload_base * self.sizes.block_bytes + 4 * self.sizes.adapter / self.ranks

    def _sglangs_share(self) -> float:
        return self.opts.engine_mem_util * max(0, self.room - self._before_sglang())
