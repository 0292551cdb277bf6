"""After the first step: what to expect of the run, and the flag that mends whatever looks wrong."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import timedelta
from statistics import fmean
from typing import TYPE_CHECKING, Protocol

import psutil
import torch

from lora_grpo import event_loop, ranks
from lora_grpo.errors import RunError
from lora_grpo.logs.log import Row
from lora_grpo.records import Group, Prompt, Reply
from lora_grpo.runtime import memory

if TYPE_CHECKING:
    from options import Options

_FEW = 0.25  # of the groups
_TIGHT = 0.9  # of the memory
_LONG = timedelta(hours=12)


class Rewards(Protocol):
    weights: dict[str, float]

    async def score_group(self, prompt: Prompt, replies: Sequence[Reply], names: Collection[str]) -> None: ...


def of(groups: Sequence[Group], metrics: Row, steps: int, rewards: Rewards, opts: Options) -> str:
    """The lines, on rank 0. All ranks call this together."""
    peak = memory.peak_gb()
    if ranks.rank() > 0 or steps == 1:
        return ""
    lines = []
    if "rollout/reward" in metrics and not opts.teacher_alone:
        lines += [_signal(metrics, opts), _empty_reply(groups, rewards, opts)]
    lines += [_memory(peak, opts), _time(metrics, steps - 1)]
    return "\n  ".join(["What to expect, going by this step:", *filter(None, lines)])


def _signal(metrics: Row, opts: Options) -> str:
    untied = 1 - metrics["rollout/tied_groups"]
    line = f"Rewards differ within {untied:.0%} of the groups, and only those teach."
    if untied < _FEW:
        line += " Raise --n_samples_per_prompt or, if the task is too hard, warm up with --mode sft."
    if metrics["rollout/truncated"] > 0.5 and not opts.ignore_eos:
        line += "\n  Most replies were cut off: if that lasts, raise --generate_max_len."
    return line


def _empty_reply(groups: Sequence[Group], rewards: Rewards, opts: Options) -> str:
    """It takes a real reply's place in a group, since a reward may count on the group's size."""
    weights = {name: weight for name, weight in rewards.weights.items() if name != "judge"}  # whose calls cost money
    whole = [group for group in groups if not any(reply.failure for reply in group.replies)]
    if not (whole and weights) or opts.environment or opts.agent:  # those score an episode, and not a text
        return ""
    group = min(whole, key=lambda group: group.tied)  # one that teaches, if there is any
    empty = Reply(group.replies[0].ids[-1:], [0.0], finished=True, text=opts.reply_prefix)
    empty.messages = [{"role": "assistant", "content": empty.text}]
    others = [replace(reply, rewards={}, tracebacks={}) for reply in group.replies[1:]]
    try:
        event_loop.run(rewards.score_group(group.prompt, [empty, *others], weights))
    except RunError as error:
        empty.fail(str(error))
    if empty.failure:
        return "The rewards failed on an empty reply, so such a reply would be left out of training."
    if not weights.keys() & empty.rewards.keys():
        return "No reward applies to an empty reply, so it would get its group's mean."
    score = real = 0.0
    for name, weight in weights.items():  # as in training, one that does not apply counts as the group's mean
        mean = fmean([reply.rewards[name] for reply in group.replies if name in reply.rewards] or [0.0])
        score, real = score + weight * empty.rewards.get(name, mean), real + weight * mean
    line = f"An empty reply would score {score:.3f} on a problem whose replies scored {real:.3f}."
    if "judge" in rewards.weights:
        return f"{line} That is without the judge, which was not asked."
    if score > real + 1e-9:
        return f"{line} The model may learn to say nothing: add a reward for the answer to --rewards."
    return line


def _memory(peak: float, opts: Options) -> str:
    if ranks.device().type == "cuda":
        shares_gpu = opts.samples and opts.engine_type == "sglang" and not (opts.enable_engine_sleep or opts.engine_url)
        room = torch.cuda.mem_get_info()[1] * (1 - opts.engine_mem_util if shares_gpu else 1) / 1e9
    else:
        room = (memory.free() + psutil.Process().memory_info().rss) / 1e9
    line = f"Peak memory is {peak:.1f} GB a rank, of about {room:.0f}."
    if peak > _TIGHT * room:
        return f"{line} Longer replies may not fit: lower --micro_train_tokens, or add --gradient_checkpointing."
    return line


def _time(metrics: Row, steps: int) -> str:
    left = timedelta(seconds=round(metrics["time/step"] * steps))
    line = f"The remaining steps take about {left}, and evaluations come on top."
    if left > _LONG:
        return f"{line} To end sooner, set --max_steps."
    return line
