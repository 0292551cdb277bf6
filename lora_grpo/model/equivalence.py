"""Whether a model can share prefixes: not by its name, but by comparing the result with its own forward.

The comparison is in fp32 whatever the run's dtype, so that rounding hides no fault. It is short, and
what only a long sequence would show is checked by other means: the config's kinds of layer and of
position, the model's masks at far places, and its treatment of large logits.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lora_grpo.errors import first_line
from lora_grpo.model import prefix_sharing
from lora_grpo.model.attention import Rule
from lora_grpo.model.head import Head
from lora_grpo.model.prefix_sharing import Unshareable
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import Recurrence, Tree

_KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention"}
_TOLERANCE = 1e-3  # of a log-prob. Rounding in fp32 reaches 1e-4; a reply that sees its neighbour is off by far more
_TRIES_WITH_EXPERTS = 3  # rounding can tip one token to another expert, while a fault shows in every try
_FAR = 2**20  # a place beyond any window
_PLAIN_IDS = 128  # no tokenizer puts its image tokens this early


def objection(config: Any) -> str:
    """What the config alone has against sharing; empty if nothing."""
    text = config.get_text_config()
    if unknown := set(getattr(text, "layer_types", None) or ()) - _KNOWN_LAYERS:
        return f"it has layers of an unknown kind, {min(unknown)}"
    rope = getattr(text, "rope_parameters", None) or {}
    kinds = {one.get("rope_type") for one in (rope, *rope.values()) if isinstance(one, dict)}
    if kinds & {"dynamic", "longrope"} or getattr(text, "attn_temperature_tuning", False):
        return "its positions depend on the length of the sequence"
    return ""


def fallback_reason(model: Any, blocks: Any, device: torch.device) -> str:
    """The reason to fall back to the plain path; empty if there is none.

    It tries `prefix_sharing.share` on the whole, unsharded model. If it gives a reason, the model is as it was.
    """
    if reason := objection(model.config):
        return reason
    has_experts = any(name.endswith(".experts") for name, _ in blocks.named_modules())
    for seed in range(_TRIES_WITH_EXPERTS if has_experts else 1):
        if not (reason := _try(model, blocks, device, seed)):
            break
    return reason


def _try(model: Any, blocks: Any, device: torch.device, seed: int) -> str:
    config = model.get_decoder().config
    own_attention = config._attn_implementation
    try:
        with torch.no_grad(), _in_fp32_with_noise(model, blocks, device):
            _compare(model, blocks, device, seed)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a family that nobody has seen can fail in any way
        config._attn_implementation = own_attention
        return str(error) if isinstance(error, Unshareable) else f"its layers cannot read a tree ({first_line(error)})"
    return ""


def _compare(model: Any, blocks: Any, device: torch.device, seed: int) -> None:
    """Raise `Unshareable` unless a small tree of random tokens gives the log-probs of the model's own forward."""
    generator = torch.Generator().manual_seed(seed)

    def segment(length: int, parent: Segment | None = None) -> Segment:
        highest = min(_PLAIN_IDS, model.get_input_embeddings().num_embeddings)
        return Segment(torch.randint(highest, (length,), generator=generator).tolist(), parent)

    common = segment(4)
    prompts = [segment(2, common), segment(5, common)]
    replies = [segment(6, prompts[0]), segment(3, prompts[0]), segment(1, prompts[1]), segment(3, prompts[1])]
    wanted = _own_logprobs(model, replies, device)

    prefix_sharing.share(model)
    tree = _WatchedTree([common, *prompts, *replies], device)
    found = Head.of(model).logits(prefix_sharing.hidden_states(model, None, tree)[-len(wanted) :]).log_softmax(-1)
    if sorted(tree.layers) != list(range(len(blocks))):
        raise Unshareable("tokens meet in a kind of layer that is not known here")
    if not (gap := (found - wanted).abs().mean(1).max().item()) <= _TOLERANCE:
        raise Unshareable(f"shared prompts would change its log-probs by {gap:.2g}")


def _own_logprobs(model: Any, replies: Sequence[Segment], device: torch.device) -> Tensor:
    """Of the whole vocabulary, at each token of each reply. One more row shows what becomes of large logits."""
    rows = [torch.tensor([token for above in reply.lineage() for token in above.ids]) for reply in replies]
    ids = nn.utils.rnn.pad_sequence([*rows, rows[0]], batch_first=True).to(device)
    head = Head.of(model)
    ramp = torch.linspace(-200, 200, len(head.linear.weight), device=device)

    def plant_ramp(module: nn.Module, inputs: Any, output: Tensor) -> None:
        output[-1] = ramp

    with head.linear.register_forward_hook(plant_ramp):
        logits = model(input_ids=ids, use_cache=False).logits
    if not torch.allclose(logits[-1, 0], head.finished(ramp), rtol=1e-4, atol=1e-4):
        raise Unshareable("it changes its logits after the head in an unknown way")
    return torch.cat([logits[row, reply.start : reply.end] for row, reply in enumerate(replies)]).log_softmax(-1)


class _WatchedTree(Tree):
    """Notes which layers ask for it, and checks that each mask is causal within its window, far away too."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        super().__init__(segments, device)
        self.layers: list[int] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        assert rule.sees
        self.layers.append(layer)
        keys, zero = torch.arange(_FAR + 2, device=query.device), query.new_zeros((), dtype=torch.long)
        wanted = (keys <= _FAR) & (keys > _FAR - (rule.window or _FAR + 1))
        if not torch.equal(rule.sees(zero, zero, zero + _FAR, keys), wanted):
            raise Unshareable("its attention is neither causal nor a sliding window")
        return super().attend(layer, query, key, value, rule)

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        self.layers.append(layer)
        return super().recur(layer, recurrence, inputs)


@contextmanager
def _in_fp32_with_noise(model: Any, blocks: Any, device: torch.device) -> Iterator[None]:
    """The language model on `device`, with a non-zero adapter. Only the block that is running is there."""
    running = ExitStack()
    in_blocks = set(_tensors(blocks))
    rest = {*_tensors(model.get_decoder()), *_tensors(model.get_output_embeddings())} - in_blocks

    def enter(block: nn.Module, inputs: Any) -> None:
        running.enter_context(_replaced({x: _upcast(x, device) for x in _tensors(block)}))

    with ExitStack() as stack:
        stack.enter_context(_replaced(_noisy_lora_b(blocks.named_parameters())))
        stack.enter_context(_replaced({x: _upcast(x, device) for x in rest}))
        stack.enter_context(running)
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(enter))
            stack.enter_context(block.register_forward_hook(lambda *_: running.close()))
        yield


def _noisy_lora_b(adapter: Iterable[tuple[str, Tensor]]) -> dict[Tensor, Tensor]:
    """A fresh adapter's B is zero, which would hide a layer that leaves the adapter out."""
    generator = torch.Generator().manual_seed(0)
    return {
        matrix: matrix + 0.003 * torch.randn(matrix.shape, generator=generator).to(matrix.device)
        for name, matrix in adapter
        if ".lora_B." in name
    }


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def _upcast(tensor: Tensor, device: torch.device) -> Tensor:
    moved = tensor.data.to(device)
    return moved.float() if moved.is_floating_point() else moved


@contextmanager
def _replaced(values: dict[Tensor, Tensor]) -> Iterator[None]:
    own = {tensor: tensor.data for tensor in values}
    for tensor, value in values.items():
        tensor.data = value
    try:
        yield
    finally:
        for tensor, value in own.items():
            tensor.data = value
