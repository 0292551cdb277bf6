"""What a run works on: its training prompts and its held-out sets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lora_grpo.addons.sft.examples import SftExamples
from lora_grpo.data import dataset
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import RunError
from lora_grpo.model.loading import Base
from lora_grpo.records import Prompt
from options import Options

_CALIBRATION_ROWS, _CALIBRATION_WIDTH = 16, 256
_STEPS_AN_EPOCH = 100
_HELD_OUT_SEEDS = 64


@dataclass
class Task:
    train: Prompts
    held_out: list[Prompts]

    @property
    def has_images(self) -> bool:
        return any(data.first_with_image is not None for data in (self.train, *self.held_out))

    def steps(self, opts: Options) -> int:
        limits = [opts.max_steps] if opts.max_steps else []
        if opts.num_episodes:
            limits.append(opts.num_episodes * math.ceil(len(self.train.indices) / opts.rollout_batch_size))
        return min(limits)

    def probe_prompt(self) -> Prompt:
        """One with an image, if there is any."""
        train = self.train
        return train[train.indices[0] if train.first_with_image is None else train.first_with_image]

    def calibration(self, rank: int) -> list[torch.Tensor]:
        """For EVA and CorDA: the text of the first training prompts, end to end, in rows wide enough to decompose."""
        width, ids = max(_CALIBRATION_WIDTH, 2 * rank), []
        for index in self.train.indices:
            ids += self.train[index].bare_ids
            if len(ids) >= _CALIBRATION_ROWS * width:
                break
        ids *= math.ceil(width / len(ids))
        return list(torch.tensor(ids[: min(_CALIBRATION_ROWS, len(ids) // width) * width]).view(-1, 1, width))


def load(opts: Options, base: Base, tools: Sequence[Any] = (), own_tasks: str = "") -> tuple[Options, Task]:
    """The task, and the options with what the data has settled. Every prompt shows the schemas in `tools`.

    `own_tasks` names an environment or an agent that needs no data.
    """
    if opts.mode == "sft":
        train, held_out = SftExamples(base, opts).load_prompts(tools)
        opts = replace(opts, eval_steps=opts.eval_steps if held_out else 0)
    elif own_tasks:
        train, held_out = _blank(opts, base, tools, own_tasks)
    else:
        train, held_out = dataset.load(opts, base.tokenizer, base.images, tools)
    if opts.save_best and opts.trains and not held_out:
        raise RunError("--save_best needs an evaluation: give --eval_data or --eval_holdout, and --eval_steps above 0")
    return opts, Task(train, held_out)


def _blank(opts: Options, base: Base, tools: Sequence[Any], name: str) -> tuple[Prompts, list[Prompts]]:
    """Empty rows, for an environment or an agent that makes its tasks from a seed."""
    shown, rows = (base.tokenizer, base.images, tools), _STEPS_AN_EPOCH * opts.rollout_batch_size
    train, _ = dataset.blank(opts, *shown, name=name, rows=rows, held_out=0)
    if not opts.eval_steps and opts.mode != "bench":
        return train, []
    if opts.eval_data:
        raise RunError(f"--eval_data needs --prompt_data. Without both, {name} is evaluated on other seeds.")
    seeds = opts.max_eval_samples or _HELD_OUT_SEEDS  # evaluation has seeds of its own, whatever the rows' numbers
    _, held_out = dataset.blank(opts, *shown, name=name, rows=1, held_out=seeds)
    return train, held_out


def longest_prompt(opts: Options, base: Base) -> int:
    """A prompt and its reply must fit the model's context, or SGLang would refuse them mid-run."""
    context = getattr(base.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if opts.generate_max_len + 1 >= context:
        raise RunError(f"--generate_max_len {opts.generate_max_len} leaves no room in the model's {context} positions")
    return min(opts.prompt_max_len, context - opts.generate_max_len - 1)
