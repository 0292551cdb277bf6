"""The trainer's weights to the engine, and the record of which version is live.

    --sync_method   what is sent                                  the engine then computes
    merged          W + scale * B @ A, for the adapted layers     a plain model
    checkpoint      the same, through files                       a plain model
    adapter         LoRA's A and B                                the base, and the adapter beside it

With `adapter`, the built-in engine multiplies with the trainer's own frozen weights, so the base is held once.

A merge is out of place and in fp32: merging and unmerging in bf16 would wear the base weights down. It is rounded once,
and stochastically, since rounding to the nearest would lose every change that is smaller than bf16's spacing.
`probe.py` checks that the weights arrive.
"""

import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

import lora
from engine import Engine
from fsdp import whole
from lora_grpo import adapters, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.model.sharded import Policy
from options import Options

_BUCKET_BYTES = 256 * 2**20  # of weights that are gathered and sent at a time


class Sync:
    """A step calls `before_training` and `after_training`. All ranks call each method together."""

    def __init__(self, policy: Policy, settings: lora.Settings, engine: Engine, opts: Options) -> None:
        self.version = 0  # steps trained into the live weights
        self.adapters: dict[int, Adapter] = {}  # of every version that an untrained reply may name
        self._policy, self._engine, self._opts = policy, engine, opts
        self._has_base = engine.external and not settings.rewrites_base  # else the next sync sends every weight
        self._asleep = False
        self._experts = lora.experts(policy.model)
        # Of the latest sync: its size, and the two sums whose ratio is the share of B @ A that rounding has kept.
        self._bytes, self._kept, self._change = 0, torch.zeros(()), torch.zeros(())

    def publish(self, version: int, adapter: Adapter | None = None) -> dict[str, float]:
        """Make `adapter` the live version; by default, the trainer's own."""
        lags = self._opts.max_staleness or self._opts.sync_interval > 1  # the trainer will move on meanwhile
        self.adapters[version] = adapter or (self._policy.snapshot() if lags else self._policy.adapter)
        while len(self.adapters) > self._opts.max_staleness + 1:
            del self.adapters[min(self.adapters)]
        self.version = version
        return self.send(self.adapters[version])

    def before_training(self) -> None:
        """Take back whatever memory the engine can spare: all of it, or the weights that the next sync replaces."""
        opts = self._opts
        if self._asleep:
            return
        if opts.enable_engine_sleep:
            self._engine.sleep()
            self._asleep, self._has_base = True, False
            if self._policy.offload:
                self._policy.offload.come_back()
        elif opts.sync_method != "adapter" and opts.sync_interval == 1 and not opts.max_staleness:
            self._engine.discard({adapters.weight_name(layer) for layer in self._policy.layers})

    def after_training(self, step: int) -> dict[str, float]:
        """Sync if it is due. Between syncs, an engine that slept gets the live version back."""
        if step % self._opts.sync_interval == 0:
            return self.publish(step)
        if self._asleep:
            return self.send(self.adapters[self.version])
        return {"sync/bytes": 0}

    @contextmanager
    def current(self, step: int) -> Iterator[None]:
        """The trainer's own weights for a while, without changing what training samples from."""
        if self.version != step:
            self.send(self._policy.adapter)
        yield
        if self.version != step:
            self.send(self.adapters[self.version])

    @torch.no_grad()
    def send(self, adapter: Adapter) -> dict[str, float]:
        """When this returns, every server and shard is awake and serves `adapter`. The live version stays as it is."""
        engine, policy = self._engine, self._policy
        ranks.now_in("a sync")
        self._bytes, self._kept, self._change = 0, torch.zeros(()), torch.zeros(())
        if self._asleep:  # the weights need room that only the trainer can make; the KV cache gets what is left
            if policy.offload:
                policy.offload.leave()
            ranks.free_gpu_cache()
            engine.wake("weights")
        if self._opts.sync_method != "adapter":
            self._send_weights(adapter)
        else:
            if not self._has_base:
                self._send_weights(None)
            gathered = {name: whole(weight).to(policy.base.dtype) for name, weight in adapter.items()}
            self._bytes += sum(weight.nbytes for weight in gathered.values())
            engine.load_adapter(gathered, policy.scale)
            del gathered
        if self._asleep:
            ranks.free_gpu_cache()
            engine.wake("kv_cache")
        self._asleep, self._has_base = False, True
        return {"sync/bytes": self._bytes, "sync/kept": (self._kept / self._change).item() if self._change else 1.0}

    def _send_weights(self, adapter: Adapter | None) -> None:
        """The model's own weights, with `adapter` merged in if there is one."""
        self._engine.begin_update()
        ranks.barrier()
        if self._opts.sync_method == "checkpoint":
            self._send_files(adapter)
        else:
            for bucket in self._buckets(adapter):
                self._engine.load_weights(bucket)
            self._engine.end_update()

    def _send_files(self, adapter: Adapter | None) -> None:
        """Through a folder for each machine, so no shared disk is needed."""
        folder = Path(self._opts.save_path) / f".sync_{socket.gethostname()}_{ranks.rank() - ranks.local_rank()}"
        writes = ranks.local_rank() == 0
        if writes:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        for number, bucket in enumerate(self._buckets(adapter)):
            if writes:
                self._engine.write(bucket, folder / f"model-{number:05}.safetensors")
            ranks.barrier()
        self._engine.load_from_disk(folder)
        # SGLang answers once its first shard has read the files. It takes the next call only when all have.
        self._engine.end_update()
        ranks.barrier()
        if writes:
            shutil.rmtree(folder)

    def _buckets(self, adapter: Adapter | None) -> Iterator[dict[str, Tensor]]:
        """The adapted layers, and the rest too if the engine lacks it, gathered and merged one at a time."""
        bucket: dict[str, Tensor] = {}
        size = 0
        adapted = {adapters.weight_name(layer): layer for layer in self._policy.layers}
        for key, weight in self._policy.model.state_dict().items():
            name = adapters.base_name(key)
            if ".lora_" in name or (self._has_base and name not in adapted):
                continue
            weight = whole(weight)
            if bucket and size + weight.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = {}, 0
            bucket[name] = self._merged(weight, adapter, adapted[name]) if adapter and name in adapted else weight
            size += weight.nbytes
            self._bytes += weight.nbytes
        yield bucket

    def _merged(self, weight: Tensor, adapter: Adapter, layer: str) -> Tensor:
        """W + scale * B @ A in W's dtype. The weights of routed experts are a stack, with one matrix for each."""
        a, b = map(whole, adapters.pair(adapter, layer))
        weight = weight.to(a.device)  # it may be offloaded to the host
        if adapters.is_expert(layer):
            a, b = adapters.by_expert(a, b, len(weight))
            factors = (a.mT, b.mT) if self._experts[layer.rpartition(".")[0]].is_transposed else (b, a)
            exact = weight.float().baddbmm(*factors, alpha=self._policy.scale)
        else:
            exact = weight.float().addmm(b, a, alpha=self._policy.scale)
        if weight.dtype == torch.float32:
            return exact
        merged = adapters.rounded(exact, adapters.weight_name(layer), weight.dtype)
        change = exact.sub_(weight)  # what rounding leaves of it is measured by a projection onto it
        self._kept = self._kept + (merged.float().sub_(weight) * change).sum()
        self._change = self._change + change.square().sum()
        return merged
