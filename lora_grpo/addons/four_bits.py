"""A base in 4 bits: bitsandbytes' NF4. transformers quantises each layer as it loads, and we take the result over.

bitsandbytes' own layer keeps its scales outside the parameters, where neither FSDP2 nor a sync would find them,
and on some CPUs it repacks its weight in place. Ours is two plain integer parameters, which nothing casts.
"""

import importlib.util
import logging
import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import AutoHfQuantizer

from lora_grpo.errors import RunError
from lora_grpo.model import matmul
from lora_grpo.model.linear import Frozen

_BLOCK = 64  # weights that share a scale
_CPU_TILE = 2**20  # weights that a CPU unpacks at a time while it samples; they stay in its cache


class Nf4(Frozen):
    """`weight` has two weights in a byte. `scales` has the bits of an fp32 number for each block."""

    def __init__(self, theirs: Any) -> None:
        """From bitsandbytes' layer, with or without values."""
        super().__init__(theirs.in_features, theirs.out_features, bias=False, device="meta")
        count = self.in_features * self.out_features
        if theirs.weight.is_meta:
            packed = torch.empty(-(-count // 2), dtype=torch.uint8, device="meta")
            scales = torch.empty(-(-count // _BLOCK), dtype=torch.float32, device="meta")
        else:
            packed, scales = theirs.weight.data.view(torch.uint8), _scales(theirs.weight.quant_state)
        self.weight = nn.Parameter(packed.view(-1, 1), requires_grad=False)
        self.scales = nn.Parameter(scales.view(torch.int32), requires_grad=False)
        self.bias = theirs.bias

    def forward(self, x: Tensor) -> Tensor:
        output = _Product.apply(x.reshape(-1, x.shape[-1]), self.weight, self.scales, self.out_features)
        return (output if self.bias is None else output + self.bias).view(*x.shape[:-1], -1)

    def times(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        if onto is not None:
            return onto.add_(_Product.apply(rows, self.weight, self.scales, self.out_features))
        if rows.is_cpu:
            return self._by_tiles(rows)
        shape, scales = (self.out_features, self.in_features), self.scales.view(torch.float32)
        return torch.ops.bitsandbytes.gemm_4bit(rows, self.weight, shape, scales, _BLOCK, "nf4", self.bias)

    def _by_tiles(self, rows: Tensor) -> Tensor:
        size = max(1, _CPU_TILE // self.in_features // _BLOCK) * _BLOCK * self.in_features  # whole rows, whole blocks
        tiles = zip(self.weight.split(size // 2), self.scales.split(size // _BLOCK), strict=True)
        total, outputs = self.out_features * self.in_features, []
        for number, (packed, scales) in enumerate(tiles):
            height = min(size, total - number * size) // self.in_features
            outputs.append(matmul.few_rows(rows, _unpacked(packed, scales, (height, self.in_features), rows.dtype)))
        output = torch.cat(outputs, 1)
        return output if self.bias is None else output.add_(self.bias)


class _Product(torch.autograd.Function):
    """The weight is unpacked again for the backward pass, so that only one is ever held."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, scales: Tensor, height: int) -> Tensor:
        ctx.weight = packed, scales, (height, rows.shape[1]), rows.dtype  # not saved tensors, as in `matmul._Frozen`
        return matmul.linear(rows, _unpacked(*ctx.weight))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return matmul.linear(grads[0], _unpacked(*ctx.weight).T), None, None, None


def _unpacked(packed: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return torch.ops.bitsandbytes.dequantize_4bit(packed, scales.view(torch.float32), _BLOCK, "nf4", shape, dtype)


def _scales(state: Any) -> Tensor:
    """Double quantisation has rounded them to 8 bits. In fp32 they take 3/8 of a bit a weight more, and no work."""
    if state.blocksize != _BLOCK:
        raise RunError(f"this model's NF4 has blocks of {state.blocksize}, not {_BLOCK}: use the unquantised model")
    if not state.nested:
        return state.absmax.float()
    inner = state.state2
    unpack = torch.ops.bitsandbytes.dequantize_blockwise
    return unpack(state.absmax, inner.absmax, inner.code, inner.blocksize, torch.float32) + state.offset


def is_installed() -> bool:
    """It also imports bitsandbytes, as PEFT would, but without its call for a CPU kernel that nothing here uses."""
    if not importlib.util.find_spec("bitsandbytes"):
        return False
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    was_disabled, logger.disabled = logger.disabled, True
    importlib.import_module("bitsandbytes")
    logger.disabled = was_disabled
    return True


def settings(skeleton: Any) -> Any:
    """What has transformers quantise the linear layers in the blocks of this model, and no others."""
    stacks = (module for module in skeleton.get_decoder().modules() if isinstance(module, nn.ModuleList))
    inside = {module for stack in stacks for module in stack.modules()}
    others = [name for name, module in skeleton.named_modules() if type(module) is nn.Linear and module not in inside]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=[f"{re.escape(name)}$" for name in others],
    )


def unquantised(skeleton: Any, stored: Iterable[str]) -> list[str]:
    """Patterns for the linear layers that a checkpoint in NF4 stores whole, going by the names of its tensors.

    Its own list may have the names in its files, which transformers changes as it loads a vision model.
    """
    renamings = [one for one in get_model_conversion_mapping(skeleton) if isinstance(one, WeightRenaming)]
    prefix, weights = skeleton.base_model_prefix, skeleton.state_dict()
    packed = (name.removesuffix(".absmax") for name in stored if name.endswith(".weight.absmax"))
    quantised = {rename_source_key(name, renamings, [], prefix, weights)[0] for name in packed}
    linear = (name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear))
    return [f"{re.escape(name)}$" for name in linear if f"{name}.weight" not in quantised]


def in_skeleton(model: Any, chosen: Any) -> None:
    """Give a model without weights the layers that loading with the `chosen` settings gives it."""
    model.hf_quantizer = AutoHfQuantizer.from_config(chosen, pre_quantized=False)
    model.hf_quantizer.preprocess_model(model, device_map=None)
    adopt(model)


def adopt(model: Any) -> None:
    """Our layers in place of bitsandbytes'. To transformers and PEFT it is then an ordinary model."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Linear4bit":
            model.set_submodule(name, Nf4(module))
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False


def dequantise(model: Any) -> None:
    """Plain linear layers in fp32 in place of ours."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Nf4):
            plain = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            weight = _unpacked(module.weight, module.scales, (module.out_features, module.in_features), torch.float32)
            plain.weight, plain.bias = nn.Parameter(weight), module.bias
            model.set_submodule(name, plain)
