"""SGLang as an engine: its requests, its weight names and what it is known to serve wrongly.

Colocated, the first of every `--engine_tp_size` ranks starts a server and speaks for them all.
With `--engine_url`, rank 0 speaks to every server. SGLang itself is never imported.
"""

import base64
import io
import os
import pickle
import secrets
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import ranks
from _lora_grpo.sglang.pool import Host, Job, Pool
from _lora_grpo.sglang.server import OwnServer, Server, check_version
from engine import Reply, Request, Sampling
from errors import RunError, notice
from lora import PEFT_PREFIX, Adapter
from models import Base
from options import Options
from prompts import Prompt

_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "qkv_proj", "gate_up_proj"}


def published_name(name: str) -> str:
    """SGLang knows the names in the published checkpoint, which transformers changes for Qwen-VL."""
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


def check_adapter(layers: Collection[str]) -> None:
    """Refuse an adapter that SGLang would reject, or load and then ignore."""
    blocks = defaultdict(set)
    for layer in layers:
        blocks[layer.rpartition(".")[0]].add(layer.rpartition(".")[2])
    for kinds in blocks.values():
        problems = [f"an adapter on {kind}" for kind in kinds - _PROJECTIONS]
        if kinds & {"q_proj", "k_proj", "v_proj"} and not kinds >= {"q_proj", "v_proj"}:
            problems.append("an adapter on attention's inputs without both q_proj and v_proj")
        if "up_proj" in kinds and "gate_proj" not in kinds:
            problems.append("an adapter on up_proj without gate_proj")
        if problems:
            raise RunError(f"SGLang cannot serve {problems[0]}: use --sync_method merged, or other --target_modules")


class SglangEngine:
    """See `engine.Engine`."""

    external = True

    def __init__(self, base: Base, opts: Options) -> None:
        self._base, self._remote, self._shards = base, bool(opts.engine_url), opts.engine_tp_size
        self._pool = Pool()
        self._live: str | None = None  # the adapter's name
        self._updating = False
        self.exact = base.dtype == torch.float32
        try:
            if self._remote and ranks.rank() == 0:
                for url in opts.engine_url:
                    self._add_remote(Server(url, os.environ.get("SGLANG_ADMIN_API_KEY", "")), opts.lora_rank)
            elif not self._remote and ranks.rank() % self._shards == 0:
                log, on_cpu = Path(opts.save_path) / f"sglang_rank{ranks.rank()}.log", ranks.device().type == "cpu"
                notice(f"Starting SGLang; its log is {log}")
                server = OwnServer(_flags(base, opts), log, on_cpu, torch.get_num_threads())
                self._pool.add(Host(server, self._shards))
                server.wait_until_ready()
            self.servers, self.exact = len(self._pool.hosts), all(ranks.gather(self.exact))
        except BaseException:
            self.close()
            raise

    def _add_remote(self, server: Server, rank: int) -> None:
        """Check what can be read from a server. The probe then checks its weights."""
        info, model = server.call("/server_info", timeout=30), server.call("/model_info", timeout=30)
        check_version(info.get("version", "of an unknown version"))
        if model.get("model_type", self._base.config.model_type) != self._base.config.model_type:
            raise server.failure(f"serves {model['model_path']}, not --pretrain {self._base.name}")
        if not info["enable_lora"] or (info["max_lora_rank"] or 0) < rank:
            raise server.failure(f"needs --enable-lora --max-lora-rank {rank} --lora-target-modules all")
        self.exact &= info["dtype"] in ("float", "float32")
        self._pool.add(Host(server, info["tp_size"], model["model_path"]))

    # Sampling

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        params = {"n": sampling.n, "max_new_tokens": sampling.max_tokens, "temperature": sampling.temperature}
        params |= {"top_p": sampling.top_p, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
        stops = {"stop_token_ids": list(sampling.stop_ids), "ignore_eos": not sampling.stop_ids}
        for request in requests:
            body = {
                "input_ids": request.prompt.bare_ids,  # expanded image tokens would hang the server
                "image_data": [self._png(source) for source in request.prompt.images] or None,
                "sampling_params": params | stops | {"sampling_seed": request.seed},
                "lora_path": self._live,
                "return_logprob": True,
            }
            self._pool.dispatch(request, Job(body, partial(_reply, request.prompt, sampling)))

    def _png(self, source: Any) -> str:
        assert self._base.images
        self._base.images.open(source).save(file := io.BytesIO(), "PNG", compress_level=1)
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    # Weights

    def begin_update(self) -> None:
        self._pool.drain()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        # Each shard reads the copy on its own rank's GPU. `shared` must live until the server is done.
        shared = [(published_name(name), weight.clone()) for name, weight in weights.items()]
        handles = ranks.gather(_by_reference(shared))[ranks.rank() :][: self._shards]
        if not self._updating:  # one session for all buckets: the halves of a fused weight must share one
            self._updating = True
            self._call("/begin_weight_update", {})
        self._call("/update_weights_from_tensor", {"serialized_named_tensors": handles, "flush_cache": False})

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        save_file({published_name(name): weight.to("cpu", copy=True) for name, weight in weights.items()}, file)

    def load_from_disk(self, folder: Path) -> None:
        self._call("/update_weights_from_disk", {"model_path": str(folder.resolve()), "flush_cache": False})

    def end_update(self) -> None:
        if self._updating:
            self._updating = False
            self._call("/end_weight_update", {})
        self._call("/flush_cache?timeout=60", {})

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        name, rank = f"lora-grpo-{secrets.token_hex(8)}", len(next(iter(adapter.values())))  # the first is an A
        kinds = sorted({key.split(".")[-3] for key in adapter})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "target_modules": kinds}
        if self.servers:
            tensors = {PEFT_PREFIX + key: half.to("cpu", copy=True) for key, half in adapter.items()}
            by_value = base64.b64encode(pickle.dumps(tensors)).decode() if self._remote else ""
            self._pool.add_adapter(name, config, lambda: by_value or _by_reference(tensors))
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
        self._pool.call(path, body)
        ranks.barrier()


