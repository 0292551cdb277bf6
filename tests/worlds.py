"""Environments in which a tiny random model plays several turns, and the oracle for what it then learns."""

import random
import zlib
from itertools import groupby

import torch
from support import assert_close, at_start, plain_logprobs, plain_model, replies, stored

# The flags, with room for three turns of a model that stops at one token in ten.
THREE_TURNS = f"--environment {__file__}:ThreeTurns --generate_max_len 150"


class ThreeTurns:
    """Whatever is said, the game goes on for three turns. Observations differ in length, and rewards are noise."""

    def reset(self, seed):
        self.turns = 0
        return f"game {seed % 1000}", {}

    def step(self, text):
        self.turns += 1
        noise = zlib.crc32(text.encode())
        return "and" + "?" * (noise % 7), noise % 100 / 100, self.turns == 3, False, {}


class OftenTied(ThreeTurns):
    """It draws its task from the global generator, and half of its tasks give no reward."""

    def reset(self):
        self.turns, self.task = 0, random.randrange(1000)
        return f"game {self.task}", {}

    def step(self, text):
        observation, reward, *rest = super().step(text)
        return observation, reward * (self.task % 2), *rest


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def turns_of(reply):
    return sum(is_policys for is_policys, _ in groupby(reply["mask"]))


def episode_gap(model, reply, temperature=1.0, pixels=None):
    """Plain log-probs of the whole episode, at the policy's tokens; and the engine's worst distance from them."""
    mask = torch.tensor(reply["mask"]).bool()
    logp = plain_logprobs(model, reply, temperature, pixels)[mask]
    return logp, (logp - torch.tensor(reply["logprobs"])[mask]).abs().max().item()


def assert_plain_episodes(model, out, pixels=lambda reply: None, per_reply=False, tolerance=1e-4):
    """A ONE_GRADIENT run has the log-probs and the gradient of plain PEFT, with the world's tokens masked."""
    policy, found = plain_model(model, out / "final_ckpt"), replies(out, 1)
    weights = at_start(policy, out)
    assert sum(turns_of(reply) == 3 for reply in found) >= len(found) / 3
    for reply in found:
        group = torch.tensor([one["reward"] for one in found if one["prompt_index"] == reply["prompt_index"]]).double()
        advantage = (reply["reward"] - group.mean()) / (group.std() + 1e-6)
        logp, gap = episode_gap(policy, reply, 0.7, pixels(reply))
        assert gap < tolerance
        tokens = len(logp) * len(found) if per_reply else sum(sum(one["mask"]) for one in found)
        (-advantage * logp.sum() / tokens).backward()
    ours = {name: 10 * moment for name, moment in stored(out, "exp_avg").items()}
    assert_close(ours, {name: weight.grad for name, weight in weights.items()}, tolerance)
