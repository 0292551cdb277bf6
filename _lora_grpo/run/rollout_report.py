"""The `rollout/` tags of a step, and warnings about a run that cannot learn."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from engine import Group
from errors import notice
from options import Options

_PATIENCE = 3  # bad steps in a row before a warning


class Report:
    def __init__(self, opts: Options, sources: Sequence[str], has_tools: bool) -> None:
        self._opts, self._sources, self._has_tools = opts, sources, has_tools
        self._has_turns = bool(opts.tools or opts.environment)
        self._streaks: dict[str, int] = defaultdict(int)
        self._warned: set[str] = set()

    def of(self, groups: Sequence[Group]) -> dict[str, float]:
        """The tags of a step's groups. It warns, once a run, of what has been wrong for several steps."""
        tags = self._tags(groups)
        self._warn_of_ties(tags)
        self._warn_of_cuts(tags)
        called = any(message["role"] == "tool" for g in groups for reply in g.replies for message in reply.messages)
        self._warn(
            "tools",
            self._has_tools and not called,
            f"no episode has called a tool for {_PATIENCE} steps, so the model cannot learn to. Look at its replies "
            "with --save_trajectories. A small model needs a worked call or two in its prompt, and a call needs "
            "room for its result within --generate_max_len and --max_turns.",
        )
        return tags

    def _tags(self, groups: Sequence[Group]) -> dict[str, float]:
        values: dict[str, list[float]] = defaultdict(list)  # a tag is the mean of those who have it
        for group in groups:
            values["tied_groups"].append(group.tied)
            for reply in group.replies:
                for name, value in reply.rewards.items():
                    values[f"reward_{name}"].append(value)
                values["reward"].append(reply.reward)
                values["response_len"].append(reply.length)
                values["truncated"].append(not reply.finished)
                if len(self._sources) > 1:
                    values[f"reward/{group.prompt.source}"].append(reply.reward)
                if self._has_turns:
                    values["turns"].append(reply.turns)
                    values["tool_errors"].append(reply.tool_errors)
        tags = {f"rollout/{name}": fmean(found) for name, found in values.items()}
        return tags | {"rollout/reward_std": stdev(values["reward"])}

    def _warn_of_ties(self, tags: dict[str, float]) -> None:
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

    def _warn(self, kind: str, is_bad: bool, message: str) -> None:
        self._streaks[kind] = self._streaks[kind] + 1 if is_bad else 0
        if self._streaks[kind] == _PATIENCE and kind not in self._warned:
            self._warned.add(kind)
            notice(f"Warning: {message}")
