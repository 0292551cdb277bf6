"""The built-in engine alone: its CUDA graphs beside its plain step, and its speed beside transformers' `generate`."""

import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import lora
from gpu_checks import inputs, machine
from gpu_checks.profile import RandomBase, best_seconds
from gpu_checks.report import Report
from lora_grpo import ranks
from lora_grpo.adapters import Adapter
from lora_grpo.engines.builtin.engine import BuiltinEngine
from lora_grpo.engines.builtin.step import Step
from lora_grpo.errors import first_line
from lora_grpo.model import loading
from lora_grpo.records import Prompt, Reply, Request, Sampling
from lora_grpo.runtime import hardware
from options import Options
from policy import describe

GRAPHS: dict[str, tuple[str, dict[str, Any]]] = {  # a family, and more options
    "graphs/fused": ("qwen3", {}),
    "graphs/long": ("qwen3", {}),
    "graphs/4bit": ("qwen2", {"load_in_4bit": True}),
    "graphs/own_blocks": ("gemma2", {}),
    "graphs/recurrent": ("qwen3_5", {}),
    "graphs/experts": ("qwen3_moe", {}),
}
_MAY_WAIT = "graphs/experts"  # torch's grouped product needs no host only in bf16, and only on some cards
_LONG, _LONG_TOKENS = "graphs/long", 600  # a GPU's step doubles its width after 256 tokens, and again after 512
_QWEN_1_5B: dict[str, Any] = dict(hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, vocab_size=151936)
_SMALL: dict[str, Any] = dict(hidden_size=192, intermediate_size=512, num_hidden_layers=4, vocab_size=8192)


def started(base: loading.Base, model: Any, may_copy: bool = False, cache_bytes: int = 2**32) -> BuiltinEngine:
    """An engine on this model's own weights."""
    skeleton = base.skeleton()
    engine = BuiltinEngine(base, lora.linear(skeleton), list(lora.experts(skeleton)), False, may_copy, cache_bytes)
    engine.load_weights(model.state_dict())
    engine.end_update()
    return engine


def random_adapter(base: loading.Base, rank: int, seed: int) -> Adapter:
    skeleton, generator = base.skeleton(), torch.Generator().manual_seed(seed)
    lora.inject(skeleton, lora.Settings(rank))
    shapes = {name: weight.shape for name, weight in lora.parameters(skeleton).items()}
    return {name: (torch.randn(shape, generator=generator) / 20).to(base.dtype) for name, shape in shapes.items()}


def sampled(engine: BuiltinEngine, prompts: list[list[int]], sampling: Sampling) -> list[Reply]:
    requests = [Request(Prompt(0, "", "", ids, ids, [], "", {}), seed) for seed, ids in enumerate(prompts)]
    engine.submit(requests, sampling)
    return [reply for request in requests for reply in request.replies.result()]


def check_graphs(names: list[str], folder: Path, report: Report) -> None:
    """Without a graph, the plain step is still compared with itself, but the check counts as skipped."""
    for name in names:
        family, more = GRAPHS[name]
        if reason := machine.why_no_nf4() if more.get("load_in_4bit") else "":
            report.skipped(name, reason)
            continue
        opts = Options.given(pretrain=str(inputs.model(family, folder)), **more)
        try:
            with hardware.tuned_for_device(opts):
                graphed, figures = (_compare_long if name == _LONG else _compare)(describe(opts))
        except Exception as error:
            report.failed(name, first_line(error), traceback.format_exc())
            continue
        if graphed.graphs.enabled and graphed.graphs.proved:
            report.ok(name, figures)
        elif ranks.device().type == "cpu":
            report.skipped(name, "a CPU has no graphs")
        elif name == _MAY_WAIT:
            report.skipped(name, "no graph was captured: in this dtype or on this card, experts wait for the host")
        else:
            report.failed(name, "the engine gave up its graphs")


def _compare(base: loading.Base) -> tuple[BuiltinEngine, str]:
    """Replies that end at different times, through a sync and a freed cache."""
    model, prompts = base.weights(), [[*range(5 + 3 * number)] for number in range(3)]
    plain, graphed = engines = started(base, model), started(base, model)
    plain.graphs.enabled, tokens = False, 0
    for version in range(3):
        for engine in engines:
            if version == 2:
                engine.discard(())
            engine.load_adapter(random_adapter(base, 8, version), 2.0)
        tokens += _same_tokens(plain, graphed, prompts, Sampling(4, 40, 0.8, 0.95, base.stop_ids))
    return graphed, f"{tokens} tokens are the plain step's"


