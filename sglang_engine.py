"""SGLang as an engine: its requests, its weight names and what it is known to serve wrongly.

Colocated, the first of every `--engine_tp_size` ranks starts a server and speaks for them all.
With `--engine_url`, rank 0 speaks to every server. SGLang itself is never imported.
"""

import base64
import io
import os
import pickle
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import ranks
from engine import Reply, Request, Sampling
from errors import RunError, first_line, notice
from lora import PEFT_PREFIX, Adapter
from models import Base
from options import Options
from sglang_server import OwnServer, Server, ServerError, check_version

_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "qkv_proj", "gate_up_proj"}
_QUIET_SECONDS, _STALL_CHECKS = 15, 3  # a busy server that is quiet this long is asked; it may fail that often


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


@dataclass(eq=False)
class _Host:
    """What we know of one server."""

    server: Server
    shards: int = 1
    model: str = ""
    down: ServerError | None = None
    adapters: set[str] = field(default_factory=set)
    jobs: dict[Request, "_Job"] = field(default_factory=dict)
    tokens: float = 1.0  # sampled lately, over ...
    seconds: float = 1e-3  # ... this much busy time
    heard: float = 0.0  # when it last finished a group, or got work after being idle


@dataclass
class _Job:
    body: dict[str, Any]
    sampling: Sampling
    tries: int = 0


