"""How many bytes a rank will need, from the model's shapes and the options.

A step has two phases that seldom hold their memory together: sampling, with its KV cache, and training, with its
activations. Each is a sum of plain terms here. `scripts/count_memory.py` checks the sums against a count of tensors.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from lora_grpo import adapters
from lora_grpo.model import equivalence
from lora_grpo.model.loading import Base, overflows_fp16

if TYPE_CHECKING:
    from options import Options

SMALL_BYTES = 2 * 10**9  # a model below this may be held twice, for speed
_NF4_BYTES = 0.5 + 4 / 64  # a weight, with its share of a scale
_GPU_LOGITS = 1.7e9  # the head's slices
_SGLANG_OWN = 2.5e9  # beside its share: a CUDA context, graphs and activations
_SGLANG_CACHE = 4e9  # it queues what does not fit, so it needs no more than this, or than one sequence
_CPU_SLACK = 0.5e9  # what the allocator and oneDNN keep
_FEWEST_MLP_TOKENS = 1024  # smaller slices would save little
_KEPT_STORE = 1 / 30  # of the room, which is a little less than the card: the built-in engine keeps a smaller store
_JOINED_ADAPTER = 1.5  # the built-in engine's is so much larger, for the zeros between the matrices that it joins
_LOGIT_BYTES = 16  # on the plain path: a logit, its log-prob and their gradients
_EXPERTS_A_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # a config's names for it


@dataclass(frozen=True)
class Sizes:
    """A model and its adapter, in numbers of elements."""

    itemsize: int
    four_bits: bool
    bears_fp16: bool
    blocks: int  # how many there are
    width: int
    linear: int  # weights of the blocks' linear layers
    other: int  # the blocks' other weights, such as routed experts
    outside: int  # embeddings, head and vision tower
    largest: int  # of the linear layers
    rank: int
    sides: Counter[int]  # how many of the adapter's matrices have each length, beside the rank
    kept: int  # what a token keeps in one block for the backward pass
    in_mlp: int  # the MLP's share of that
    cache: int  # a token's keys and values, in all blocks
    logits: int  # that a token keeps: none on the shared path

    @classmethod
    def of(cls, base: Base, skeleton: Any, blocks: Any, layers: list[str], rank: int) -> Sizes:
        """From the layers' own shapes, since every family's config has other words. What is unknown counts as 0."""
        vocabulary, width = skeleton.get_input_embeddings().weight.shape
        linear = {name: module for name, module in blocks.named_modules() if isinstance(module, nn.Linear)}
        sizes = [module.in_features * module.out_features for module in linear.values()]
        own = {weight for module in linear.values() for name, weight in module.named_parameters() if name != "bias"}
        inside = set(blocks.parameters())
        outputs = {name: module.out_features for name, module in linear.items() if ".experts." not in name}
        routed = _routed_width(blocks, base.config.get_text_config().to_dict())
        in_mlp = routed + sum(size for name, size in outputs.items() if ".mlp." in name)
        return cls(
            itemsize=base.dtype.itemsize,
            four_bits=bool(base.four_bits),
            bears_fp16=not overflows_fp16(base.config),
            blocks=len(blocks),
            width=width,
            linear=sum(sizes),
            other=sum(weight.numel() for weight in inside - own),
            outside=sum(weight.numel() for weight in skeleton.parameters() if weight not in inside),
            largest=max(sizes, default=0),
            rank=rank,
            sides=Counter(side for layer in layers for side in _sides(skeleton, layer)),
            kept=(routed + sum(outputs.values()) + rank * len(outputs)) // len(blocks) + 3 * width,  # with the norms'
            in_mlp=in_mlp // len(blocks),
            cache=sum(_cached(name, size, width) for name, size in outputs.items()),
            logits=vocabulary if equivalence.objection(base.config) else 0,
        )

    @property
    def adapter(self) -> int:
        return self.rank * sum(side * count for side, count in self.sides.items())

    @property
    def bytes(self) -> float:
        return self.block_bytes + self.outside * self.itemsize

    @property
    def block_bytes(self) -> float:
        """Of all blocks' frozen weights."""
        return self.linear * (_NF4_BYTES if self.four_bits else self.itemsize) + self.other * self.itemsize

    def activations(self, tokens: int, checkpointing: bool, offload: bool = False, mlp_tokens: int = 2**31) -> float:
        """The most bytes that the blocks hold in the backward pass."""
        at_work = 2 * tokens * (self.kept - self.in_mlp) + 3 * min(tokens, mlp_tokens) * self.in_mlp
        waiting = 0 if offload else self.width if checkpointing else self.kept
        return (at_work + tokens * waiting * self.blocks + self.four_bits * self.largest) * self.itemsize


