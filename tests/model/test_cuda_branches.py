"""The trainer's and the built-in engine's CUDA code, without a GPU.

Fake CUDA tensors check shapes, dtypes and devices. Values are checked by running the same code on the CPU, with
FlashAttention's documented result in place of its kernel.
"""

import random
import weakref
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from support import ONE_GRADIENT, assert_plain_gradient, flags, run, slow_but
from test_vision import picture_task, processor_output
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import grpo
import lora
import packing
import train_colocate
from lora_grpo import ranks
from lora_grpo.model import attention, patches, paths, prefix_sharing
from lora_grpo.model.attention import Rule
from lora_grpo.model.head import Head
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import Tree
from lora_grpo.records import Group, Prompt, Reply
from options import Options
from policy import describe

CUDA = torch.device("cuda", 0)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        first = output[0] if isinstance(output, tuple | list) else output
        if isinstance(first, torch.Tensor) and not first.is_cpu:
            self.calls[function.overloadpacket.__name__] += 1
        return output


@pytest.fixture
def device(request, monkeypatch):
    device = torch.device(getattr(request, "param", CUDA))
    monkeypatch.setattr(ranks, "device", lambda: device)
    monkeypatch.setattr(ranks, "rank", lambda: 0)
    monkeypatch.setattr(ranks, "size", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    return device


def prompt(number, length=150):
    ids = [*range(length), *[number] * (3 + number)]
    return Prompt(number, "", "", ids, ids, [], "", {})


def groups(count):
    lengths = [2 + number % 5 for number in range(count)]
    replies = [Reply([7] * n, [0.0] * n, True, token_advantages=[1.0] * n) for n in lengths]
    return [Group(prompt(1), replies[::2]), Group(prompt(2), replies[1::2])]


def moved(model, device):
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                dtype = model.config.dtype if weight.is_floating_point() else weight.dtype
                data = torch.empty(weight.shape, dtype=dtype, device=device)
                module._parameters[name] = torch.nn.Parameter(data, weight.requires_grad)
        for name, buffer in module._buffers.items():
            module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype, device=device)
    return model


@pytest.mark.parametrize(
    ("device", "family", "dtype", "kernel"),
    slow_but(
        [("cuda:0", "qwen2", "bf16", True)],
        [("cuda:0", family, "bf16", True) for family in ("qwen2", "qwen3_5_moe", "gemma4")]
        + [("cuda:0", "qwen2", "fp32", False), ("cuda:0", "gpt_oss", "bf16", False)]
        + [("meta", "sliding", "bf16", True), ("meta", "qwen3_5_moe", "bf16", True), ("meta", "gemma2", "bf16", False)],
    ),
    indirect=["device"],
)
def test_a_pass_makes_as_many_calls_for_forty_replies_as_for_four(model, device, family, dtype, kernel):
    opts = Options(pretrain=str(model(family)), dtype=dtype)
    base = describe(opts)
    policy = base.weights()
    lora.inject(policy, lora.Settings(rank=4))
    patches.for_training(
        policy,
        lora.blocks(policy),
        lora.layers(policy),
        lora.experts(policy),
        base.experts_hook,
        patches.NO_MEMORY_OPTIONS,
    )
    prefix_sharing.share(policy)
    calls = []
    with FakeTensorMode(allow_non_fake_inputs=True):
        moved(policy, device)
        for count in (4, 40):
            ((batch,),) = packing.plan(groups(count), base, replace(opts, train_batch_size=None))
            with Counting() as counting:
                logp, entropy = paths.of(base).logprobs(policy, batch, 0.7, True)
            calls.append(counting.calls)
            assert logp.shape == entropy.shape == batch.advantage.shape and logp.dtype == torch.float32
            if device.type == "meta":  # autograd asks the driver about any CUDA tensor, a fake one too
                (logp * batch.advantage + entropy).sum().backward()
                assert all(matrix.grad.shape == matrix.shape for matrix in lora.parameters(policy).values())
    assert calls[0] == calls[1] and bool(calls[0]["_flash_attention_forward"]) == kernel


