"""The `rollout/` tags of a step, the faults of the user's code, and warnings about a run that cannot learn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import TYPE_CHECKING

from lora_grpo.data import preview
from lora_grpo.errors import RunError, notice
from lora_grpo.records import Group, Reply

if TYPE_CHECKING:
    from options import Options

_PATIENCE = 3  # bad steps in a row before a warning
_SEQUELS = {
    "failure": "That reply is left out, and rollout/reward_failures counts such replies.",
    "blame": "That reply gets 0, or its group's lowest reward, and rollout/forfeited counts such replies.",
}
_OF_A_TOOL = "The model is told, and rollout/tool_errors counts such calls."
_NO_REWARD = "the reward {} returned None for every reply of this step, so it had no effect. Does it lack a `return`?"
_NO_REWARD_OF_AGENT = (
    "the agent returned no reward, and the rows have no gold answers, so there is nothing to learn from. Return a "
    "number, or give --rewards."
)


class Report:
    def __init__(
        self, opts: Options, sources: Sequence[str], rewards: Sequence[str], has_tools: bool, full_step: int = 1
    ) -> None:
        self._full_step = full_step  # groups
        self._opts, self._sources, self._rewards, self._has_tools = opts, sources, rewards, has_tools
        self._has_turns = bool(opts.tools or opts.environment or opts.agent)
        if opts.agent and (len(rewards) > 1 or opts.teacher):  # it need not return a reward
            self._rewards = [name for name in rewards if name != "agent"]
        self._streaks: dict[str, int] = defaultdict(int)
        self._warned: set[str] = set()
        self._shown: set[str] = set()

    def of(self, groups: Sequence[Group]) -> dict[str, float]:
        """The tags of a step's groups. It warns, once a run, of what has been wrong for several steps."""
        tags = self._tags(groups)
        self._stop_if_nothing_scores(groups)
        if self._opts.agent:
            self._tell_of_branches(groups)
        self._warn_of_ties(tags)
        self._warn_of_cuts(tags)
        self._warn_of_worlds([reply for group in groups for reply in group.replies])
        for name in self._rewards:
            message = _NO_REWARD_OF_AGENT if name == "agent" else _NO_REWARD.format(name)
            self._warn(f"none {name}", tags.get(f"rollout/reward_{name}/none") == 1, message, patience=1)
        return tags

    def show_tracebacks(self, groups: Sequence[Group]) -> None:
        """That of the run's first failed reply, and of each tool's first exception of each kind."""
        for reply in (reply for group in groups for reply in group.replies):
            for kind, text in reply.tracebacks.items():
                if kind not in self._shown:
                    self._shown.add(kind)
                    notice(f"Warning: {text}\n{_SEQUELS.get(kind, _OF_A_TOOL)}")

    def _tags(self, groups: Sequence[Group]) -> dict[str, float]:
        values: dict[str, list[float]] = defaultdict(list)  # a tag is the mean of those who have it
        for group in groups:
            values["tied_groups"].append(group.tied)
            for reply in group.replies:
                values["reward_failures"].append(reply.reward is None)
                values["response_len"].append(reply.episode_length)
                values["truncated"].append(not reply.finished)
                if self._opts.agent or self._opts.reward_pretrain:
                    values["forfeited"].append(bool(reply.blame))
                if self._has_turns:
                    values["turns"].append(reply.turns)
                if self._opts.agent:
                    values["branches"].append(len(reply.sequences(group.prompt)))
                elif self._has_turns:
                    values["tool_errors"].append(reply.tool_errors)
                if reply.reward is None:
                    continue
                for name, value in reply.rewards.items():
                    values[f"reward_{name}"].append(value)
                values["reward"].append(reply.reward)
                if len(self._sources) > 1:
                    values[f"reward/{group.prompt.source}"].append(reply.reward)
        tags = {f"rollout/{name}": fmean(found) for name, found in values.items()}
        scored, asked = values["reward"], [reply for group in groups for reply in group.replies if reply.is_scorable]
        for name in self._rewards:
            if missing := sum(name not in reply.rewards for reply in asked):
                tags[f"rollout/reward_{name}/none"] = missing / len(asked)
        return tags | {"rollout/reward_std": stdev(scored) if len(scored) > 1 else 0.0}

    def _tell_of_branches(self, groups: Sequence[Group]) -> None:
        """Once, since an agent that rewrites its history by accident costs several times the tokens."""
        episodes = [(group.prompt.where, reply) for group in groups for reply in group.replies if reply.ids]
        if not episodes or "branches" in self._shown:
            return
        self._shown.add("branches")
        calls, counts = fmean(reply.turns for _, reply in episodes), [1 + len(reply.branches) for _, reply in episodes]
        if first := episodes[0][1].prompt:
            notice(f"The agent's first call, as the model sees it:\n{preview.quoted(first.text)}")
        told = f"The agent calls the model {calls:.1f} times an episode"
        if max(counts) == 1:
            notice(f"{told}, in 1 branch: each call goes on from the one before it.")
            return
        where, reply = next(episode for episode in episodes if episode[1].branches)
        notice(
            f"{told}, in {fmean(counts):.1f} branches (at most {max(counts)}). Each branch is a sequence of its own to "
            f"sample and to train on.\n  On {where}, {reply.first_break}."
        )

    def _stop_if_nothing_scores(self, groups: Sequence[Group]) -> None:
        """A small step may lose all its replies to one failed call. Two in a row are no accident."""
        failures = [reply.failure for group in groups for reply in group.replies]
        self._streaks["lost"] = self._streaks["lost"] + 1 if all(failures) else 0
        if self._streaks["lost"] == 2:
            raise RunError(f"every reply of two steps in a row failed. The last: {failures[-1]}")
        blames = [reply.blame for group in groups for reply in group.replies if not reply.failure]
        if blames and all(blames) and len(groups) >= self._full_step:  # a short step may hold one hard problem
            raise RunError(
                f"no reply of this step got as far as a score, so there is nothing to learn from. The first: "
                f"{blames[0]}. If the model cannot do this yet, warm it up with --mode sft."
            )

    def _warn_of_worlds(self, replies: Sequence[Reply]) -> None:
        answered = sum(len(reply.messages) > 1 for reply in replies if not reply.overflowed)
        overflowed = sum(reply.overflowed for reply in replies)
        self._warn(
            "overflow",
            overflowed > answered,
            f"in {overflowed} of {len(replies)} episodes, a tool's result or an observation did not fit in what was "
            f"left of {self._opts.generate_max_len} tokens, so they were cut off there. Shorten the results, or raise "
            "--generate_max_len.",
            patience=1,
        )
        messages = (message for reply in replies for message in reply.messages)
        self._warn(
            "tools",
            self._has_tools and not any(message["role"] == "tool" or "tool_calls" in message for message in messages),
            f"no episode has called a tool for {_PATIENCE} steps, so the model cannot learn to. Look at its replies "
            "with --save_trajectories. A small model needs a worked call or two in its prompt.",
        )

    def _warn_of_ties(self, tags: dict[str, float]) -> None:
        if "rollout/reward" not in tags:
            return
        learns_anyway = self._opts.teacher or self._opts.entropy_coef
        self._warn(
            "tied",
            tags["rollout/tied_groups"] == 1 and not learns_anyway,
            f"every group has been tied for {_PATIENCE} steps (mean reward {tags['rollout/reward']:.2g}), so there is "
            "nothing to learn from. The task is too hard or too easy, or the reward cannot read the replies: look at "
            "them with --save_trajectories, add a partial reward to --rewards, or raise --n_samples_per_prompt.",
        )

    def _warn_of_cuts(self, tags: dict[str, float]) -> None:
        opts = self._opts
        limit, advice = f"{opts.generate_max_len} tokens", "or ask for less in --system_prompt"
        if self._has_turns:
            limit, advice = f"{limit} or {opts.max_turns} turns", "which counts the world's tokens too, or --max_turns"
        self._warn(
            "cut",
            tags["rollout/truncated"] > 0.5 and not opts.ignore_eos,
            f"most replies have been cut off at {limit} for {_PATIENCE} steps, and one that is cut off before its "
            f"answer earns nothing. Raise --generate_max_len, {advice}.",
        )

    def _warn(self, kind: str, is_bad: bool, message: str, patience: int = _PATIENCE) -> None:
        self._streaks[kind] = self._streaks[kind] + 1 if is_bad else 0
        if self._streaks[kind] == patience and kind not in self._warned:
            self._warned.add(kind)
            notice(f"Warning: {message}")
