"""The command line, as users meet it."""

import dataclasses
import io
import json
import os
import subprocess
import sys
import tomllib

import datasets
import pytest
from PIL import Image
from support import ROOT, flags, metrics, replies, run, torchrun
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cli
import metrics as recording
from errors import RunError
from options import Options

NAMES = [f"--{option.name}" for option in dataclasses.fields(Options)]


def test_help_lists_every_flag_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train_colocate.py", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and all(name in result.stdout for name in NAMES) and "torch" not in result.stderr


def test_the_docs_name_every_flag_and_the_wheel_holds_every_module():
    assert [name for name in NAMES if f"`{name}" not in (ROOT / "docs/options.md").read_text()] == []
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert sorted(packaged) == sorted(file.stem for file in ROOT.glob("*.py"))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--lora_rnak 4", "did you mean --lora_rank"),
        ("--n_samples_per_prompt 1", "at least 2"),
        ("--rollout_batch_size 0", "at least 1"),
        ("--train_batch_size 5", "must divide the step's 12 replies"),
        ("--temperature nan", "above 0"),
        ("--engine_type vllm", "invalid choice"),
        ("--reward_pretrain some/model", "no reward models"),
        ("--max_staleness 1 --enable_engine_sleep", "cannot sample ahead"),
        ("--engine_type auto --engine_url http://127.0.0.1:1 --sync_method merged", "use --sync_method adapter"),
        ("--engine_type auto --engine_url http://127.0.0.1:1 --init_lora_weights pissa", "rewrites the base"),
        ("--engine_type sglang --engine_tp_size 2", "must divide this machine's 1 ranks"),
        ("--engine_type sglang --sync_method adapter --target_modules q_proj", "use --sync_method merged"),
        ("--engine_type sglang --sync_method adapter --target_modules up_proj", "use --sync_method merged"),
        ("--pretrain /no/such/model", "no such folder"),
        ("--prompt_data /no/such/data", "no data file or folder"),
        ("--mode bench", "needs the --save_path of a run"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(llama, tmp_path, more, message):
    with pytest.raises(RunError, match=message):
        run(llama, tmp_path, more)


@pytest.mark.parametrize("more", ["--n_samples_per_prompt 1", "--prompt_data /no/such/data"])
def test_two_ranks_give_one_message_and_no_traceback(llama, tmp_path, more):
    result = subprocess.run(
        torchrun(2, ROOT / "train_colocate.py", *flags(llama, tmp_path, more)), capture_output=True, text=True
    )
    assert (
        result.returncode
        and result.stderr.count("error: ") == 1
        and f'File "{ROOT}/train_colocate' not in result.stderr
    )


def test_a_second_run_cannot_train_in_the_same_folder(llama, tmp_path):
    run(llama, tmp_path, "--max_steps 1")
    with recording.claim(tmp_path), pytest.raises(RunError, match="another run is training"):
        run(llama, tmp_path, "--load_checkpoint")


def test_a_run_writes_what_the_docs_promise(llama, tmp_path):
    out = run(llama, tmp_path, "--use_kl_loss --eval_steps 2 --max_eval_samples 3")
    tags = {
        "rollout": "reward reward_score response_len truncated tied_groups staleness",
        "actor": "loss grad_norm lr entropy clip_frac kl",
        "sync": "logprob_gap kept bytes",
        "time": "step rollout train sync wait",
    }
    assert set(metrics(out)[1]) == {"step"} | {f"{area}/{tag}" for area, names in tags.items() for tag in names.split()}
    assert [row["step"] for row in metrics(out) if "eval/arithmetic/accuracy/mean@1" in row] == [0, 2, 3]
    saved = json.loads((out / "options.json").read_text())
    assert saved["train_batch_size"] == 12 and "torch" in saved["versions"]
    text = EventAccumulator(str(out / "tensorboard")).Reload().Tensors("samples/0/text_summary")[0]
    shown = text.tensor_proto.string_val[0].decode()
    assert "user: What is" in shown and all(line.startswith("    ") for line in shown.splitlines())


def test_a_lightrft_launch_line_runs_and_its_wandb_key_stays_secret(model, tmp_path):
    Image.new("RGB", (60, 90), "red").save(png := io.BytesIO(), "PNG")
    row = {
        "prompt": [{"role": "user", "content": "<image>Find x."}],
        "images": [{"bytes": png.getvalue(), "path": None}],
    }
    row |= {"reward_model": {"ground_truth": "7"}, "extra_info": {"label": "geo3k_rule"}}
    for split in ("train", "test"):
        datasets.Dataset.from_list([row] * 2).to_parquet(tmp_path / f"{split}.parquet")
    key, out = "0123456789abcdef" * 2 + "01234567", tmp_path / "run"
    line = f"""--pretrain {model("qwen2_5_vl")} --prompt_data {tmp_path} --save_path {out} --ckpt_path {out}
        --fsdp --bf16
        --zero_stage 3 --apply_chat_template --rm_use_engine --mixed_mm_data --reward_pretrain {{}} --save_trajectories
        --print_replay_buffer_stats --micro_rollout_batch_size 8 --micro_train_batch_size 4
        --train_batch_size 8
        --rollout_batch_size 2 --advantage_estimator group_norm --max_epochs 1 --num_episodes 1 --generate_max_len 8
        --use_kl_loss --kl_estimator k3 --input_key prompt --images_key images --label_key label --eval_split test
        --flash_attn --gradient_checkpointing --engine_mem_util 0.6 --enable_engine_sleep --l2 1.0e-2 --freeze_prefix
        --adam_offload --limit_mm_image_per_prompt 10 --use_wandb {key} --wandb_project p --lora_rank 4"""
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    result = subprocess.run(
        torchrun(1, ROOT / "train_colocate.py", *line.split()), env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Not needed here") == 1 and replies(out, 1)[0]["answer"] == "7"
    assert json.loads((out / "options.json").read_text())["rewards"] == ["accuracy=0.9", "format=0.1"]
    assert b"rollout/reward_format" in next(out.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert key not in result.stdout + result.stderr
    assert [file for file in out.rglob("*") if file.is_file() and key.encode() in file.read_bytes()] == []


def test_defaults_that_follow_other_flags():
    assert cli.parse([]).generate_max_len == 20 and cli.parse(["--prompt_data", "x"]).num_episodes == 1
    assert cli.parse(["--max_staleness", "1"]).sync_method == "adapter" and cli.parse([]).sync_method == "merged"
    assert cli.parse(["--target_modules", "q_proj,k_proj", "v_proj"]).target_modules == ("q_proj", "k_proj", "v_proj")
