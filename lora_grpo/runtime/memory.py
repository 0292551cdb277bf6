"""Make a run fit its device: before any weights load, choose the savings that it needs, or say what would help.

No saving here changes what is learned. Four bits would, so they are only ever suggested.

How much memory the run has used, what else would fit, and whether the machine is about to run out.
"""

from __future__ import annotations

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch
import transformers

from lora_grpo import ranks
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import RunError, notice
from lora_grpo.model.loading import Base
from lora_grpo.model.patches import MemoryOptions
from lora_grpo.model.paths import Pass
from lora_grpo.runtime import hardware, memory_estimate
from lora_grpo.runtime.memory_estimate import MemoryEstimate, Sizes

if TYPE_CHECKING:
    from options import Options

_CGROUP = Path("/sys/fs/cgroup")
_LOW_SHARE, _LOW_BYTES = 0.05, 2 * 10**9  # less than both of these is nearly nothing, on a laptop and on a server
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


def nearly_full() -> bool:
    """Past this, the system kills a process before it can say a word."""
    return any(left < min(_LOW_SHARE * total, _LOW_BYTES) for left, total in _host_limits())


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
_ONE_COPY = {"engine_type": "builtin", "sync_method": "adapter"}
_Flags = dict[str, Any]


@dataclass
class Plan:
    opts: Options  # with the savings
    peak: float  # bytes on a rank's device, by estimate
    cache_bytes: int  # what the built-in engine may take for keys and values


def plan(opts: Options, sizes: Sizes, sets: list[Prompts], teacher: Base | None, given: Options | None = None) -> Plan:
    """All ranks call this together, and get the same plan. `given` has the options with their `auto`s."""
    on_gpu = ranks.device().type == "cuda"
    has_flash = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
    rooms: Any = zip(*ranks.gather(room()), strict=True)
    free_now, most, host = map(min, rooms)
    others = _teachers_bytes(teacher) + _reward_models_size(opts) * sizes.itemsize
    asked = MemoryEstimate(sizes, opts, opts.prompt_max_len, ranks.size(), free_now, on_gpu, has_flash, others)
    shortest = 0
    if asked.peak() > free_now:
        hardware.check_gpu_is_usable()  # or the advice would be for the wrong device
        shortest, longest = _prompt_lengths(sets, opts)
        asked = replace(asked, prompt=longest)
    any_engine = bool(given and given.engine_type == "auto" and given.sync_method in ("auto", "adapter"))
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
    flags, chosen = _cheapest(asked, host, any_engine)
    needs = f"about {chosen.peak() / 1e9:.1f} GB a rank, and {asked.room / 1e9:.1f} GB are free"
    if chosen.peak() > asked.room:
        at_best = replace(asked, prompt=shortest_prompt)
        if not asked.opts.ignore_eos:
            at_best = replace(at_best, replies_end_at=_SHORT_REPLY)
        if _cheapest(at_best, host, any_engine)[1].peak() > _DOUBT * most:
            raise RunError(f"even with every saving this run needs {needs}. {_advice(asked, host)}")
    if flags:
        notice(f"To fit in memory, the run uses {_written(flags)}: it needs {needs}.")
    if chosen.peak() > asked.room:
        notice(f"Warning: with replies of full length the run may not fit: it needs {needs}. {_advice(asked, host)}")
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


def _cheapest(asked: MemoryEstimate, host: float, any_engine: bool = False) -> tuple[_Flags, MemoryEstimate]:
    """The first choice that fits, or else the one that comes closest."""
    closest: tuple[_Flags, MemoryEstimate] = {}, asked
    for flags in _choices(asked):
        tried = replace(asked, opts=replace(asked.opts, **flags))
        if flags and tried.on_gpu and tried.on_host() > host:
            continue
        if tried.peak() <= asked.room:
            return flags, tried
        if tried.peak() < 0.99 * closest[1].peak():
            closest = flags, tried
    if any_engine and (one_copy := _one_copy(asked.opts)):
        flags, tried = _cheapest(replace(asked, opts=replace(asked.opts, **one_copy)), host)
        if tried.peak() < closest[1].peak():
            return one_copy | flags, tried
    return closest


def _one_copy(opts: Options) -> _Flags:
    return {name: value for name, value in _ONE_COPY.items() if value != getattr(opts, name) and not opts.engine_url}


