"""What people do with a copy of the recipe: the manual's edits, and a loop of their own."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import groupby

import pytest
import torch
import transformers
from support import (
    ONE_GRADIENT,
    ROOT,
    assert_close,
    at_start,
    flags,
    metrics,
    plain_distributions,
    plain_logprobs,
    plain_model,
    replies,
    stored,
    torchrun,
    write_lines,
)
from worlds import AGENT

import ckpt
import grpo
import packing
from engine import Group, Reply
from lora_grpo import adapters
from lora_grpo.logs import trajectories
from lora_grpo.records import Prompt
from lora_grpo.runtime.session import Session
from options import Options
from policy import describe, load_policy, lora_settings
from trainer import Trainer

SECTIONS = re.findall(r"(?ms)^### (.*?)\n(.*?)(?=^##)", (ROOT / "docs/changing.md").read_text())


@pytest.fixture
def fork(llama, tmp_path):
    """fork("A bonus") applies that edit to a copy of the top-level files, and gives a function that trains with it."""

    def edited(title):
        folder = tmp_path / "fork"
        folder.mkdir()
        for file in ROOT.glob("*.py"):
            shutil.copy(file, folder)
        [section] = (text for heading, text in SECTIONS if heading.startswith(title))
        diffs = re.findall(r"(?s)In\s`(\w+\.py)`:\n\n```diff\n(.*?)```", section)
        assert len(diffs) == section.count("```diff")
        for name, diff in diffs:
            old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
            source = (folder / name).read_text()
            assert source.count(old) == 1, old
            (folder / name).write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location("forked", folder / "train_colocate.py")
        spec.loader.exec_module(forked := importlib.util.module_from_spec(spec))

        def run(name, more, ranks=1):
            given = flags(llama, tmp_path / name, more)
            if ranks == 1:
                forked.main(forked.Options.parse(given))
            else:
                env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}"}
                subprocess.run(torchrun(ranks, folder / "train_colocate.py", *given), env=env, check=True, timeout=600)
            return tmp_path / name

        return run

    return edited


def assert_gradient(model, out, loss_of):
    """Of a ONE_GRADIENT run: `loss_of` a reply's trajectory and its plain log-probs, summed over the replies."""
    policy = plain_model(model, out / "final_ckpt")
    weights = at_start(policy, out)
    sum(loss_of(reply, plain_logprobs(policy, reply, 0.7)) for reply in replies(out, 1)).backward()
    assert_close({n: 10 * t for n, t in stored(out, "exp_avg").items()}, {n: w.grad for n, w in weights.items()})


def tokens_of(out):
    return sum(sum(reply["mask"]) for reply in replies(out, 1))


def test_a_bonus_for_each_token_gives_tied_groups_a_gradient(fork, llama, tmp_path):
    tied = write_lines(tmp_path / "tied.jsonl", [{"question": f"q{i}", "tied": True} for i in range(3)])
    out = fork("A bonus")("run", f"{ONE_GRADIENT} --prompt_data {tied}")
    assert metrics(out)[0]["rollout/tied_groups"] == 1
    assert_gradient(llama, out, lambda reply, logp: (0.1 * logp.detach() * logp).sum() / tokens_of(out))


def test_a_loss_term_has_its_flag_and_its_tag(fork, llama):
    out = fork("A loss term")("run", f"{ONE_GRADIENT} --nll_coef 0.25")
    better = sum(sum(reply["logprobs"]) for reply in replies(out, 1) if reply["advantage"] > 0)
    assert metrics(out)[0]["actor/nll"] == pytest.approx(-better / tokens_of(out), abs=1e-4)
    assert_gradient(
        llama, out, lambda r, logp: -(r["advantage"] + 0.25 * (r["advantage"] > 0)) * logp.sum() / tokens_of(out)
    )


def test_the_tokens_of_highest_entropy_are_chosen_whatever_the_size_of_a_pass(fork, llama):
    run = fork("Train on the 20%")
    out, small = run("run", ONE_GRADIENT), run("small", f"{ONE_GRADIENT} --micro_train_batch_size 1")
    assert_close(stored(small, "exp_avg"), stored(out, "exp_avg"))
    policy, found = plain_model(llama, out / "final_ckpt"), replies(out, 1)
    at_start(policy, out)
    whole = torch.cat([plain_distributions(policy, reply, 0.7) for reply in found]).detach()
    entropy = -(whole.exp() * whole).sum(-1)
    chosen = torch.tensor([value for reply in found for value in reply["columns"]["high_entropy"]]).bool()
    assert entropy[chosen].min() > entropy[~chosen].max() and 0.18 < chosen.float().mean() < 0.26

    def loss_of(reply, logp):
        return -reply["advantage"] * logp @ torch.tensor(reply["columns"]["high_entropy"]) / (0.2 * tokens_of(out))

    assert_gradient(llama, out, loss_of)


