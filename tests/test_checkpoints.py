"""Saving, rotation, resume, bench and export."""

import errno
import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
from statistics import fmean

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ROOT,
    adapter,
    assert_close,
    assert_sampled_by_checkpoints,
    flags,
    metrics,
    plain_model,
    replies,
    run,
    stored,
    write_lines,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ckpt
import cli
import evaluation
import fsdp
import train_colocate
from errors import RunError

SEVEN = "--max_samples 7 --max_steps 6 --use_kl_loss --lora_dropout 0.1 --lr_warmup_ratio 0.5 --lr_scheduler cosine"


def board(out):
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    return {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def run_until_killed(model, out, more, function, call):
    command = [sys.executable, ROOT / "tests/killed_run.py", function, str(call), *flags(model, out, more)]
    result = subprocess.run([*command, "--load_checkpoint"], capture_output=True, text=True, timeout=300)
    assert result.returncode == -signal.SIGKILL, result.stderr
    time.sleep(1)  # TensorBoard orders its files by the second in which they began


def prompts_of(out):
    return [[reply["prompt_index"] for reply in replies(out, row["step"])] for row in metrics(out)]


def test_a_run_killed_at_several_moments_ends_bit_for_bit_the_same(llama, tmp_path):
    more = f"{SEVEN} --max_ckpt_num 1 --sync_interval 2"
    whole, out = run(llama, tmp_path / "whole", more), tmp_path / "killed"
    run_until_killed(llama, out, more, "ckpt.save_file", 4)  # in the middle of saving step 2
    assert [path.name for path in out.glob("global*")] == ["global_step1_lora"] and (out / ".partial_ckpt").exists()
    run_until_killed(llama, out, more, "grpo.loss", 3)  # in an update, just after a pass over the data has ended
    run_until_killed(llama, out, more, "ckpt._rotate", 1)
    run(llama, out, f"{more} --load_checkpoint")
    assert_close(adapter(out), adapter(whole), 0)
    assert_close(stored(out, "exp_avg"), stored(whole, "exp_avg"), 0)
    assert prompts_of(out) == prompts_of(whole)
    assert [row["actor/lr"] for row in metrics(out)] == [row["actor/lr"] for row in metrics(whole)]
    assert board(out)["actor/loss"] == [row["step"] for row in metrics(out)] == [1, 2, 3, 4, 5, 6]


def test_sampling_ahead_skips_and_repeats_no_prompt_across_a_kill(llama, tmp_path):
    more = "--max_samples 17 --num_episodes 1 --max_steps 99 --max_staleness 2"
    run_until_killed(llama, tmp_path, more, "grpo.loss", 3)
    run(llama, tmp_path, f"{more} --load_checkpoint")
    assert sorted(sum(prompts_of(tmp_path), [])) == sorted(list(range(17)) * 4)
    assert [row["rollout/staleness"] for row in metrics(tmp_path)] == [0, 1, 0, 1, 2, 2]
    assert_sampled_by_checkpoints(llama, tmp_path)


def test_rotation_goes_by_step_number_and_spares_other_folders(llama, tmp_path):
    run(llama, tmp_path, "--max_steps 9 --max_ckpt_num 2")
    for name in ("notes", "global_step3", "global_step4_lora_best"):
        (tmp_path / name).mkdir()
    run(llama, tmp_path, "--max_steps 11 --max_ckpt_num 2 --load_checkpoint")
    kept = {"global_step10_lora", "global_step11_lora", "global_step3", "global_step4_lora_best"}
    assert {path.name for path in tmp_path.glob("global*")} == kept and (tmp_path / "notes").exists()


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(llama, tmp_path, monkeypatch):
    before = adapter(run(llama, tmp_path, "--max_steps 1"), "global_step1_lora")

    def full(tensors, file, *more):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ckpt, "save_file", full)
    with pytest.raises(RunError, match="global_step2_lora.*No space"):
        run(llama, tmp_path, "--load_checkpoint --max_ckpt_num 1")
    assert_close(adapter(tmp_path, "global_step1_lora"), before, 0)
    assert not list(tmp_path.glob(".partial*")) and not (tmp_path / "global_step2_lora").exists()


def test_a_damaged_checkpoint_is_passed_over(llama, tmp_path, capsys):
    wanted = adapter(run(llama, tmp_path))
    shutil.rmtree(tmp_path / "final_ckpt")
    file = tmp_path / "global_step3_lora/resume.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert_close(adapter(run(llama, tmp_path, "--load_checkpoint"), "global_step3_lora"), wanted, 0)
    assert "after step 2" in capsys.readouterr().out


def test_another_runs_results_are_safe(llama, model, tmp_path):
    out = run(llama, tmp_path / "first", "--max_steps 1")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for folder, more, message in [
        (out, "", "earlier run's results"),
        (tmp_path / "second", f"--ckpt_path {out}", "earlier run's results"),
        (out, "--load_checkpoint --max_samples 9", "the data was 742 prompts.* now 9 prompts"),
        (out, "--load_checkpoint --rollout_batch_size 6", "--rollout_batch_size was 3 and is now 6"),
        (out, "--load_checkpoint --lora_rank 8", "--lora_rank was 4 and is now 8"),
        (out, "--load_checkpoint --target_modules q_proj", "--target_modules was 14 layers.* now 2 layers"),
        (out, f"--load_checkpoint --pretrain {model('qwen2')}", "--pretrain was llama.* now qwen2"),
        (out, f"--load_checkpoint --pretrain {tiny.build('llama', tmp_path / 'llama', seed=1)}", "other weights"),
    ]:
        with pytest.raises(RunError, match=message):
            run(llama, folder, more)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    file = out / "final_ckpt/resume.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    with pytest.raises(RunError, match="final_ckpt has checkpoint format version 2"):
        run(llama, out, "--load_checkpoint")


