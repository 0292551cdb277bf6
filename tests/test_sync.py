"""Sync and its proof, with the built-in engine. test_sglang.py does the same with the real server."""

import pytest
import torch
from support import assert_sampled_by_checkpoints, flags, metrics, run

import cli
import fsdp
import startup
import sync
from _lora_grpo.builtin.decoding import Decoding
from errors import RunError
from sampler import BuiltinEngine


@pytest.mark.parametrize("method", ["merged", "adapter", "checkpoint"])
@pytest.mark.parametrize("more", ["--enable_engine_sleep --sync_interval 2", "--max_staleness 1 --sync_interval 2"])
def test_the_engine_samples_from_the_version_that_it_names(model, tmp_path, method, more):
    out = run(model("qwen2"), tmp_path, f"--sync_method {method} --max_steps 6 {more}")
    assert_sampled_by_checkpoints(model("qwen2"), out)
    assert max(row["rollout/staleness"] for row in metrics(out)) == (2 if "staleness" in more else 1)
    assert max(row["sync/logprob_gap"] for row in metrics(out)) < 1e-4


def test_only_the_adapted_layers_are_sent(llama, tmp_path):
    for method, numbers in [("merged", 2 * 64 * 64), ("adapter", 2 * 4 * 128)]:
        out = run(llama, tmp_path / method, f"--sync_method {method} --target_modules q_proj --max_steps 1")
        assert metrics(out)[0]["sync/bytes"] == 4 * numbers


def test_a_hundred_merges_in_small_buckets_leave_a_bf16_base_untouched(llama, tmp_path, monkeypatch):
    with startup.start(cli.parse(flags(llama, tmp_path, "--bf16 --init_lora_weights false"))) as started:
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


def test_kept_shows_that_bf16_rounds_a_small_update_away(llama, tmp_path, capsys):
    more = "--bf16 --max_steps 1 --actor_learning_rate"
    small, large = (metrics(run(llama, tmp_path / rate, f"{more} {rate}"))[0]["sync/kept"] for rate in ("1e-6", "1e-2"))
    assert small < 0.1 and large == pytest.approx(1, abs=0.05)
    run(llama, tmp_path / "longer", f"{more} 1e-6 --max_steps 3")
    assert capsys.readouterr().out.count("Use --sync_method adapter") == 2  # once in each run that loses much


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
