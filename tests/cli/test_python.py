"""A run from a user's script: functions, classes and rows in place of their names, and files named like ours."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest
from games import ThreeTurns, add
from noisy_reward import score
from support import ROOT, adapter, assert_close, lines, metrics, replies, write_lines

import rewards
from lora_grpo.errors import RunError
from options import Options
from train_colocate import main

ROWS = [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(6)]
SMALL = {"lora_rank": 4, "rollout_batch_size": 2, "n_samples_per_prompt": 3, "generate_max_len": 8, "dtype": "fp32"}
SMALL |= {"max_steps": 2, "actor_learning_rate": 3e-3, "save_trajectories": True}


def length_reward():
    """Made inside a function, so that the process that calls it need not import this file, and torch with it."""

    def length(completions, **kwargs):
        return [len(completion) for completion in completions]

    return length


def launch(out, **flags):
    main(Options.given(save_path=out, **flags))
    return out


@pytest.mark.parametrize(
    ("kind", "given", "weights"),
    [
        (list, [score, (length_reward(), 0.5), "accuracy"], {"score": 1, "length": 0.5, "accuracy": 1}),
        (datasets.Dataset.from_list, {score: 0.5, rewards.accuracy: 2}, {"score": 0.5, "accuracy": 2}),
    ],
    ids=["rows", "dataset"],
)
def test_functions_and_rows_train(llama, tmp_path, kind, given, weights):
    out = launch(tmp_path, pretrain=llama, prompt_data=kind(ROWS[:4]), eval_data=kind(ROWS[4:]), rewards=given, **SMALL)
    for reply in replies(out, 1):
        assert reply["rewards"]["score"] == score(reply["response"], "", {})
        assert reply["reward"] == pytest.approx(sum(weights[name] * reply["rewards"][name] for name in weights))
    assert {reply["answer"] for step in (1, 2) for reply in replies(out, step)} == {"1", "2", "3", "4"}
    assert [reply["answer"] for reply in lines(out / "evaluations/step2.jsonl")] == ["5", "6"]
    assert metrics(out)[1]["actor/grad_norm"] > 0


def test_a_tool_and_an_environment_train(llama, tmp_path):
    flags = SMALL | {"generate_max_len": 150, "max_steps": 1, "eval_steps": 0}
    flags["chat_template"] = Path(find_spec("trl").origin).parent / "chat_templates/qwen2_5.jinja"
    out = launch(tmp_path, pretrain=llama, tools=[add], environment=ThreeTurns, **flags)
    assert all("Add two numbers." in reply["prompt"] and "game " in reply["prompt"] for reply in replies(out, 1))
    assert metrics(out)[0]["rollout/reward_environment"] > 0
    with pytest.raises(RunError, match="--environment was from Python: ThreeTurns.* give them again"):
        launch(out, load_checkpoint=True, tools=[add])
    launch(out, load_checkpoint=True, tools=[add], environment=ThreeTurns, max_steps=2)
    assert metrics(out)[-1]["step"] == 2


def test_such_a_run_exports_without_its_objects_and_needs_them_to_go_on(llama, tmp_path):
    objects = {"prompt_data": ROWS[:4], "eval_data": ROWS[4:], "rewards": [(score, 0.5)]}
    whole = launch(tmp_path / "whole", pretrain=llama, **SMALL, **objects)
    out = launch(tmp_path / "parts", pretrain=llama, **SMALL | {"max_steps": 1}, **objects)
    assert json.loads((out / "options.json").read_text())["rewards"] == ["from Python: score=0.5"]
    assert (launch(out, mode="export") / "merged/config.json").exists()
    for flags in ({"load_checkpoint": True, "max_steps": 2}, {"mode": "bench"}):
        with pytest.raises(RunError, match="(?s)--prompt_data .*--eval_data .*--rewards .*score.*again"):
            launch(out, **flags)
        launch(out, **flags, **objects)
    assert_close(adapter(out), adapter(whole), 0)
    assert "bench/data/score/mean@1" in metrics(out)[-1]


def test_no_rows_and_a_data_frame_are_refused(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(write_lines(tmp_path / "train.jsonl", ROWS).parent)  # which an empty path would name
    with pytest.raises(RunError, match="prompt_data has no rows"):
        launch(tmp_path, pretrain=llama, prompt_data=[], **SMALL)
    with pytest.raises(RunError, match="prompt_data is a DataFrame.*to_dict"):
        Options.given(prompt_data=datasets.Dataset.from_list(ROWS).to_pandas())


SCRIPT = """
import builtins, importlib, signal, sys
before = builtins.__import__, signal.signal, signal.getsignal(signal.SIGTERM)
import options, engine, grpo, lora
early = {module.__name__: module for module in (options, engine, grpo, lora)}
from train_colocate import Options, train
import rewards

train(Options.given(rewards=[rewards.score], **FLAGS))
assert options.Options.MINE and not hasattr(Options, "MINE")
assert all(importlib.import_module(name).MINE for name in NAMES)
assert all(sys.modules[name] is module for name, module in early.items())
assert before == (builtins.__import__, signal.signal, signal.getsignal(signal.SIGTERM))
assert not [finder for finder in sys.meta_path if "lora_grpo" in repr(finder)]
"""


@pytest.mark.slow
def test_a_users_files_may_have_our_names_whenever_they_are_imported(llama, tmp_path):
    names = [file.stem for file in ROOT.glob("*.py") if file.stem != "train_colocate"]
    for name in names:
        (tmp_path / f"{name}.py").write_text(
            "MINE = 7\nclass Options: MINE = 7\n"
            "def score(response, answer, row):\n    import engine\n    return engine.MINE\n"
        )
    flags = SMALL | {"pretrain": str(llama), "save_path": "run", "max_steps": 1, "eval_steps": 0}
    (tmp_path / "mine.py").write_text(f"NAMES, FLAGS = {names}, {flags}{SCRIPT}")
    env = os.environ | {"PYTHONPATH": str(ROOT)}  # behind the script's folder, as when installed
    result = subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert metrics(tmp_path / "run")[0]["rollout/reward_score"] == 7
