"""What people do with a copy of the recipe: the manual's edits, the released loop, and the released functions."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import released_train_colocate
import torch
from support import ROOT, adapter, assert_close, flags, metrics, plain_logprobs, plain_model, replies, run, write_lines

import cli
import logprobs
import models
from engine import Group, Reply
from options import Options
from prompts import Prompt

EDITS = re.findall(r"In `(\w+\.py)`:\n\n```diff\n (.*\n)((?:\+.*\n)+)```", (ROOT / "docs/changing.md").read_text())


def test_the_manuals_edits_train_as_it_says(llama, tmp_path):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    shutil.copytree(ROOT / "_lora_grpo", tmp_path / "_lora_grpo")
    assert len(EDITS) == 4
    for name, line, added in EDITS:
        source = (tmp_path / name).read_text()
        assert source.count(line) == 1, line
        (tmp_path / name).write_text(source.replace(line, line + re.sub(r"(?m)^\+", "", added)))
    (tmp_path / "by_row.py").write_text("def score(response, answer, row):\n    return row['points']\n")
    data = write_lines(tmp_path / "d.jsonl", [{"question": f"q{i}", "points": i} for i in range(3)])
    more = f"--max_steps 1 --prompt_data {data} --rewards by_row.py:score --nll_coef 0.25"
    command = [sys.executable, "train_colocate.py", *flags(llama, tmp_path / "run", more)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    found, (row,) = replies(tmp_path / "run", 1), metrics(tmp_path / "run")
    logp = torch.tensor([value for reply in found for value in reply["logprobs"]])
    advantage = torch.tensor([reply["reward"] - 1 for reply in found for _ in reply["logprobs"]]) - 0.1 * logp
    nll = (-logp * (advantage > 0)).mean().item()
    assert row["rollout/tied_groups"] == 1 and row["actor/grad_norm"] > 0
    assert (row["actor/nll"], row["actor/loss"]) == pytest.approx((nll, 0.25 * nll - advantage.mean().item()), abs=1e-4)


def test_the_released_loop_trains_the_same_adapter(llama, tmp_path):
    """released_train_colocate.py is train_colocate.py of commit 38156d6, unchanged."""
    more = "--use_kl_loss --train_batch_size 6 --eval_steps 2 --max_eval_samples 3"
    released_train_colocate.main(cli.parse(flags(llama, tmp_path / "fork", more)))
    assert_close(adapter(tmp_path / "fork"), adapter(run(llama, tmp_path / "ours", more)), 0)
    for mode in ("bench", "export"):
        released_train_colocate.main(cli.parse(["--mode", mode, "--save_path", str(tmp_path / "fork")]))
    assert (tmp_path / "fork/merged/config.json").exists()


def test_the_released_forward_functions_give_plain_log_probs(llama):
    ids, answers = [5, 6, 7], [[8, 9, 10], [11], [12, 13]]
    groups = [Group(Prompt(0, "", "", ids, ids, [], "", {}), [Reply(a, [0.0] * len(a), True) for a in answers])]
    wanted = torch.cat([plain_logprobs(plain_model(llama), {"prompt_ids": ids, "response_ids": a}) for a in answers])
    model = plain_model(llama)
    logprobs.share_prompts(model)
    torch.testing.assert_close(logprobs.shared(model, None, groups, 1.0)[0], wanted)
    attend, inputs = logprobs.group_attention(groups), logprobs.packed_inputs(model, None, groups)
    for given in (attend, lambda *arguments: attend(*arguments)):
        hidden = model.get_decoder()(**inputs, attend=given).last_hidden_state[0]
        torch.testing.assert_close(model.lm_head(hidden[-1]).log_softmax(-1)[13], wanted[-1])


def test_without_the_proof_only_the_released_families_are_said_to_share(model):
    for family, shares in {"llama": True, "qwen2_5_vl": True, "sliding": False, "qwen3_5": False}.items():
        base = models.describe(Options(pretrain=str(model(family))))
        assert base.shares_prompts == (not logprobs.why_not_shared(base.config)) == shares


def test_a_forks_own_edit_of_a_replys_ids_needs_no_mask():
    reply = Reply([1, 2], [0.0, 0.0], True)
    reply.ids.append(3)
    assert reply.length == 3 and reply.written(reply.ids) == [1, 2, 3] and replace(reply, ids=[1]).mask == [1]


def test_the_files_that_people_copy_bring_few_others():
    script = f"""
import json, sys
found = {{}}
for name in ("fsdp", "sync", "ckpt"):
    __import__(name)
    ours = [n for n, m in sys.modules.items() if n.split(".")[0] in {[file.stem for file in ROOT.glob("*.py")]}]
    found[name] = sorted(ours)
print(json.dumps(found))
"""
    found = json.loads(subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).stdout)
    assert found["fsdp"] == ["fsdp"] and found["sync"] == ["errors", "fsdp", "lora", "ranks", "sync"]
    assert found["ckpt"] == ["ckpt", *found["sync"]]
