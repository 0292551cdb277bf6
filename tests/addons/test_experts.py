"""Adapters on routed experts. test_models.py compares each family's gradient with plain PEFT's."""

import pytest
import torch
from support import (
    ONE_GRADIENT,
    adapter,
    assert_close,
    assert_plain_gradient,
    assert_sampled_by_checkpoints,
    metrics,
    plain_model,
    run,
)

import lora


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"), [("qwen3_5_moe", "merged"), ("gpt_oss", "adapter"), ("gpt_oss", "checkpoint")]
)
def test_experts_reach_the_engine(model, family, method, tmp_path):
    out = run(model(family), tmp_path, f"--sync_method {method} --max_steps 2 --enable_engine_sleep")
    assert_sampled_by_checkpoints(model(family), out)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_experts_resume_export_and_warm_start(model, family, tmp_path, capsys):
    whole = run(model(family), tmp_path / "whole", "--max_steps 2")
    printed = capsys.readouterr().out
    assert "experts.gate_up_proj" in printed and "experts.down_proj" in printed
    assert not [name for name in adapter(whole) if ".gate." in name or "router" in name or "expert_gate" in name]
    out = run(model(family), tmp_path / "run", "--max_steps 1")
    assert_close(adapter(run(model(family), out, "--max_steps 2 --load_checkpoint")), adapter(whole), 0)
    warm = run(model(family), tmp_path / "warm", f"--pretrained_lora_path {out}/final_ckpt --actor_learning_rate 0")
    assert_close(adapter(warm), adapter(whole), 0)
    run(model(family), out, "--mode export")
    ids = torch.arange(30)[None]
    wanted = plain_model(model(family), out / "final_ckpt")(ids).logits
    torch.testing.assert_close(plain_model(out / "merged")(ids).logits, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_shared_expert_alone_is_what_plain_peft_loads(model, tmp_path):
    out = run(model("qwen2_moe"), tmp_path, f"{ONE_GRADIENT} --target_modules gate_proj up_proj down_proj")
    assert_plain_gradient(model("qwen2_moe"), out)


@pytest.mark.slow
def test_dropout_leaves_the_experts_out_and_says_so(model, tmp_path, capsys):
    run(model("qwen3_moe"), tmp_path / "all", "--lora_dropout 0.1 --max_steps 1")
    assert "not the routed experts" in capsys.readouterr().out
    with pytest.raises(lora.LoraError, match="experts take no --lora_dropout"):
        run(model("qwen3_moe"), tmp_path / "named", "--lora_dropout 0.1 --target_modules experts")


@pytest.mark.slow
def test_bf16_may_pick_other_experts_without_an_alarm(model, tmp_path, capsys):
    out = run(model("qwen3_5_moe"), tmp_path, "--bf16 --sync_method adapter")
    assert "Warning" not in capsys.readouterr().out and all(row["sync/logprob_gap"] > 0 for row in metrics(out))
