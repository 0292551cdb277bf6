"""What the loop asks of an engine, and which one a run gets.

Token ids cross this line, and sampled ids are never decoded and encoded again. An engine reads text
only to look for a stop string. What crosses it is defined in `lora_grpo/records.py`.

Each engine is a folder under `lora_grpo/engines/`, and is imported only by a run that may get it. A fork can delete
either one.
"""

import importlib.util
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import Tensor

import lora
from lora_grpo import ranks
from lora_grpo.adapters import Adapter
from lora_grpo.errors import RunError, notice
from lora_grpo.model.loading import DTYPES, Base
from lora_grpo.records import Group as Group
from lora_grpo.records import Reply as Reply
from lora_grpo.records import Request, Sampling
from lora_grpo.runtime.memory_estimate import SMALL_BYTES
from options import Options


class Engine(Protocol):
    """Every rank holds one, and calls all methods but `submit` together with the others."""

    servers: int  # how many this rank sends requests to; 0 if another rank speaks for it
    external: bool  # it read the base model by itself, and takes unknown names in silence
    exact: bool  # it computes in fp32

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on the requests, with the weights that are live now. Each future is set as its group ends."""

    def begin_update(self) -> None:
        """Wait for the replies in flight, so that none of them sees two versions."""

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take some tensors, named as in the transformers model."""

    def load_from_disk(self, folder: Path) -> None:
        """Take the safetensors files that `write` left in a folder."""

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        """Save tensors under the names that `load_from_disk` wants. Only a machine's first rank calls this."""

    def end_update(self) -> None:
        """Forget whatever was computed with the earlier weights."""

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        """Serve later requests with this adapter. Those in flight keep theirs."""

    def discard(self, names: Collection[str]) -> None:
        """A hint: these weights will be loaded again before the next request."""

    def sleep(self) -> None:
        """Give all memory back, and lose the weights with it."""

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        """Take memory again after `sleep`: first for the weights, and once they are loaded, for the KV cache."""

    def close(self) -> None:
        """Stop what this engine started. It waits for no other rank, since one may have failed."""


def choose(opts: Options, base: Base, settings: lora.Settings, layers: list[str], has_images: bool) -> Options:
    """The options with `auto` settled for the dtype, the engine and the sync method."""
    if base.four_bits:
        opts = _in_four_bits(opts, settings)
    is_sglang, method = _uses_sglang(opts, base, settings, layers, has_images), opts.sync_method
    if not is_sglang and not _is_present("builtin"):
        raise RunError("this copy of the recipe lacks lora_grpo/engines/builtin: use --engine_type sglang")
    dtype: Any = next(name for name, one in DTYPES.items() if one == base.dtype)
    if method == "auto":  # a merge samples faster, but it is a second copy, and only in fp32 is it exact
        if is_sglang:
            from lora_grpo.engines.sglang import naming

            method = "merged" if dtype == "fp32" or naming.why_not_adapter(layers) else "adapter"
        else:
            method = "merged" if dtype == "fp32" and _is_small(base.skeleton()) else "adapter"
    return replace(opts, dtype=dtype, engine_type="sglang" if is_sglang else "builtin", sync_method=method)


def start(base: Base, skeleton: Any, layers: list[str], opts: Options, cache_bytes: int) -> Engine:
    """`skeleton` is the model without weights or an adapter. `cache_bytes` is for the built-in engine."""
    ranks.free_gpu_cache()  # SGLang sizes itself by the memory that is free
    # A run that never samples needs no server, and the built-in engine costs nothing until it is sent weights.
    if opts.engine_type == "sglang" and (opts.samples or not _is_present("builtin")):
        from lora_grpo.engines.sglang.engine import SglangEngine

        return SglangEngine(base, layers, opts)

    from lora_grpo.engines.builtin.engine import BuiltinEngine

    # Without a copy, it multiplies with the trainer's own frozen weights, and the base is held once.
    may_copy = opts.sync_method != "adapter" or (_is_small(skeleton) and not base.four_bits)
    linear, experts = lora.linear(skeleton), list(lora.experts(skeleton))
    return BuiltinEngine(base, linear, experts, opts.max_staleness > 0, may_copy=may_copy, cache_bytes=cache_bytes)


def _is_present(folder: str) -> bool:
    """Whether this copy of the recipe has that engine. A folder that holds only a stale `__pycache__` has no origin."""
    spec = importlib.util.find_spec(f"lora_grpo.engines.{folder}")
    return bool(spec and spec.origin)


def _is_small(skeleton: Any) -> bool:
    return sum(weight.nbytes for weight in skeleton.parameters()) < SMALL_BYTES


def _in_four_bits(opts: Options, settings: lora.Settings) -> Options:
    """Nothing can be merged into 4 bits or cut out of them, so the engine is sent the adapter alone."""
    if settings.rewrites_base or settings.init == "orthogonal":
        raise RunError(
            f"--init_lora_weights {settings.init} needs the unquantised base: use true, false, gaussian or eva"
        )
    if opts.sync_method not in ("auto", "adapter"):
        raise RunError(f"--sync_method {opts.sync_method} cannot merge into a base in 4 bits: use adapter")
    # SGLang would hold a second copy, so it must be asked for.
    is_builtin = opts.engine_type == "auto" and not opts.engine_url
    return replace(opts, sync_method="adapter", engine_type="builtin" if is_builtin else opts.engine_type)


def _uses_sglang(opts: Options, base: Base, settings: lora.Settings, layers: list[str], has_images: bool) -> bool:
    """With `auto`, a GPU gets SGLang unless something speaks against it. If it was asked for, that is an error."""
    if opts.engine_url or opts.engine_type == "sglang":
        if not _is_present("sglang"):
            flag = "--engine_url" if opts.engine_url else "--engine_type sglang"
            raise RunError(f"{flag} needs lora_grpo/engines/sglang, which this copy of the recipe lacks")
    elif opts.engine_type == "builtin" or ranks.device().type != "cuda" or not _is_present("sglang"):
        return False

    from lora_grpo.engines.sglang import install, naming

    inexact = install.why_inexact(base.config, opts.prompt_max_len + opts.generate_max_len, has_images)
    inexact = inexact or install.why_not_quantised(base, opts.enable_engine_sleep or opts.engine_tp_size > 1)
    bad_adapter = naming.why_not_adapter(layers) if opts.sync_method == "adapter" else ""
    if opts.engine_url:
        if settings.rewrites_base:
            raise RunError(
                f"--init_lora_weights {settings.init} rewrites the base weights, and servers at --engine_url take "
                "only an adapter: choose another initialisation, or drop --engine_url"
            )
        if inexact:
            raise RunError(f"{inexact}. You can drop --engine_url, and use the built-in engine.")
        if bad_adapter:
            raise RunError(f"{bad_adapter}. Servers at --engine_url take only an adapter.")
        return True
    if reason := install.why_unavailable(base.config, base.dtype) or inexact or bad_adapter:
        if not _is_present("builtin"):
            raise RunError(f"{reason}, and this copy of the recipe lacks lora_grpo/engines/builtin")
        if opts.engine_type == "sglang":
            raise RunError(f"{reason}. You can use --engine_type builtin instead.")
        notice(f"{reason}. The built-in engine samples instead.")
        return False
    if ranks.local_size() % opts.engine_tp_size:
        raise RunError(f"--engine_tp_size {opts.engine_tp_size} must divide this machine's {ranks.local_size()} ranks")
    return True
