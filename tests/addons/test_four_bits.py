"""A base in 4 bits, and checkpoints that are stored quantised, against transformers' own layers and plain PEFT."""

import json
import shutil
from functools import partial

import pytest
import support
import torch
import transformers
from gpu_checks import plain, tiny
from safetensors.torch import load_file, save_file
from support import (
    ONE_GRADIENT,
    adapter,
    assert_close,
    assert_plain_gradient,
    assert_sampled_by_checkpoints,
    replies,
    run,
    slow_but,
    worst_gap,
)
from test_vision import picture_task, processor_output

import train_colocate
from lora_grpo.addons import four_bits
from lora_grpo.engines.builtin.engine import BuiltinEngine
from lora_grpo.errors import RunError
from options import Options
from policy import describe

nf4_model = partial(plain.model, four_bits=True)


@pytest.fixture
def nf4_oracle(monkeypatch):
    monkeypatch.setattr(support, "plain_model", nf4_model)


def later(out, more):
    train_colocate.main(Options.parse(f"--save_path {out} {more}".split()))


@pytest.mark.parametrize("family", slow_but(["qwen2"], ["qwen2", "qwen2_5_vl", "qwen3_5_moe", "lfm2"]))
def test_four_bits_give_the_gradient_of_plain_peft_on_transformers_nf4(model, tmp_path, nf4_oracle, family):
    sees = family in tiny.VISION_FAMILIES
    data = f"--prompt_data {picture_task(tmp_path)}" if sees else "--gradient_checkpointing"
    out = run(model(family), tmp_path / "run", f"{ONE_GRADIENT} --load_in_4bit {data}")
    assert_plain_gradient(model(family), out, processor_output(model(family), tmp_path) if sees else lambda _: None)


def test_a_product_in_tiles_is_right_where_blocks_straddle_rows(tmp_path, monkeypatch):
    config = transformers.Qwen2Config(**tiny.TEXT | dict(hidden_size=40, intermediate_size=150, head_dim=16))
    folder = tiny.save(config, tmp_path)
    ours = describe(Options(pretrain=str(folder), load_in_4bit=True, dtype="fp32")).weights()
    monkeypatch.setattr(four_bits, "_CPU_TILE", 1)
    rows, name = torch.randn(3, 40), "model.layers.0.mlp.up_proj"
    torch.testing.assert_close(ours.get_submodule(name).times(rows), nf4_model(folder).get_submodule(name)(rows))


@pytest.fixture(scope="module")
def in_four_bits(llama, tmp_path_factory):
    return run(llama, tmp_path_factory.mktemp("nf4"), "--load_in_4bit --max_staleness 1")


@pytest.mark.slow
def test_four_bits_resume_bit_for_bit_and_deploy_in_plain_peft(llama, tmp_path, nf4_oracle):
    whole = run(llama, tmp_path / "whole", "--load_in_4bit")
    assert_sampled_by_checkpoints(llama, whole)
    later(run(llama, tmp_path / "resumed", "--load_in_4bit --max_steps 1"), "--load_checkpoint --max_steps 3")
    assert_close(adapter(tmp_path / "resumed"), adapter(whole), 0)


@pytest.mark.slow
def test_export_merges_into_the_dequantised_weights(in_four_bits):
    later(in_four_bits, "--mode export --checkpoint 1")
    assert "quantization_config" not in (in_four_bits / "merged/config.json").read_text()
    assert worst_gap(plain.model(in_four_bits / "merged"), replies(in_four_bits, 3)) < 1e-4


