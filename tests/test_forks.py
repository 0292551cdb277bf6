"""What people do with a copy of the recipe: the manual's edits."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import ROOT, flags, metrics, replies, write_lines

from lora_grpo.records import Reply

EDITS = re.findall(r"In `(\w+\.py)`:\n\n```diff\n (.*\n)((?:\+.*\n)+)```", (ROOT / "docs/changing.md").read_text())


def test_the_manuals_edits_train_as_it_says(llama, tmp_path):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    shutil.copytree(ROOT / "lora_grpo", tmp_path / "lora_grpo")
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


def test_a_forks_own_edit_of_a_replys_ids_needs_no_mask():
    reply = Reply([1, 2], [0.0, 0.0], True)
    reply.ids.append(3)
    assert reply.length == 3 and reply.written(reply.ids) == [1, 2, 3] and replace(reply, ids=[1]).mask == [1]
