"""What a run works on: its prompts, its held-out sets, and its tools, environment or agent."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from lora_grpo.agents.agent import Agent
from lora_grpo.agents.episodes import Episodes
from lora_grpo.agents.worked import Worked
from lora_grpo.data import prompts, prose
from lora_grpo.data.prompts import Prompts
from lora_grpo.errors import RunError, notice
from lora_grpo.grading import grader
from lora_grpo.grading.own import with_weight
from lora_grpo.layers.models import Base
from lora_grpo.records import Prompt
from lora_grpo.run.session import Session

if TYPE_CHECKING:
    from options import Options

_CALIBRATION_ROWS, _CALIBRATION_WIDTH = 16, 256


@dataclass
class Task:
    train: Prompts
    held_out: list[Prompts]
    default_rewards: tuple[str, ...]  # those that the run has without naming them
    episodes: Episodes | Agent | None

    @property
    def has_images(self) -> bool:
        return any(data.first_with_image is not None for data in (self.train, *self.held_out))

    def check(self, rewards: list[str], opts: Options) -> None:
        """That the data has what the run's rewards and flags need."""
        graded = (self.train, *self.held_out) if opts.mode == "train" else self.held_out
        for data in graded if "accuracy" in rewards else ():
            if data.missing_answer:
                raise RunError(f"{data.missing_answer}. The accuracy reward needs one.")
            prose.check(data, is_only_signal=rewards == ["accuracy"] and not opts.teacher)
        if "accuracy" in rewards and not grader.is_installed():
            notice(r"math-verify is not installed, so a number must be given as one: \sqrt{4} does not count for 2.")
        for name in ("agent", "environment"):
            if name in rewards and not getattr(opts, name):
                raise RunError(f"--rewards {name} needs an --{name}")
        if opts.save_best and opts.trains and not self.held_out:
            raise RunError(
                "--save_best needs an evaluation: give --eval_data or --eval_holdout, and --eval_steps above 0"
            )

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


def load(opts: Options, base: Base, session: Session) -> tuple[Options, Task]:
    """The task, and the options with what the model and the task have settled."""
    opts = replace(opts, pretrain=base.name, prompt_max_len=_longest_prompt(opts, base))
    agent = session.own(Agent(opts, base)) if opts.agent else None
    episodes = session.own(Episodes(opts, base)) if opts.tools or opts.environment else None
    if opts.mode == "sft":
        train, held_out = Worked(base, opts).load_prompts(episodes.schemas if episodes else ())
        opts = replace(opts, eval_steps=opts.eval_steps if held_out else 0)
    elif world := agent or episodes:
        train, held_out = world.load_prompts()
    else:
        train, held_out = prompts.load(opts, base.tokenizer, base.images)
    if agent:
        return opts, _of_agent(agent, train, held_out, opts)
    rewards = episodes.reward_specs(opts.rewards) if episodes else opts.rewards
    if not (rewards or opts.teacher or (opts.mode == "sft" and not prose.can_grade(held_out))):
        rewards = _usual_rewards(train)
    return replace(opts, rewards=rewards), Task(train, held_out, rewards[len(opts.rewards) :], episodes)


def _of_agent(agent: Agent, train: Prompts, held_out: list[Prompts], opts: Options) -> Task:
    """Whether it returns an answer or a reward shows only when it runs, so the run is ready for both."""
    if opts.mode == "sft":  # it plays only in evaluation
        has_answers = prose.can_grade(held_out)
    else:
        has_answers = not any(data.missing_answer for data in (train, *held_out))
    rewards = _usual_rewards(train) if has_answers and not (opts.rewards or opts.teacher) else ()
    if not any(with_weight(spec)[0] == "agent" for spec in opts.rewards):
        rewards += ("agent",)
    return Task(train, held_out, rewards, agent)


def _usual_rewards(train: Prompts) -> tuple[str, ...]:
    return ("accuracy=0.9", "format=0.1") if train.lightrft else ("accuracy",)


def _longest_prompt(opts: Options, base: Base) -> int:
    """A prompt and its reply must fit the model's context, or SGLang would refuse them mid-run."""
    context = getattr(base.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if opts.generate_max_len + 1 >= context:
        raise RunError(f"--generate_max_len {opts.generate_max_len} leaves no room in the model's {context} positions")
    return min(opts.prompt_max_len, context - opts.generate_max_len - 1)