def _flags(base: Base, opts: Options) -> list[str]:
    flags = (
        f"--dtype {str(base.dtype).removeprefix('torch.')} --tp-size {opts.engine_tp_size} --random-seed {opts.seed}"
    )
    if opts.sync_method == "adapter":
        flags += f" --enable-lora --max-lora-rank {opts.lora_rank} --lora-target-modules all"
        flags += f" --max-loras-per-batch {opts.max_staleness + 2}"
    if ranks.device().type == "cuda":
        # The server sees the same GPUs under the same numbers as we do, so CUDA IPC handles need no translation.
        flags += f" --base-gpu-id {ranks.local_rank()} --mem-fraction-static {opts.engine_mem_util or 0.4}"
        flags += " --enable-memory-saver" * opts.enable_engine_sleep
    return ["--model-path", base.name, *flags.split()]


def _by_reference(tensors: Any) -> str:
    """Handles to shared memory or CUDA IPC, good for one reader."""
    torch.multiprocessing.set_sharing_strategy("file_system")  # descriptors pass only to our own children
    return base64.b64encode(ForkingPickler.dumps(tensors)).decode()


def _reply(prompt: Prompt, sampling: Sampling, answer: dict[str, Any], server: Server) -> Reply:
    meta = answer["meta_info"]
    if meta["finish_reason"]["type"] == "abort":
        raise server.failure(f"aborted a request: {meta['finish_reason'].get('message')}")
    if meta["prompt_tokens"] != len(prompt.ids):
        raise RunError(
            f"SGLang reads {prompt.where} as {meta['prompt_tokens']} tokens, and the trainer as {len(prompt.ids)}: "
            "they scale its images differently. Set a --max_pixels within the limits of both."
        )
    logprobs, ids = ([entry[column] for entry in meta["output_token_logprobs"]] for column in (0, 1))
    if None in logprobs:
        raise server.failure("returned log-probs that are not numbers, so its weights are broken")
    # A stop token exactly at the length cap is reported as "length".
    return Reply(ids, logprobs, meta["finish_reason"]["type"] == "stop" or ids[-1] in sampling.stop_ids)
