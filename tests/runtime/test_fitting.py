"""The choice of savings, on Qwen2.5's shapes. test_count_7b.py compares the estimate with a count."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers
from gpu_checks import tiny
from gpu_checks.profile import qwen_7b
from support import flags, metrics, run, write_lines
from test_sft import CHATS

import lora
import train_colocate
from lora_grpo.errors import RunError
from lora_grpo.runtime import memory
from lora_grpo.runtime.memory_estimate import MemoryEstimate, Sizes
from options import Options
from policy import describe

BUILTIN, SGLANG = "--engine_type builtin --sync_method adapter", "--engine_type sglang --sync_method adapter"


@pytest.fixture(scope="module")
def fit(llama):
    """fit(15, "--flag") gives the options of a run of the 7B model on cards with so many GB."""
    base = replace(describe(Options(pretrain=str(llama), dtype="bf16")), config=qwen_7b())
    skeleton = base.skeleton()
    sizes = Sizes.of(base, skeleton, lora.blocks(skeleton), lora.linear(skeleton), 64)
    assert sizes.linear + sizes.other + sizes.outside == 7_615_616_512 and sizes.adapter == 161_480_704

    def fitted(gigabytes, more, ranks=1, host=64e9, **how):
        opts, room = Options.parse(f"--dtype bf16 --generate_max_len 2000 {more}".split()), gigabytes * 1e9
        own = replace(sizes, four_bits=opts.load_in_4bit, rank=opts.lora_rank)
        return memory.fitted(MemoryEstimate(own, opts, 256, ranks, room, True, True), room, host, **how).opts

    return fitted


def test_a_run_that_fits_is_left_as_it_is_in_silence(fit, capsys):
    opts = fit(78, BUILTIN)
    assert not (opts.gradient_checkpointing or opts.micro_train_tokens or capsys.readouterr().out)


def test_a_smaller_card_gets_more_savings_in_one_line(fit, capsys):
    assert fit(15, f"{BUILTIN} --load_in_4bit").gradient_checkpointing
    [line] = capsys.readouterr().out.splitlines()
    assert "uses --gradient_checkpointing:" in line
    long = f"{BUILTIN} --load_in_4bit --generate_max_len 32000 --n_samples_per_prompt 2"
    assert fit(15, long).offload_activations and not fit(23, long).offload_activations


def test_replies_that_may_end_early_get_a_warning_and_those_that_cannot_are_refused(fit, capsys):
    long = f"{BUILTIN} --load_in_4bit --generate_max_len 32000 --n_samples_per_prompt 2"
    assert not fit(15, long, host=7e9).offload_activations
    assert re.search("Warning: with replies of full length .* a lower --generate_max_len", capsys.readouterr().out)
    with pytest.raises(RunError, match="even with every saving"):
        fit(15, f"{long} --ignore_eos", host=7e9)


@pytest.mark.parametrize("mode", ["bench", "chat"])
def test_a_mode_that_does_not_train_needs_no_room_for_it(fit, capsys, mode):
    opts = fit(18.5, f"{BUILTIN} --mode {mode} --generate_max_len 8000")
    assert not (opts.gradient_checkpointing or opts.adam_offload or capsys.readouterr().out)


def test_an_engine_that_was_left_open_gives_way_to_one_copy(fit):
    assert fit(23, SGLANG, host=8e9, any_engine=True).engine_type == "builtin"
    assert fit(78, SGLANG, any_engine=True).engine_type == "sglang"


def test_the_pinned_snapshots_count_against_the_host(fit):
    """At rank 64, a matrix of 3,584, 512 or 18,944 rows pins 1, 1/8 or 8 MiB, and a block has 9, 2 and 3 of them."""
    pinned = 2 * 3 * 28 * (9 + 2 / 8 + 3 * 8) * 2**20
    assert fit(78, BUILTIN, host=pinned)
    with pytest.raises(RunError, match=f"take about {pinned / 1e9:.1f} GB .* lower --lora_rank"):
        fit(78, BUILTIN, host=0.9 * pinned)


def test_a_pass_size_that_was_given_is_kept(fit):
    assert fit(20.5, BUILTIN).micro_train_tokens < 4096
    opts = fit(20.5, f"{BUILTIN} --micro_train_tokens 4096")
    assert opts.micro_train_tokens == 4096 and opts.gradient_checkpointing


def test_sglang_sleeps_and_the_base_leaves_only_where_both_do_not_fit(fit):
    roomy, tight = fit(78, SGLANG), fit(30, SGLANG)
    assert not roomy.offload_base and tight.offload_base and tight.enable_engine_sleep and tight.engine_mem_util > 0.4
    launcher = f"{SGLANG} --lora_rank 128 --micro_train_tokens 18432 --gradient_checkpointing --enable_engine_sleep"
    assert not fit(75, f"{launcher} --engine_tp_size 2 --engine_mem_util 0.6", ranks=8).offload_activations


@pytest.mark.parametrize(
    ("gigabytes", "more"), [(15, BUILTIN), (15, SGLANG), (15, f"{BUILTIN} --generate_max_len 32000")]
)
def test_a_run_that_cannot_fit_stops_and_names_four_bits(fit, gigabytes, more):
    with pytest.raises(RunError, match="Try --load_in_4bit"):
        fit(gigabytes, more)


def test_a_run_records_what_was_chosen_and_a_refusal_leaves_no_folder(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "room", lambda: (1e6, 1e6, 1e6))
    with pytest.raises(RunError, match="smaller --pretrain"):
        run(llama, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(MemoryEstimate, "training", lambda self: 1e6 if self.opts.gradient_checkpointing else 2e6)
    monkeypatch.setattr(MemoryEstimate, "sampling", lambda self: 0)
    out = run(llama, tmp_path / "run", "--max_steps 1")
    assert json.loads((out / "options.json").read_text())["gradient_checkpointing"] and metrics(out)


@pytest.mark.parametrize("family", ["qwen2", "gemma4", "qwen3_5_moe", "gpt_oss", "lfm2", "phi3"])
def test_a_tokens_keys_and_values_are_as_many_as_transformers_keeps(model, tmp_path, family):
    folder = tiny.save(transformers.Phi3Config(**tiny.TEXT), tmp_path) if family == "phi3" else model(family)
    base = describe(Options(pretrain=str(folder), dtype="fp32"))
    loaded = base.weights()
    cache = loaded(input_ids=torch.tensor([[1]]), use_cache=True).past_key_values
    kept = sum(x.numel() for one in cache.layers if hasattr(one, "keys") for x in (one.keys, one.values))
    assert Sizes.of(base, loaded, lora.blocks(loaded), [], 4).cache == kept


def test_a_warm_up_plans_for_no_engine_and_a_reward_model_is_counted(llama, tmp_path, monkeypatch):
    def asked(more):
        with (
            pytest.raises(RunError) as error,
            train_colocate.start(Options.parse(flags(llama, tmp_path / "run", more))),
        ):
            pass
        return error.value.args[0]

    def stop(footprint, *_):
        raise RunError(footprint)

    monkeypatch.setattr(memory, "fitted", stop)
    warm_up = asked(f"--mode sft --prompt_data {write_lines(tmp_path / 'chats.jsonl', CHATS)}")
    assert warm_up.sampling() < replace(warm_up, opts=replace(warm_up.opts, eval_steps=1)).sampling()
    folder = tiny.save(transformers.Qwen2Config(**tiny.TEXT, num_labels=1), tmp_path / "scorer")
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert asked(f"--reward_pretrain {folder}").others == 4 * scorer.num_parameters()
