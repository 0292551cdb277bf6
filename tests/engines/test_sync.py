"""Sync and its check, with the built-in engine. test_sglang.py does the same with the real server."""

import json
import math
import shutil

import pytest
import torch
import transformers
from gpu_checks import tiny
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import assert_sampled_by_checkpoints, flags, metrics, plain_model, run

import fsdp
import sync
import train_colocate
from lora_grpo import adapters
from lora_grpo.engines.builtin.engine import BuiltinEngine
from lora_grpo.engines.builtin.scheduler import Decoding
from lora_grpo.errors import RunError
from lora_grpo.records import Sampling
from options import Options
from policy import describe


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("merged", "--max_staleness 1"),
        ("adapter", "--max_staleness 1"),
        ("adapter", "--enable_engine_sleep"),
        ("checkpoint", "--enable_engine_sleep"),
    ],
)
def test_the_engine_samples_from_the_version_that_it_names(model, tmp_path, method, more):
    out = run(model("qwen2"), tmp_path, f"--sync_method {method} --max_steps 6 --sync_interval 2 {more}")
    assert_sampled_by_checkpoints(model("qwen2"), out)
    assert max(row["rollout/staleness"] for row in metrics(out)) == (2 if "staleness" in more else 1)
    assert max(row["sync/logprob_gap"] for row in metrics(out)) < 1e-4


def test_only_the_adapted_layers_are_sent(llama, tmp_path):
    for method, numbers in [("merged", 2 * 64 * 64), ("adapter", 2 * 4 * 128)]:
        out = run(llama, tmp_path / method, f"--sync_method {method} --target_modules q_proj --max_steps 1")
        assert metrics(out)[0]["sync/bytes"] == 4 * numbers


def test_a_hundred_merges_in_small_buckets_leave_a_bf16_base_untouched(llama, tmp_path, monkeypatch):
    with train_colocate.start(
        Options.parse(flags(llama, tmp_path, "--bf16 --init_lora_weights false --sync_method merged"))
    ) as started:
        sizes, load = [], BuiltinEngine.load_weights
        monkeypatch.setattr(sync, "_BUCKET_BYTES", 20000)
        monkeypatch.setattr(
            BuiltinEngine, "load_weights", lambda s, w: (sizes.append(sum(t.nbytes for t in w.values())), load(s, w))
        )
        model = started.trainer.policy.model
        before = {name: fsdp.whole(weight).clone() for name, weight in model.named_parameters()}
        for version in range(100):
            started.sync.publish(version)
        assert all(torch.equal(fsdp.whole(weight), before[name]) for name, weight in model.named_parameters())
        assert len(sizes) > 100 and max(sizes) <= 20000


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """With enough weights that the share which a tiny update moves is not left to chance."""
    config = transformers.LlamaConfig(
        **tiny.TEXT | dict(hidden_size=256, intermediate_size=1024, initializer_range=0.02)
    )
    folder = tiny.save(config, tmp_path_factory.mktemp("wide"))
    plain_model(folder).bfloat16().save_pretrained(folder)  # as models are published
    return folder


@pytest.mark.parametrize("method", ["merged", "checkpoint"])
def test_bf16_keeps_a_tiny_update(wide, tmp_path, method):
    out = run(wide, tmp_path, f"--bf16 --max_steps 2 --actor_learning_rate 1e-6 --sync_method {method}")
    assert [row["sync/kept"] for row in metrics(out)] == pytest.approx([1, 1], abs=0.1)


def test_a_bf16_export_keeps_a_tiny_update_and_repeats(wide, tmp_path):
    out = run(wide, tmp_path, "--bf16 --max_steps 1 --actor_learning_rate 1e-6")
    assert json.loads((out / "options.json").read_text())["sync_method"] == "adapter"
    base, exports = plain_model(wide).state_dict(), []
    for dtype in ("fp32", "bf16", "bf16"):
        train_colocate.main(Options.parse(["--mode", "export", "--save_path", str(out), "--dtype", dtype]))
        merged = load_file(out / "merged/model.safetensors")
        exports.append(torch.cat([(merged[name] - base[name]).flatten() for name in merged if "_proj" in name]))
    exact, rounded, again = exports
    assert torch.equal(rounded, again) and merged["model.norm.weight"].dtype == torch.bfloat16
    assert (rounded @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.1)


