"""The real SGLang server, colocated with two ranks. A server takes long to start, so jobs share it."""

import json
import os
import socket

import psutil
import pytest
import torch
from gpu_checks import oracle
from processes import alive, server_of, wait_for
from support import (
    ONE_GRADIENT,
    ROOT,
    SMALL,
    assert_sampled_by_checkpoints,
    flags,
    metrics,
    on_two_ranks,
    plain_logprobs,
    plain_model,
    replies,
    selected,
)
from test_vision import picture_task, processor_output
from worlds import AGENT, THREE_TURNS, assert_plain_agent, assert_plain_episodes

pytestmark = pytest.mark.slow
# In this order: the first starts the server with LoRA on, and a job that sleeps sends the whole base again.
JOBS = {
    "adapter": "--sync_method adapter --max_staleness 1 --max_steps 8",
    "q_and_v": "--sync_method adapter --target_modules q_proj v_proj layers.1.mlp.gate_proj",
    "episodes": f"{ONE_GRADIENT} {THREE_TURNS} --sync_method adapter",
    "agent": f"{ONE_GRADIENT} {AGENT}:with_openai --sync_method adapter",
    "merged": "--max_samples 3 --eval_steps 2 --max_eval_samples 3",  # the same prompts after every sync
    "resumed": "--max_steps 1",
    "resumed again": "--load_checkpoint",
    "merged_ahead": "--sync_method merged --max_staleness 1 --max_steps 4",
    "pissa_adapter": "--sync_method adapter --init_lora_weights pissa",
    "sleep_adapter": "--enable_engine_sleep --sync_method adapter",
    "sleep_checkpoint": "--enable_engine_sleep --sync_method checkpoint --sync_interval 2",
    "sleep_merged": "--enable_engine_sleep --target_modules q_proj",
    "restore": "--enable_engine_sleep --max_steps 1 --actor_learning_rate 0",
    "peft_names": "",
}


@pytest.fixture(scope="module")
def out(request, tmp_path_factory, llama):
    out, wanted = tmp_path_factory.mktemp("sglang"), set(selected(request, "name"))
    if "peft_names" in wanted:
        wanted.add("restore")
    jobs = {} if "adapter" in wanted else {"lora_on": "--sync_method adapter --max_staleness 1 --max_steps 1"}
    jobs |= {name: more for name, more in JOBS.items() if name.split()[0] in wanted}
    jobs = {name: flags(llama, out / name.split()[0], f"--engine_type sglang {more}") for name, more in jobs.items()}
    on_two_ranks(out, jobs, "sglang_runs.py")
    return out


def seen(folder):
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize(
    "name", [name for name in list(JOBS)[:-2] if name not in ("resumed again", "episodes", "agent")]
)
def test_the_engine_has_the_log_probs_of_the_saved_adapter(out, llama, name):
    assert not seen(out / name)["error"]
    assert_sampled_by_checkpoints(llama, out / name, 1e-3, [3, 8] if name == "adapter" else None)


@pytest.mark.parametrize("name", ["agent"])
def test_an_agents_branches_on_two_ranks_match_plain_peft(out, llama, name):
    assert not seen(out / name)["error"]
    assert {len(episode) for episode in assert_plain_agent(llama, out / name)} == {3}


@pytest.mark.parametrize("name", ["episodes"])
def test_episodes_on_two_ranks_match_plain_peft_and_go_on_from_the_cache(out, llama, name):
    assert not seen(out / name)["error"]
    assert_plain_episodes(llama, out / name)
    turns = seen(out / name)["later_turns"]
    assert len(turns) > 4
    for turn in turns:
        length = len(turn["ids"])
        episode = next(
            r for r in replies(out / name, 1) if (r["prompt_ids"] + r["response_ids"])[:length] == turn["ids"]
        )
        mask = episode["mask"][: length - len(episode["prompt_ids"])]
        answer_length = mask[::-1].index(1)
        assert turn["cached"] >= length - answer_length - 1  # the last sampled token had not been read yet


@pytest.mark.parametrize("name", ["adapter"])
def test_many_adapter_syncs_keep_few_adapters_loaded(out, name):
    loaded = seen(out / name)["loaded"]
    assert len(loaded) > 15 and max(loaded) <= 3
    assert {row["rollout/staleness"] for row in metrics(out / name)} == {0, 1}


