"""Each family against plain transformers and PEFT, and the equivalence check that decides which path a model takes."""

import json
import shutil

import pytest
import torch
import transformers as T
from gpu_checks import tiny
from support import (
    ONE_GRADIENT,
    assert_plain_gradient,
    plain_model,
    replies,
    run,
    slow_but,
    write_lines,
)

import lora
from lora_grpo.errors import RunError
from lora_grpo.model import equivalence, tree

FAMILIES = [*tiny.TEXT_FAMILIES, "qwen3_5", "qwen3_5_moe", "gemma4"]


def long_beginnings(folder):
    """Prompts under a long common prefix, two of which go on alike."""
    common = "These words come before every question, and are long enough to have a store of their own. " * 3
    questions = [
        "short?",
        "Two of the three also share these words: a?",
        "Two of the three also share these words: bb?",
    ]
    return write_lines(folder / "common.jsonl", [{"question": common + question} for question in questions])


@pytest.mark.parametrize("family", slow_but(["llama", "qwen3_moe", "lfm2", "qwen3_5"], FAMILIES))
def test_log_probs_and_gradient_equal_plain_peft(model, family, tmp_path, capsys):
    out = run(model(family), tmp_path, f"{ONE_GRADIENT} --prompt_data {long_beginnings(tmp_path)}")
    assert ("plain path" in capsys.readouterr().out) == (family == "lfm2")
    assert_plain_gradient(model(family), out)
    assert len({len(reply["logprobs"]) for reply in replies(out, 1)}) > 2


def test_attention_in_bands_of_queries_is_exact(model, tmp_path, monkeypatch, capsys):
    family = "gpt_oss"  # it has sinks, and layers with a window and without
    monkeypatch.setattr(tree, "_BAND", 3)
    out = run(model(family), tmp_path, f"{ONE_GRADIENT} --prompt_data {long_beginnings(tmp_path)}")
    assert "plain path" not in capsys.readouterr().out
    assert_plain_gradient(model(family), out)


SMALL = {key: value for key, value in tiny.TEXT.items() if key != "num_key_value_heads"}
STRANGERS = {  # the source names none of these
    "cohere": (lambda: T.CohereConfig(**tiny.TEXT, logit_scale=0.5), ""),
    "phi3": (lambda: T.Phi3Config(**tiny.TEXT, sliding_window=40), ""),  # a window longer than the check's tokens
    "gpt_neox": (lambda: T.GPTNeoXConfig(**SMALL), ""),
    "mixtral": (lambda: T.MixtralConfig(**tiny.TEXT, num_local_experts=4), ""),
    "bloom": (lambda: T.BloomConfig(vocab_size=272, hidden_size=64, n_layer=2, n_head=4), "tree"),
    "falcon": (lambda: T.FalconConfig(**SMALL), "tree"),  # its linear layers are a class of its own
    "dynamic": (
        lambda: T.LlamaConfig(**tiny.TEXT, rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)),
        "positions depend on the length",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STRANGERS)
def test_an_unknown_family_is_exact_and_shares_if_it_is_ordinary(name, tmp_path, capsys):
    config, reason = STRANGERS[name]
    folder = tiny.save(config(), tmp_path / "model")
    out = run(folder, tmp_path / "run", f"{ONE_GRADIENT} --sync_method adapter")
    notices = [line for line in capsys.readouterr().out.splitlines() if "plain path" in line]
    assert [reason in line for line in notices] == ([True] if reason else [])
    assert_plain_gradient(folder, out)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])  # test_four_bits.py has recurrent layers and the plain path
def test_gradient_checkpointing_is_exact_for_unusual_blocks(model, family, tmp_path):
    out = run(model(family), tmp_path, f"{ONE_GRADIENT} --gradient_checkpointing")
    assert_plain_gradient(model(family), out)


@pytest.mark.slow
def test_gradient_checkpointing_leaves_a_blocks_own_dropout_off(tmp_path):
    config = T.OPTConfig(
        vocab_size=272, hidden_size=64, ffn_dim=64, num_hidden_layers=2, num_attention_heads=4, dropout=0.1
    )
    folder = tiny.save(config, tmp_path / "model")
    out = run(folder, tmp_path / "run", f"{ONE_GRADIENT} --sync_method adapter --gradient_checkpointing")
    assert_plain_gradient(folder, out)


def leaks_between_tokens(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, given, out: out + 0.05 * out.roll(1, 1))


def caps_far_above_the_probes_logits(model):
    model.register_forward_hook(lambda module, given, out: out.logits.clamp_(max=100) is None or out)


def sees_only_its_chunk(model):
    def chunked(module, args, kwargs):
        if hasattr(reach := kwargs["attention_mask"], "sees"):
            kwargs["attention_mask"] = reach._replace(sees=lambda b, h, q, k: (k <= q) & (k // 512 == q // 512))

    model.model.layers[0].register_forward_pre_hook(chunked, with_kwargs=True)


@pytest.mark.parametrize(
    ("change", "reason", "dtype"),
    [
        (leaks_between_tokens, "would change its log-probs", torch.bfloat16),
        (caps_far_above_the_probes_logits, "changes its logits", torch.bfloat16),
        (sees_only_its_chunk, "neither causal nor a sliding window", torch.float32),
    ],
)
def test_the_check_finds_what_a_familiar_name_would_hide(llama, change, reason, dtype):
    model = plain_model(llama).to(dtype)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    change(model)
    assert reason in equivalence.fallback_reason(model, model.model.layers, torch.device("cpu"))
    assert model.config._attn_implementation == "eager"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    unchanged = plain_model(llama).to(dtype)
    assert equivalence.fallback_reason(unchanged, unchanged.model.layers, torch.device("cpu")) == ""


def test_models_that_cannot_be_trained_are_refused_before_their_weights_load(llama, tmp_path):
    quantised = shutil.copytree(llama, tmp_path / "quantised", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((quantised / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (quantised / "config.json").write_text(json.dumps(config))
    with pytest.raises(RunError, match=r"quantised \(awq\).*use the unquantised model"):
        run(quantised, tmp_path / "run")
    gpt2 = tiny.save(T.GPT2Config(vocab_size=272, n_embd=32, n_layer=1, n_head=2), tmp_path / "gpt2")
    (gpt2 / "model.safetensors").unlink()
    with pytest.raises(lora.LoraError, match="no nn.Linear layer"):
        run(gpt2, tmp_path / "run")


def test_a_run_draws_no_progress_bar_and_leaves_those_of_its_caller_on(llama, tmp_path, capsys):
    T.logging.enable_progress_bar()
    capsys.readouterr()
    run(llama, tmp_path, "--max_steps 1")
    assert "Loading weights" not in capsys.readouterr().err
    plain_model(llama)
    assert "Loading weights" in capsys.readouterr().err


@pytest.mark.slow
def test_a_relative_base_is_saved_whole_and_an_adapter_is_no_model(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(llama.parent)
    saved = run(llama.name, tmp_path / "run", "--max_steps 1") / "final_ckpt"
    assert json.loads((saved / "adapter_config.json").read_text())["base_model_name_or_path"] == str(llama)
    with pytest.raises(RunError, match="is an adapter, not a model"):
        run(saved, tmp_path / "next")
    with pytest.raises(RunError, match="holds an adapter beside the model"):
        run(shutil.copytree(llama, saved, dirs_exist_ok=True), tmp_path / "next")