@given(st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False))
def test_a_number_is_rounded_to_one_of_its_neighbours_and_is_right_on_average(number):
    exact = torch.full([4096], number)
    found = adapters.rounded(exact, "name").double()
    spacing = 2.0 ** (math.frexp(number)[1] - 8)
    assert (found - number).abs().max() < spacing and abs(found.mean() - number) < spacing / 20
    assert torch.equal(adapters.rounded(exact.bfloat16().float(), "name"), exact.bfloat16())


def test_dropout_with_the_engines_old_log_probs_is_no_false_alarm(llama, tmp_path):
    out = run(llama, tmp_path, "--old_from_engine --lora_dropout 0.1 --actor_learning_rate 1e-2")
    assert max(row["sync/logprob_gap"] for row in metrics(out)) < 1e-4


def test_an_error_under_another_adapter_leaves_the_policy_its_own(llama, tmp_path):
    with train_colocate.start(Options.parse(flags(llama, tmp_path, "--init_lora_weights false"))) as started:
        policy = started.trainer.policy
        own = policy.snapshot()
        with pytest.raises(ZeroDivisionError), policy.using(policy.switched_off()):
            raise ZeroDivisionError
        assert all(torch.equal(fsdp.whole(policy.adapter[name]), fsdp.whole(weight)) for name, weight in own.items())


def test_a_sync_that_changes_nothing_is_caught_before_the_first_step(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(sync.Sync, "_merged", lambda self, weight, adapter, layer: weight)
    with pytest.raises(RunError, match="the sync is broken"):
        run(llama, tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("more", ["", "--max_staleness 1"])
def test_an_engine_that_stops_following_is_warned_of_and_then_stops_the_run(llama, tmp_path, monkeypatch, capsys, more):
    load, calls = BuiltinEngine.load_adapter, []
    monkeypatch.setattr(
        BuiltinEngine, "load_adapter", lambda *a: (tmp_path / "options.json").exists() or calls.append(load(*a))
    )
    with pytest.raises(RunError, match="samples from the wrong weights"):
        run(llama, tmp_path, f"--sync_method adapter --max_steps 60 --actor_learning_rate 3e-4 {more}")
    assert capsys.readouterr().out.count("Warning: sync/logprob_gap has grown") == 1 and calls


def test_an_error_while_sampling_ahead_reaches_the_loop(llama, tmp_path, monkeypatch):
    decode = Decoding.run
    monkeypatch.setattr(Decoding, "run", lambda *a: 1 / 0 if (tmp_path / "global_step1_lora").exists() else decode(*a))
    with pytest.raises(ZeroDivisionError):
        run(llama, tmp_path, "--max_staleness 1 --max_steps 6")


@pytest.mark.parametrize("background", [False, True])
def test_an_adapter_that_fails_to_load_is_an_error_even_without_requests(llama, monkeypatch, background):
    base = describe(Options(pretrain=str(llama)))
    engine = BuiltinEngine(base, [], [], background, False, 2**20)
    monkeypatch.setattr(engine, "_serve", lambda adapter, scale: 1 / 0)
    engine.load_adapter({}, 1.0)
    with pytest.raises(ZeroDivisionError):
        for _ in range(2):  # one that samples ahead tells of it at the next call
            engine.submit([], Sampling(1, 1))
            engine.begin_update()


def test_a_sync_that_no_probe_can_prove_stops_the_run(llama, tmp_path):
    """With zeros for `down_proj`, nothing that `up_proj` does can show."""
    folder = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file({name: w * ("down_proj" not in name) for name, w in weights.items()}, folder / "model.safetensors")
    with pytest.raises(RunError, match="the sync of the adapter cannot be proved"):
        run(folder, tmp_path / "run", "--target_modules up_proj")
