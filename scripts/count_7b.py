"""Count what one rank does in one step of the 7B launcher, with no GPU: python scripts/count_7b.py

The real trainer, FSDP2 and adapter sync run as rank 0 of 8, on tensors that have shapes and no values, and take
the branches that they take on CUDA. Sampling and the vision tower are left out.
docs/reference/performance.md has the counts.
"""

import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import AsyncMock, Mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gpu_checks import counting, inputs
from gpu_checks.profile import RandomBase, qwen_7b

import ckpt
import fsdp
import grpo
import packing
from lora_grpo.adapters import Adapter
from lora_grpo.engines.sglang.engine import SglangEngine
from lora_grpo.records import Group, Prompt, Reply
from lora_grpo.runtime.emergency import EmergencyCheckpoint
from options import Options
from policy import describe, load_policy, lora_settings
from sync import Sync
from trainer import Trainer

_RANKS = 8
_CARD_BYTES = 75e9  # of an 80 GB card, beside the CUDA contexts and a sleeping engine
_PROMPT_TOKENS, _REPLY_TOKENS = (200, 600), (100, 900)  # each is drawn evenly from its range
_FLAGS = """--dtype bf16 --lora_rank 128 --rollout_batch_size 128 --n_samples_per_prompt 8 --train_batch_size 128
    --use_kl_loss --gradient_checkpointing --micro_train_tokens 18432 --adam_offload --enable_engine_sleep
    --sync_method adapter"""


def _as_sglang_does(halves: Adapter, scale: float) -> None:
    SglangEngine.load_adapter(Mock(_pool=AsyncMock()), halves, scale)  # with the copies off the device, and no server


def _groups(opts: Options) -> list[Group]:
    rng, groups = random.Random(0), []
    for number in range(opts.rollout_batch_size):
        ids = rng.choices(range(1000), k=rng.randint(*_PROMPT_TOKENS))
        lengths = [rng.randint(*_REPLY_TOKENS) for _ in range(opts.n_samples_per_prompt)]
        replies = [Reply([1] * length, [0.0] * length, True, reward=rng.random()) for length in lengths]
        groups.append(Group(Prompt(number, "", "", ids, ids, [], "", {}), replies))
    return groups


def _step(trainer: Trainer, sync: Sync, saver: ckpt.Saver, opts: Options) -> Iterator[str]:
    """A step without its sampling, which stops to name each stage that it has done."""
    groups = _groups(opts)
    grpo.assign_advantages(groups, opts)
    sync.before_training()
    updates = packing.plan(groups, trainer.policy.base, opts)
    trainer.train(updates, grpo.pass_loss, 1, opts.actor_learning_rate)
    yield f"old and reference log-probs, and {len(updates)} updates in {sum(map(len, updates))} passes"
    sync.after_training(1)
    yield "sync, after sleep"
    saver.snapshot(1)
    yield "snapshot"


def _main(layers: int = 28) -> None:
    with tempfile.TemporaryDirectory() as folder:
        opts = Options.parse(["--pretrain", str(inputs.model("qwen2", Path(folder))), *_FLAGS.split()])
        base = RandomBase(**vars(replace(describe(opts), config=qwen_7b(layers))))
    counter = counting.Tally()
    with counting.as_rank_0_on_a_gpu(counter, _RANKS, _CARD_BYTES):
        settings = lora_settings(opts)
        policy = load_policy(base, settings, opts)
        # A mock's own methods would keep the weights that they are given.
        engine = Mock(external=True, load_weights=lambda bucket: None, load_adapter=_as_sglang_does)
        trainer, sync = Trainer(policy, opts), Sync(policy, settings, engine, opts)
        saver = ckpt.Saver(trainer, settings, opts, EmergencyCheckpoint(), dict, sync)
        for weight in policy.model.parameters():
            counter.memory.see(fsdp.local(weight).untyped_storage())
        with counter:
            for _ in _step(trainer, sync, saver, opts):  # the first step makes AdamW's moments
                counter.counts.clear()
            counter.memory.take_peak()
            total: Counter[str] = Counter()
            for stage in _step(trainer, sync, saver, opts):
                total += counter.counts
                counts = "".join(f"{count:,} {name}, " for name, count in sorted(counter.counts.items()))
                print(f"{stage}: {counts}{counter.memory.take_peak() / 1e9:.1f} GB at most")
                counter.counts.clear()
    print(f"the whole step: {total['host syncs']} host syncs, {total['bytes gathered'] / 1e9:.1f} GB gathered")


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