def test_scores_are_fp32_and_the_heads_slices_fit_the_tensor_cores(device):
    with FakeTensorMode(), torch.no_grad():
        x = torch.empty(3, 2, 5, 16, dtype=torch.bfloat16, device=device)
        assert attention.products(x, x).dtype == torch.float32
        head = Head(torch.nn.Linear(3584, 152064, bias=False, dtype=torch.bfloat16, device=device))
        hidden = torch.empty(4001, 3584, dtype=torch.bfloat16, device=device)
        widths = [len(rows) for _, rows, _, _ in head.slices(hidden, 1.0)]
    assert len(widths) > 1 and sum(widths) == 152064 and not any(width % 256 for width in widths)


def test_bf16_scores_are_not_rounded_to_bf16():
    query, key = (3 * torch.randn(2, 1, 8, 64, generator=torch.Generator().manual_seed(0))).bfloat16()
    wanted = (query.double() @ key.double().mT / 8).float()
    torch.testing.assert_close(attention.products(query, key) / 8, wanted, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_adam_offload_takes_the_moments_off_the_device_between_steps(llama, tmp_path, monkeypatch):
    def note_devices(state, seen):
        seen += [moment.device.type for moment in state.values()]
        return 0.0  # in place of an update, as its norm

    for more, resting in (("--adam_offload", "cpu"), ("", "cuda")):
        with (
            train_colocate.start(Options.parse(flags(llama, tmp_path / resting, more))) as started,
            monkeypatch.context() as patch,
        ):
            trainer, seen = started.trainer, []
            patch.setattr(ranks, "device", lambda: CUDA)
            patch.setattr(torch.cuda, "synchronize", lambda *_: None)
            with FakeTensorMode():
                state = {name: torch.empty(4, device=CUDA) for name in ("exp_avg", "exp_avg_sq")}
                trainer.optimizer.state[next(iter(trainer.policy.adapter.values()))] = state
                patch.setattr(trainer, "apply", partial(note_devices, state, seen))
                for step in (1, 2):
                    trainer.train([[]], grpo.pass_loss, step, 0.0)
                    note_devices(state, seen)
        assert seen == ["cuda", "cuda", resting, resting] * 2


def flash_as_documented(query, key, value, queries, keys, rule):
    """Sequence by sequence; the causal mask and the window are aligned to the last key."""
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(queries.bounds.tolist()), pairwise(keys.bounds.tolist()), strict=True):
        assert q1 - q0 <= queries.longest and k1 - k0 <= keys.longest
        behind = torch.arange(q0 - q1, 0)[:, None] - torch.arange(k0 - k1, 0)
        mask = (behind >= 0) & (behind < (rule.window or k1))
        q, k, v = (x.transpose(0, 1) for x in (query[q0:q1], key[k0:k1], value[k0:k1]))
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def as_on_a_gpu(monkeypatch, flash):
    monkeypatch.setattr(Tree, "_segment_by_segment", Tree._in_few_calls)
    monkeypatch.setattr(attention, "flash_can", lambda *_: flash)
    monkeypatch.setattr(attention, "flash", flash_as_documented)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flash"),
    [("qwen2_5_vl", True), ("sliding", True), ("gemma3", False), ("gpt_oss", False), ("gemma2", False)],
)
def test_the_gpus_layouts_give_the_plain_gradient(model, family, flash, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch, flash)
    sees = family in ("qwen2_5_vl", "gemma3")
    out = run(model(family), tmp_path, ONE_GRADIENT + (f" --prompt_data {picture_task(tmp_path)}" if sees else ""))
    assert_plain_gradient(model(family), out, processor_output(model(family), tmp_path) if sees else lambda reply: None)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("way", ["flash", "masks", "cap and sinks", "images"])
