"""Quantised weights: a base held in 4 bits (QLoRA), and checkpoints in FP8 or MXFP4, which are unpacked as they load.

The 4 bits are bitsandbytes' NF4. transformers quantises each layer as it loads, and we take the result over.
bitsandbytes' own layer keeps its scales outside the parameters, where neither FSDP2 nor a sync would find them,
and on some CPUs it repacks its weight in place. Ours is two plain integer parameters, which nothing casts.
"""

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import AutoHfQuantizer

from lora_grpo import ranks
from lora_grpo.errors import RunError
from lora_grpo.model import matmul
from lora_grpo.model.linear import Frozen
from lora_grpo.model.loading import Base, stored_quantisation, weight_files

_BLOCK = 64  # weights that share a scale
_CPU_TILE = 2**20  # weights that a CPU unpacks at a time while it samples; they stay in its cache
_UNPACKED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}  # transformers' settings for each method


def quantised(base: Base, what: str, load_in_4bit: bool) -> Base:
    """The base with the hook that its checkpoint, or --load_in_4bit, calls for. `what` names it in a message."""
    stored = stored_quantisation(base.config)
    method = stored.get("quant_method", "by an unknown method")
    if method in _UNPACKED:
        if load_in_4bit:
            raise RunError(f"{what} is stored in {method}: drop --load_in_4bit, or use the unquantised model")
        return replace(base, unpacking=Unpacking(method))
    is_nf4 = stored.get("load_in_4bit") and stored.get("bnb_4bit_quant_type") == "nf4"
    if stored and not is_nf4:
        raise RunError(
            f"{what} is quantised ({method}), and only NF4, FP8 and MXFP4 checkpoints can be read: use the "
            "unquantised model, with --load_in_4bit if it is too large"
        )
    if not importlib.util.find_spec("bitsandbytes"):
        raise RunError(f"{what} in 4 bits needs one more package: pip install bitsandbytes")
    if not stored:
        return replace(base, four_bits=settings(base.skeleton()))
    if tensors := weight_files(base.name):
        stored["llm_int8_skip_modules"] = _unquantised(base.skeleton(), tensors)
    return replace(base, four_bits=FourBits(transformers.BitsAndBytesConfig.from_dict(stored)))


def settings(skeleton: Any) -> "FourBits":
    """4 bits for the linear layers in the blocks of this model, and for no others."""
    stacks = (module for module in skeleton.get_decoder().modules() if isinstance(module, nn.ModuleList))
    inside = {module for stack in stacks for module in stack.modules()}
    others = [name for name, module in skeleton.named_modules() if type(module) is nn.Linear and module not in inside]
    chosen = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=[f"{re.escape(name)}$" for name in others],
    )
    return FourBits(chosen)


def _unquantised(skeleton: Any, stored: Iterable[str]) -> list[str]:
    """Patterns for the linear layers that a checkpoint in NF4 stores whole, going by the names of its tensors.

    Its own list may have the names in its files, which transformers changes as it loads a vision model.
    """
    renamings = [one for one in get_model_conversion_mapping(skeleton) if isinstance(one, WeightRenaming)]
    prefix, weights = skeleton.base_model_prefix, skeleton.state_dict()
    packed = (name.removesuffix(".absmax") for name in stored if name.endswith(".weight.absmax"))
    quantised = {rename_source_key(name, renamings, [], prefix, weights)[0] for name in packed}
    linear = (name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear))
    return [f"{re.escape(name)}$" for name in linear if f"{name}.weight" not in quantised]


@dataclass
class Unpacking:
    """See `hooks.WeightFormat`. transformers does the work, and the result is an ordinary model."""

    method: str

    def load_arguments(self, config: Any) -> dict[str, Any]:
        return {"quantization_config": getattr(transformers, _UNPACKED[self.method])(dequantize=True)}

    def after_loading(self, model: Any) -> None:
        model._weight_conversions = None  # or saving it would try to undo the unpacking

    def in_skeleton(self, model: Any) -> None:
        pass

    def dequantise(self, model: Any) -> None:
        pass


@dataclass
class FourBits:
    """See `hooks.WeightFormat`. The model's layers in 4 bits are `Nf4`."""

    chosen: Any  # transformers' BitsAndBytesConfig

    def load_arguments(self, config: Any) -> dict[str, Any]:
        if stored_quantisation(config):
            return {"device_map": {"": "cpu"}, "config": config}
        # A GPU quantises in a fraction of a CPU's time.
        return {"quantization_config": self.chosen, "device_map": {"": ranks.device()}}

    def after_loading(self, model: Any) -> None:
        if model.hf_quantizer.pre_quantized:
            model._weight_conversions = None  # or saving it would try to pack the weights again
        _adopt(model)

    def in_skeleton(self, model: Any) -> None:
        model.hf_quantizer = AutoHfQuantizer.from_config(self.chosen, pre_quantized=False)
        model.hf_quantizer.preprocess_model(model, device_map=None)
        _adopt(model)

    def dequantise(self, model: Any) -> None:
        for name, module in list(model.named_modules()):
            if isinstance(module, Nf4):
                shape = module.out_features, module.in_features
                plain = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
                plain.weight = nn.Parameter(_unpacked(module.weight, module.scales, shape, torch.float32))
                plain.bias = module.bias
                model.set_submodule(name, plain)


def _adopt(model: Any) -> None:
    """Our layers in place of bitsandbytes'. To transformers and PEFT it is then an ordinary model."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Linear4bit":
            model.set_submodule(name, Nf4(module))
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False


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
        output = _Nf4Product.apply(x.reshape(-1, x.shape[-1]), self.weight, self.scales, self.out_features)
        return (output if self.bias is None else output + self.bias).view(*x.shape[:-1], -1)

    def times(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        if onto is not None:
            return onto.add_(_Nf4Product.apply(rows, self.weight, self.scales, self.out_features))
        if rows.is_cpu:
            return self._by_tiles(rows)
        shape, scales = (self.out_features, self.in_features), self.scales.view(torch.float32)
        return torch.ops.bitsandbytes.gemm_4bit(rows, self.weight, shape, scales, _BLOCK, "nf4", self.bias)

    def _by_tiles(self, rows: Tensor) -> Tensor:
        """A CPU has no fused kernel, and the whole weight, unpacked, would go out to memory and come back."""
        size = max(1, _CPU_TILE // self.in_features // _BLOCK) * _BLOCK * self.in_features  # whole rows, whole blocks
        tiles = zip(self.weight.split(size // 2), self.scales.split(size // _BLOCK), strict=True)
        total, outputs = self.out_features * self.in_features, []
        for number, (packed, scales) in enumerate(tiles):
            height = min(size, total - number * size) // self.in_features
            outputs.append(matmul.few_rows(rows, _unpacked(packed, scales, (height, self.in_features), rows.dtype)))
        output = torch.cat(outputs, 1)
        return output if self.bias is None else output.add_(self.bias)


class _Nf4Product(torch.autograd.Function):
    """The weight is unpacked again for the backward pass, so that only one is ever held."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, scales: Tensor, height: int) -> Tensor:
        ctx.weight = packed, scales, (height, rows.shape[1]), rows.dtype  # not saved tensors, as in matmul.py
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
