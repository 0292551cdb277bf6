"""Replies to numbers: the built-in rewards, and the set of rewards that `--rewards` names. This needs no torch.

A reward writes its value into `reply.rewards`, under its name, and `weigh` sums those into `reply.reward`. There are
three kinds. Built-in ones are the functions below. The user's own are `score(response, answer, row)`, or as TRL or verl
would call them, and run in another process. A `GroupScorer` sees a whole group at once, as the judge does.
"""

from __future__ import annotations

import asyncio
import re
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol

from lora_grpo.errors import RunError, notice
from lora_grpo.grading import answers, equality
from lora_grpo.grading.thinking import THINK, opened_thought
from lora_grpo.imports import addon
from lora_grpo.records import Prompt, Reply
from lora_grpo.workers.conventions import Progress
from lora_grpo.workers.user_rewards import Spec, UserRewards, Weights, with_weight
from lora_grpo.workers.workers import Kept, Workers, name_of

if TYPE_CHECKING:
    from options import Options
    from prompts import Task

Row = dict[str, Any]
Reward = Callable[[str, str, Row], float]

_BREVITY_SLOPE = 3000  # characters over which brevity falls from 1 to 0
_GRADING_THREADS = 8  # more than the grader has processes, so that a slow formula holds no plain number up


def accuracy(response: str, answer: str, row: Row) -> float:
    """1 if the reply's one final answer equals the gold answer."""
    return float(answers.is_right(response, answers.marked(answer) or answer))


def format(response: str, answer: str, row: Row) -> float:
    r"""1 for one `<think>...</think>` followed by a `\boxed{}`."""
    opens_with_thought = response.lstrip().startswith(THINK.opens)
    thinks_once = response.count(THINK.opens) == response.count(THINK.closes) == 1
    conclusion = response.partition(THINK.closes)[2]
    return float(opens_with_thought and thinks_once and bool(answers.last_box(conclusion)))


def brevity(response: str, answer: str, row: Row, chars: int = 200) -> float:
    """1 up to `chars` characters, falling to 0 over the next 3,000; 0 for a reply with no answer."""
    given = answers.extract(response)
    if given is None:
        return 0.0
    if re.search(r"\d", answer) and not re.search(r"[\d\\]", given):  # a word, where a number is asked for
        return 0.0
    return min(1.0, max(0.0, 1 - (len(response) - chars) / _BREVITY_SLOPE))


def overlong(tokens: int, max_tokens: int, buffer: int) -> float:
    """DAPO's soft length penalty: 0 until the last `buffer` tokens, then down to -1."""
    return min(0.0, (max_tokens - buffer - tokens) / buffer)


def weigh(replies: Sequence[Reply], weights: Sequence[Weights]) -> None:
    """Set each `reward` of a group to the sum of its rewards, under its own weights. One that failed keeps its None.

    Where a reward does not apply, a reply gets the group's mean of it, so that it is neither favoured nor blamed.
    A reply that has no reward to go to gets the group's lowest, and one that is to blame gets no more than 0.
    """
    weighted = list(zip(replies, weights, strict=True))
    scored = [(reply, own) for reply, own in weighted if reply.is_scorable]

    @cache
    def mean(name: str) -> float:
        values = [reply.rewards[name] for reply, own in scored if name in reply.rewards and name in own]
        return statistics.mean(values) if values else 0.0  # exact, so that a tied group stays tied

    totals = []
    for reply, own in scored:
        reply.reward = float(sum(weight * reply.rewards.get(name, mean(name)) for name, weight in own.items()))
        if any(own.values()):
            totals.append(reply.reward)
    for reply, own in weighted:
        if reply.blame and not reply.failure:
            reply.reward = min([0.0, *totals])
        elif not (reply.failure or any(own.values())):
            reply.reward = min(totals, default=0.0)


def settle(opts: Options, named: Weights, task: Task, own_reward: str) -> tuple[Options, dict[str, float]]:
    """The weights of all the run's rewards: those that are `named`, and those that it has without naming them.

    The latter depend on the data, and on the `own_reward` of the episodes. None of them has anything to load, so
    `Rewards` can be made long before this. Also gives the options, with the defaults that a resumed run must keep.
    """
    if "environment" in named and own_reward != "environment":
        raise RunError("--rewards environment needs an --environment with a method step or get_reward")
    if "agent" in named and own_reward != "agent":
        raise RunError("--rewards agent needs an --agent")
    defaults = _defaults(opts, named, task, own_reward)
    weights = {**named, **{str(name): weight for name, weight in map(with_weight, defaults)}}
    if "accuracy" in weights:
        _check_gold_answers(opts, task, is_only_signal=len(weights) == 1 and not opts.teacher)
    if own_reward == "agent":  # what its episodes return settles their rewards, so the flag stays as it was given
        return opts, weights
    return replace(opts, rewards=(*opts.rewards, *defaults)), weights


def _defaults(opts: Options, named: Weights, task: Task, own_reward: str) -> tuple[str, ...]:
    from lora_grpo.data import prose

    own = (own_reward,) if own_reward and own_reward not in named else ()
    if named or opts.teacher or own_reward == "environment":  # the run has its signal
        return own
    if opts.mode == "sft":  # only its evaluation is scored
        can_grade = prose.can_grade(task.held_out)
    elif own_reward == "agent":  # whether it returns an answer or a reward shows only when it runs
        can_grade = not any(data.missing_answer for data in (task.train, *task.held_out))
    else:
        can_grade = True  # or the check says why not
    usual = ("accuracy=0.9", "format=0.1") if task.train.lightrft else ("accuracy",)
    return (*usual, *own) if can_grade else own