@pytest.mark.parametrize("seed", slow_but([0], range(2)))
def test_segments_that_share_a_copy_of_their_keys_see_only_their_own_lineage(monkeypatch, seed, way, window):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    earlier = Segment([0] * 90)  # of another pass, as in the built-in engine
    segments = [Segment([0] * 150), Segment([0] * 70)]
    for _ in range(80):
        parent = draw.choice([earlier, *segments[:8]])
        segments.append(Segment([0] * draw.choice([1, 2, 3, 5, 8, 70]), parent))
    everything = [*segments, earlier]
    tokens = [(segment, at) for segment in everything for at in range(segment.start, segment.end)]
    size = len(tokens) - 90
    query, key, value = inputs = [
        torch.randn(1, heads, length, 8, dtype=torch.float32, requires_grad=True)
        for heads, length in [(4, size), (2, len(tokens)), (2, len(tokens))]
    ]
    rule = Rule(0.3, window, 2.0, torch.randn(4)) if way == "cap and sinks" else Rule(0.3, window)
    ahead = {one: torch.full((len(one.ids),), one.end - 1) for one in segments[::3] if way == "images"}

    below = torch.tensor([[other in one.lineage() for other in everything] for one in everything])
    number, at = torch.tensor([(everything.index(one), at) for one, at in tokens]).T
    up_to = torch.tensor([one.end - 1 if one in ahead else at for one, at in tokens])
    sees = below[number][:, number] & (at <= up_to[:, None]) & (at > at[:, None] - (window or len(tokens)))
    scores = 0.3 * query @ key.repeat_interleave(2, 1).mT
    scores = (2 * (scores / 2).tanh() if rule.cap else scores).exp() * sees[:size]
    sinks = 0 if rule.sinks is None else rule.sinks.exp()[:, None, None]
    wanted = (scores / (scores.sum(-1, keepdim=True) + sinks) @ value.repeat_interleave(2, 1)).transpose(1, 2)

    as_on_a_gpu(monkeypatch, way == "flash")
    monkeypatch.setattr("lora_grpo.model.tree._FEW_KEYS", 0)
    monkeypatch.setattr("lora_grpo.model.tree._COPIES", 4)
    earlier.keys_values[0] = key[0, :, size:], value[0, :, size:]
    tree = Tree(segments, torch.device("cpu"))
    tree.sees_ahead = ahead
    found = tree.attend(0, query, key[:, :, :size], value[:, :, :size], rule)
    weights = torch.randn_like(wanted)
    found, wanted = ((x, *torch.autograd.grad(x, inputs, weights)) for x in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


class Memory(TorchDispatchMode):
    """The most bytes that tensors on the device held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        for x in output if isinstance(output, tuple | list) else [output]:
            if isinstance(x, torch.Tensor) and not x.is_cpu:
                self.live.add(x.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return output


@pytest.mark.parametrize("device", ["meta"], indirect=True)
@pytest.mark.parametrize("flash", [True, False])
def test_attentions_memory_follows_the_tokens_behind_a_long_prefix(device, monkeypatch, flash):
    calls = []

    def fused(query, key, value, mask, **_):  # what CUDA runs. On this device, torch would spell out all scores
        calls.append(mask.shape)
        mask = mask.expand(-1, query.shape[1], -1, -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True)[0]

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused)
    monkeypatch.setattr(attention, "flash_can", lambda *_: flash)
    root = Segment([0] * 8000)
    prompts = [Segment([0] * 20, root) for _ in range(64)]
    replies = [Segment([0] * (1 + number), prompt) for prompt in prompts for number in range(8)]
    tree = Tree([root, *prompts, *replies], device)
    like = dict(dtype=torch.bfloat16, device=device, requires_grad=True)
    with Memory() as memory:
        inputs = [torch.empty(1, heads, tree.size, 128, **like) for heads in (28, 4, 4)]  # Qwen2.5-7B's
        output = tree.attend(0, *inputs, Rule(0.1))
        forward_calls = len(calls)
        output.sum().backward()
    a_tokens_activations = 4 * (4 * 18944 + 12 * 3584)  # in one layer
    assert memory.peak < a_tokens_activations * tree.size and forward_calls <= 4
