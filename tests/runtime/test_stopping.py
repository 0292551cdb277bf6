"""A run that is stopped, or fails, on real ranks: it saves its last step, says why, and resumes as if unbroken."""

import json
import re
import signal
import subprocess
import sys

import pytest
from jobs import needed, reads
from support import ROOT, adapter, assert_close, assert_sampled_by_checkpoints, flags, metrics, replies, stored
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.slow

SUBMIT = "lora_grpo.engines.builtin.engine.BuiltinEngine.submit"
PAIR = (
    "--max_steps 10 --save_steps 0 --train_batch_size 6 --use_kl_loss --lora_dropout 0.1 --sync_interval 2 "
    "--eval_steps 2 --max_eval_samples 4 --load_checkpoint"
)
# One run on two ranks meets these in turn: the rank, the last finished step, the function, its call, the action.
STOPS = {
    "in sampling": (0, 1, SUBMIT, 1, "SIGTERM"),
    "in evaluation": (1, 2, "rollout.Rollout.finish", 1, "SIGINT"),
    "between updates": (0, 3, "trainer.Trainer.apply", 2, "SIGINT"),
    "with the reference swapped in": (0, 5, "lora_grpo.model.sharded.Policy.load", 2, "SIGHUP"),
    "a killed rank": (1, 6, "trainer.Trainer.backward", 1, "SIGKILL"),
    "out of memory": (1, 7, "trainer.Trainer.apply", 2, "allocate"),
    "a frozen rank": (1, 8, "trainer.Trainer.apply", 1, "SIGSTOP"),
}
ALONE = (
    "--max_samples 7 --max_steps 8 --use_kl_loss --lora_dropout 0.1 --lr_warmup_ratio 0.5 --lr_scheduler cosine "
    "--max_ckpt_num 1 --sync_interval 2 --load_checkpoint"
)
KILLS = {
    "killed while saving": (0, 2, "ckpt.save_file", 2, "SIGKILL"),
    "killed in an update": (0, 3, "trainer.Trainer.backward", 1, "SIGKILL"),  # a pass over the data has just ended
    "killed before rotating": (0, 4, "ckpt._rotate", 1, "SIGKILL"),
}
AHEAD = "--max_samples 17 --num_episodes 1 --max_steps 99 --max_staleness 2 --load_checkpoint"
FAILING_REWARD = """
import itertools
calls = itertools.count()
def score(response, answer, row):
    return len(response) if next(calls) < 8 else 1 / 0
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("stopping")


@pytest.fixture(scope="module")
def ended(request, out, llama):
    """For each job: the ranks' `statuses`, their `output`, and the steps that were `saved` when it had ended."""

    def job(ranks, folder, more, fault=()):
        fault = dict(zip(("rank", "after", "function", "call", "action"), fault, strict=False))
        return {"ranks": ranks, "flags": flags(llama, out / folder, more), "fault": fault}

    (out / "failing.py").write_text(FAILING_REWARD)
    jobs = {name: job(2, "pair", PAIR, fault) for name, fault in STOPS.items()}
    jobs |= {"pair": job(2, "pair", PAIR), "unbroken pair": job(2, "unbroken_pair", PAIR)}
    jobs["a failing reward"] = job(2, "reward", f"--save_steps 0 --rewards {out}/failing.py:score")
    jobs |= {name: job(1, "alone", ALONE, fault) for name, fault in KILLS.items()}
    jobs["alone"] = job(1, "alone", ALONE)
    jobs["interrupted twice"] = job(1, "twice", "--save_steps 0", (0, 1, "trainer.Trainer.apply", 1, "interrupt_twice"))
    jobs["unbroken alone"] = job(1, "unbroken_alone", ALONE)
    jobs["killed ahead"] = job(1, "ahead", AHEAD, (0, 2, "trainer.Trainer.apply", 1, "SIGKILL"))
    jobs["ahead"] = job(1, "ahead", AHEAD)
    (out / "jobs.json").write_text(json.dumps(needed(request, jobs)))
    with subprocess.Popen([sys.executable, ROOT / "tests/killed_run.py", out / "jobs.json"]) as driver:
        try:
            assert driver.wait(1200) == 0
        finally:
            driver.terminate()
    return json.loads((out / "results.json").read_text())


