"""The `rollout/` tags of a step, the faults of the user's code, and warnings about a run that cannot learn.

One bad step may be chance, so most warnings wait for several in a row, and each is given once a run. What only a reply
of several turns has is reported by whatever plays it (`rollout.Episodes.report`), through the same `RunWarnings`.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from lora_grpo.errors import RunError, notice
from lora_grpo.records import Group, Reply

PATIENCE = 3  # bad steps in a row before a warning
_SEQUELS = {
    "failure": "\nThat reply is left out, and rollout/reward_failures counts such replies.",
    "blame": "\nThat reply gets 0, or its group's lowest reward, and rollout/forfeited counts such replies.",
}
_NO_REWARD = "the reward {} returned None for every reply of this step, so it had no effect. Does it lack a `return`?"


class RunWarnings:
    """It is told at every step what is wrong and what is not."""

    def __init__(self, expects_ties: bool = False, expects_cuts: bool = False) -> None:
        """Ties are no fault in a run that learns from more than rewards, nor are cuts in one that never stops early."""
        self._expects_ties, self._expects_cuts = expects_ties, expects_cuts
        self._streaks: dict[str, int] = defaultdict(int)
        self._warned: set[str] = set()

    def note(self, kind: str, is_bad: bool, message: str, patience: int = PATIENCE) -> None:
        """Warn the first time that this `kind` has been bad for `patience` steps in a row."""
        self._streaks[kind] = self._streaks[kind] + 1 if is_bad else 0
        if self._streaks[kind] == patience and kind not in self._warned:
            self._warned.add(kind)
            notice(f"Warning: {message}")

    def of_ties(self, groups: Sequence[Group], mean_reward: float) -> None:
        self.note(
            "tied",
            all(group.tied for group in groups) and not self._expects_ties,
            f"every group has been tied for {PATIENCE} steps (mean reward {mean_reward:.2g}), so there is nothing to "
            "learn from. The task is too hard or too easy, or the reward cannot read the replies: look at them with "
            "--save_trajectories, add a partial reward to --rewards, or raise --n_samples_per_prompt.",
        )

    def of_cuts(self, replies: Sequence[Reply], limit: str, advice: str) -> None:
        self.note(
            "cut",
            fmean(not reply.finished for reply in replies) > 0.5 and not self._expects_cuts,
            f"most replies have been cut off at {limit} for {PATIENCE} steps, and one that is cut off before its "
            f"answer earns nothing. Raise --generate_max_len, {advice}.",
        )

    def of_missing_reward(self, name: str, replies: Sequence[Reply], message: str) -> dict[str, float]:
        """Warn if a reward applied to no reply. Gives the tag of the share that it missed, if it missed any."""
        is_missing = [name not in reply.rewards for reply in replies if reply.is_scorable]
        self.note(f"none {name}", bool(is_missing) and all(is_missing), message, patience=1)
        return {f"rollout/reward_{name}/none": fmean(is_missing)} if any(is_missing) else {}


class RolloutReport:
    def __init__(
        self,
        warnings: RunWarnings,
        rewards: Sequence[str] = (),
        sources: Sequence[str] = (),
        full_step: int = 1,
        may_forfeit: bool = False,
    ) -> None:
        """`rewards` should each apply to some reply. A step has `full_step` groups, unless it ends an epoch."""
        self._warnings, self._rewards, self._sources = warnings, rewards, sources
        self._full_step, self._may_forfeit = full_step, may_forfeit
        self._lost_steps = 0  # in a row, in which every reply failed
        self._shown: set[str] = set()  # kinds of traceback

    def of(self, groups: Sequence[Group]) -> dict[str, float]:
        """The tags of a step's groups. It warns of what is wrong with them, and stops a run that cannot go on."""
        tags = self._tags(groups)
        self._stop_if_nothing_scores(groups)
        if "rollout/reward" in tags:
            self._warnings.of_ties(groups, tags["rollout/reward"])
        replies = [reply for group in groups for reply in group.replies]
        for name in self._rewards:
            tags |= self._warnings.of_missing_reward(name, replies, _NO_REWARD.format(name))
        return tags

    def show_tracebacks(self, groups: Sequence[Group]) -> None:
        """The run's first of each kind."""
        for reply in (reply for group in groups for reply in group.replies):
            for kind, text in reply.tracebacks.items():
                if kind not in self._shown:
                    self._shown.add(kind)
                    notice(f"Warning: {text}{_SEQUELS.get(kind, '')}")

    def _tags(self, groups: Sequence[Group]) -> dict[str, float]:
        values: dict[str, list[float]] = defaultdict(list)  # a tag is the mean of those who have it
        for group in groups:
            values["tied_groups"].append(group.tied)
            for reply in group.replies:
                values["reward_failures"].append(reply.reward is None)
                values["response_len"].append(reply.episode_length)
                values["truncated"].append(not reply.finished)
                if self._may_forfeit:
                    values["forfeited"].append(bool(reply.blame))
                if reply.reward is None:
                    continue
                for name, value in reply.rewards.items():
                    values[f"reward_{name}"].append(value)
                values["reward"].append(reply.reward)
                if len(self._sources) > 1:
                    values[f"reward/{group.prompt.source}"].append(reply.reward)
        tags = {f"rollout/{name}": fmean(found) for name, found in values.items()}
        scored = values["reward"]
        return tags | {"rollout/reward_std": stdev(scored) if len(scored) > 1 else 0.0}

    def _stop_if_nothing_scores(self, groups: Sequence[Group]) -> None:
        """A small step may lose all its replies to one failed call. Two in a row are no accident."""
        failures = [reply.failure for group in groups for reply in group.replies]
        self._lost_steps = self._lost_steps + 1 if all(failures) else 0
        if self._lost_steps == 2:
            raise RunError(f"every reply of two steps in a row failed. The last: {failures[-1]}")
        blames = [reply.blame for group in groups for reply in group.replies if not reply.failure]
        if blames and all(blames) and len(groups) >= self._full_step:  # a short step may hold one hard problem
            raise RunError(
                f"no reply of this step got as far as a score, so there is nothing to learn from. The first: "
                f"{blames[0]}. If the model cannot do this yet, warm it up with --mode sft."
            )