def _routed_width(blocks: Any, config: dict[str, Any]) -> int:
    """What the routed experts of all blocks read and write for one token."""
    chosen = next((config[name] for name in _EXPERTS_A_TOKEN if isinstance(config.get(name), int)), 1)
    return chosen * sum(sum(w.shape[1:]) for name, w in blocks.named_parameters() if adapters.is_expert(name))


def _cached(layer: str, outputs: int, width: int) -> int:
    """How many keys and values come of a linear layer's outputs."""
    if re.search(r"\.(qkv_proj|query_key_value|Wqkv|c_attn)$", layer):
        return max(0, outputs - width)
    return {"k_proj": 2 * outputs, "kv_b_proj": outputs}.get(layer.rpartition(".")[2], 0)


def _sides(skeleton: Any, layer: str) -> list[int]:
    if adapters.is_expert(layer):
        count, *sides = skeleton.get_parameter(layer).shape
        return [count * side for side in sides]
    module = skeleton.get_submodule(layer)
    return [module.in_features, module.out_features]


def _pinned(size: float) -> int:
    """torch rounds each block of pinned memory up to a power of two, and keeps it for the next of its size."""
    return 1 << (math.ceil(size) - 1).bit_length()


def mlp_tokens(opts: Options) -> int:
    """Only a pass that outgrows the usual size, for the sake of one long reply, goes through an MLP in slices."""
    return max(opts.pass_tokens(True, opts.prompt_max_len), _FEWEST_MLP_TOKENS)


def shards_base(opts: Options) -> bool:
    """Not where each rank's engine multiplies with the trainer's own frozen weights, which must then be whole."""
    is_shared = opts.samples and opts.engine_type == "builtin" and opts.sync_method == "adapter"
    return not is_shared or opts.enable_engine_sleep


