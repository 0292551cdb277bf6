"""Targets, settings and warm starts."""

import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, metrics, plain_model, replies, run, worst_gap

import lora
from lora import LoraError, Settings
from lora_grpo.errors import RunError
from lora_grpo.model import adapter_files


@pytest.mark.parametrize(
    ("targets", "count"),
    [("all-linear", 14), ("q_proj,v_proj", 4), ("model.layers.{*}.self_attn.q_proj", 2), ("layers.1.mlp.*", 3)],
)
@pytest.mark.parametrize("family", ["llama", "smolvlm", "qwen2_5_vl"])
def test_targets_are_in_the_language_model(model, family, targets, count):
    names = lora.targets(plain_model(model(family)), Settings(targets=targets))
    assert len(names) == count and not any("vis" in name for name in names)


def test_targets_that_cannot_be_are_refused_with_those_that_can(llama):
    plain = plain_model(llama)
    for target, problem in [("proj", "matches no layer"), ("lm_head", "cannot be"), ("embed_tokens", "cannot be")]:
        with pytest.raises(LoraError, match=rf"{target} .*{problem}.*model.layers.{{\*}}.self_attn.q_proj"):
            lora.targets(plain, Settings(targets=["q_proj", target]))


@pytest.mark.parametrize(
    "bad",
    [{"rank": 0}, {"rank": 1.5}, {"alpha": 0}, {"dropout": 1}, {"targets": []}, {"init": "pissa_niter_"}]
    + [{"init": "orthogonal", "rank": 3}],
)
def test_bad_settings_need_no_model_to_be_refused(bad):
    with pytest.raises(LoraError, match="--"):
        Settings(**bad)


@pytest.mark.slow
def test_it_works_alone_and_counts_parameters(llama, tmp_path):
    shutil.copy(ROOT / "lora.py", tmp_path)
    script = f"""
import lora, transformers
base = transformers.AutoModelForCausalLM.from_pretrained("{llama}")
model = lora.inject(base, lora.Settings(rank=4, targets=["q_proj"], init="PiSSA"))
print(lora.summary(model))
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    total = plain_model(llama).num_parameters() + 1024  # 2 x 4 x (64 + 64)
    assert "rank 4, alpha 8" in printed and f"1,024 trainable of {total:,} in total; 1,024 are LoRA's" in printed


@pytest.mark.parametrize("init", ["pissa", "olora", "corda", "eva", "orthogonal"])
def test_an_initialisation_starts_at_the_base_model(llama, init):
    ids = torch.arange(40)[None]
    model = lora.inject(plain_model(llama), Settings(4, 12, init=init), calibration=[ids, ids + 40])
    torch.testing.assert_close(model(ids).logits, plain_model(llama)(ids).logits, rtol=1e-4, atol=1e-4)


def test_a_residual_initialisation_serves_as_an_adapter_on_the_original_base(llama, tmp_path):
    out = run(llama, tmp_path, "--init_lora_weights pissa --sync_method adapter --max_steps 2")
    assert worst_gap(plain_model(llama), replies(out, 1)) < 1e-4
    assert worst_gap(plain_model(llama, out / "global_step1_lora"), replies(out, 2)) < 1e-4


@pytest.fixture
def trained(llama, tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(plain_model(llama), config).save_pretrained(tmp_path / "trained")
    return tmp_path / "trained"


def warm_started(llama, settings, source):
    model = lora.inject(plain_model(llama), settings)
    adapter_files.warm_start(lora.parameters(model), settings.rank, settings.scale, str(source))
    return model


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("a.safetensors", "", ""), ("a.bin", "base_model.model.", ""), ("a.pt", ".weight", ".default.weight")],
)
def test_a_warm_start_reads_bare_files(llama, trained, name, old, new, capsys):
    tensors = {
        key.replace(old, new): tensor for key, tensor in load_file(trained / "adapter_model.safetensors").items()
    }
    (save_file if name.endswith("safetensors") else torch.save)(tensors, trained / name)
    model, ids = warm_started(llama, Settings(4, 12), trained / name), torch.arange(9)[None]
    assert "Loaded 28 tensors" in capsys.readouterr().out
    torch.testing.assert_close(model(ids).logits, plain_model(llama, trained)(ids).logits)


@pytest.mark.slow
def test_a_warm_start_keeps_its_policy_under_another_alpha_and_stays_the_reference(llama, trained, tmp_path):
    more = f"--pretrained_lora_path {trained} --lora_alpha 5 --use_kl_loss"
    whole, out = run(llama, tmp_path / "whole", more), run(llama, tmp_path / "resumed", f"{more} --max_steps 1")
    assert worst_gap(plain_model(llama, trained), replies(out, 1)) < 1e-4
    shutil.rmtree(trained)
    kl = [row["actor/kl"] for row in metrics(run(llama, out, f"{more} --load_checkpoint"))]
    assert kl[0] < 1e-9 < kl[1] and kl == [row["actor/kl"] for row in metrics(whole)]


def test_a_warm_start_that_does_not_fit_is_refused(llama, trained):
    for settings, message in [
        (Settings(8), r"is \[4, 64\], but \[8, 64\]"),
        (Settings(4, targets="q_proj"), "unexpected"),
    ]:
        with pytest.raises(RunError, match=message):
            warm_started(llama, settings, trained)
    save_file(dict(list(load_file(trained / "adapter_model.safetensors").items())[1:]), trained / "part.safetensors")
    with pytest.raises(RunError, match=r"lacks .*\(1 in all\)"):
        warm_started(llama, Settings(4), trained / "part.safetensors")
    with pytest.raises(RunError, match="cannot read an adapter"):
        warm_started(llama, Settings(4), trained / "missing.pt")


@pytest.mark.slow
def test_a_dora_adapter_is_refused_with_advice_that_works(llama, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=True)
    dora = peft.get_peft_model(plain_model(llama), config)
    dora.save_pretrained(tmp_path / "dora")
    with pytest.raises(RunError, match="is a DoRA adapter.*merge_and_unload"):
        run(llama, tmp_path / "run", f"--pretrained_lora_path {tmp_path}/dora")
    dora.merge_and_unload().save_pretrained(shutil.copytree(llama, tmp_path / "merged"))
    assert len(metrics(run(tmp_path / "merged", tmp_path / "run", "--max_steps 1"))) == 1
