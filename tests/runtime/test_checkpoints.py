"""Saving, rotation and resuming. test_stopping.py stops real ranks."""

import dataclasses
import errno
import itertools
import json
import shutil
import threading

import pytest
import torch
from gpu_checks import tiny
from safetensors.torch import load_file
from support import ROOT, adapter, assert_close, flags, lines, metrics, plain_model, run, stored, write_lines

import ckpt
import grpo
import packing
import train_colocate
from lora_grpo import ranks
from lora_grpo.errors import RunError
from options import Options
from trainer import Trainer


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_snapshot_stays_as_it_was_while_training_goes_on(llama, tmp_path):
    with train_colocate.start(Options.parse(flags(llama, tmp_path / "late"))) as started:
        for step in (1, 2):
            groups = started.rollout.sample(step, 3, 0, {})
            grpo.assign_advantages(groups, started.opts)
            updates = packing.plan(groups, started.trainer.policy.base, started.opts)
            started.trainer.train(updates, grpo.pass_loss, step, started.opts.actor_learning_rate)
            if step == 1:
                arriving = started.saver.snapshot(1)
        started.saver.keep(arriving, lambda: None)
        started.saver.save_periodic()
    (tmp_path / "late/global_step1_lora").rename(tmp_path / "late/final_ckpt")
    short = run(llama, tmp_path / "short", "--max_steps 1")
    assert_close(adapter(tmp_path / "late"), adapter(short), 0)
    for moment in ("exp_avg", "exp_avg_sq"):
        assert_close(stored(tmp_path / "late", moment), stored(short, moment), 0)


def test_rotation_goes_by_step_number_and_spares_other_folders(llama, tmp_path):
    run(llama, tmp_path, "--max_steps 9 --max_ckpt_num 2")
    for name in ("notes", "global_step3", "global_step4_lora_best"):
        (tmp_path / name).mkdir()
    run(llama, tmp_path, "--max_steps 11 --max_ckpt_num 2 --load_checkpoint")
    kept = {"global_step10_lora", "global_step11_lora", "global_step3", "global_step4_lora_best"}
    assert {path.name for path in tmp_path.glob("global*")} == kept and (tmp_path / "notes").exists()


@pytest.mark.parametrize("has_options_file", [True, False])
def test_a_resume_starts_from_the_runs_options(llama, tmp_path, has_options_file):
    more = "--use_kl_loss --temperature 0.8 --loss_agg_mode seq-mean-token-mean"
    unbroken, out = run(llama, tmp_path / "unbroken", more), run(llama, tmp_path / "run", f"{more} --max_steps 2")
    if not has_options_file:
        (out / "options.json").unlink()
    train_colocate.main(Options.parse(f"--save_path {out} --load_checkpoint --max_steps 3".split()))
    assert_close(adapter(out), adapter(unbroken), 0)
    assert len(list(out.glob("global_step*"))) == 3
    again = Options.parse(f"--save_path {out} --load_checkpoint --use_kl_loss false --n_samples_per_prompt 2".split())
    assert (again.use_kl_loss, again.temperature, again.train_batch_size) == (False, 0.8, 6)


@pytest.mark.parametrize("listed", [True, False])
def test_no_file_of_the_users_is_deleted_and_the_earlier_final_stays(llama, tmp_path, listed):
    export = Options.parse(["--mode", "export", "--save_path", str(run(llama, tmp_path, "--max_steps 1"))])
    first = adapter(tmp_path)
    train_colocate.main(export)
    mine = ["final_ckpt/notes/a.txt", "merged/model.gguf", "merged/model-q4.safetensors", "global_step1_lora/b.txt"]
    if not listed:  # as an earlier release wrote them, with a tokenizer that the user has added
        mine.append("final_ckpt/tokenizer.json")
        for file in tmp_path.glob("*/.written"):
            file.unlink()
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    run(llama, tmp_path, "--max_steps 3 --max_ckpt_num 1 --load_checkpoint")
    train_colocate.main(export)
    assert {name.encode() for name in mine} <= set(files_of(tmp_path).values())
    assert all((tmp_path / name).read_text() == name for name in mine[:3])
    assert [path.name for path in tmp_path.glob("global*")] == ["global_step3_lora"]
    assert_close(adapter(tmp_path, "final_ckpt_step1"), first, 0)
    assert [checkpoint.step for checkpoint in ckpt.find(dataclasses.replace(export, ckpt_path=tmp_path))] == [1, 3]


