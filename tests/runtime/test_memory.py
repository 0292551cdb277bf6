"""One copy of the base, fp16 and long replies, on one rank. test_two_ranks.py has them on two."""

import shutil
from functools import partial

import pytest
import support
import torch
from safetensors.torch import load_file, save_file
from support import (
    ONE_GRADIENT,
    adapter,
    assert_close,
    assert_plain_gradient,
    flags,
    metrics,
    run,
    slow_but,
    stored,
)

import engine
import train_colocate
import trainer
from lora_grpo.errors import RunError
from lora_grpo.runtime import loss_scale, memory_estimate
from options import Options


def later(out, more):
    train_colocate.main(Options.parse(f"--save_path {out} {more}".split()))


# One copy


@pytest.mark.parametrize("more", slow_but([""], ["", "--max_staleness 1", "--load_in_4bit"]))
def test_the_engine_multiplies_with_the_trainers_own_weights(llama, tmp_path, monkeypatch, more):
    monkeypatch.setattr(engine, "SMALL_BYTES", 0)
    with train_colocate.start(Options.parse(flags(llama, tmp_path, more))) as started:
        own = {weight.data_ptr() for weight in started.trainer.policy.model.parameters() if not weight.requires_grad}
        assert {weight.data_ptr() for weight in started.sync._engine._model.parameters()} == own


@pytest.mark.parametrize("method", slow_but(["adapter"], ["merged", "adapter"]))
def test_a_base_that_waits_on_the_host_gives_the_same_run(llama, tmp_path, method):
    more = f"--sync_method {method} --max_steps 2 --use_kl_loss"
    parked, usual = run(llama, tmp_path / "parked", f"{more} --offload_base"), run(llama, tmp_path / "usual", more)
    assert_close(adapter(parked), adapter(usual), 0)


# fp16


@pytest.mark.slow
def test_an_update_that_overflows_is_skipped_and_a_resume_goes_on_with_the_scale(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "LossScale", partial(loss_scale.LossScale, 2.0**20))
    monkeypatch.setattr(loss_scale, "_CALM_UPDATES", 2)
    more = "--dtype fp16 --train_batch_size 4 --init_lora_weights false"
    whole = run(llama, tmp_path / "whole", f"{more} --max_steps 4")
    rows = metrics(whole)
    assert (rows[0]["actor/skipped_updates"], rows[0]["actor/loss_scale"], rows[0]["actor/grad_norm"]) == (3, 2**17, 0)
    assert_close(adapter(whole, "global_step1_lora"), support.adapters.to_peft(stored(whole, "start")), 0)
    assert rows[-1]["actor/grad_norm"] > 0
    later(run(llama, tmp_path / "resumed", f"{more} --max_steps 3"), "--load_checkpoint --max_steps 4")
    assert_close(adapter(tmp_path / "resumed"), adapter(whole), 0)
    later(whole, "--mode export --dtype fp16")
    assert load_file(whole / "merged/model.safetensors")["model.norm.weight"].dtype == torch.float16


@pytest.mark.parametrize("mode", ["sft", "train"])
def test_a_model_that_outgrows_fp16_stops_the_run_and_names_it(llama, tmp_path, mode):
    folder = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file({name: w * (300 if "mlp" in name else 1) for name, w in weights.items()}, folder / "model.safetensors")
    with pytest.raises(RunError, match="not finite: this model's activations outgrow fp16"):
        run(folder, tmp_path / "run", f"--mode {mode} --dtype fp16")
    assert not (tmp_path / "run/final_ckpt").exists()


def test_skipped_updates_are_shown_and_a_run_of_nothing_else_fails(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trainer, "LossScale", partial(loss_scale.LossScale, 2.0**30))
    with pytest.raises(RunError, match="every update overflowed fp16"):
        run(llama, tmp_path, "--mode sft --dtype fp16 --max_steps 2")
    assert "skipped updates 2 (fp16)" in capsys.readouterr().out


def test_the_scale_grows_when_calm_and_a_model_that_always_overflows_stops_the_run():
    scale = loss_scale.LossScale(1.0)
    for _ in range(200):
        scale.held()
    scale.overflowed(1)
    with pytest.raises(RunError, match="--dtype fp32"):
        scale.overflowed(2)
    assert scale.skipped == 1


# Long replies


@pytest.mark.parametrize(
    ("family", "more"), slow_but([("qwen2", "")], [("qwen2", ""), ("qwen2_moe", "--offload_activations")])
)
def test_an_mlp_in_slices_gives_the_plain_gradient(model, tmp_path, monkeypatch, family, more):
    monkeypatch.setattr(memory_estimate, "_FEWEST_MLP_TOKENS", 1)
    assert_plain_gradient(model(family), run(model(family), tmp_path, f"{ONE_GRADIENT} --micro_train_tokens 40 {more}"))