@dataclass(frozen=True)
class MemoryEstimate:
    """Of one rank."""

    sizes: Sizes
    opts: Options  # with no `auto` left
    prompt: int  # tokens of the longest
    ranks: int
    room: float  # bytes of the device; SGLang takes a share of them
    on_gpu: bool
    has_flash: bool  # and bf16
    others: float = 0  # bytes of other models, such as a teacher
    replies_end_at: float = math.inf  # tokens. By default every reply has its full length

    def peak(self) -> float:
        return max(self.sampling(), self.training()) if self.opts.trains else self.sampling()

    def sampling(self) -> float:
        """With the smallest key-value store that will do."""
        sizes, opts = self.sizes, self.opts
        held = self._base() - self._offloaded_base() + self._adapter(with_moments=opts.trains and not opts.adam_offload)
        if not self._has_engine():
            return held
        if not self._sglang_has_share():
            return held + self._engines_copy() + self._decoding()
        cache = max(self._sequence() * sizes.cache * sizes.itemsize, min(self.group_cache(), _SGLANG_CACHE))
        adapters_served = (opts.max_staleness + 2) * sizes.adapter * (opts.sync_method == "adapter")
        needed = (sizes.bytes + adapters_served * sizes.itemsize + cache) / opts.engine_tp_size
        return max(held + self._sglangs_share() + _SGLANG_OWN, self._before_sglang() + needed / opts.engine_mem_util)

    def training(self) -> float:
        sizes, opts, tokens = self.sizes, self.opts, self.pass_tokens()
        held = self._base() + self._adapter(with_moments=True) + 4 * sizes.adapter / self.ranks
        blocks = sizes.activations(tokens, opts.gradient_checkpointing, opts.offload_activations, mlp_tokens(opts))
        at_work = sizes.activations(tokens, True, True, mlp_tokens(opts))
        hidden = tokens * sizes.width  # the head holds some copies beside its slices, and more after them
        head = max(self._slack() + hidden * (4 + 3 * sizes.itemsize), hidden * (12 + 4 * sizes.itemsize))
        head += tokens * sizes.logits * _LOGIT_BYTES
        uses_masks = self.on_gpu and (opts.dtype == "fp32" or not self.has_flash)
        masks = tokens * self._sequence() * (sizes.itemsize + 2) if uses_masks else 0
        return held + blocks + max(0, head - at_work) + masks + self._engine_while_training()

    def on_host(self) -> float:
        """What a rank on a GPU keeps in main memory. --adam_offload's moments are the snapshot's own."""
        sizes, opts = self.sizes, self.opts
        # The blocks of all shorter passes come to as much again, at most.
        inputs = 2 * sizes.blocks * _pinned(self.pass_tokens() * sizes.width * sizes.itemsize)
        return self.snapshots_on_host() + opts.trains * opts.offload_activations * inputs + self._offloaded_base()

    def snapshots_on_host(self) -> float:
        """The last step's stays while the next is made. Each has the adapter, two moments, and perhaps the start."""
        sizes, parts = self.sizes, self.opts.trains * (3 + self._has_start())
        shard = sum(count * _pinned(4 * sizes.rank * side / self.ranks) for side, count in sizes.sides.items())
        gathered = 3 * 4 * sizes.adapter / self.ranks if self.ranks > 1 else 0  # rank 0's two, and one as it arrives
        return parts * (2 * shard + gathered)

    def group_cache(self) -> float:
        """The keys and values of one group, which the built-in engine samples at once. It has the prompt's twice."""
        opts, rows = self.opts, self.opts.largest_group
        if self.on_gpu and opts.engine_type == "builtin" and not self.sizes.logits:  # it is reserved; else it grows
            from lora_grpo.engines.builtin.kv_cache import tokens_on_gpu  # only this engine's runs import it

            tokens = tokens_on_gpu(rows, opts.generate_max_len, rows if opts.agent else 1, self.prompt)
        else:
            tokens = 2 * self.prompt + rows * self._reply()
        return tokens * self.sizes.cache * self.sizes.itemsize

    def pass_tokens(self) -> int:
        opts = self.opts
        replies = min(opts.replies_an_update, opts.micro_train_batch_size or 2**31)
        return max(self._sequence(), min(opts.pass_tokens(self.on_gpu, self.prompt), replies * self._sequence()))

    def _reply(self) -> int:
        return int(min(self.opts.generate_max_len, self.replies_end_at))

    def _sequence(self) -> int:
        return self.prompt + self._reply()

    def _slack(self) -> float:
        return _GPU_LOGITS if self.on_gpu else _CPU_SLACK

    def _is_sharded(self) -> bool:
        return self.ranks > 1 and shards_base(self.opts)

    def _base(self) -> float:
        sizes, blocks = self.sizes, self.sizes.block_bytes
        if self._is_sharded():
            blocks = min(blocks, blocks / self.ranks + 3 * blocks / sizes.blocks)  # some are gathered
        return blocks + sizes.outside * sizes.itemsize + self.others

    def _offloaded_base(self) -> float:
        return self.sizes.block_bytes if self.opts.offload_base and not self._is_sharded() else 0

    def _has_start(self) -> bool:
        """Whether the adapter of step 0 is kept."""
        return bool(self.opts.pretrained_lora_path) or self.opts.init_lora_weights not in ("true", "gaussian")

    def _adapter(self, with_moments: bool) -> float:
        sizes, opts = self.sizes, self.opts
        versions = opts.max_staleness + 1 if opts.max_staleness or opts.sync_interval > 1 else 0
        own = 4 * sizes.adapter * (1 + 2 * with_moments + versions + self._has_start()) / self.ranks
        is_served = self.opts.samples and self._engine_shares_base()
        served = is_served * sizes.adapter * sizes.itemsize * (_JOINED_ADAPTER + opts.max_staleness)
        snapshots = 24 * sizes.adapter / self.ranks if opts.trains and not self.on_gpu else 0
        return own + served + snapshots

    # The engine

    def _has_engine(self) -> bool:
        return self.opts.samples and not self.opts.engine_url

    def _engine_shares_base(self) -> bool:
        return self.opts.engine_type == "builtin" and self.opts.sync_method == "adapter"

    def _sglang_has_share(self) -> bool:
        return self.opts.engine_type == "sglang" and self.on_gpu

    def _engines_copy(self) -> float:
        sizes = self.sizes
        if self.opts.engine_type == "sglang":
            return sizes.bytes / self.opts.engine_tp_size
        is_small = sizes.bytes < SMALL_BYTES and not sizes.four_bits
        is_own = is_small or self._is_sharded() or self._offloaded_base() or not self._engine_shares_base()
        return sizes.block_bytes if is_own else 0

    def _decoding(self) -> float:
        """The store, and the work of reading a prompt or of drawing tokens."""
        sizes = self.sizes
        reading = (self.prompt * (sizes.kept + sizes.in_mlp // 2) + sizes.four_bits * sizes.largest) * sizes.itemsize
        return self.group_cache() + max(reading, self._slack() / 2)

    def _engine_while_training(self) -> float:
        opts = self.opts
        if not self._has_engine():
            return 0
        if self._sglang_has_share():
            return _SGLANG_OWN + (0 if opts.enable_engine_sleep else self._sglangs_share())
        if opts.max_staleness:
            return self._engines_copy() + self._decoding()
        if opts.engine_type == "sglang":
            return self._engines_copy()
        if opts.enable_engine_sleep or (opts.sync_method != "adapter" and opts.sync_interval == 1):
            return 0
        store = math.ceil(opts.rollout_batch_size / self.ranks) * self.group_cache()
        return self._engines_copy() + (store if self.on_gpu and store <= _KEPT_STORE * self.room else 0)

    def _before_sglang(self) -> float:
        return self._base() - self._offloaded_base() + 4 * self.sizes.adapter / self.ranks

    def _sglangs_share(self) -> float:
        return self.opts.engine_mem_util * max(0, self.room - self._before_sglang())