def test_a_step_is_logged_only_once_its_copy_has_arrived_and_the_next_does_not_wait(llama, tmp_path, monkeypatch):
    copy, apply, logged = ranks.copy_to_first, Trainer.apply, []
    second_update = threading.Event()

    def slow_copy(tensors):
        finish = copy(tensors)
        return lambda: second_update.wait(60) and finish()

    def update(trainer):
        norm = apply(trainer)
        logged.append(len(metrics(tmp_path)))
        if len(logged) == 2:
            second_update.set()
            raise KeyboardInterrupt
        return norm

    monkeypatch.setattr(ranks, "copy_to_first", slow_copy)
    monkeypatch.setattr(Trainer, "apply", update)
    with pytest.raises(KeyboardInterrupt):
        run(llama, tmp_path, "--save_steps 0")
    monkeypatch.undo()
    assert logged == [0, 0] and len(metrics(tmp_path)) == 1
    assert_close(adapter(tmp_path, "global_step1_lora"), adapter(run(llama, tmp_path / "one", "--max_steps 1")), 0)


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
    before = files_of(out)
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
    assert before == files_of(out)
    file = out / "final_ckpt/resume.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    with pytest.raises(RunError, match="final_ckpt has checkpoint format version 2"):
        run(llama, out, "--load_checkpoint")


def test_a_changed_answer_in_the_last_row_is_other_data(llama, tmp_path):
    rows = [{"question": f"q{number}", "answer": "1"} for number in range(5)]
    more = f"--prompt_data {write_lines(tmp_path / 'rows.jsonl', rows)} --max_steps 1 --load_checkpoint"
    run(llama, tmp_path / "run", more)
    write_lines(tmp_path / "rows.jsonl", [*rows[:-1], rows[-1] | {"answer": "2"}])
    with pytest.raises(RunError, match="another set-up: the digest of its rows"):
        run(llama, tmp_path / "run", more)


def test_a_resume_says_what_has_changed(llama, tmp_path, capsys):
    reward = shutil.copy(ROOT / "tests/noisy_reward.py", tmp_path / "mine.py")
    more = f"--rewards {reward}:score --max_steps 1 --load_checkpoint"
    run(llama, tmp_path / "run", more)
    run(llama, tmp_path / "run", more)
    assert "Changed since" not in capsys.readouterr().out
    reward.write_text(reward.read_text() + "# edited\n")
    run(llama, tmp_path / "run", f"{more} --temperature 0.5 --use_kl_loss")
    assert (
        "Changed since step 1:\n  --temperature was 1 and is now 0.5\n  --use_kl_loss was off and is now on\n"
        f"  {reward} has been edited\n"
    ) in capsys.readouterr().out


def test_another_ckpt_path_is_named_and_no_log_is_ever_deleted(llama, tmp_path):
    out, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    run(llama, out, f"--ckpt_path {elsewhere} --max_steps 2")
    shutil.rmtree(out / "final_ckpt")
    before, rows = files_of(out), metrics(out)
    with pytest.raises(RunError, match=f"add --ckpt_path {elsewhere}"):
        run(llama, out, f"--load_checkpoint --ckpt_path {tmp_path}/third")
    assert files_of(out) == before
    shutil.rmtree(elsewhere)
    run(llama, out, f"--ckpt_path {elsewhere} --max_steps 1 --load_checkpoint")
    [aside] = (out / "set_aside").iterdir()
    assert lines(aside / "metrics.jsonl") == rows and [row["step"] for row in metrics(out)] == [1]
    assert (aside / "trajectories/step2.jsonl").read_bytes() == before[out / "trajectories/step2.jsonl"]


def test_a_resume_finds_its_ckpt_path_but_a_copy_of_the_run_leaves_that_alone(llama, tmp_path):
    out, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    run(llama, out, f"--ckpt_path {elsewhere} --max_steps 1 --max_ckpt_num 1")
    for folder, steps in ((out, 2), (tmp_path / "copy", 3)):
        if folder != out:
            shutil.copytree(out, folder)
        train_colocate.main(Options.parse(f"--save_path {folder} --load_checkpoint --max_steps {steps}".split()))
        assert [path.name for path in elsewhere.glob("[!.]*")] == ["global_step2_lora"]
    assert (tmp_path / "copy/global_step3_lora").exists()


def test_a_ckpt_path_that_cannot_be_written_is_found_before_the_model_loads(llama, tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="--ckpt_path: cannot write"):
        run(llama, tmp_path / "run", f"--ckpt_path {tmp_path}/file/below")
    assert "LoRA:" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["tensorboard", "trajectories", "evaluations"])