def _compare_long(base: loading.Base) -> tuple[BuiltinEngine, str]:
    """Steps that grow wider, and prompts that wait for a slot: first with replies that never stop, then as they do."""
    model, prompts, n = base.weights(), [[*range(5 + 3 * number)] for number in range(5)], 4
    config = base.config.get_text_config()
    a_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * base.dtype.itemsize
    room = 3 * n * _LONG_TOKENS * a_token  # for two groups and their prompts
    plain, graphed = engines = started(base, model, cache_bytes=room), started(base, model, cache_bytes=room)
    plain.graphs.enabled, shapes, run = False, set(), graphed.graphs.run

    def noted(step: Step) -> None:
        shapes.add(step._shape)
        run(step)

    graphed.graphs.run = noted  # type: ignore[method-assign]
    for engine in engines:
        engine.load_adapter(random_adapter(base, 8, 0), 2.0)
    tokens = _same_tokens(plain, graphed, prompts[:2], Sampling(n, _LONG_TOKENS, 0.8, 0.95))
    tokens += _same_tokens(plain, graphed, prompts, Sampling(n, _LONG_TOKENS, 0.8, 0.95, base.stop_ids))
    widths, rows = {shape.width for shape in shapes}, max(shape.rows for shape in shapes)
    assert len(widths) >= 3 and n < rows < n * len(prompts), f"the steps had widths of {widths}, and {rows} rows"
    return graphed, f"{tokens} tokens in {len(widths)} widths, {rows} of {n * len(prompts)} rows at once, are the same"


def _same_tokens(plain: BuiltinEngine, graphed: BuiltinEngine, prompts: list[list[int]], sampling: Sampling) -> int:
    tokens = 0
    for wanted, found in zip(sampled(plain, prompts, sampling), sampled(graphed, prompts, sampling), strict=True):
        assert found.ids == wanted.ids, "graphs sampled other tokens than the plain step"
        torch.testing.assert_close(found.logprobs, wanted.logprobs, rtol=0, atol=1e-3)
        tokens += len(found.ids)
    return tokens


def profile(folder: Path, report: Report) -> None:
    """As a run on one card has it: one copy of the base, and a rank-64 adapter beside it. `generate` has none."""
    on_gpu = torch.cuda.is_available()
    sizes, prompt, tokens = (_QWEN_1_5B, 128, 256) if on_gpu else (_SMALL, 16, 16)
    config = transformers.Qwen2Config(**sizes, num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True)
    opts = Options.given(pretrain=str(inputs.model("qwen2", folder)))
    base = RandomBase(**vars(replace(describe(opts), config=config)))
    model = base.weights().eval()
    engine = started(base, model)
    engine.load_adapter(random_adapter(base, 64, 0), 2.0)

    memory = torch.ones(2**28 if on_gpu else 2**25, device=ranks.device())
    bandwidth = memory.nbytes / best_seconds(memory.sum)
    weights = sum(weight.nbytes for weight in model.parameters())
    a_token = 2 * config.num_hidden_layers * 2 * (config.hidden_size // 12) * base.dtype.itemsize
    report.say(f"Sampling {tokens} tokens from {weights / 1e9:.2g} GB of weights, read at {bandwidth / 1e9:.0f} GB/s.")
    for rows in (8, 64):
        ids = torch.randint(config.vocab_size, (rows // 8, prompt))
        given = dict(do_sample=True, top_k=0, max_new_tokens=tokens, min_new_tokens=tokens, num_return_sequences=8)
        with hardware.tuned_for_device(opts):
            ours = rows * tokens / best_seconds(partial(sampled, engine, ids.tolist(), Sampling(8, tokens)))
        theirs = rows * tokens / best_seconds(partial(model.generate, ids.to(ranks.device()), **given))
        limit = rows * bandwidth / (weights + a_token * (ids.numel() + rows * tokens / 2))
        report.ok(
            f"profile/sampling/{rows}",
            f"{ours:,.0f} tokens/s, {ours / theirs:.1f} times generate's {theirs:,.0f}, and {ours / limit:.0%} of the "
            f"{limit:,.0f} that the bandwidth allows; {'with' if engine.graphs.proved else 'no'} graphs",
        )
