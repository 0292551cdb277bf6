"""An adapter's tensors and their names.

An `Adapter` maps `<layer>.lora_A.weight` and `<layer>.lora_B.weight` to tensors, where `<layer>` is the base model's
own name for the layer. One matrix of all routed experts counts as a layer too, named as its parameter is
(`...experts.down_proj`), with PEFT's shapes: A is [experts * rank, in] and B is [out, rank * experts].
"""

import re
import zlib

import torch
from torch import Tensor

Adapter = dict[str, Tensor]
PEFT_PREFIX = "base_model.model."
_INNER, _OUTER = ".experts.gate_up_proj.lora_", ".experts.down_proj.lora_"  # as PEFT wraps a block's experts, twice


def layers(adapter: Adapter) -> list[str]:
    return [name.removesuffix(".lora_A.weight") for name in adapter if is_a(name)]


def is_a(name: str) -> bool:
    return name.endswith(".lora_A.weight")


def rank_axis(name: str) -> int:
    return 0 if is_a(name) else 1


def pair(adapter: Adapter, layer: str) -> tuple[Tensor, Tensor]:
    """A layer's A [rank, in] and B [out, rank]."""
    return adapter[f"{layer}.lora_A.weight"], adapter[f"{layer}.lora_B.weight"]


def copied(adapter: Adapter) -> Adapter:
    """Its values now, in tensors that training will not change. Shards stay shards."""
    return {name: matrix.detach().clone() for name, matrix in adapter.items()}


def by_expert(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A and B for one matrix of `count` experts, as A [experts, rank, in] and B [experts, out, rank]."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def is_expert(layer: str) -> bool:
    return layer.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def kind(layer: str) -> str:
    """What a layer is in every block, such as `q_proj` or `experts.down_proj`."""
    return ".".join(layer.split(".")[-2 if is_expert(layer) else -1 :])


def weight_name(layer: str) -> str:
    """The base model's name for the parameter that a layer's adapter adds to."""
    return layer if is_expert(layer) else f"{layer}.weight"


def base_name(name: str) -> str:
    """PEFT moves whatever it adapts one level down."""
    return name.removeprefix(PEFT_PREFIX).replace(".base_layer", "")


def to_peft(adapter: Adapter) -> Adapter:
    """Under the names of PEFT's files."""
    return {
        PEFT_PREFIX + name.replace(_INNER, ".experts.base_layer.lora_").replace(_OUTER, ".experts.lora_"): matrix
        for name, matrix in adapter.items()
    }


def from_peft(tensors: Adapter) -> Adapter:
    """The reverse of `to_peft`. PEFT's prefix may be missing, and an adapter's name may stand before `weight`."""
    adapter = {}
    for key, matrix in tensors.items():
        name = re.sub(r"(\.lora_[AB])\.[^.]+\.weight$", r"\1.weight", key.removeprefix(PEFT_PREFIX))
        adapter[name.replace(".experts.lora_", _OUTER).replace(".experts.base_layer.lora_", _INNER)] = matrix
    return adapter


def rounded(merged: Tensor, name: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """An fp32 weight in 16 bits, each number rounded up or down at random, so that it is right on average.

    To nearest, an update below half of their spacing would vanish. The weight's name seeds the draw, so every
    rank and every run rounds alike.
    """
    generator = torch.Generator(merged.device if merged.is_cuda else "cpu").manual_seed(zlib.crc32(name.encode()))
    spacing = 2**16 if dtype == torch.bfloat16 else 2**13  # in fp32's last places
    bits = torch.randint(spacing, merged.shape, generator=generator, dtype=torch.int32, device=merged.device)
    return bits.add_(merged.view(torch.int32)).bitwise_and_(-spacing).view(torch.float32).to(dtype)