def test_a_log_that_cannot_be_written_is_one_message(llama, tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(RunError, match=f"cannot write to .*{name}"):
        run(llama, tmp_path, "--eval_steps 1 --max_eval_samples 1")


def test_weights_that_are_not_numbers_are_never_saved(llama, tmp_path, monkeypatch):
    """With --sync_interval, no engine or gradient sees the weights of step 3 before they are due to be saved."""
    apply, applied = Trainer.apply, []

    def spoil(trainer):
        applied.append(apply(trainer))
        if len(applied) == 3:
            next(iter(trainer.policy.adapter.values())).data.mul_(torch.nan)
        return applied[-1]

    monkeypatch.setattr(Trainer, "apply", spoil)
    with pytest.raises(RunError, match="step 3 left NaN"):
        run(llama, tmp_path, "--max_steps 5 --save_steps 3 --max_ckpt_num 1 --sync_interval 9")
    assert [path.name for path in tmp_path.glob("global*")] == ["global_step2_lora"]
    assert all(tensor.isfinite().all() for tensor in adapter(tmp_path, "global_step2_lora").values())


def test_ctrl_c_in_a_program_that_calls_train_saves_and_is_raised(llama, tmp_path, monkeypatch):
    apply, steps = Trainer.apply, itertools.count(1)

    def interrupted(trainer):
        norm = apply(trainer)
        if next(steps) == 3:
            raise KeyboardInterrupt
        return norm

    monkeypatch.setattr(Trainer, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(llama, tmp_path, "--save_steps 0")
    assert [path.name for path in tmp_path.glob("global*")] == ["global_step2_lora"]


@pytest.mark.parametrize("cut", [b'{"step": 2, "roll', b'{"step": 2, "roll\n', b"\0\0\xff\n"])
def test_a_cut_line_of_metrics_does_not_stop_a_resume(llama, tmp_path, cut):
    file = run(llama, tmp_path, "--max_steps 1") / "metrics.jsonl"
    file.write_bytes(file.read_bytes() + cut)
    assert [row["step"] for row in metrics(run(llama, tmp_path, "--max_steps 2 --load_checkpoint"))] == [1, 2]


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_a_run_folder_of_the_first_release_opens_whole(tmp_path, monkeypatch, name):
    """Its base, its run and its next step are as that release wrote them: see tests/data/format_1/make.py."""
    shutil.copytree(ROOT / "tests/data/format_1" / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    out, reward = tmp_path / "run", f"{ROOT}/tests/noisy_reward.py:score"
    before, kept = metrics(out), {kind: stored(out, kind) for kind in ("start", "engine", "exp_avg", "exp_avg_sq")}

    train_colocate.main(Options.parse(["--mode", "export", "--save_path", "run"]))
    ids, plain = torch.arange(30)[None], plain_model("base")
    halves, weights = adapter(out), plain.state_dict()
    for key in (key for key in halves if ".lora_A." in key):  # alpha / rank is 2
        weight = weights[key.removeprefix("base_model.model.").replace(".lora_A", "")]
        weight += 2 * halves[key.replace("lora_A", "lora_B")] @ halves[key]
    torch.testing.assert_close(plain_model(out / "merged")(ids).logits, plain(ids).logits)

    again = f"--config run/options.json --rewards {reward} --load_checkpoint".split()
    train_colocate.main(Options.parse(again))
    assert metrics(out) == before
    for kind, tensors in kept.items():
        assert {key: t.tolist() for key, t in stored(out, kind).items()} == {k: t.tolist() for k, t in tensors.items()}
    train_colocate.main(Options.parse([*again, "--max_steps", "4"]))
    assert_close(adapter(out), load_file("after_step_4.safetensors"), 1e-3)
    train_colocate.main(Options.parse(["--mode", "bench", "--save_path", "run"]))
    assert [row["step"] for row in metrics(out)] == [0, 1, 2, 3, 4, 0, 2, 3, 4]


@pytest.mark.parametrize(("more", "home"), [("--adam_offload", "cpu"), ("", "meta"), ("--mode bench", None)])
def test_a_resume_puts_adams_moments_where_they_rest_and_bench_loads_none(llama, tmp_path, monkeypatch, more, home):
    checkpoint = ckpt.read(run(llama, tmp_path / "run", "--max_steps 1") / "final_ckpt")
    with train_colocate.start(Options.parse(flags(llama, tmp_path / "new"))) as started, monkeypatch.context() as patch:
        patch.setattr(ranks, "device", lambda: torch.device("meta"))
        ckpt.restore(checkpoint, started.trainer, Options.parse(more.split()))
        states = started.trainer.optimizer.state.values()
        assert {state[kind].device.type for state in states for kind in ("exp_avg", "exp_avg_sq")} == {home} - {None}