def _choices(asked: MemoryEstimate) -> Iterator[_Flags]:
    """From cheap to costly: a saving is tried only when all of those below it are not enough."""
    opts, on_gpu = asked.opts, asked.on_gpu
    trains, usual = opts.trains, opts.pass_tokens(on_gpu, asked.prompt)
    own_sglang = on_gpu and opts.samples and opts.engine_type == "sglang" and not opts.engine_url
    can_sleep = own_sglang and not (opts.max_staleness or asked.sizes.four_bits)
    has_usual_share = opts.engine_mem_util == type(opts).engine_mem_util
    possible: dict[str, list[Any]] = {
        "offload_base": [True] * (can_sleep and asked.ranks == 1),
        "offload_activations": [True] * (trains and on_gpu),
        "gradient_checkpointing": [True] * trains,
        "enable_engine_sleep": [True] * (trains and can_sleep),
        "adam_offload": [True] * (trains and on_gpu),
        "micro_train_tokens": [usual // 2, usual // 4] * (trains and not opts.micro_train_tokens),
        "engine_mem_util": [0.6, 0.7, 0.8, 0.85, 0.9, 0.25] * (own_sglang and has_usual_share),
    }
    for values in product(*([None, *some] for some in possible.values())):
        pairs = zip(possible, values, strict=True)
        yield {name: value for name, value in pairs if value and value != getattr(opts, name)}


def _advice(asked: MemoryEstimate, host: float) -> str:
    """The changes of which any one makes the run fit; failing that, the first few that do so together."""
    sizes, opts = asked.sizes, asked.opts
    one_copy, has_bf16 = _one_copy(opts), asked.has_flash or not asked.on_gpu
    is_new_adapter = opts.trains and not (opts.load_checkpoint or opts.pretrained_lora_path)
    changes: list[list[_Flags]] = [  # for each, the mildest comes first
        [one_copy] * bool(one_copy),
        [{"load_in_4bit": True} | one_copy] * (not sizes.four_bits),
        [{"dtype": "bf16" if has_bf16 else "fp16"}] * (opts.dtype == "fp32" and (has_bf16 or sizes.bears_fp16)),
        _halved(opts, "lora_rank", 8) * is_new_adapter,
        _halved(opts, "micro_train_tokens", 512) * opts.trains,
        _halved(opts, "n_samples_per_prompt", 4) * (opts.mode == "train"),
        _halved(opts, "generate_max_len", 256),
        _halved(opts, "prompt_max_len", 256),
    ]

    def fits(flags: _Flags) -> bool:
        new = replace(opts, **flags)
        itemsize = 4 if new.dtype == "fp32" else 2
        smaller = replace(sizes, rank=new.lora_rank, itemsize=itemsize, four_bits=sizes.four_bits or new.load_in_4bit)
        prompt = min(asked.prompt, new.prompt_max_len)
        return _cheapest(replace(asked, opts=new, sizes=smaller, prompt=prompt), host)[1].peak() <= asked.room

    if alone := [flags for some in changes if (flags := next(filter(fits, some), None))]:
        return f"It would fit with {', or with '.join(map(_written, alone))}."
    together: _Flags = {}
    for flags in (flags for some in changes for flags in some):
        together |= flags
        if fits(together):
            return f"It would fit with {_written(together)}."
    return "Choose a smaller --pretrain, or a larger device."


def _halved(opts: Options, name: str, least: int) -> list[_Flags]:
    value = getattr(opts, name) or 0
    found = [{name: value >> times} for times in range(1, 8) if value >> times >= least]
    if name == "n_samples_per_prompt":  # these two must follow, or the options would not be valid
        return [flags | {"train_batch_size": None} for flags in found]
    return [flags | {"overlong_buffer_len": None} for flags in found] if name == "generate_max_len" else found


def _written(flags: _Flags) -> str:
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items() if value)


def _prompt_lengths(sets: list[Prompts], opts: Options) -> tuple[int, int]:
    """The fewest and the most tokens. Of a large set only some are read, and the others may be twice as long."""
    if (
        opts.tools or opts.code_makes_prompts or opts.mode in ("sft", "chat")
    ):  # a world, a worked reply or the user adds to the rows
        return 0, opts.prompt_max_len
    shortest, longest = opts.prompt_max_len, 0
    for data in sets:
        some = data.indices[:: len(data.indices) // _PROMPTS_READ + 1]
        for length in (len(data[index].ids) for index in some):
            shortest = min(shortest, length)
            longest = max(longest, length if len(some) == len(data.indices) else 2 * length)
    return min(shortest, longest), min(longest, opts.prompt_max_len)


def _teachers_bytes(teacher: Base | None) -> float:
    return sum(weight.nbytes for weight in teacher.skeleton().parameters()) / ranks.size() if teacher else 0


def _reward_models_size(opts: Options) -> int:
    if opts.reward_pretrain:
        with suppress(ValueError), torch.device("meta"):  # loading it will say what is wrong
            config = transformers.AutoConfig.from_pretrained(expanduser(opts.reward_pretrain))
            return transformers.AutoModelForSequenceClassification.from_config(config).num_parameters()
    return 0
