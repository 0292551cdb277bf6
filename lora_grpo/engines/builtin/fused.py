"""The blocks of Llama and its like in a third of the launches. Other families keep transformers' own.

Layers that read the same input are one product, and so are their adapters' A and B. Queries and keys turn
together, and a residual is added by the product before it.
On two cores of an AMD EPYC, SmolLM2-135M samples 1.16 times as fast for it (`scripts/fast_paths.py`).
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_grpo import adapters
from lora_grpo.adapters import Adapter
from lora_grpo.engines.builtin.step import Step
from lora_grpo.model import matmul
from lora_grpo.model.attention import Rule
from lora_grpo.model.linear import Frozen

# The classes of transformers whose forward `Block` equals.
FUSED = """LlamaDecoderLayer MistralDecoderLayer Qwen2DecoderLayer Qwen2MoeDecoderLayer Qwen3DecoderLayer
    Qwen3MoeDecoderLayer Qwen2VLDecoderLayer Qwen2_5_VLDecoderLayer Qwen3VLTextDecoderLayer"""
_WORTH_PACKING = 2**16  # numbers in a weight. For fewer, a call to oneDNN costs more than it saves


class Product:
    """Linear layers that read the same input, with their outputs side by side."""

    def __init__(self, layers: dict[str, Frozen]) -> None:
        self.layers = layers
        self.widths = [layer.out_features for layer in layers.values()]
        self._weight: Tensor | None = None  # of all layers, if a copy is allowed: packed, or else [in, out]
        self._bias: Tensor | None = None
        self._lora: tuple[Tensor, Tensor] | None = None  # A as [in, ranks], and B as [ranks, out]

    def is_complete(self) -> bool:
        return not any(weight.is_meta for layer in self.layers.values() for weight in layer.parameters())

    def join(self) -> None:
        """Take over the weights that the layers have been sent since the last time."""
        layers = list(self.layers.values())
        parts: list[Tensor] = [layer.weight for layer in layers]
        if all(part.is_meta for part in parts):
            return
        if self._weight is not None and any(part.is_meta for part in parts):
            olds = (self._weight.to_dense() if self._weight.is_mkldnn else self._weight.T).split(self.widths)
            parts = [old if part.is_meta else part for part, old in zip(parts, olds, strict=True)]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0].detach()
        weight = matmul.packed(weight) if weight.numel() >= _WORTH_PACKING else weight
        self._weight = weight if weight.is_mkldnn else weight.T
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        for layer in layers:
            layer.weight = nn.Parameter(layer.weight.to("meta"), requires_grad=False)

    def discard(self, names: Collection[str]) -> None:
        if all(adapters.weight_name(name) in names for name in self.layers):
            self._weight = None

    def take(self, adapter: Adapter, scale: float) -> None:
        """Move these layers' A and B out of `adapter`. From the second time on they go into the same tensors."""
        ours = {name: adapters.pair(adapter, name) for name in self.layers if f"{name}.lora_A.weight" in adapter}
        if not ours:
            return
        a = torch.cat([a for a, _ in ours.values()])
        widths = zip(self.layers, self.widths, strict=True)
        b = torch.block_diag(*(ours[name][1] if name in ours else a.new_zeros(width, 0) for name, width in widths))
        if self._lora:
            self._lora[0].copy_(a.T)
            self._lora[1].copy_(b.T)
        else:
            self._lora = a.T, b.T
        self._scale = scale
        for name in ours:
            del adapter[f"{name}.lora_A.weight"], adapter[f"{name}.lora_B.weight"]

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """[tokens, in] to [tokens, out], plus `onto`, which it may overwrite."""
        if self._weight is not None:
            output = _linear(x, self._weight, self._bias, onto)
        else:
            parts = [layer.times(x) for layer in self.layers.values()]
            output = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            output = output if onto is None else onto.add_(output)
        if self._lora:
            output.addmm_(torch.mm(x, self._lora[0]), self._lora[1], alpha=self._scale)
        return output


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, onto: Tensor | None) -> Tensor:
    if weight.is_mkldnn:
        if onto is None:
            return matmul.linear(x, weight, bias)
        return torch.ops.mkldnn._linear_pointwise.binary(x, onto, weight, bias, "add")
    if onto is None:
        return torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight)
    return (onto if bias is None else onto.add_(bias)).addmm_(x, weight)


