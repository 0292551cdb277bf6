"""From one run to the next, to an export and to an upload; and modes that work beside a live run."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import transformers
from gpu_checks import tiny
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from support import (
    REWARD,
    ROOT,
    adapter,
    assert_close,
    flags,
    lines,
    metrics,
    plain_logprobs,
    plain_model,
    replies,
    run,
    write_lines,
)

import ckpt
import train_colocate
from lora_grpo import errors
from lora_grpo.errors import RunError
from lora_grpo.logs import log
from lora_grpo.model import loading
from lora_grpo.runtime import files
from options import Options

SYSTEM = "Sort {{ the }} ticket's\n'%} café."
TICKETS = [{"question": f"ticket {number}", "answer": "billing"} for number in range(6)]
ONE_STEP = dict(rewards=REWARD, rollout_batch_size=2, n_samples_per_prompt=2, generate_max_len=4, max_steps=1)
ONE_STEP |= dict(eval_steps=0, save_trajectories=True, dtype="fp32")


def launch(**given):
    train_colocate.main(Options.given(**given))
    return Path(given.get("save_path", ""))


@pytest.fixture(scope="module")
def warm_up(llama, tmp_path_factory):
    """Its own files are gone, as they are for whoever downloads its adapter."""
    folder = tmp_path_factory.mktemp("warm_up")
    (folder / "system.txt").write_text(SYSTEM)
    template = "{{ mood }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    (folder / "own.jinja").write_text(template + "{% if add_generation_prompt %}[assistant]{% endif %}")
    given = dict(system_prompt_file=folder / "system.txt", chat_template=folder / "own.jinja", stop=["g"])
    given |= dict(chat_template_kwargs={"mood": "calm"}, reply_prefix="bill", load_in_4bit=True, lora_rank=4)
    data = write_lines(folder / "tickets.jsonl", TICKETS)
    launch(mode="sft", pretrain=llama, prompt_data=data, save_path=folder / "run", **ONE_STEP | given)
    (folder / "system.txt").unlink()
    (folder / "own.jinja").unlink()
    return folder / "run"


def test_a_start_from_our_adapter_brings_what_it_was_trained_under(warm_up, llama, tmp_path, capsys):
    given = dict(prompt_data=write_lines(tmp_path / "d.jsonl", TICKETS[:1]), **ONE_STEP)
    out = launch(pretrained_lora_path=warm_up / "final_ckpt", save_path=tmp_path / "rl", **given)
    assert replies(out, 1)[0]["prompt"] == f"calm[system]{SYSTEM}<end>[user]ticket 0<end>[assistant]bill"
    options = json.loads((out / "options.json").read_text())
    assert (options["pretrain"], options["load_in_4bit"], options["stop"]) == (str(llama), True, ["g"])
    [line] = (line for line in capsys.readouterr().out.splitlines() if " brings " in line)
    assert all(
        flag in line for flag in ("--pretrain", "--load_in_4bit", "--system_prompt", "--chat_template ", "--stop")
    )

    launch(save_path=out, load_checkpoint=True, max_steps=2)
    text = (out / "final_ckpt/README.md").read_text()
    assert "Before step 0: 1 steps of supervised learning on tickets.jsonl" in text and "12 + 26" not in text

    given |= dict(system_prompt="", reply_prefix="", load_in_4bit=False)
    out = launch(pretrained_lora_path=warm_up / "final_ckpt", save_path=tmp_path / "own", **given)
    assert replies(out, 1)[0]["prompt"] == "calm[user]ticket 0<end>[assistant]"


@pytest.mark.parametrize("flag", ["pretrained_lora_path", "teacher"])
def test_an_adapter_of_another_base_is_refused_unless_its_weights_are_named(warm_up, llama, tmp_path, flag):
    given = dict(pretrain=tiny.build("llama", tmp_path / "twin", seed=1), save_path=tmp_path / "run", **ONE_STEP)
    with pytest.raises(RunError, match="has other weights. To use it here on purpose") as error:
        launch(**{flag: warm_up / "final_ckpt"}, **given)
    assert metrics(launch(**{flag: str(error.value).split()[-1]}, **given))
    if flag == "teacher":
        with pytest.raises(RunError, match="was trained on the base in 4 bits"):
            launch(teacher=warm_up / "final_ckpt", **given | dict(pretrain=llama, save_path=tmp_path / "other"))


def test_an_export_has_the_checkpoints_base_and_system_prompt_whatever_the_last_launch_had(warm_up, llama, tmp_path):
    out = shutil.copytree(warm_up, tmp_path / "run")
    options = json.loads((out / "options.json").read_text())
    (out / "options.json").write_text(json.dumps(options | {"load_in_4bit": False}))
    launch(mode="export", save_path=out)
    launch(mode="export", checkpoint=warm_up / "final_ckpt", save_path=tmp_path / "as_trained")
    merged, wanted = (load_file(one / "merged/model.safetensors") for one in (out, tmp_path / "as_trained"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(merged[name], wanted[name])
    assert (merged[name] - load_file(llama / "model.safetensors")[name]).abs().max() > 0.005  # NF4's rounding
    for folder in ("merged", "final_ckpt"):
        render = transformers.AutoTokenizer.from_pretrained(out / folder).apply_chat_template
        question = {"role": "user", "content": "Hi"}
        assert render([question], tokenize=False) == f"calm[system]{SYSTEM}<end>[user]Hi<end>"
        assert render([{"role": "system", "content": "Mine"}, question], tokenize=False).startswith("calm[system]Mine<")


@pytest.mark.parametrize(("family", "template"), [("qwen2_5_vl", ""), ("llama", "none"), ("llama", "no_system")])
def test_the_served_template_writes_the_prompt_that_was_trained_on(model, tmp_path, family, template):
    if template == "no_system":
        template = tmp_path / "t.jinja"
        template.write_text("{% for m in messages if m.role != 'system' %}{{ m.content }}<end>{% endfor %}")
    given = dict(prompt_data=write_lines(tmp_path / "d.jsonl", TICKETS[:1]), chat_template=template, **ONE_STEP)
    out = launch(pretrain=model(family), system_prompt=SYSTEM, save_path=tmp_path / "run", **given)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "final_ckpt")
    found = tokenizer.apply_chat_template([{"role": "user", "content": "ticket 0"}], add_generation_prompt=True)
    assert found["input_ids"] == replies(out, 1)[0]["prompt_ids"]


def test_an_export_keeps_all_that_the_base_came_with(model, tmp_path):
    base = shutil.copytree(model("qwen3_5"), tmp_path / "base")
    mtp = {"mtp.fc.weight": torch.randn(4, 8), "mtp.layers.0.mlp.up_proj.weight": torch.randn(8, 4)}
    save_file(load_file(base / "model.safetensors") | mtp, base / "model.safetensors", {"format": "pt"})
    kept = {"LICENSE": "Terms.", "tokenizer.model": "pieces"}
    kept["generation_config.json"] = json.dumps({"temperature": 0.6, "eos_token_id": tiny.END})
    for name, text in (kept | {"README.md": "---\nlicense: mit\n---\nTheirs.", "notes.txt": "private"}).items():
        (base / name).write_text(text)
    out = run(base, tmp_path / "run", "--max_steps 1 --init_lora_weights false")
    merged = launch(mode="export", save_path=out) / "merged"
    assert {name: (merged / name).read_text() for name in kept} == kept and not (merged / "notes.txt").exists()
    assert ModelCard.load(merged / "README.md").data.license == "mit"
    files = loading.weight_files(merged)
    assert files.keys() == load_file(base / "model.safetensors").keys()
    assert all(torch.equal(load_file(merged / files[name])[name], weight) for name, weight in mtp.items())
    row = replies(out, 1)[0]
    wanted = plain_logprobs(plain_model(base, out / "final_ckpt"), row)
    torch.testing.assert_close(plain_logprobs(plain_model(merged), row), wanted, atol=1e-4, rtol=0)


def test_the_folders_to_share_hold_nothing_private_and_say_what_they_lack(llama, tmp_path):
    secret = tmp_path / "acme_secret"
    data = write_lines(secret / "d.jsonl", TICKETS)
    reward = f"{shutil.copy(ROOT / 'tests/noisy_reward.py', secret)}:score"
    given = dict(judge_url="http://acme_secret:1/v1", judge_prompt="acme_secret rubric", wandb_run_name="acme_secret")
    given |= dict(prompt_data=data, rewards=reward, eval_holdout=2, eval_steps=1, save_best=True, save_steps=0)
    out = launch(pretrain=llama, save_path=secret / "run", **ONE_STEP | given)
    launch(mode="export", save_path=out)
    for file in (file for name in ("final_ckpt", "best_ckpt", "merged") for file in (out / name).iterdir()):
        assert b"acme_secret" not in file.read_bytes(), file
        assert file.name == "adapter_config.json" or str(llama).encode() not in file.read_bytes(), file

    assert Options.given(mode="bench", checkpoint=out / "final_ckpt").prompt_data == str(data)
    alone = shutil.copytree(out / "final_ckpt", tmp_path / "download/final_ckpt")
    with pytest.raises(RunError, match="does not hold the run's --prompt_data, --rewards, --judge_url, --judge_prompt"):
        Options.given(mode="bench", checkpoint=alone)
    assert (launch(mode="export", checkpoint=alone, save_path=tmp_path / "again") / "merged/config.json").exists()
    again = dict(prompt_data=data, rewards=reward, judge_url="", judge_prompt="", load_checkpoint=True, max_steps=2)
    assert_close(adapter(launch(save_path=alone.parent, **again)), adapter(launch(save_path=out, **again)), 0)


def test_an_export_while_a_checkpoint_is_being_written_destroys_neither(llama, tmp_path, monkeypatch):
    wanted, save = adapter(run(llama, tmp_path / "alone", "--max_steps 2"), "global_step2_lora"), ckpt.save_file
    out = run(llama, tmp_path / "run", "--max_steps 1")

    def save_and_export(tensors, file, *more):
        save(tensors, file, *more)
        monkeypatch.setattr(ckpt, "save_file", save)
        launch(mode="export", save_path=out)

    monkeypatch.setattr(ckpt, "save_file", save_and_export)
    run(llama, out, "--max_steps 2 --load_checkpoint")
    assert_close(adapter(out, "global_step2_lora"), wanted, 0)
    assert (out / "merged/model.safetensors").exists()


def test_a_row_that_a_run_logs_while_bench_rewrites_the_file_is_kept(llama, tmp_path, monkeypatch):
    out = run(llama, tmp_path, "--max_steps 1")
    bench, rewrite = dict(mode="bench", save_path=out, bench_latest=True, max_eval_samples=1), log.Log._rewrite
    launch(**bench)
    live = log.Log(Options.parse(flags(llama, out)), 2, threading.RLock())
    logging = threading.Thread(target=live.write, args=(2, {"actor/loss": 1.0}))

    def late_rewrite(self, rows):
        logging.start()
        logging.join(0.5)
        rewrite(self, rows)

    monkeypatch.setattr(log.Log, "_rewrite", late_rewrite)
    launch(**bench)
    logging.join()
    assert sorted(row["step"] for row in metrics(out)) == [1, 1, 2]


def test_another_runs_ckpt_path_is_refused_and_a_moved_run_keeps_its_own(llama, tmp_path):
    shared = f"--ckpt_path {tmp_path}/shared --load_checkpoint --max_ckpt_num 1"
    run(llama, tmp_path / "first", f"{shared} --max_steps 1")
    with pytest.raises(RunError, match=f"belongs to the run that began in {tmp_path}/first"):
        run(llama, tmp_path / "second", shared)
    with files.claim(tmp_path / "empty"), pytest.raises(RunError, match="choose another --ckpt_path"):
        run(llama, tmp_path / "second", f"--ckpt_path {tmp_path}/empty")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    for steps in (1, 2):
        run(llama, moved, f"{shared} --max_steps {steps}")
    assert [path.name for path in tmp_path.glob("shared/global*")] == ["global_step2_lora"]


def test_a_tilde_is_the_home_folder(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("save_path: ~/run\nckpt_path: ~/steps\n")
    launch(config="c.yaml", pretrain=llama, save_steps=1, **ONE_STEP)
    launch(mode="export", save_path="~/run", checkpoint="~/steps/global_step1_lora")
    assert (tmp_path / "home/run/merged").exists() and not (tmp_path / "~").exists()


def test_the_step_that_stops_a_run_leaves_its_replies_with_their_reasons(llama, tmp_path):
    (tmp_path / "r.py").write_text("def score(response, answer, row): return 1 / 0")
    given = ONE_STEP | dict(pretrain=llama, rewards=f"{tmp_path}/r.py:score", save_trajectories=False)
    for name, steps, file in (("a", 0, "trajectories/step1.jsonl"), ("b", 1, "evaluations/step0.jsonl")):
        with pytest.raises(RunError, match="more than a quarter"):
            launch(save_path=tmp_path / name, **given | dict(eval_steps=steps, max_eval_samples=4))
        rows = lines(tmp_path / name / file)
        assert rows and all("ZeroDivisionError" in row["error"] and row["response_ids"] for row in rows)


def test_files_that_cannot_be_used_are_named_for_what_they_are(llama, warm_up, tmp_path):
    for name in ("empty.bin", "empty.safetensors"):
        (tmp_path / name).touch()
        with pytest.raises(RunError, match=f"{name} is empty"):
            Options.given(pretrained_lora_path=tmp_path / name)
    with pytest.raises(RunError, match="is a LoRA adapter. Merge it"):
        run(llama, tmp_path / "run", f"--reward_pretrain {warm_up}/final_ckpt")
    said = errors._explanation(PermissionError(13, os.strerror(13), "d.jsonl"))
    assert "may not read" in said and "disk" not in said


def test_a_vision_model_in_nf4_whose_skip_list_has_its_files_names_trains(model, tmp_path):
    skipped = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["model.visual", "lm_head"])
    auto, folder = transformers.AutoModelForImageTextToText, shutil.copytree(model("qwen2_5_vl"), tmp_path / "nf4")
    quantised = auto.from_pretrained(
        model("qwen2_5_vl"), quantization_config=transformers.BitsAndBytesConfig(**skipped)
    )
    quantised.save_pretrained(folder)
    wanted = adapter(run(folder, tmp_path / "as_transformers_names_them", "--max_steps 1"))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["llm_int8_skip_modules"] = ["visual", "lm_head"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(adapter(run(folder, tmp_path / "run", "--max_steps 1")), wanted, 0)
