"""Make a run fit its device: before any weights load, choose the savings that it needs, or say what would help.

No saving here changes what is learned. Four bits would, so they are only ever suggested.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import torch

from lora_grpo import ranks
from lora_grpo.errors import RunError, notice
from lora_grpo.layers.models import Base
from lora_grpo.layers.patches import Savings
from lora_grpo.run import footprint, memory
from lora_grpo.run.footprint import Footprint, Sizes
from lora_grpo.run.tasks import Task

if TYPE_CHECKING:
    from options import Options

_CPU_CACHE_BYTES, _GPU_CACHE_SHARE = 2**30, 0.25  # more would not make the built-in engine faster
_DOUBT = 1.05  # an estimate may be too high by this factor
_PROMPTS_READ = 128
_Flags = dict[str, Any]


@dataclass
class Plan:
    opts: Options  # with the savings
    peak: float  # bytes on a rank's device, by estimate
    cache_bytes: int  # what the built-in engine may take for keys and values


def plan(opts: Options, sizes: Sizes, task: Task, teacher: Base | None) -> Plan:
    """All ranks call this together, and get the same plan."""
    on_gpu = ranks.device().type == "cuda"
    has_flash = on_gpu and opts.dtype != "fp32" and torch.cuda.get_device_capability() >= (8, 0)
    rooms: Any = zip(*ranks.gather(memory.room()), strict=True)
    room, most, host = map(min, rooms)
    teachers = sum(weight.nbytes for weight in teacher.skeleton().parameters()) if teacher else 0
    asked = Footprint(sizes, opts, opts.prompt_max_len, ranks.size(), room, on_gpu, has_flash, teachers)
    if asked.peak() > room and not task.episodes:
        asked = replace(asked, prompt=_longest_prompt(task, opts.prompt_max_len))
    chosen = fitted(asked, most, host)
    busy = chosen.peak() if opts.max_staleness else chosen.sampling()
    usual = _GPU_CACHE_SHARE * room if on_gpu else _CPU_CACHE_BYTES
    return Plan(chosen.opts, chosen.peak(), int(min(usual, chosen.group_cache() + max(0, room - busy))))


def fitted(asked: Footprint, most: float, host: float) -> Footprint:
    """With the cheapest savings that fit. The device has `most` bytes if others make way, and the host `host`."""
    flags, chosen = _cheapest(asked, host)
    needs = f"about {chosen.peak() / 1e9:.1f} GB a rank, and {asked.room / 1e9:.1f} GB are free"
    if chosen.peak() > _DOUBT * most:
        raise RunError(f"even with every saving this run needs {needs}. {_advice(asked, host)}")
    if flags:
        notice(f"To fit in memory, the run uses {_written(flags)}: it needs {needs}.")
    if chosen.peak() > asked.room:
        notice(f"Warning: with replies of full length the run may not fit: it needs {needs}. {_advice(asked, host)}")
    return chosen


def savings(opts: Options) -> Savings:
    return Savings(opts.gradient_checkpointing, opts.offload_activations, footprint.mlp_tokens(opts))


def _cheapest(asked: Footprint, host: float) -> tuple[_Flags, Footprint]:
    """The first choice that fits, or else the one that comes closest."""
    closest: tuple[_Flags, Footprint] = {}, asked
    for flags in _choices(asked):
        tried = replace(asked, opts=replace(asked.opts, **flags))
        if flags and tried.on_gpu and tried.on_host() > host:
            continue
        if tried.peak() <= asked.room:
            return flags, tried
        if tried.peak() < 0.99 * closest[1].peak():
            closest = flags, tried
    return closest


def _choices(asked: Footprint) -> Iterator[_Flags]:
    """From cheap to costly: a saving is tried only when all of those below it are not enough."""
    opts, on_gpu = asked.opts, asked.on_gpu
    trains, usual = opts.trains, opts.pass_tokens(on_gpu, asked.prompt)
    own_sglang = on_gpu and opts.engine_type == "sglang" and not opts.engine_url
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


def _advice(asked: Footprint, host: float) -> str:
    """The changes of which any one makes the run fit; failing that, the fewest that do so together."""
    sizes, opts = asked.sizes, asked.opts
    one_copy = {} if opts.engine_url else {"engine_type": "builtin", "sync_method": "adapter"}
    one_copy = {name: value for name, value in one_copy.items() if value != getattr(opts, name)}
    changes: list[list[_Flags]] = [  # for each, the mildest comes first
        [one_copy] * bool(one_copy),
        [{"load_in_4bit": True} | one_copy] * (not sizes.four_bits),
        [{"dtype": "bf16" if asked.has_flash or not asked.on_gpu else "fp16"}] * (opts.dtype == "fp32"),
        _halved(opts, "lora_rank", 8),
        _halved(opts, "micro_train_tokens", 512),
        _halved(opts, "n_samples_per_prompt", 4),
        _halved(opts, "generate_max_len", 256),
    ]

    def fits(flags: _Flags) -> bool:
        new = replace(opts, **flags)
        adapter, itemsize = sizes.adapter * new.lora_rank // opts.lora_rank, 4 if new.dtype == "fp32" else 2
        smaller = replace(sizes, adapter=adapter, itemsize=itemsize, four_bits=sizes.four_bits or new.load_in_4bit)
        return _cheapest(replace(asked, opts=new, sizes=smaller), host)[1].peak() <= asked.room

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


def _longest_prompt(task: Task, limit: int) -> int:
    """Prompts are tokenised on demand, so of a large set only some are read, and the others may be twice as long."""
    longest = 0
    for data in (task.train, *task.held_out):
        some = data.indices[:: len(data.indices) // _PROMPTS_READ + 1]
        lengths = [len(data[index].ids) * (1 if len(some) == len(data.indices) else 2) for index in some]
        longest = max([longest, *lengths])
    return min(longest, limit)