@pytest.mark.parametrize("name", ["sleep_merged", "sleep_adapter", "sleep_checkpoint"])
def test_waking_goes_cache_then_weights_then_sync_then_kv(out, name):
    calls = seen(out / name)["calls"]
    last = calls[len(calls) - calls[::-1].index("/release_memory_occupation kv_cache weights") :]
    assert last[:2] == ["free and meet", "/resume_memory_occupation weights"]
    assert last[-2:] == ["free and meet", "/resume_memory_occupation kv_cache"]
    assert any(call.startswith("/update_weights") for call in last) and "/generate" not in last


@pytest.mark.parametrize("name", ["peft_names"])
def test_broken_names_stop_the_run_before_its_first_step(out, name):
    assert "the sync is broken for q_proj" in seen(out / name)["error"] and not (out / name / "metrics.jsonl").exists()


def assert_follows_with_images(model, out, pictures):
    policy, pixels = plain_model(model, out / "global_step2_lora"), processor_output(model, pictures)
    for reply in replies(out, 3):
        found = plain_logprobs(policy, reply, pixels=pixels(reply))
        torch.testing.assert_close(torch.tensor(reply["logprobs"]), found.detach(), rtol=0, atol=1e-3)
    assert all(row["sync/logprob_gap"] < 1e-3 < row["actor/grad_norm"] for row in metrics(out) if row["step"])


def test_a_vision_model_in_two_shards_wakes_with_its_tower(model, tmp_path):
    """The launcher below does the same with an adapter."""
    more = f"--engine_type sglang --engine_tp_size 2 --enable_engine_sleep --prompt_data {picture_task(tmp_path)}"
    environment = f"--environment {ROOT}/scripts/gpu_checks/task.py:ThreeTurns --generate_max_len 160"
    extra = {
        "checkpoint": "--sync_method checkpoint",
        "merged": "--offload_base",
        "episodes": f"{ONE_GRADIENT} {environment} --actor_learning_rate 0",
        "no_tower": "",
    }
    jobs = {name: flags(model("qwen2_5_vl"), tmp_path / name, f"{more} {extra[name]}") for name in extra}
    on_two_ranks(tmp_path, jobs, "sglang_runs.py")
    for name in ("checkpoint", "merged"):
        assert_follows_with_images(model("qwen2_5_vl"), tmp_path / name, tmp_path)
    assert oracle.episodes(oracle.Run(tmp_path / "episodes"))
    assert not (tmp_path / "no_tower/metrics.jsonl").exists()
    assert "lost part of it in a sync" in seen(tmp_path / "no_tower")["error"]


def test_the_7b_launcher_trains_evaluates_and_ends_every_rank_when_its_server_dies(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    data, out, log = picture_task(tmp_path), tmp_path / "run", tmp_path / "log"
    settings = {"MODEL": model("qwen2_5_vl"), "DATA": data, "GPUS_PER_NODE": 2, "MASTER_PORT": port}
    env = os.environ | {name: str(value) for name, value in settings.items()}
    env["PYTHONFAULTHANDLER"] = "1"  # a native crash then leaves each thread's stack in the log
    small = f"{SMALL} --engine_type sglang --train_batch_size 6 --save_path {out} --eval_data {data} --eval_steps 2"
    endless = "--max_steps 9999 --num_episodes 9999 --lr_warmup_ratio 0"
    command = [ROOT / "scripts/run_grpo_geo3k_lora_qwen2.5_vl_7b.sh", *small.split(), *endless.split()]
    with log.open("w") as file:
        launcher = psutil.Popen(command, env=env, stdout=file, stderr=file)
    try:
        wait_for(lambda: (out / "global_step3_lora").exists() or launcher.poll() is not None)
        assert launcher.poll() is None, log.read_text()[-5000:]
        family = launcher.children(recursive=True)
        server_of(launcher).kill()
        assert launcher.wait(120) != 0
        wait_for(lambda: not alive(family), 30)
    finally:
        if launcher.poll() is None:
            launcher.terminate()
    assert_follows_with_images(model("qwen2_5_vl"), out, tmp_path)
    assert [row["step"] for row in metrics(out) if any(tag.startswith("eval/") for tag in row)][:2] == [0, 2]
    assert json.loads((out / "options.json").read_text())["sync_method"] == "adapter"
    assert [file.name for file in out.glob("sglang*")] == ["sglang_rank0.log"]
    assert "sglang_rank0.log:\n" in log.read_text()
