"""The oracle for what a tiny random model learns from episodes, and a look into the user's files."""

from contextlib import closing, contextmanager
from itertools import groupby
from statistics import fmean, stdev

import torch
from gpu_checks import plain
from support import ROOT, assert_close, at_start, plain_logprobs, plain_model, replies, stored

from lora_grpo.workers import user_files
from lora_grpo.workers.workers import Workers

GAMES = ROOT / "tests/games.py"
PEEK = "\ndef peek(expression): return eval(expression)\n"
# The flags, with room for three turns of a model that stops at one token in ten.
THREE_TURNS = f"--environment {GAMES}:ThreeTurns --generate_max_len 150"
# Under these, every turn of a random model holds a call of `add`.
CALLING = (
    f"--chat_template {ROOT}/tests/calls.jinja --generate_max_len 500 "
    '--reply_prefix <tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'
)
AGENT = f"{CALLING} --rewards agent --agent {ROOT}/tests/clients.py"  # and a function's name


@contextmanager
def watching(file):
    """Keep the host alive over several runs. Gives a function that evaluates an expression in the user's file there."""
    with closing(Workers(1, 600)) as workers:
        handle = workers.load(f"{file}:peek", "")
        yield lambda expression: workers.ask("", lambda: user_files.loaded[handle](expression))


def turns_of(reply):
    return sum(is_policys for is_policys, _ in groupby(reply["mask"]))


def episode_gap(model, reply, temperature=1.0, pixels=None):
    """Plain log-probs of the whole episode, at the policy's tokens; and the engine's worst distance from them."""
    mask = torch.tensor(reply["mask"]).bool()
    logp = plain_logprobs(model, reply, temperature, pixels)[mask]
    return logp, (logp - torch.tensor(reply["logprobs"])[mask]).abs().max().item()


def assert_plain_episodes(model, out, pixels=lambda reply: None, per_reply=False, tolerance=1e-4):
    """A ONE_GRADIENT run has the log-probs and the gradient of plain PEFT, with the environment's tokens masked."""
    policy, found = plain_model(model, out / "final_ckpt"), replies(out, 1)
    weights = at_start(policy, out)
    assert sum(turns_of(reply) == 3 for reply in found) >= len(found) / 3
    logp = plain.textbook_backward(found, lambda one: plain_logprobs(policy, one, 0.7, pixels(one)), None, per_reply)
    assert (plain.reported(found) - logp).abs().max() < tolerance
    ours = {name: 10 * moment for name, moment in stored(out, "exp_avg").items()}
    assert_close(ours, {name: weight.grad for name, weight in weights.items()}, tolerance)


def episodes_of(rows):
    return [list(same) for _, same in groupby(rows, lambda row: row["episode"])]


def assert_plain_agent(model, out, pixels=lambda row: None):
    """As `assert_plain_episodes`, with the baseline over episodes. It trains on as many tokens as clients were told."""
    policy, rows = plain_model(model, out / "final_ckpt"), replies(out, 1)
    weights, episodes = at_start(policy, out), episodes_of(rows)
    tokens = sum(sum(row["mask"]) for row in rows)
    for episode in episodes:
        first = episode[0]
        group = [other["reward"] for other, *_ in episodes if other["prompt_index"] == first["prompt_index"]]
        advantage = (first["reward"] - fmean(group)) / (stdev(group) + 1e-6)
        assert sum(sum(row["mask"]) for row in episode) == first["rewards"]["agent/tokens"]
        for row in episode:
            logp, gap = episode_gap(policy, row, 0.7, pixels(row))
            assert gap < 1e-4 and (row["reward"], row["advantage"]) == (first["reward"], first["advantage"])
            (-advantage * logp.sum() / tokens).backward()
    ours = {name: 10 * moment for name, moment in stored(out, "exp_avg").items()}
    assert_close(ours, {name: weight.grad for name, weight in weights.items()})
    assert all(moment.any() for moment in ours.values())
    return episodes
