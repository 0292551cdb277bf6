"""What each fast path gains on a real model: python scripts/fast_paths.py [MODEL]

Each variant has its own trainer and engine in this one process. They take turns, and each one's best time counts, so
that a machine's slow moments do not decide. A fast path stays only if it gains a tenth in sampling or in training.
"""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gpu_checks.sampling import sampled

import engine
import grpo
import lora
import packing
from lora_grpo import ranks
from lora_grpo.records import Group, Prompt, Reply, Sampling
from lora_grpo.runtime import hardware
from options import Options
from policy import describe, load_policy, lora_settings
from sync import Sync
from trainer import Trainer

_WITHOUT: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "nothing": nullcontext,
    "fused.py": partial(patch, "lora_grpo.engines.builtin.fused.FUSED", ""),
    "oneDNN": partial(patch, "lora_grpo.model.matmul._ONEDNN", False),
}
_PROMPTS, _PROMPT_TOKENS, _REPLIES, _REPLY_TOKENS, _ROUNDS = 2, 64, 8, 48, 4


def _phases(opts: Options) -> dict[str, Callable[[], Any]]:
    base, settings = describe(opts), lora_settings(opts)
    skeleton = base.skeleton()
    layers = lora.targets(skeleton, settings)
    opts = engine.choose(opts, base, settings, layers, has_images=False)
    trainer = Trainer(load_policy(base, settings, opts), opts)
    sampler: Any = engine.start(base, skeleton, layers, opts, cache_bytes=2**30)
    Sync(trainer.policy, settings, sampler, opts).publish(0)

    ids = torch.randint(
        1000, (_PROMPTS + _REPLIES, _PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)
    ).tolist()
    replies = [Reply(row[:_REPLY_TOKENS], [0.0] * _REPLY_TOKENS, True, reward=row[0]) for row in ids[_PROMPTS:]]
    groups = [Group(Prompt(0, "", "", ids[0], ids[0], [], "", {}), replies)]
    grpo.assign_advantages(groups, opts)
    return {
        "sampling": lambda: sampled(sampler, ids[:_PROMPTS], Sampling(_REPLIES, _REPLY_TOKENS)),
        "training": lambda: trainer.train(packing.plan(groups, base, opts), grpo.pass_loss, 1, 0.0),
    }


def _main(model: str = Options.pretrain) -> None:
    opts = Options.given(pretrain=model, engine_type="builtin")
    ranks.start()
    best: dict[tuple[str, str], float] = {}
    with hardware.tuned_for_device(opts):
        variants = {}
        for name, without in _WITHOUT.items():
            with without():
                variants[name] = _phases(opts)
        for name, phases in [*variants.items()] * _ROUNDS:
            for phase, work in phases.items():
                with _WITHOUT[name]():
                    began = time.perf_counter()
                    work()
                    ranks.wait_for_device()
                best[name, phase] = min(time.perf_counter() - began, best.get((name, phase), float("inf")))
    for (name, phase), seconds in best.items():
        print(f"{phase} without {name:10}{seconds:6.2f} s, {seconds / best['nothing', phase]:.2f} times as long")


if __name__ == "__main__":
    _main(*sys.argv[1:])
