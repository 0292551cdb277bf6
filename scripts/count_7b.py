"""Count what one rank does in one step of the 7B launcher, with no GPU: python scripts/count_7b.py

The real trainer, FSDP2 and adapter sync run as rank 0 of 8, on tensors that have shapes and no values, and take
the branches that they take on CUDA. Sampling and the vision tower are left out. docs/performance.md has the counts.
"""

import random
import sys
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import AsyncMock, Mock, patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gpu_checks import inputs
from gpu_checks.profile import RandomBase, qwen_7b

import ckpt
import fsdp
import grpo
import packing
import train_colocate
from lora_grpo.adapters import Adapter
from lora_grpo.engines.sglang.engine import SglangEngine
from lora_grpo.layers import models
from lora_grpo.records import Group, Prompt, Reply
from lora_grpo.run.rescue import Rescue
from options import Options
from sync import Sync
from trainer import Trainer

_RANKS, _DEVICE = 8, torch.device("meta")
_CARD_BYTES = 75e9  # of an 80 GB card, beside the CUDA contexts and a sleeping engine
_PROMPT_TOKENS, _REPLY_TOKENS = (200, 600), (100, 900)  # each is drawn evenly from its range
_FLAGS = """--dtype bf16 --lora_rank 128 --rollout_batch_size 128 --n_samples_per_prompt 8 --train_batch_size 128
    --use_kl_loss --gradient_checkpointing --micro_train_tokens 18432 --adam_offload --enable_engine_sleep
    --sync_method adapter"""
_FSDP = "torch.distributed.fsdp._fully_shard"
_aten = torch.ops.aten


class _Memory:
    """The bytes of the device's tensors, now and at most."""

    def __init__(self) -> None:
        self._peak = self.now = 0
        self._sizes: dict[int, int] = {}

    def see(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self._peak = max(self._peak, self.now)

    def take_peak(self) -> int:
        """The most since the last call."""
        peak, self._peak = self._peak, self.now
        return peak

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


class _Counter(TorchDispatchMode):
    """Operations on the device, waits for it, and bytes. Where the host reads the device, it reads ones."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.memory = _Memory()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the shards
        kwargs = kwargs or {}
        if function is _aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["host syncs"] += 1
            return 1.0
        if function is _aten._to_copy.default and args[0].device != kwargs.get("device", args[0].device):
            self.counts["host syncs"] += not kwargs.get("non_blocking")
            if args[0].is_meta:
                return torch.ones((), dtype=args[0].dtype).expand(args[0].shape)
        output = function(*args, **kwargs)
        given = [x for x in torch.utils._pytree.tree_leaves((output, args)) if isinstance(x, Tensor)]
        on_device = [x for x in given if x.is_meta]
        for tensor in on_device:
            self.memory.see(tensor.untyped_storage())
        if "gather" in function.__name__ and "c10d" in function.namespace:
            self.counts["all-gathers"] += 1
            self.counts["bytes gathered"] += given[0].nbytes
        elif on_device and not _moves_no_data(function):
            self.counts["operations"] += 1
        return output


def _moves_no_data(function: Any) -> bool:
    return function.is_view or any(word in function.__name__ for word in ("empty", "_unsafe_view", "wait", "wrap"))


@contextmanager
def _as_rank_0_on_a_gpu(counter: _Counter) -> Iterator[None]:
    def synchronize() -> None:
        counter.counts["host syncs"] += 1

    def resize(storage: torch.UntypedStorage, size: int, plain: Any = torch.UntypedStorage.resize_) -> None:
        plain(storage, size)  # FSDP2 frees a block's gathered weights in this way
        counter.memory.see(storage)

    dist.init_process_group("cpu:fake,meta:fake", rank=0, world_size=_RANKS, store=FakeStore())
    replacements: dict[str, Any] = {
        "torch.meta": torch.cpu,  # its streams and events do nothing
        f"{_FSDP}._fully_shard._get_device_from_mesh": lambda mesh: _DEVICE,
        f"{_FSDP}._fsdp_param_group.FSDPParamGroup._validate_no_meta_params": Mock(),
        "torch.cuda.get_device_capability": lambda: (9, 0),
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: ["meta"],
        "torch.optim.adam._device_dtype_check_for_fused": Mock(),
        "torch.UntypedStorage.resize_": resize,
        "lora_grpo.ranks.device": lambda: _DEVICE,
        "lora_grpo.ranks.gather": lambda value: [value] * _RANKS,
        "lora_grpo.ranks.barrier": Mock(),
        "lora_grpo.ranks.wait_for_device": synchronize,
        "lora_grpo.run.memory.free": lambda: _CARD_BYTES - counter.memory.now,
        # These read the weights' values.
        "lora_grpo.layers.models.fingerprint": lambda model: {},
        "lora_grpo.layers.proof.why_not": lambda model, blocks, device: "",
        "train_colocate.any": lambda halves: False,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement, create=True))
        yield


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
        base = RandomBase(**vars(replace(models.describe(opts), config=qwen_7b(layers))))
    counter = _Counter()
    with _as_rank_0_on_a_gpu(counter):
        settings = train_colocate.lora_settings(opts)
        policy = train_colocate.load_policy(base, settings, opts)
        # A mock's own methods would keep the weights that they are given.
        engine = Mock(external=True, load_weights=lambda bucket: None, load_adapter=_as_sglang_does)
        trainer, sync = Trainer(policy, opts), Sync(policy, settings, engine, opts)
        saver = ckpt.Saver(trainer, settings, opts, Rescue(), dict, sync)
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
