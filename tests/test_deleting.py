"""A fork can delete any add-on, or either engine. Each case is a real copy of the recipe without those files."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, adapter, assert_close, flags, metrics, run, torchrun, write_lines

pytestmark = pytest.mark.slow

ADDONS = sorted(path.name for path in (ROOT / "lora_grpo/addons").glob("[!_]*"))
# Each job is a copy and some command lines. It runs in a process of its own, which is forked to save importing torch.
DRIVER = """
import json, os, pkgutil, sys
import peft, torch, transformers.models.llama.modeling_llama
for copy, lines in json.loads(sys.argv[1]):
    if os.fork() == 0:
        sys.path.insert(0, copy)
        import train_colocate
        from lora_grpo.errors import RunError
        for line in lines:
            try:
                train_colocate.main(train_colocate.Options.parse(line))
                print("OUTCOME", "ran", flush=True)
            except RunError as error:
                print("OUTCOME", error, flush=True)
            if line is lines[0]:
                print("IMPORTED", *sys.modules, flush=True)
        for module in pkgutil.walk_packages([f"{copy}/lora_grpo/addons"], "lora_grpo.addons."):
            __import__(module.name)
        os._exit(0)
    assert os.wait()[1] == 0, copy
"""


def copy_without(folder, *names):
    shutil.copytree(ROOT / "lora_grpo", folder / "lora_grpo")  # with its bytecode
    for file in ROOT.glob("*.py"):
        shutil.copy(file, folder)
    for path in (folder / "lora_grpo" / name for name in names):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return str(folder)


def driven(folder, jobs):
    """The outcome of each command line, and the modules that the first of each job has imported."""
    done = subprocess.run([sys.executable, "-c", DRIVER, json.dumps(jobs)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    lines = [line.partition(" ") for line in done.stdout.splitlines()]
    return ([rest for first, _, rest in lines if first == word] for word in ("OUTCOME", "IMPORTED"))


def test_without_any_add_on_two_ranks_train_on_a_users_reward_and_resume(llama, tmp_path):
    copy, out = copy_without(tmp_path / "fork", "addons"), tmp_path / "run"
    more = "--eval_steps 1 --max_eval_samples 2 --load_checkpoint"
    (tmp_path / "jobs.json").write_text(json.dumps({n: flags(llama, out, f"{more} --max_steps {n}") for n in (1, 2)}))
    env = os.environ | {"PYTHONPATH": f"{copy}{os.pathsep}{os.environ['PYTHONPATH']}"}
    command = torchrun(2, ROOT / "tests/many_runs.py", tmp_path / "jobs.json")
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "after step 1" in done.stdout, done.stderr[-4000:]
    assert [row["step"] for row in metrics(out)] == [0, 1, 2]
    assert_close(adapter(out), adapter(run(llama, tmp_path / "whole", "--max_steps 2")), 1e-3)


def test_what_needs_a_deleted_add_on_gets_one_message(model, llama, tmp_path):
    (tmp_path / "d.csv").write_text("question,answer\nq,1\n")
    choices = write_lines(tmp_path / "d.jsonl", [{"question": "Which?", "choices": ["a", "b"], "answer": "B"}])
    needs = [f"--mode {mode}" for mode in ("sft", "bench", "chat", "export", "report")]
    needs += [f"--teacher {llama}", f"--reward_pretrain {llama}", "--rewards judge --judge_url http://127.0.0.1:1/v1"]
    needs += [f"--{flag} {ROOT}/tests/clients.py:add" for flag in ("agent", "tools", "environment")]
    needs += ["--curriculum", "--load_in_4bit", f"--prompt_data {tmp_path}/d.csv", f"--prompt_data {choices}"]
    needs += [f"--pretrain {model(family)}" for family in ("qwen2_5_vl", "qwen3_moe")]
    lines = [flags(llama, tmp_path / "run", "--max_steps 1")]
    lines += [flags(llama, tmp_path / ("run" if "export" in more else "new"), more) for more in needs]
    (first, *others), _ = driven(tmp_path, [(copy_without(tmp_path / "fork", "addons"), lines)])
    assert first == "ran" and len(others) == len(needs)
    for more, outcome in zip(needs, others, strict=True):
        assert "needs an add-on that this copy of the recipe lacks" in outcome, (more, outcome)


def test_each_add_on_can_be_deleted_alone_and_a_plain_run_imports_none(llama, tmp_path):
    jobs = [
        (copy_without(tmp_path / name, f"addons/{name}"), [flags(llama, tmp_path / name / "run", "--max_steps 1")])
        for name in ADDONS
    ]
    outcomes, imported = driven(tmp_path, jobs)
    assert outcomes == ["ran"] * len(ADDONS) and len(ADDONS) > 10
    assert not any("lora_grpo.addons" in modules or "lora_grpo.engines.sglang" in modules for modules in imported)


def test_either_engine_runs_without_the_other(llama, tmp_path):
    jobs = []
    for gone, kept in (("sglang", "builtin"), ("builtin", "sglang")):
        copy = copy_without(tmp_path / kept, f"engines/{gone}")
        shutil.copytree(ROOT / "sglang_cpu", f"{copy}/sglang_cpu")
        lines = [flags(llama, f"{copy}/{name}_run", f"--max_steps 1 --engine_type {name}") for name in (kept, gone)]
        jobs.append((copy, lines))
    outcomes, _ = driven(tmp_path, jobs)
    assert outcomes[::2] == ["ran", "ran"] and all("lacks" in outcome for outcome in outcomes[1::2]), outcomes