def test_format_version_1_still_resumes(llama, tmp_path, monkeypatch):
    """The folder is kept as the release that introduced the format wrote it."""
    saved = shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "global_step1_lora")
    known = json.loads((saved / "resume.json").read_text())["base"]["fingerprint"]
    monkeypatch.setattr(fsdp, "_fingerprint", lambda model: known)  # random weights vary with torch and the CPU
    run(llama, tmp_path, "--load_checkpoint --target_modules v_proj --init_lora_weights pissa --max_steps 1")
    assert_close(adapter(tmp_path), adapter(tmp_path, saved.name), 0)
    for kind in ("start", "exp_avg", "exp_avg_sq"):
        assert_close(stored(tmp_path, kind), stored(tmp_path, kind, saved.name), 0)


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=7), st.integers(1, 7))
def test_best_of_k_is_the_mean_over_all_choices(values, k):
    k = min(k, len(values))
    assert evaluation.best_of(values, k) == pytest.approx(fmean(map(max, itertools.combinations(values, k))), abs=1e-9)


def test_pass_best_and_worst_at_k():
    tags = evaluation.Result("set/accuracy", [[1, 0, 1, 0], [0, 0, 0, 0]]).metrics("eval")
    wanted = {
        "mean@4": 0.25,
        "pass@2": 5 / 12,
        "best@2": 5 / 12,
        "worst@2": 1 / 12,
        "pass@4": 0.5,
        "best@4": 0.5,
        "worst@4": 0,
    }
    assert tags == pytest.approx({f"eval/set/accuracy/{tag}": value for tag, value in wanted.items()})


@pytest.mark.parametrize("method", ["merged", "adapter"])
def test_evaluation_sees_current_weights_and_changes_nothing(llama, tmp_path, method):
    more = f"--sync_interval 2 --max_steps 4 --sync_method {method} --max_eval_samples 6 --eval_n_samples 2"
    quiet, out = run(llama, tmp_path / "quiet", more), run(llama, tmp_path / "loud", f"{more} --eval_steps 1")
    assert_close(adapter(out), adapter(quiet), 0)
    assert [replies(out, step)[0]["weight_version"] for step in (1, 2, 3, 4)] == [0, 0, 2, 2]
    train_colocate.main(cli.parse(["--mode", "bench", "--save_path", str(out)]))
    scores = [
        [r[tag] for r in metrics(out) if (tag := f"{kind}/arithmetic/reward/mean@2") in r] for kind in ("eval", "bench")
    ]
    assert scores[0] == scores[1] and len(set(scores[0])) == 5


def test_trinity_rfts_acceptance_scenario(llama, tmp_path, capsys):
    for split in ("train", "test"):
        rows = [{"question": f"{split} {i} + 1?", "answer": f"Add one.\n#### {i + 1}"} for i in range(8)]
        write_lines(tmp_path / f"gsm8k/{split}.jsonl", rows)
    more = f"--prompt_data {tmp_path}/gsm8k --rewards accuracy --rollout_batch_size 4 --max_steps 2 --save_steps 2"
    out = run(
        llama, tmp_path / "run", f"{more} --sync_method checkpoint --sync_interval 2 --eval_steps 2 --eval_n_samples 8"
    )
    for area in ("rollout/", "actor/", "time/"):
        assert {steps[-1] for tag, steps in board(out).items() if tag.startswith(area)} == {2}
    assert len(adapter(out, "global_step2_lora")) == 28
    out = out.rename(tmp_path / "moved")
    train_colocate.main(cli.parse(["--mode", "bench", "--save_path", str(out)]))
    tags = board(out)
    for kind, measure, k in itertools.product(("eval", "bench"), ("pass", "best", "worst"), (2, 4, 8)):
        assert tags[f"{kind}/gsm8k/accuracy/{measure}@{k}"] == tags[f"{kind}/gsm8k/accuracy/mean@8"] == [0, 2]
    capsys.readouterr()
    train_colocate.main(cli.parse(["--mode", "bench", "--save_path", str(out), "--bench_latest"]))
    table = capsys.readouterr().out.rpartition("\n\n")[2].splitlines()
    assert len(table) == 2 and table[1].startswith("step 2") and "±" in table[1]
    assert [row["step"] for row in metrics(out)] == [0, 1, 2, 0, 2]


@pytest.mark.parametrize("init", ["true", "pissa_niter_3", "loftq"])
def test_the_exported_model_gives_the_adapters_logits(llama, tmp_path, init):
    out = run(llama, tmp_path, f"--init_lora_weights {init}")
    train_colocate.main(cli.parse(["--mode", "export", "--save_path", str(out)]))
    ids = torch.arange(30)[None]
    wanted = plain_model(llama, out / "final_ckpt")(ids).logits
    torch.testing.assert_close(plain_model(out / "merged")(ids).logits, wanted, rtol=1e-4, atol=1e-4)
    assert (plain_model(llama)(ids).logits - wanted).abs().max() > 0.01 and (out / "merged/tokenizer.json").exists()