def _check_gold_answers(opts: Options, task: Task, is_only_signal: bool) -> None:
    """That the data has what `accuracy` needs."""
    from lora_grpo.data import prose

    for data in (task.train, *task.held_out) if opts.mode == "train" else task.held_out:
        if data.missing_answer:
            raise RunError(f"{data.missing_answer}. The accuracy reward needs one.")
        prose.check(data, is_only_signal)
    if not equality.is_installed():
        notice(r"math-verify is not installed, so a number must be given as one: \sqrt{4} does not count for 2.")


class GroupScorer(Protocol):
    """A reward that sees a whole group, so that it can compare the replies or batch them. It runs in the trainer."""

    async def score_group(self, prompt: Prompt, replies: Sequence[Reply]) -> None:
        """Write into each reply's `rewards`, or `fail` it. This shares the event loop, so it must not block."""

    def close(self) -> None: ...


class Rewards:
    """The rewards that the specs name, loaded once, and the built-in ones. Leave it with `close`."""

    def __init__(self, specs: Sequence[Spec], opts: Options) -> None:
        self.weights: dict[str, float] = {}  # of those that are named; `settle` adds the defaults
        self._built_in: dict[str, Reward] = {
            "accuracy": accuracy,
            "format": format,
            "brevity": partial(brevity, chars=opts.brevity_chars),
        }
        self._graders = ThreadPoolExecutor(_GRADING_THREADS)  # with no time limit, since they have their own
        self._workers = Workers(opts.reward_workers, opts.reward_timeout)
        self._group_scorers: dict[str, GroupScorer] = {}
        taken = [*self._built_in, *filter(opts.has_reward, ("judge", "model"))]
        self._users = UserRewards(self._workers, taken)
        try:
            self._load(specs, opts)
        except BaseException:
            self.close()
            raise

    def _load(self, specs: Sequence[Spec], opts: Options) -> None:
        for code, weight in map(with_weight, specs):
            is_ours = code in (*self._built_in, "environment", "agent", "judge", "model", accuracy, format, brevity)
            name = name_of(code) if is_ours else self._users.load(code, len(self.weights) + 1)
            if name in self.weights:
                raise RunError(f"--rewards names {name} twice")
            self.weights[name] = weight
            if code in ("judge", "model"):
                self._group_scorers[name] = self._group_scorer(name, opts)

    def _group_scorer(self, name: str, opts: Options) -> GroupScorer:
        if name == "judge":
            with addon("--rewards judge"):
                from lora_grpo.addons.judge import Judge
            self._judge = Judge(opts)
            return self._judge
        with addon("--reward_pretrain"):
            from lora_grpo.addons.reward_model import RewardModel
        self._reward_model = RewardModel(opts)
        return self._reward_model

    def bytes_on_device(self, dtype: Any) -> int:
        """What `load_weights` will take."""
        return self._reward_model.count_parameters() * dtype.itemsize if "model" in self._group_scorers else 0

    def load_weights(self, dtype: Any) -> None:
        """Those of the reward model, if there is one."""
        if "model" in self._group_scorers:
            self._reward_model.load(dtype)

    def now_at(self, global_step: int, max_steps: int) -> None:
        """How many steps are trained, and of how many. TRL's rewards may read that."""
        self._users.progress = Progress(global_step, max_steps)

    def spent(self) -> Counter[str]:
        """This rank's calls of the judge and their tokens since this was last asked, if there is a judge."""
        return self._judge.spent() if "judge" in self._group_scorers else Counter()

    async def score_group(
        self, prompt: Prompt, replies: Sequence[Reply], names: Collection[str], environments: Sequence[Kept] = ()
    ) -> None:
        """Fill in the `rewards` of replies that have their `text`, or fail them.

        A reward that does not apply to a reply is left out of them, and a part of a dict is `<name>/<part>`.
        `environments` has one for each reply, for a reward of the user's that asks for them.
        """
        scorable = [reply for reply in replies if reply.is_scorable]
        wanted = [(name, reply) for name in names if name in self._built_in for reply in scorable]
        grades = [self._graders.submit(self._grade, name, prompt, reply) for name, reply in wanted]
        scorers = [scorer for name, scorer in self._group_scorers.items() if name in names and scorable]
        calls = [scorer.score_group(prompt, scorable) for scorer in scorers]
        await asyncio.gather(self._users.score_group(prompt, replies, names, environments), *calls)
        for (name, reply), grade in zip(wanted, grades, strict=True):
            reply.rewards[name] = await asyncio.wrap_future(grade)

    def _grade(self, name: str, prompt: Prompt, reply: Reply) -> float:
        """A built-in reward, against the right answer that suits the reply best."""
        response = opened_thought(prompt.text, reply.text) + reply.text  # the chat template wrote it
        is_cut_off = not (reply.finished or reply.is_agents_text)
        if name in ("accuracy", "brevity") and is_cut_off and answers.marked(response) is None:
            return 0.0  # the last number of a reply that was cut off is not its answer
        return max(self._built_in[name](response, gold, prompt.row) for gold in prompt.alternatives or [prompt.answer])

    def close(self) -> None:
        self._graders.shutdown(wait=False, cancel_futures=True)
        for scorer in self._group_scorers.values():
            scorer.close()
        self._workers.close()