class _SharedRotary:
    """Rotary positions, as what each half of a head adds to both halves. All blocks of a pass share the factors."""

    def __init__(self) -> None:
        self._cos: Tensor | None = None

    def __call__(self, x: Tensor, value_heads: int, cos: Tensor, sin: Tensor) -> Tensor:
        """To [tokens, heads, dim]. The last heads are values and stay as they are: keys and values come out joined."""
        tokens, half = x.shape[0], cos.shape[2] // 2
        first, second = x.view(tokens, -1, 2, half).split_with_sizes((1, 1), 2)
        if cos is not self._cos:
            c, s, heads = cos[0, :, None, :half], sin[0, :, None, :half], first.shape[1] - value_heads
            c = F.pad(c.expand(-1, heads, -1), (0, 0, 0, value_heads), value=1)
            s = F.pad(s.expand(-1, heads, -1), (0, 0, 0, value_heads))
            self._cos, self._factors = cos, torch.stack([c, s, -s, c], 2).split(2, 2)
        return (first * self._factors[0]).addcmul_(second, self._factors[1]).flatten(2)


class Block:
    """The forward of one decoder layer, on a tree or a decode step. It may overwrite its input."""

    def __init__(self, block: Any, name: str, rotation: _SharedRotary) -> None:
        def product(owner: str, *layers: str) -> Product:
            return Product({f"{name}.{owner}.{one}": block.get_submodule(f"{owner}.{one}") for one in layers})

        attention = block.self_attn
        self._attention, self._mlp, self._rotation = attention, block.mlp, rotation
        self._norms = block.input_layernorm, block.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._heads = [layer.out_features // attention.head_dim for layer in (attention.q_proj, attention.k_proj)]
        self.products = [product("self_attn", "q_proj", "k_proj", "v_proj"), product("self_attn", "o_proj")]
        if hasattr(block.mlp, "gate_proj"):  # else it has experts
            self.products += [product("mlp", "gate_proj", "up_proj"), product("mlp", "down_proj")]
            self._activation = block.mlp.act_fn.forward

    def __call__(
        self, hidden: Tensor, *, attention_mask: Any, position_embeddings: Sequence[Tensor], tree: Any, **_: Any
    ) -> Tensor:
        (qkv, out, *mlp), x = self.products, hidden[0]
        rule = Rule(self._attention.scaling, attention_mask.window)
        x = out(self._attend(qkv(_normed(x, self._norms[0])), position_embeddings, tree, rule), x)
        normed = _normed(x, self._norms[1])
        if not mlp:
            return self._mlp(normed[None]).add_(x)
        gate, up = mlp[0](normed).split_with_sizes(mlp[0].widths, 1)
        return mlp[1](self._activation(gate).mul_(up), x)[None]

    def _attend(self, heads: Tensor, rotary: Sequence[Tensor], tree: Any, rule: Rule) -> Tensor:
        (queries, keys), layer = self._heads, self._attention.layer_idx
        if self._head_norms:
            query, key, value = heads.view(len(heads), queries + 2 * keys, -1).split((queries, keys, keys), 1)
            heads = torch.cat([*map(_normed, (query, key), self._head_norms), value], 1)
        heads = self._rotation(heads, keys, *rotary)
        if isinstance(tree, Step):
            query, keys_values = heads.split_with_sizes((queries, 2 * keys), 1)
            return tree.read(layer, query, keys_values, keys, rule)
        query, key, value = heads.transpose(0, 1)[None].split((queries, keys, keys), 1)
        key, value = key.clone(), value.clone()  # the tree keeps them, and a view would keep the queries too
        return tree.attend(layer, query, key, value, rule).reshape(len(heads), -1)


def _normed(x: Tensor, norm: Any) -> Tensor:
    weight = norm.weight
    return torch.rms_norm(x, weight.shape, weight, norm.variance_epsilon)


def fuse(model: Any) -> list[Product]:
    """Replace the forward of the blocks that are known, in a model that reads a tree."""
    rotation, products = _SharedRotary(), []
    for name, module in model.named_modules():
        if type(module).__name__ in FUSED.split():
            module.forward = block = Block(module, name, rotation)
            products += block.products
    return products