class SglangEngine:
    """See `engine.Engine`."""

    external = True

    def __init__(self, base: Base, opts: Options) -> None:
        self._base, self._remote, self._shards = base, bool(opts.engine_url), opts.engine_tp_size
        self._hosts: list[_Host] = []
        self._changed = threading.Condition()  # guards every host's `jobs`
        self._closed = threading.Event()
        self._adapters: dict[str, dict[str, Any]] = {}  # how to load each one that is in use
        self._live: str | None = None
        self._updating = False
        self.exact = base.dtype == torch.float32
        try:
            if self._remote and ranks.rank() == 0:
                self._hosts = [
                    _Host(Server(url, os.environ.get("SGLANG_ADMIN_API_KEY", ""))) for url in opts.engine_url
                ]
                self.exact &= all([self._check_remote(host, opts) for host in self._hosts])
            elif not self._remote and ranks.rank() % self._shards == 0:
                log, on_cpu = Path(opts.save_path) / f"sglang_rank{ranks.rank()}.log", ranks.device().type == "cpu"
                notice(f"Starting SGLang; its log is {log}")
                server = OwnServer(_flags(base, opts), log, on_cpu, torch.get_num_threads())
                self._hosts = [_Host(server, self._shards)]
                server.wait_until_ready()
            self.servers, self.exact = len(self._hosts), all(ranks.gather(self.exact))
        except BaseException:
            self.close()
            raise
        for host in self._hosts:
            threading.Thread(target=self._watch, args=(host,), daemon=True).start()

    def _check_remote(self, host: _Host, opts: Options) -> bool:
        """Check what can be read from a server, and say if it is fp32. The probe then checks its weights."""
        info, model = host.server.call("/server_info", timeout=30), host.server.call("/model_info", timeout=30)
        check_version(info.get("version", "of an unknown version"))
        host.shards, host.model = info["tp_size"], model["model_path"]
        if model.get("model_type", self._base.config.model_type) != self._base.config.model_type:
            raise host.server.failure(f"serves {host.model}, not --pretrain {self._base.name}")
        if not info["enable_lora"] or (info["max_lora_rank"] or 0) < opts.lora_rank:
            raise host.server.failure(f"needs --enable-lora --max-lora-rank {opts.lora_rank} --lora-target-modules all")
        return info["dtype"] in ("float", "float32")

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
            self._dispatch(request, _Job(body, sampling))

    def _png(self, source: Any) -> str:
        assert self._base.images
        self._base.images.open(source).save(file := io.BytesIO(), "PNG", compress_level=1)
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    def _dispatch(self, request: Request, job: _Job) -> None:
        """A whole group goes to the server that should be free soonest."""
        with self._changed:
            hosts = self._hosts if request.server is None else [self._hosts[request.server]]
            if not (up := [host for host in hosts if not host.down]) or job.tries > len(hosts):
                causes = "\n".join(str(host.down) for host in hosts if host.down)
                request.replies.set_exception(RunError(f"no SGLang server is left. {causes}"))
                return
            host = min(up, key=lambda host: len(host.jobs) * host.seconds / host.tokens)
            host.heard = host.heard if host.jobs else time.monotonic()
            host.jobs[request] = job = _Job(job.body, job.sampling, job.tries + 1)
        threading.Thread(target=self._generate, args=(host, request, job), daemon=True).start()

    def _generate(self, host: _Host, request: Request, job: _Job) -> None:
        result: list[Reply] | Exception
        try:
            self._ensure_adapter(host, job.body["lora_path"])
            answer = host.server.call("/generate", job.body, timeout=None)  # `_watch` notices a stall
            result = [_reply(one, request, job, host) for one in (answer if isinstance(answer, list) else [answer])]
        except Exception as error:
            result = error
        with self._changed:
            if host.jobs.get(request) is not job:
                return  # it was given to another server meanwhile
            if isinstance(result, ServerError):
                return self._drop(host, result)
            del host.jobs[request]
            self._changed.notify_all()
            if isinstance(result, Exception):
                return request.replies.set_exception(result)
            host.tokens += sum(len(reply.ids) for reply in result)
            host.seconds, host.heard = host.seconds + time.monotonic() - host.heard, time.monotonic()
        request.replies.set_result(result)

    def _drop(self, host: _Host, cause: ServerError) -> None:
        """Stop using a server, and have the others redo its work."""
        with self._changed:
            if not host.down and len(self._hosts) > 1:
                notice(f"Warning: {first_line(cause)}. Its work goes to the other servers.")
            host.down, jobs, host.jobs = cause, host.jobs, {}
            for request, job in jobs.items():
                self._dispatch(request, job)
            self._changed.notify_all()

    def _watch(self, host: _Host) -> None:
        """Drop a server that stalls, and take a remote one back when it returns."""
        misses = 0
        while not self._closed.wait(1):
            if host.down and self._remote:
                with suppress(ServerError):
                    info = host.server.call("/model_info", timeout=5)
                    if info["model_path"] == host.model and host.server.healthy():
                        host.adapters, host.down, misses = set(), None, 0  # its next request brings the adapter
                        notice(f"SGLang at {host.server.url} is back.")
            elif host.jobs and time.monotonic() - host.heard > _QUIET_SECONDS:
                misses = 0 if host.server.healthy() else misses + 1
                if misses >= _STALL_CHECKS:
                    self._drop(host, host.server.failure("has stalled"))
                self._closed.wait(0 if misses else _QUIET_SECONDS)

    # Weights

    def begin_update(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not any(host.jobs for host in self._hosts))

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
        if self._hosts:
            tensors = {PEFT_PREFIX + key: half.to("cpu", copy=True) for key, half in adapter.items()}
            by_value = base64.b64encode(pickle.dumps(tensors)).decode() if self._remote else ""
            self._adapters[name] = {"config": config, "payload": lambda: by_value or _by_reference(tensors)}
        with self._changed:
            in_use = {name, *(job.body["lora_path"] for host in self._hosts for job in host.jobs.values())}
        for host in self._hosts:
            try:
                if not host.down:
                    self._unload(host, host.adapters - in_use)
                    self._ensure_adapter(host, name)
                    host.tokens, host.seconds = host.tokens * 0.7, host.seconds * 0.7  # speeds change
            except ServerError as error:
                self._drop(host, error)
        if self._hosts and all(host.down for host in self._hosts):
            raise RunError("no SGLang server is left. " + "\n".join(str(host.down) for host in self._hosts))
        self._live, self._adapters = name, {key: how for key, how in self._adapters.items() if key in in_use}
        ranks.barrier()

    def _ensure_adapter(self, host: _Host, name: str | None) -> None:
        if name and name not in host.adapters:
            with host.server.lock:
                if name not in host.adapters:
                    how = self._adapters[name]
                    body: dict[str, Any] = {"lora_name": name, "config_dict": how["config"]}
                    body["serialized_named_tensors"] = [how["payload"]() for _ in range(host.shards)]
                    try:
                        patience = 60 + sum(map(len, body["serialized_named_tensors"])) / 5e6  # a slow network's rate
                        host.server.call("/load_lora_adapter_from_tensors", body, patience)
                    except ServerError as error:
                        if "already" not in first_line(error):  # a server that was only out of reach still has it
                            raise
                    host.adapters.add(name)

    def _unload(self, host: _Host, names: Collection[str], timeout: float = 60) -> None:
        for name in list(names):
            host.server.call("/unload_lora_adapter", {"lora_name": name}, timeout)
            host.adapters.discard(name)

    # Memory

    def discard(self, names: Collection[str]) -> None:
        pass

    def sleep(self) -> None:
        self._call("/flush_cache?timeout=60", {})  # waits for a health check's token
        self._call("/release_memory_occupation", {"tags": ["kv_cache", "weights"]})

    def wake(self, part: str) -> None:
        self._call("/resume_memory_occupation", {"tags": [part]})

    def close(self) -> None:
        self._closed.set()
        for host in self._hosts:
            if self._remote and not host.down:
                with suppress(ServerError):
                    self._unload(host, host.adapters, timeout=5)
            host.server.stop()

    def _call(self, path: str, body: dict[str, Any]) -> None:
        for host in self._hosts:
            with host.server.lock:
                if host.down:
                    raise host.down
                host.server.call(path, body)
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


def _reply(answer: dict[str, Any], request: Request, job: _Job, host: _Host) -> Reply:
    meta, prompt = answer["meta_info"], request.prompt
    if meta["finish_reason"]["type"] == "abort":
        raise host.server.failure(f"aborted a request: {meta['finish_reason'].get('message')}")
    if meta["prompt_tokens"] != len(prompt.ids):
        raise RunError(
            f"SGLang reads {prompt.where} as {meta['prompt_tokens']} tokens, and the trainer as {len(prompt.ids)}: "
            "they scale its images differently. Set a --max_pixels within the limits of both."
        )
    logprobs, ids = ([entry[column] for entry in meta["output_token_logprobs"]] for column in (0, 1))
    if None in logprobs:
        raise host.server.failure("returned log-probs that are not numbers, so its weights are broken")
    # A stop token exactly at the length cap is reported as "length".
    return Reply(ids, logprobs, meta["finish_reason"]["type"] == "stop" or ids[-1] in job.sampling.stop_ids)
