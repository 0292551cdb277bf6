"""Time one training pass of a model with Qwen2.5-7B's shapes, beside plain transformers and PEFT on the same tokens.

Both train the same layers in the same dtype, with gradient checkpointing, and end with a step of AdamW.
Plain PEFT takes one group at a time, and computes the prompt for each reply.
"""

import gc
import multiprocessing
import resource
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import grpo
import lora
import packing
from gpu_checks import inputs
from gpu_checks.report import Report
from lora_grpo import ranks
from lora_grpo.errors import first_line
from lora_grpo.model import loading
from lora_grpo.records import Group, Prompt, Reply
from lora_grpo.runtime import hardware
from options import Options
from policy import describe, load_policy
from trainer import Trainer

_RANK = 64
_TIMED_PASSES = 3
_SMALL = dict(hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_key_value_heads=2)


@dataclass
class Work:
    config: Any
    replies: int  # to one prompt
    prompt_tokens: int
    reply_tokens: int

    @property
    def tokens(self) -> int:
        """With the prompt counted for each reply."""
        return self.replies * (self.prompt_tokens + self.reply_tokens)

    def ids(self) -> torch.Tensor:
        """[replies, prompt and reply]"""
        shape = (self.replies, self.prompt_tokens + self.reply_tokens)
        ids = torch.randint(self.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        ids[:, : self.prompt_tokens] = ids[0, : self.prompt_tokens]
        return ids

    def operations(self, shared: bool) -> float:
        """In products with frozen weights, forward and backward. Attention and recomputation count as overhead."""
        config = self.config
        head_width = config.hidden_size // config.num_attention_heads
        widths = 2 * config.hidden_size + 2 * head_width * config.num_key_value_heads + 3 * config.intermediate_size
        reply_tokens = self.replies * self.reply_tokens
        tokens = self.prompt_tokens + reply_tokens if shared else self.tokens
        return 4 * config.hidden_size * (tokens * widths * config.num_hidden_layers + reply_tokens * config.vocab_size)


def qwen_7b(layers: int = 28) -> Any:
    """A config with Qwen2.5-7B's shapes."""
    widths = dict(hidden_size=3584, intermediate_size=18944, num_attention_heads=28, num_key_value_heads=4)
    return transformers.Qwen2Config(**widths, num_hidden_layers=layers, vocab_size=152064)


def run(folder: Path, report: Report) -> None:
    if torch.cuda.is_available():
        work = Work(qwen_7b(), 8, 512, 512)
    else:
        work = Work(transformers.Qwen2Config(**_SMALL, num_hidden_layers=4, vocab_size=8192), 4, 128, 64)
    model = inputs.model("qwen2", folder)
    opts = Options.given(pretrain=model, micro_train_tokens=work.tokens, gradient_checkpointing=True)
    base = replace(describe(opts), config=work.config)
    rate = _matmul_rate(base.dtype)
    report.say(
        f"{work.config.num_hidden_layers} layers of width {work.config.hidden_size} in {base.dtype}, rank {_RANK}; "
        f"{work.replies} replies of {work.reply_tokens} tokens to a prompt of {work.prompt_tokens}. "
        f"Large products run at {rate / 1e12:.3g} TFLOP/s here."
    )
    for name, prepare in {"lora-grpo": _ours, "plain-peft": _plain}.items():
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # for a peak of its own
                seconds, peak = fresh.submit(_measure, prepare, work, base, opts).result()
        except torch.OutOfMemoryError:
            report.skipped(f"profile/{name}", "it does not fit this GPU")
        except Exception as error:
            report.failed(f"profile/{name}", first_line(error), traceback.format_exc())
        else:
            share = work.operations(shared=prepare is _ours) / seconds / rate
            figures = f"{work.tokens / seconds:,.0f} tokens/s, peak {peak / 1e9:.1f} GB, {share:.0%} of the matmul rate"
            report.ok(f"profile/{name}", figures)


class RandomBase(loading.Base):
    def weights(self) -> Any:
        with ranks.device():
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=self.dtype)
        model.name_or_path = self.name  # a fingerprint is read from there
        return model


def _ours(work: Work, base: loading.Base, opts: Any) -> Callable[[], Any]:
    ranks.start()
    trainer = Trainer(load_policy(base, lora.Settings(_RANK), opts), opts)
    ids = work.ids().tolist()
    prompt_ids = ids[0][: work.prompt_tokens]
    prompt = Prompt(0, "the profile's prompt", "", prompt_ids, prompt_ids, images=[], answer="", row={})
    replies = [
        Reply(row[work.prompt_tokens :], [0.0] * work.reply_tokens, finished=True, reward=number % 2)
        for number, row in enumerate(ids)
    ]
    groups = [Group(prompt, replies)]
    grpo.assign_advantages(groups, opts)
    return lambda: trainer.train(packing.plan(groups, base, opts), grpo.pass_loss, 1, opts.actor_learning_rate)


def _plain(work: Work, base: loading.Base, opts: Any) -> Callable[[], Any]:
    model = base.weights().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5, fused=True)
    ids = work.ids().to(ranks.device())
    advantages = (-1) ** torch.arange(work.replies, device=ids.device)[:, None]

    def train() -> None:
        logits = model(ids[:, :-1], logits_to_keep=work.reply_tokens, use_cache=False).logits.float()
        logp = logits.gather(2, ids[:, work.prompt_tokens :, None])[..., 0] - logits.logsumexp(2)
        (-advantages * logp).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def _measure(prepare: Callable[..., Callable[[], Any]], work: Work, base: Any, opts: Any) -> tuple[float, float]:
    """Seconds for a pass, and the peak in bytes: of torch's GPU memory, or of the whole process on a CPU."""
    with hardware.tuned_for_device(opts) if prepare is _ours else nullcontext():
        train = prepare(work, RandomBase(**vars(base)), opts)
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        seconds = best_seconds(train)
    if torch.cuda.is_available():
        return seconds, torch.cuda.max_memory_allocated()
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _matmul_rate(dtype: torch.dtype) -> float:
    """Operations a second."""
    side = 8192 if torch.cuda.is_available() else 1024
    square = torch.randn(side, side, dtype=dtype, device=ranks.device())
    return 2 * side**3 / best_seconds(lambda: square @ square)


def best_seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(1 + _TIMED_PASSES):
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])  # the first warms up