def test_each_turn_is_credited_with_its_own_reward(fork, llama, tmp_path):
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    def reset(self, seed):\n"
        "        self.turns = 0\n"
        "        return f'Say {seed}.', {}\n"
        "    def step(self, text):\n"
        "        self.turns += 1\n"
        "        return 'More.', len(text), self.turns == 3, False, {}\n"
    )
    more = f"{ONE_GRADIENT} --environment {tmp_path}/game.py:Game --generate_max_len 100"
    out = fork("Credit each turn")("run", more)
    found = replies(out, 1)
    assert all(0 in reply["mask"] for reply in found)

    def paid(reply):
        return [len(message["content"]) for message in reply["messages"] if message["role"] == "assistant"]

    def loss_of(reply, logp):
        group = [paid(other) for other in found if other["prompt_index"] == reply["prompt_index"]]
        lengths = [len(list(turn)) for written, turn in groupby(reply["mask"]) if written]
        advantages = []
        for turn, length in enumerate(lengths):
            peers = [rewards[turn] for rewards in group if turn < len(rewards)]
            advantages += [paid(reply)[turn] - sum(peers) / len(peers)] * length
        written = torch.tensor(reply["mask"]).bool()
        assert torch.tensor(reply["token_advantages"])[written].tolist() == pytest.approx(advantages)
        return -torch.tensor(advantages) @ logp[written] / tokens_of(out)

    assert_gradient(llama, out, loss_of)


def written(row, values):
    return values[torch.tensor(row["mask"]).bool()]


def assert_dpo_gradient(model, out, groups=3):
    """Of the second step, where the policy has left the reference, so that each pair has a weight of its own."""
    policy, reference = plain_model(model, out / "global_step1_lora"), plain_model(model, out / "global_step1_lora")
    at_start(reference, out)
    rows, margins = replies(out, 2), []

    def log_ratio(episode):
        own = [row for row in rows if row["episode"] == episode["episode"]]
        ratios = (plain_logprobs(policy, row, 0.7) - plain_logprobs(reference, row, 0.7).detach() for row in own)
        return sum(written(row, ratio).sum() for row, ratio in zip(own, ratios, strict=True))

    for index in {row["prompt_index"] for row in rows}:
        group = [row for row in rows if row["prompt_index"] == index]
        best, worst = max(group, key=lambda row: row["reward"]), min(group, key=lambda row: row["reward"])
        if best["reward"] > worst["reward"]:
            margins.append(log_ratio(best) - log_ratio(worst))
    (-torch.sigmoid(0.1 * torch.stack(margins)).log().sum() / groups).backward()
    assert max(map(abs, margins)) > 0.1
    wanted = adapters.from_peft({name: w.grad for name, w in policy.named_parameters() if w.requires_grad})
    first, both = stored(out, "exp_avg", "global_step1_lora"), stored(out, "exp_avg")
    assert_close({name: 10 * (both[name] - 0.9 * first[name]) for name in both}, wanted)


DPO = f"{ONE_GRADIENT} --max_steps 2 --use_kl_loss"


def test_dpo_has_the_plain_gradient_whatever_the_size_of_a_pass(fork, llama, model, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [{"question": f"q{i}", "tied": i == 1} for i in range(3)])
    run, more = fork("DPO"), f"{DPO} --prompt_data {data}"
    assert_dpo_gradient(llama, run("large", more))
    assert_dpo_gradient(llama, run("small", f"{more} --micro_train_tokens 30 --micro_train_batch_size 1"))
    on_the_plain_path = model("lfm2")
    assert_dpo_gradient(
        on_the_plain_path, run("plain", f"{more} --pretrain {on_the_plain_path} --micro_train_tokens 30")
    )


@pytest.mark.slow
def test_dpo_keeps_an_agents_branches_together_on_two_ranks(fork, llama):
    """One rank has two groups, and the other has one and a filler."""
    out = fork("DPO")("run", f"{DPO} {AGENT}:with_openai --micro_train_batch_size 1", ranks=2)
    assert len(replies(out, 2)) == 3 * 12
    assert_dpo_gradient(llama, out)


