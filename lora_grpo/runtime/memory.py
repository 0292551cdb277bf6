"""Memory: how much is free, and the plan that makes a run fit before any weights load.

The rule is short. While the estimate is over what is free, take the next of a fixed list of savings, from cheap to
costly, if it helps. No saving changes what is learned. Four bits would, so they are only ever suggested.
"""

from __future__ import annotations

import resource
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch

from lora_grpo import ranks
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import RunError, notice
from lora_grpo.model.patches import MemoryOptions
from lora_grpo.model.paths import Pass
from lora_grpo.runtime import hardware, memory_estimate
from lora_grpo.runtime.memory_estimate import MemoryEstimate, Sizes

if TYPE_CHECKING:
    from options import Options

_CGROUP = Path("/sys/fs/cgroup")
_USABLE = 0.95  # of a GPU's memory; the rest is lost between the allocator's blocks


def peak_gb() -> float:
    """The most that any rank has held so far: torch's tensors on a GPU, else the whole process. All ranks call this."""
    if ranks.device().type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max(ranks.gather(peak)) / 1e9


def fits_whole_base(sizes: Sizes, passes: list[Pass], gradient_checkpointing: bool) -> bool:
    """Whether every rank has room for all blocks, beside the largest of its passes. All ranks call this."""
    tokens = max(sum(len(segment.ids) for segment in batch.segments) for batch in passes)
    needed = sizes.block_bytes + sizes.activations(tokens, gradient_checkpointing)
    # Half is left for what this leaves out: the head, the optimizer, and an engine that samples meanwhile.
    return all(ranks.gather(needed < free() / 2))


def room() -> tuple[float, float, float]:
    """For a run that starts now: this rank's device's free bytes, the most that it could get, and the host's."""
    free_on_host, of_host = (min(some) / ranks.local_size() for some in zip(*_host_limits(), strict=True))
    if ranks.device().type == "cuda":
        return _USABLE * free(), torch.cuda.mem_get_info()[1], free_on_host
    return free_on_host, of_host + psutil.swap_memory().total / ranks.local_size(), free_on_host


def free() -> float:
    """The bytes that this rank could still allocate on its device."""
    if ranks.device().type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return min(left for left, _ in _host_limits()) / ranks.local_size()


def _host_limits() -> list[tuple[int, int]]:
    """The free and the total bytes of the machine, and of its container."""
    machine = psutil.virtual_memory()
    limits = [(machine.available, machine.total)]
    with suppress(OSError, ValueError, KeyError):  # no container, or one with no limit
        total = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        limits.append((total - int(used["anon"]) - int(used["shmem"]), total))
    return limits


_CPU_CACHE_BYTES = 2**30  # more would not make the built-in engine faster
_GPU_SPARE_SHARE = 0.9  # the rest is for a step's attention scores, and its graphs
_DOUBT = 1.05  # an estimate may be too high by this factor
_PROMPTS_READ = 128
_SHORT_REPLY = 64  # tokens. A run is refused only if replies that end so soon would not fit either
_SGLANG_SHARES = (0.6, 0.7, 0.8, 0.85, 0.9, 0.25)  # that are tried after the default
_ONE_COPY = {"engine_type": "builtin", "sync_method": "adapter"}
_Flags = dict[str, Any]


@dataclass
class Plan:
    opts: Options  # with the savings
    peak: float  # bytes on a rank's device, by estimate
    cache_bytes: int  # what the built-in engine may take for keys and values


def plan(opts: Options, sizes: Sizes, sets: list[Prompts] | None, others: float, any_engine: bool) -> Plan:
    """All ranks call this together, and get the same plan.

    `sets` has all prompts, unless they are made as the run goes. `others` is the bytes of other models on the device.
    With `any_engine`, the flags allow the built-in engine on the trainer's own weights.
    """
    rooms: Any = zip(*ranks.gather(room()), strict=True)
    free_now, most, host = map(min, rooms)
    on_gpu, has_flash = ranks.device().type == "cuda", hardware.has_flash_attention()
    asked = MemoryEstimate(sizes, opts, opts.prompt_max_len, ranks.size(), free_now, on_gpu, has_flash, others)
    shortest = 0
    if asked.peak() > free_now:
        hardware.check_gpu_is_usable()  # or the advice would be for the wrong device
        shortest, longest = _prompt_lengths(sets, opts.prompt_max_len) if sets else (0, opts.prompt_max_len)
        asked = replace(asked, prompt=longest)
    chosen = fitted(asked, most, host, shortest, any_engine)
    return Plan(chosen.opts, chosen.peak(), cache_bytes(chosen))


def fitted(
    asked: MemoryEstimate, most: float, host: float, shortest_prompt: int = 0, any_engine: bool = False
) -> MemoryEstimate:
    """With the cheapest savings that fit. The device has `most` bytes if others make way, and the host `host`."""
    if asked.on_gpu and asked.snapshots_on_host() > _DOUBT * host:
        raise RunError(
            f"the copies of the adapter that let a stopped run save its last step take about "
            f"{asked.snapshots_on_host() / 1e9:.1f} GB a rank of main memory, and {host / 1e9:.1f} GB are free: "
            "lower --lora_rank"
        )
    chosen = _with_savings(asked, host, any_engine)
    needs = f"about {chosen.peak() / 1e9:.1f} GB a rank, and {asked.room / 1e9:.1f} GB are free"
    if chosen.peak() > asked.room:
        at_best = replace(asked, prompt=shortest_prompt)
        if not asked.opts.ignore_eos:
            at_best = replace(at_best, replies_end_at=_SHORT_REPLY)
        if _with_savings(at_best, host, any_engine).peak() > _DOUBT * most:
            raise RunError(f"even with every saving this run needs {needs}. {_advice(asked)}")
    if flags := _added_flags(asked.opts, chosen.opts):
        notice(f"To fit in memory, the run uses {flags}: it needs {needs}.")
    if chosen.peak() > asked.room:
        notice(f"Warning: with replies of full length the run may not fit: it needs {needs}. {_advice(asked)}")
    return chosen


