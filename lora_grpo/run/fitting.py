"""Make a run fit its device: before any weights load, choose the savings that it needs, or say what would help.

No saving here changes what is learned. Four bits would, so they are only ever suggested.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from os.path import expanduser
from typing import TYPE_CHECKING, Any

import torch
import transformers

from lora_grpo import ranks
from lora_grpo.errors import RunError, notice
from lora_grpo.layers.models import Base
from lora_grpo.layers.patches import Savings
from lora_grpo.run import footprint, hardware, memory
from lora_grpo.run.footprint import Footprint, Sizes
from lora_grpo.run.tasks import Task

if TYPE_CHECKING:
    from options import Options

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


def plan(opts: Options, sizes: Sizes, task: Task, teacher: Base | None, given: Options | None = None) -> Plan:
    """All ranks call this together, and get the same plan. `given` has the options with their `auto`s."""
    on_gpu = ranks.device().type == "cuda"
    has_flash = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
    rooms: Any = zip(*ranks.gather(memory.room()), strict=True)
    room, most, host = map(min, rooms)
    others = _teachers_bytes(teacher) + _reward_models_size(opts) * sizes.itemsize
    asked = Footprint(sizes, opts, opts.prompt_max_len, ranks.size(), room, on_gpu, has_flash, others)
    shortest = 0
    if asked.peak() > room:
        hardware.check_gpu_is_usable()  # or the advice would be for the wrong device
        shortest, longest = _prompt_lengths(task, opts)
        asked = replace(asked, prompt=longest)
    any_engine = bool(given and given.engine_type == "auto" and given.sync_method in ("auto", "adapter"))
    chosen = fitted(asked, most, host, shortest, any_engine)
    return Plan(chosen.opts, chosen.peak(), cache_bytes(chosen))


def fitted(asked: Footprint, most: float, host: float, shortest_prompt: int = 0, any_engine: bool = False) -> Footprint:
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


def cache_bytes(chosen: Footprint) -> int:
    """One group's, and some of what is spare. Unless it samples ahead, the engine frees it before the trainer works."""
    busy = chosen.peak() if chosen.opts.max_staleness else chosen.sampling()
    spare = max(0, chosen.room - busy)
    if chosen.on_gpu:
        return int(chosen.group_cache() + _GPU_SPARE_SHARE * spare)
    return int(min(_CPU_CACHE_BYTES, chosen.group_cache() + spare / 2))


def savings(opts: Options) -> Savings:
    return Savings(opts.gradient_checkpointing, opts.offload_activations, footprint.mlp_tokens(opts))


def _cheapest(asked: Footprint, host: float, any_engine: bool = False) -> tuple[_Flags, Footprint]:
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
    if any_engine and (one_copy := _one_copy(asked.opts)):
        flags, tried = _cheapest(replace(asked, opts=replace(asked.opts, **one_copy)), host)
        if tried.peak() < closest[1].peak():
            return one_copy | flags, tried
    return closest


def _one_copy(opts: Options) -> _Flags:
    return {name: value for name, value in _ONE_COPY.items() if value != getattr(opts, name) and not opts.engine_url}


def _choices(asked: Footprint) -> Iterator[_Flags]:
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


def _advice(asked: Footprint, host: float) -> str:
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


def _prompt_lengths(task: Task, opts: Options) -> tuple[int, int]:
    """The fewest and the most tokens. Of a large set only some are read, and the others may be twice as long."""
    if task.episodes or opts.mode in ("sft", "chat"):  # a world, a worked reply or the user adds to the rows
        return 0, opts.prompt_max_len
    shortest, longest = opts.prompt_max_len, 0
    for data in [task.train] * opts.trains + task.held_out:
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