@pytest.mark.parametrize(
    "more", ["", "--n_samples_per_prompt 1", pytest.param(f"{AGENT}:with_openai", marks=pytest.mark.slow, id="agent")]
)
def test_self_distillation_has_the_plain_gradient(fork, llama, more):
    out = fork("Self-distillation")("run", f"{ONE_GRADIENT} {more}")
    tokenizer, teacher = transformers.AutoTokenizer.from_pretrained(llama), plain_model(llama, out / "final_ckpt")
    at_start(teacher, out)
    gains = []

    def loss_of(row, logp):
        ids, hint = row["prompt_ids"], tokenizer.encode(f" (The answer is {row['answer']}.)", add_special_tokens=False)
        end = max(place for place, token in enumerate(ids) if token == tokenizer.eos_token_id)  # of the last message
        hinted = plain_logprobs(teacher, row | {"prompt_ids": ids[:end] + hint + ids[end:]}, 0.7)
        gains.append(written(row, hinted - logp).detach())
        return -(row["advantage"] + gains[-1]) @ written(row, logp) / tokens_of(out)

    assert_gradient(llama, out, loss_of)
    assert metrics(out)[0]["actor/hint_kl"] == pytest.approx(-torch.cat(gains).mean().item(), abs=1e-4)
    assert torch.cat(gains).abs().mean() > 0.01


def test_solved_prompts_are_skipped_after_a_resume_too_until_none_is_left(fork, tmp_path):
    (tmp_path / "easy.py").write_text(
        "def score(response, answer, row):\n    return row['easy'] or len(response) + 2\n"
    )
    run = fork("Skip the prompts")

    def flags_for(easy):
        rows = [{"question": f"q{number}", "easy": int(number < easy)} for number in range(6)]
        return f"--prompt_data {write_lines(tmp_path / f'{easy}.jsonl', rows)} --rewards {tmp_path}/easy.py:score"

    run("some", f"{flags_for(4)} --max_steps 2")
    out = run("some", f"{flags_for(4)} --max_steps 4 --load_checkpoint")
    seen = [{reply["prompt_index"] for reply in replies(out, step)} for step in (1, 2, 3, 4)]
    assert seen[0] | seen[1] == set(range(6)) and seen[2] == seen[3] == {4, 5}
    out = run("all", f"{flags_for(6)} --max_steps 9")
    assert json.loads((out / "final_ckpt/resume.json").read_text())["step"] == len(metrics(out)) == 2


def prompt(*ids):
    return Prompt(0, "", "", list(ids), list(ids), [], "", {})


def reply(*ids, **more):
    return Reply(list(ids), [0.0] * len(ids), True, **more)


def train_without_an_engine(opts, groups, loss):
    """One step on replies that are given."""
    with Session(opts) as session:
        opts, settings = session.opts, lora_settings(opts)
        base = describe(opts)
        trainer = Trainer(load_policy(base, settings, opts), opts)
        saver = ckpt.Saver(trainer, settings, opts, session.emergency, position=dict)
        trainer.train(packing.plan(groups, base, opts), loss, step=1, rate=opts.actor_learning_rate)
        return saver.save_final(1).parent


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean"])
def test_an_episode_of_several_sequences_counts_once_in_a_loop_without_an_engine(llama, tmp_path, mode):
    branches = [(prompt(9, 8), reply(1, 2, 3)), (prompt(5, 6, 7, 10, 4), reply(20, 21, 22, mask=[0, 0, 1]))]
    group = Group(prompt(5, 6, 7), [reply(10, 11, reward=1.0, branches=branches), reply(12, reward=0.0)])
    more = f"{ONE_GRADIENT} --loss_agg_mode {mode} --advantage_estimator group_mean --train_batch_size 2"
    opts = Options.parse(flags(llama, tmp_path, more))
    grpo.assign_advantages([group], opts)

    def loss(logp, entropy, batch, opts):
        return -(batch.advantage * logp * batch.weight).sum(), {}

    out = train_without_an_engine(opts, [group], loss)
    rows = list(trajectories.Rows(tmp_path).of([group]))
    assert [(row["episode"], row["reward"], row["advantage"]) for row in rows] == [*[(0, 1, 0.5)] * 3, (1, 0, -0.5)]
    write_lines(out / "trajectories/step1.jsonl", rows)

    def loss_of(row, logp):
        tokens = 7 if mode == "token-mean" else 2 * [6, 1][row["episode"]]
        return -row["advantage"] * logp @ torch.tensor(row["mask"]).float() / tokens

    assert_gradient(llama, out, loss_of)


def test_a_forks_own_edit_of_a_replys_ids_needs_no_mask():
    one = reply(1, 2)
    one.ids.append(3)
    assert one.length == 3 and one.written(one.ids) == [1, 2, 3] and replace(one, ids=[1]).mask == [1]