def cache_bytes(chosen: MemoryEstimate) -> int:
    """One group's, and some of what is spare. Unless it samples ahead, the engine frees it before the trainer works."""
    busy = chosen.peak() if chosen.opts.max_staleness else chosen.sampling()
    spare = max(0, chosen.room - busy)
    if chosen.on_gpu:
        return int(chosen.group_cache() + _GPU_SPARE_SHARE * spare)
    return int(min(_CPU_CACHE_BYTES, chosen.group_cache() + spare / 2))


def savings(opts: Options) -> MemoryOptions:
    return MemoryOptions(opts.gradient_checkpointing, opts.offload_activations, memory_estimate.mlp_tokens(opts))


def _with_savings(asked: MemoryEstimate, host: float, any_engine: bool) -> MemoryEstimate:
    """The rule. If it does not make the run fit, the result is as near as it comes."""
    may_choose_share = asked.opts.engine_mem_util == type(asked.opts).engine_mem_util
    chosen = _with_best_share(asked) if may_choose_share else asked
    for flags in _savings_in_order(asked):
        tried = _with(chosen, flags)
        tried = _with_best_share(tried) if may_choose_share else tried
        if _excess(tried) < _excess(chosen) and not (tried.on_gpu and tried.on_host() > _DOUBT * host):
            chosen = tried
    if _excess(chosen) and any_engine and not asked.opts.engine_url:
        return min(chosen, _with_savings(_with(asked, _ONE_COPY), host, any_engine=False), key=_excess)
    return chosen


def _savings_in_order(asked: MemoryEstimate) -> list[_Flags]:
    """Those that this run can have."""
    opts, on_gpu, usual = asked.opts, asked.on_gpu, asked.opts.pass_tokens(asked.on_gpu, asked.prompt)
    can_sleep = _has_own_sglang(asked) and not (opts.max_staleness or asked.sizes.four_bits)
    possible: list[tuple[_Flags, bool]] = [
        ({"enable_engine_sleep": True}, opts.trains and can_sleep),
        ({"gradient_checkpointing": True}, opts.trains),
        ({"adam_offload": True}, opts.trains and on_gpu),
        ({"micro_train_tokens": usual // 2}, opts.trains and not opts.micro_train_tokens),
        ({"micro_train_tokens": usual // 4}, opts.trains and not opts.micro_train_tokens),
        ({"offload_activations": True}, opts.trains and on_gpu),
        ({"offload_base": True}, can_sleep and asked.ranks == 1),
    ]
    return [flags for flags, is_possible in possible if is_possible]


def _with_best_share(estimate: MemoryEstimate) -> MemoryEstimate:
    """SGLang's share of the card must hold its model, and leave room for ours. The first that does is taken."""
    shares = (type(estimate.opts).engine_mem_util, *_SGLANG_SHARES) if _has_own_sglang(estimate) else ()
    return min((_with(estimate, {"engine_mem_util": share}) for share in shares), key=_excess, default=estimate)


def _has_own_sglang(estimate: MemoryEstimate) -> bool:
    opts = estimate.opts
    return estimate.on_gpu and opts.samples and opts.engine_type == "sglang" and not opts.engine_url


def _with(estimate: MemoryEstimate, flags: _Flags) -> MemoryEstimate:
    return replace(estimate, opts=replace(estimate.opts, **flags))


def _excess(estimate: MemoryEstimate) -> float:
    """The bytes by which sampling and training are over what is free. A saving may help only one of them."""
    phases = [estimate.sampling(), estimate.training()] if estimate.opts.trains else [estimate.sampling()]
    return sum(max(0, peak - estimate.room) for peak in phases)


def _added_flags(before: Options, after: Options) -> str:
    added = {name: value for name, value in after.saved().items() if value != before.saved()[name]}
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in added.items())


def _advice(asked: MemoryEstimate) -> str:
    """What the rule may not choose, since it would change the run."""
    sizes, opts, has_bf16 = asked.sizes, asked.opts, asked.has_flash or not asked.on_gpu
    flags = ["--load_in_4bit"] * (not sizes.four_bits)
    if opts.engine_type == "sglang" and not opts.engine_url:
        flags.append("--engine_type builtin")
    if opts.dtype == "fp32" and (has_bf16 or sizes.bears_fp16):
        flags.append("--dtype bf16" if has_bf16 else "--dtype fp16")
    lower = "a lower --generate_max_len, --prompt_max_len, --n_samples_per_prompt or --lora_rank"
    return f"Try {', '.join([*flags, lower])}, or a smaller --pretrain."


def _prompt_lengths(sets: list[Prompts], limit: int) -> tuple[int, int]:
    """The fewest and the most tokens. Of a large set only some are read, and the others may be twice as long."""
    shortest, longest = limit, 0
    for data in sets:
        some = data.indices[:: len(data.indices) // _PROMPTS_READ + 1]
        for length in (len(data[index].ids) for index in some):
            shortest = min(shortest, length)
            longest = max(longest, length if len(some) == len(data.indices) else 2 * length)
    return min(shortest, longest), min(longest, limit)