def prompts_of(run):
    return [[reply["prompt_index"] for reply in replies(run, row["step"])] for row in metrics(run)]


def without_costs(run):
    return [{tag: row[tag] for tag in row if not tag.startswith(("time/", "perf/"))} for row in metrics(run)]


@pytest.mark.parametrize("name", STOPS)
@reads("{name}")
def test_the_last_finished_step_is_saved(ended, name):
    job = ended[name]
    assert job["saved"][-1] == STOPS[name][1] and all(job["statuses"]), job["output"]
    assert "--load_checkpoint continues" in job["output"] and "Traceback" not in job["output"], job["output"]


@reads(*STOPS, "pair", "unbroken pair")
def test_resuming_after_every_stop_gives_the_unbroken_run(ended, out):
    assert ended["pair"]["statuses"] == [0, 0], ended["pair"]["output"]
    run, unbroken = out / "pair", out / "unbroken_pair"
    assert_close(adapter(run), adapter(unbroken), 0)
    assert_close(stored(run, "exp_avg_sq"), stored(unbroken, "exp_avg_sq"), 0)
    assert without_costs(run) == without_costs(unbroken)  # the evaluation that was cut short is among them
    assert not list(run.glob("set_aside/*/metrics.jsonl"))  # only the replies of the steps that were stopped are there


@reads("a failing reward")
def test_a_failing_reward_costs_only_its_own_step(ended):
    job = ended["a failing reward"]
    assert job["saved"] == [1] and all(job["statuses"])
    assert job["output"].count("error: ") == 1 and "ZeroDivisionError" in job["output"], job["output"]


@reads("out of memory")
def test_running_out_of_memory_names_the_flags(ended):
    assert re.search(r"error: out of memory: .*allocate.*\n.*--micro_train_tokens", ended["out of memory"]["output"])


@reads("a frozen rank")
def test_a_rank_that_does_not_answer_is_named(ended):
    frozen = ended["a frozen rank"]["output"]
    assert re.search(r"Warning: no answer for \d+ s from rank 1 ", frozen)
    assert re.search(r"error: no answer for \d+ s from rank 1 .* Rank 0 waits in the training of step 9", frozen)


@reads("interrupted twice")
def test_a_second_ctrl_c_ends_a_save_that_hangs(ended):
    assert ended["interrupted twice"]["statuses"] == [130] and ended["interrupted twice"]["saved"] == []


@reads(*KILLS, "alone", "unbroken alone")
def test_a_run_killed_at_several_moments_ends_bit_for_bit_the_same(ended, out):
    for name in KILLS:
        assert ended[name]["statuses"] == [-signal.SIGKILL], ended[name]["output"]
    assert ended["killed while saving"]["saved"] == [1] and ended["killed while saving"]["hidden"]
    run, unbroken = out / "alone", out / "unbroken_alone"
    assert_close(adapter(run), adapter(unbroken), 0)
    assert_close(stored(run, "exp_avg"), stored(unbroken, "exp_avg"), 0)
    assert prompts_of(run) == prompts_of(unbroken) and without_costs(run) == without_costs(unbroken)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("actor/loss")] == list(range(1, 9))


@reads("killed ahead", "ahead")
def test_sampling_ahead_skips_and_repeats_no_prompt_across_a_kill(ended, out, llama):
    assert ended["killed ahead"]["saved"] == [1, 2]
    assert sorted(sum(prompts_of(out / "ahead"), [])) == sorted(list(range(17)) * 4)
    assert [row["rollout/staleness"] for row in metrics(out / "ahead")] == [0, 1, 0, 1, 2, 2]
    assert_sampled_by_checkpoints(llama, out / "ahead")


def test_a_short_soak(tmp_path):
    """Under the real torchrun. This seed's first hit is SIGKILL to the launcher, whose ranks must end too."""
    command = [sys.executable, ROOT / "scripts/soak.py", "--hits", "2", "--seed", "57", "--folder", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "SIGKILL to launcher" in result.stdout and "bit for bit" in result.stdout