@pytest.mark.slow
def test_bench_scores_on_either_base_but_not_on_another_model(in_four_bits, tmp_path, capsys):
    bench = "--mode bench --bench_latest --max_eval_samples 4"
    for more, is_quantised in [("", True), ("--load_in_4bit false", False)]:
        opts = Options.parse(f"--save_path {in_four_bits} {bench} {more}".split())
        with train_colocate.start(opts) as started:
            assert any(isinstance(one, four_bits.Nf4) for one in started.trainer.policy.model.modules()) == is_quantised
    with pytest.raises(RunError, match="has other weights"):
        later(in_four_bits, f"{bench} --pretrain {tiny.build('llama', tmp_path, seed=1)}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_a_teacher_is_in_four_bits_too(llama, model, in_four_bits, tmp_path, kind):
    teacher = model("qwen2") if kind == "model" else in_four_bits / "final_ckpt"
    oracle = nf4_model(teacher) if kind == "model" else nf4_model(llama, teacher)
    for reply in replies(run(llama, tmp_path, f"--load_in_4bit --teacher {teacher} --max_steps 1"), 1):
        assert reply["columns"]["teacher"] == pytest.approx(plain.logprobs(oracle, reply).tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("how", [dict(bnb_4bit_use_double_quant=True), dict(bnb_4bit_quant_storage="bfloat16")])
def test_a_checkpoint_that_is_stored_in_nf4_needs_no_flag(model, tmp_path, how):
    folder = shutil.copytree(model("qwen2"), tmp_path / "stored")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **how)
    transformers.AutoModelForCausalLM.from_pretrained(model("qwen2"), quantization_config=config).save_pretrained(
        folder
    )
    out = run(folder, tmp_path / "run", ONE_GRADIENT)
    assert_plain_gradient(folder, out)
    later(out, "--mode export")
    assert load_file(out / "merged/model.safetensors")["model.layers.0.mlp.up_proj.weight"].shape == (128, 64)


def test_an_engine_with_other_scales_is_caught_before_the_first_step(llama, tmp_path, monkeypatch):
    def off(name, weight):
        return (weight.view(torch.float32) * 1.02).view(torch.int32) if name.endswith("scales") else weight

    load = BuiltinEngine.load_weights
    monkeypatch.setattr(BuiltinEngine, "load_weights", lambda s, some: load(s, {n: off(n, w) for n, w in some.items()}))
    with pytest.raises(RunError, match="does not have the trainer's weights"):
        run(llama, tmp_path, "--load_in_4bit")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--sync_method merged", "cannot merge"),
        ("--init_lora_weights pissa", "needs the unquantised base"),
        ("--engine_type sglang", "4 bits only on a GPU|not installed"),
    ],
)
def test_what_four_bits_cannot_do_is_refused(llama, tmp_path, more, cause):
    with pytest.raises(RunError, match=cause):
        run(llama, tmp_path, f"--load_in_4bit {more}")


def stored_as(original, folder, quantisation, convert):
    """Two copies of a model: one quantised, and one with the same values. `convert` gives both forms of a weight."""
    folders = [shutil.copytree(original, folder / name) for name in ("quantised", "plain")]
    forms = [convert(name, weight) for name, weight in load_file(original / "model.safetensors").items()]
    for one, parts in zip(folders, zip(*forms, strict=True), strict=True):
        save_file({name: x for part in parts for name, x in part.items()}, one / "model.safetensors", {"format": "pt"})
    config = json.loads((original / "config.json").read_text()) | {"quantization_config": quantisation}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders


def as_fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}, {name: weight}
    small, scales = (weight * 64).to(torch.float8_e4m3fn), torch.full([size // 32 for size in weight.shape], 1 / 64)
    return {name: small, f"{name}_scale_inv": scales}, {name: small.float() / 64}


def as_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, {name: weight}
    codes = torch.randint(16, weight.mT.shape, dtype=torch.uint8)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8] * torch.where(codes < 8, 1, -1) / 32
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).unflatten(-1, (-1, 16))
    scales = torch.full(blocks.shape[:-1], 127 - 5, dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, {name: values.mT.contiguous()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantisation", "convert"),
    [
        ("qwen2", {"quant_method": "fp8", "weight_block_size": [32, 32]}, as_fp8),
        ("gpt_oss", {"quant_method": "mxfp4"}, as_mxfp4),
    ],
)
def test_fp8_and_mxfp4_are_dequantised_as_they_load(model, tmp_path, family, quantisation, convert):
    quantised, same_values = stored_as(model(family), tmp_path, quantisation, convert)
    out = run(quantised, tmp_path / "run", ONE_GRADIENT)
    assert_plain_gradient(same_values, out)
    later(out, "--mode export")
    saved = [load_file(one / "model.safetensors").keys() for one in (out / "merged", same_values)]
    assert saved[0] == saved[1] and "quantization_config" not in (out / "merged/config.json").read_text()
