"""SGLang as an engine: how each method of `engine.Engine` becomes HTTP calls to its servers.

Colocated, the first of every --engine_tp_size ranks starts a server and speaks for them all. With --engine_url, rank 0
speaks to every server. SGLang itself is never imported, so a crash of it leaves the trainer able to save.

Weights do not travel over HTTP to a server of our own. It is sent handles, and reads them from our memory.
"""

from __future__ import annotations

import base64
import os
import pickle
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora_grpo import event_loop, ranks
from lora_grpo.adapters import PEFT_PREFIX, Adapter
from lora_grpo.engines.sglang import install, naming, process
from lora_grpo.engines.sglang.pool import Job, Replica, ServerPool
from lora_grpo.engines.sglang.server import Server
from lora_grpo.engines.sglang.turns import Turns
from lora_grpo.errors import notice
from lora_grpo.model.loading import Base
from lora_grpo.records import Request, Sampling

if TYPE_CHECKING:
    from options import Options


class SglangEngine:
    """See `engine.Engine`."""

    external = True

    def __init__(self, base: Base, layers: list[str], opts: Options) -> None:
        self._base = base
        self._remote = bool(opts.engine_url)
        self._shards = opts.engine_tp_size
        self._pool = ServerPool()
        self._turns = Turns(self._pool, base)
        self._skeleton = base.skeleton()
        self._live: str | None = None  # the adapter's name
        self._updating = False
        self.exact = base.dtype == torch.float32
        try:
            if self._remote and ranks.rank() == 0:
                for url in opts.engine_url:
                    self._add_remote(Server(url, os.environ.get("SGLANG_ADMIN_API_KEY", "")), opts.lora_rank)
            elif not self._remote and ranks.rank() % self._shards == 0:
                self._start_server(layers, opts)
            self.servers = len(self._pool.replicas)
            self.exact = all(ranks.gather(self.exact))
        except BaseException:
            self.close()
            raise

    def _start_server(self, layers: list[str], opts: Options) -> None:
        log = Path(opts.save_path) / f"sglang_rank{ranks.rank()}.log"
        notice(f"Starting SGLang; its log is {log}")
        server = process.OwnServer(process.command(self._base, layers, opts), process.environment(), log)
        replica = Replica(server, self._shards)
        self._pool.add(replica)  # from here on, `close` stops it
        server.wait_until_ready()
        replica.repeatable = _repeats(server.call("/server_info"))

    def _add_remote(self, server: Server, rank: int) -> None:
        """Check what can be read from a server. The probe then checks its weights."""
        info = server.call("/server_info", timeout=30)
        model = server.call("/model_info", timeout=30)
        install.check_version(info.get("version", "of an unknown version"))
        if model.get("model_type", self._base.config.model_type) != self._base.config.model_type:
            raise server.failure(f"serves {model['model_path']}, not --pretrain {self._base.name}")
        if not info["enable_lora"] or (info["max_lora_rank"] or 0) < rank:
            raise server.failure(f"needs --enable-lora --max-lora-rank {rank} --lora-target-modules all")
        if self._base.four_bits and info.get("load_format") != "bitsandbytes":
            raise server.failure("needs --quantization bitsandbytes --load-format bitsandbytes, for a base in 4 bits")
        self.exact &= info["dtype"] in ("float", "float32")
        self._pool.add(Replica(server, info["tp_size"], _repeats(info), model["model_path"]))

    # Sampling

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        for request in requests:
            job = Job(request, self._live)
            event_loop.start(self._pool.run(job, partial(self._turns.sample, job, sampling)))

    # Weights

    def begin_update(self) -> None:
        event_loop.run(self._pool.drain())

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """One bucket. The copies live until `_call` has met every rank, and so until every shard has read its own."""
        with _shareable_memory():
            copies = list(self._copies(weights, ranks.device()).items())
        # Each shard reads the copy on its own rank's GPU.
        everyones = ranks.gather(_by_reference(copies))
        for_shards = everyones[ranks.rank() : ranks.rank() + self._shards]
        if not self._updating:  # one session for all buckets: the parts of a fused weight must share one
            self._updating = True
            self._call("/begin_weight_update", {})
        self._call("/update_weights_from_tensor", {"serialized_named_tensors": for_shards, "flush_cache": False})

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        save_file(self._copies(weights, torch.device("cpu")), file)

    def _copies(self, weights: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """As SGLang knows them, each in memory of its own."""
        return {
            name: weight.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, weight in naming.published(self._skeleton, weights).items()
        }

    def load_from_disk(self, folder: Path) -> None:
        self._call("/update_weights_from_disk", {"model_path": str(folder.resolve()), "flush_cache": False})

    def end_update(self) -> None:
        if self._updating:
            self._updating = False
            self._call("/end_weight_update", {})
        self._call("/flush_cache?timeout=60", {})

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        """Each version gets a new name, so that replies in flight keep theirs and no cached prefix is used again."""
        name = f"lora-grpo-{secrets.token_hex(8)}"
        if self.servers:
            rank = next(len(weight) for key, weight in adapter.items() if ".lora_A." in key)
            kinds = sorted({key.split(".")[-3] for key in adapter})
            config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "target_modules": kinds}
            tensors = {PEFT_PREFIX + key: one.to("cpu", copy=True, non_blocking=True) for key, one in adapter.items()}
            ranks.wait_for_device()
            text = _by_value(tensors) if self._remote else ""  # a reference serves only one reader
            event_loop.run(self._pool.add_adapter(name, (config, lambda: text or _by_reference(tensors))))
        self._live = name
        ranks.barrier()

    # Memory

    def discard(self, names: Collection[str]) -> None:
        pass

    def sleep(self) -> None:
        self._call("/flush_cache?timeout=60", {})  # waits for a health check's token
        self._call("/release_memory_occupation", {"tags": ["kv_cache", "weights"]})

    def wake(self, part: str) -> None:
        self._call("/resume_memory_occupation", {"tags": [part]})

    def close(self) -> None:
        self._pool.close()

    def _call(self, path: str, body: dict[str, Any]) -> None:
        """On each of this rank's servers, if it has any. It returns once all ranks' servers have answered."""
        event_loop.run(self._pool.call(path, body))
        ranks.barrier()


def _repeats(info: dict[str, Any]) -> bool:
    """Whether seeds are worth sending. On a GPU, SGLang's sums change with the batch unless it is told otherwise."""
    return info["device"] == "cpu" or bool(info["enable_deterministic_inference"])


# SGLang's endpoints take tensors as text: by value, or as handles to memory that we share.


def _by_value(tensors: Any) -> str:
    return base64.b64encode(pickle.dumps(tensors)).decode()


def _by_reference(tensors: Any) -> str:
    """Handles to shared memory or CUDA IPC, good for one reader. The tensors must live until it is done."""
    earlier = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")  # descriptors pass only to our own children
    try:
        return base64.b64encode(ForkingPickler.dumps(tensors)).decode()
    finally:
        torch.multiprocessing.set_sharing_strategy(earlier)


@contextmanager
def _shareable_memory() -> Iterator[None]:
    """Allocate outside torch's expandable segments, which another process may not be allowed to map."""
    settings = torch._C._accelerator_getAllocatorSettings()
    without = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if without == settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(without)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
