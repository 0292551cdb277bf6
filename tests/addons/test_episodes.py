"""Whole runs of episodes, in the built-in engine. `test_turns.py` has the single episode, and SGLang has its own."""

import json
import re
import threading
from contextlib import ExitStack
from itertools import groupby
from statistics import fmean, stdev

import pytest
import torch
import transformers
from support import (
    ONE_GRADIENT,
    REWARD,
    adapter,
    assert_close,
    flags,
    lines,
    metrics,
    on_two_ranks,
    plain_model,
    replies,
    run,
    selected,
    write_lines,
)
from test_vision import picture_task, processor_output
from worlds import (
    AGENT,
    GAMES,
    PEEK,
    THREE_TURNS,
    assert_plain_agent,
    assert_plain_episodes,
    episode_gap,
    turns_of,
    watching,
)

from lora_grpo.errors import RunError

FAMILIES = ["llama", "qwen3_5"]  # `test_agent.py` takes the same loop through a window and the plain path
SYNCS = {
    "merged": "--sync_method merged --enable_engine_sleep",
    "ahead": "--max_staleness 1 --max_steps 4",
}
RESUMED = (
    f"{THREE_TURNS} --environment {GAMES}:OftenTied --rewards environment=2 --dynamic_sampling "
    "--eval_steps 1 --max_eval_samples 3"
)


def of_jobs(*names):
    return pytest.mark.parametrize("job", [pytest.param(name, marks=pytest.mark.slow) for name in names])


@pytest.fixture(scope="module")
def out(request, tmp_path_factory, model, llama):
    """Two real ranks. One torchrun trains every job that a selected test names."""
    out, jobs = tmp_path_factory.mktemp("episodes"), {}
    for job in selected(request, "job"):
        if job in FAMILIES:
            jobs[job] = flags(model(job), out / job, f"{ONE_GRADIENT} {THREE_TURNS}")
        elif job in SYNCS:
            jobs[job] = flags(llama, out / job, f"{THREE_TURNS} --max_steps 2 {SYNCS[job]}")
        elif job == "agent":
            jobs[job] = flags(llama, out / job, f"{ONE_GRADIENT} {AGENT}:with_openai")
        elif job == "vision":
            pictures = f"{ONE_GRADIENT} {THREE_TURNS} --prompt_data {picture_task(out)}"
            jobs[job] = flags(model("qwen3_vl"), out / job, pictures)
        else:
            jobs["whole"] = flags(llama, out / "whole", RESUMED)
            jobs["begun"] = flags(llama, out / job, f"{RESUMED} --max_steps 1")
            jobs[job] = flags(llama, out / job, f"{RESUMED} --load_checkpoint")
    on_two_ranks(out, jobs)
    return out


@of_jobs(*FAMILIES)
def test_three_turns_on_two_ranks_give_the_plain_gradient(out, model, job):
    assert_plain_episodes(model(job), out / job)


@of_jobs("agent")
def test_an_agents_branches_on_two_ranks_give_the_plain_gradient(out, llama, job):
    assert {len(episode) for episode in assert_plain_agent(llama, out / job)} == {3}
    (logged,) = metrics(out / job)
    assert (logged["rollout/branches"], logged["rollout/turns"]) == (3, 4)
    assert logged["rollout/response_len"] == pytest.approx(logged["rollout/reward_agent/tokens"])


@of_jobs("vision")
def test_turns_after_an_image_give_the_plain_gradient(out, model, job):
    assert_plain_episodes(model("qwen3_vl"), out / job, processor_output(model("qwen3_vl"), out))


@of_jobs("llama")
def test_the_mask_is_zero_at_just_what_the_environment_said(out, llama, job):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for reply in replies(out / job, 1):
        runs = groupby(zip(reply["mask"], reply["response_ids"], strict=True), lambda pair: pair[0])
        said = [tokenizer.decode([token for _, token in pairs]) for is_policys, pairs in runs if not is_policys]
        assert said == [f"user: {message['content']}<end>assistant: " for message in reply["messages"][1::2]]
        assert re.fullmatch(r"<bos>user: game \d+<end>assistant: ", reply["prompt"])
        assert reply["reward"] == pytest.approx(reply["rewards"]["environment"] + reply["rewards"]["score"])


@of_jobs(*SYNCS)
def test_one_version_samples_a_whole_episode(out, llama, job):
    found = replies(out / job, metrics(out / job)[-1]["step"])
    (version,) = {reply["weight_version"] for reply in found}
    sampler, base = plain_model(llama, out / job / f"global_step{version}_lora"), plain_model(llama)
    with torch.no_grad():
        assert max(episode_gap(sampler, reply)[1] for reply in found) < 1e-4
        assert max(episode_gap(base, reply)[1] for reply in found) > 0.01
    assert max(map(turns_of, found)) == 3


@of_jobs("resumed")
def test_a_resumed_run_is_exact_with_dynamic_sampling_and_evaluation(out, job):
    assert_close(adapter(out / job), adapter(out / "whole"), 0)
    assert replies(out / job, 3) == replies(out / "whole", 3)
    assert any(row.get("rollout/tied_groups") for row in metrics(out / "whole"))
    tag = "eval/OftenTied/environment/mean@1"
    assert [row[tag] for row in metrics(out / job)] == [row[tag] for row in metrics(out / "whole")]
    trained = {reply["prompt"] for step in (1, 2, 3) for reply in replies(out / "whole", step)}
    held_out = {reply["prompt"] for reply in lines(out / "whole" / "evaluations" / "step3.jsonl")}
    assert len(held_out) == 3 and len(trained) > 3 and not trained & held_out


@pytest.mark.slow
def test_a_base_model_plays_without_a_chat_template(llama, tmp_path):
    assert_plain_episodes(llama, run(llama, tmp_path, f"{ONE_GRADIENT} {THREE_TURNS} --chat_template none"))


def test_only_the_policys_tokens_count(llama, tmp_path):
    more = "--use_gspo --overlong_buffer --overlong_buffer_len 140"
    out = run(llama, tmp_path / "gspo", f"{ONE_GRADIENT} {THREE_TURNS} {more}")
    assert_plain_episodes(llama, out, per_reply=True)
    found, logged = replies(out, 1), metrics(out)[0]
    lengths = [sum(reply["mask"]) for reply in found]
    assert [reply["rewards"]["overlong"] for reply in found] == pytest.approx([min(0, (10 - n) / 140) for n in lengths])
    assert logged["rollout/response_len"] == pytest.approx(fmean(lengths))
    assert logged["rollout/turns"] == pytest.approx(fmean(map(turns_of, found)))
    assert logged["rollout/reward_std"] == pytest.approx(stdev(reply["reward"] for reply in found))
    assert logged["sync/logprob_gap"] < 1e-4


@pytest.mark.slow
@torch.no_grad()
def test_kl_and_entropy_are_means_over_the_policys_tokens(llama, tmp_path):
    with torch.enable_grad():
        out = run(llama, tmp_path, f"{THREE_TURNS} --max_steps 2 --use_kl_loss --kl_estimator k2 --entropy_coef 0.01")
    policy, reference = plain_model(llama, out / "global_step1_lora"), plain_model(llama)
    kl, entropy = [], []
    for reply in replies(out, 2):
        kl.append((episode_gap(policy, reply)[0] - episode_gap(reference, reply)[0]).square() / 2)
        logits = policy(torch.tensor([reply["prompt_ids"] + reply["response_ids"]])).logits[0]
        predicting = logits[len(reply["prompt_ids"]) - 1 : -1][torch.tensor(reply["mask"]).bool()]
        entropy.append(torch.distributions.Categorical(logits=predicting).entropy())
    assert metrics(out)[1]["actor/kl"] == pytest.approx(torch.cat(kl).mean().item(), rel=1e-3)
    assert metrics(out)[1]["actor/entropy"] == pytest.approx(torch.cat(entropy).mean().item(), rel=1e-4)


@pytest.fixture
def user_code(tmp_path):
    """Write the user's file. Gives its path, and a function that evaluates an expression in it."""
    with ExitStack() as stack:

        def write(text):
            file = tmp_path / "mine.py"
            file.write_text(f"import random, re, threading\nseen = []\n\n{text}{PEEK}")
            return file, stack.enter_context(watching(file))

        yield write


def calling(folder, name, **arguments):
    """Flags under which every turn of a random model holds this call."""
    (folder / "tools.jinja").write_text(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
    )
    call = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return f"--chat_template {folder}/tools.jinja --reply_prefix <tool_call>{call}</tool_call> --generate_max_len 400"


@pytest.mark.slow
def test_tools_and_rewards_from_modules_are_called_and_counted(llama, tmp_path):
    more = f"--tools games:add --max_turns 3 {calling(tmp_path, 'add', a=1, b=2)} --generate_max_len 330"
    more += " --rewards noisy_reward:score=2"
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": f"q{i}"} for i in range(3)])
    out = run(llama, tmp_path, f"{ONE_GRADIENT} --prompt_data {data} {more}")
    assert_plain_episodes(llama, out)
    assert {m["content"] for reply in replies(out, 1) for m in reply["messages"] if m["role"] == "tool"} == {"3"}
    (logged,) = metrics(out)
    assert logged["rollout/tool_errors"] == 0
    assert logged["rollout/reward"] == pytest.approx(2 * logged["rollout/reward_score"])
    with pytest.raises(RunError, match="--environment: absent.games raised ModuleNotFoundError"):
        run(llama, tmp_path / "absent", "--environment absent.games:Game")


COUNTER = '''
class Counter:
    def reset(self, **row):
        seen.append(self)
        self.target, self.count, self.closed = random.randint(1, 10**6), row["start"], 0
        row["notes"].append("mine")
        assert row["notes"] == ["mine"]
        return f" Count to {self.target}."

    async def increment(self, step: int) -> int:
        """Count on.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return self.count

    def close(self):
        self.closed += 1

def still_open(environments, **kwargs):
    return [float(not environment.closed) for environment in environments]
'''


@pytest.mark.slow
def test_an_environment_written_for_trl_runs_unchanged(llama, tmp_path, user_code):
    file, peek = user_code(COUNTER)
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "Go.", "start": 100 * i, "notes": []} for i in range(2)])
    more = (
        f"--environment {file}:Counter --prompt_data {data} --eval_data {data} --eval_steps 1 --max_steps 1 "
        f"--rewards {file}:still_open --max_turns 3 {calling(tmp_path, 'increment', step=2)}"
    )
    found = replies(run(llama, tmp_path, more), 1)
    for reply in found:
        counts = [int(message["content"]) for message in reply["messages"] if message["role"] == "tool"]
        assert counts == [100 * reply["prompt_index"] + 2, 100 * reply["prompt_index"] + 4]
        assert reply["rewards"] == {"still_open": 1, "environment": counts[-1]}
        assert re.search(r"Go\. Count to \d+\.", reply["prompt"]) and "close" not in reply["prompt"]
    assert len({reply["prompt"] for reply in found}) == 2
    assert peek("[one.closed for one in seen]") == [1] * (8 + 2 * 2)  # and two evaluations


GAME = """
class Game:
    def reset(self, seed, row):
        seen.append(self)
        self.seed, self.turns, self.closed = seed, 0, 0
        {reset}
        return "Begin.", {{}}

    def step(self, text):
        self.turns += 1
        {step}
        return "On.", len(text), self.turns == 3, False, {{}}

    def close(self):
        self.closed += 1
"""


@pytest.fixture
def game(user_code):
    def write(reset="pass", step="pass", head=""):
        file, peek = user_code(GAME.format(reset=reset, step=step) + head)
        return f"--environment {file}:Game --generate_max_len 300", peek

    return write


@pytest.mark.slow
def test_resets_run_side_by_side_and_a_slow_step_holds_up_only_its_own_episode(llama, tmp_path, game):
    """The first episode's first step returns only once the eleven others have played to the end."""
    head = """
together, ended = threading.Barrier(11), threading.Semaphore(0)
def slow(game):
    if game is seen[0] and game.turns == 1:
        assert all(ended.acquire(timeout=100) for _ in range(11))
    elif game.turns == 3:
        ended.release()
"""
    more, peek = game("self is seen[0] or together.wait(100)", "slow(self)", head)
    run(llama, tmp_path, f"{more} --max_steps 1")
    assert peek("[one.turns for one in seen]") == [3] * 12
    assert sorted(len(list(same)) for _, same in groupby(peek("sorted(one.seed for one in seen)"))) == [4, 4, 4]


@pytest.mark.slow
def test_an_environment_that_often_raises_stops_the_run_after_a_checkpoint(llama, tmp_path, game):
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "q", "bad": row == 7} for row in range(9)])
    step = "assert not (self.bad and self.turns == 2 and is_broken)"
    more, peek = game("self.bad = row['bad']", step, "is_broken = [True]")
    more += f" --prompt_data {data} --no_shuffle --save_steps 0"
    with pytest.raises(RunError, match=r"Game\.step raised AssertionError.*d\.jsonl, line 8.*mine\.py, line 14"):
        run(llama, tmp_path / "run", more)
    assert peek("[one.closed for one in seen]") == [1] * 36
    peek("is_broken.clear()")
    resumed = run(llama, tmp_path / "run", f"{more} --load_checkpoint")
    assert peek("len(seen)") == 48  # only the third step was played again
    assert_close(adapter(resumed), adapter(run(llama, tmp_path / "whole", more)), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reset", "step", "message"),
    [
        ("1 / 0", "pass", r"Game\.reset raised ZeroDivisionError.*mine\.py, line 9"),
        ("return str(id(self)), {}", "pass", "different observations"),
        ("pass", "raise SystemExit", r"^environment Game\.step raised SystemExit"),
        ("pass", "while True: pass", r"Game\.step.*--reward_timeout.*line 14"),
    ],
)
def test_a_faulty_environment_is_named_and_closed(llama, tmp_path, game, reset, step, message):
    more, peek = game(reset, step)
    with pytest.raises(RunError, match=message):
        run(llama, tmp_path, f"{more} --reward_timeout {0.5 if 'while' in step else 100}")
    assert peek("{one.closed for one in seen}") == {1}


@pytest.mark.slow
def test_threads_stay_bounded_with_512_episodes(llama, tmp_path, game):
    more, peek = game("self.threads = threading.active_count()", "return '', 0, True, False, {}")
    before = threading.active_count()
    sizes = "--rollout_batch_size 4 --n_samples_per_prompt 128 --generate_max_len 1 --reward_workers 4"
    run(llama, tmp_path, f"{more} {sizes} --rewards environment --max_steps 1")
    assert peek("len(seen)") == 512 and peek("max(one.threads for one in seen)") < 10
    assert threading.active_count() < before + 40


@pytest.mark.slow
@pytest.mark.parametrize("method", ["reset", "step", "close"])
def test_an_environment_that_fails_once_costs_one_episode(llama, tmp_path, game, method, capsys):
    head = f"""
plain, calls = Game.{method}, iter(range(1000))
def flaky(self, *args, **kwargs):
    result = plain(self, *args, **kwargs, **({{"row": {{}}}} if "seed" in kwargs else {{}}))
    return result if next(calls) != 5 else 1 / 0
Game.{method} = flaky
"""
    out = run(llama, tmp_path, f"{game(head=head)[0]} --max_steps 2")
    (failed,) = [reply for reply in replies(out, 1) if reply["reward"] is None]
    assert failed["advantage"] == 0 and [row["rollout/reward_failures"] for row in metrics(out)] == [1 / 12, 0]
    printed = capsys.readouterr().out
    assert printed.count("Traceback") == 1 and f"Game.{method} raised ZeroDivisionError" in printed
    assert printed.count("  | <bos>user: Begin.<end>assistant:") == 1


@pytest.mark.slow
def test_a_step_that_is_stuck_in_c_costs_no_other_episode(llama, tmp_path, game):
    """The others' instances die with its process, and are played again up to where they were."""
    once = tmp_path / "once"
    head = f"""
import os
def stick(game):
    if game.turns == 2 and not os.path.exists("{once}"):
        with suppress(FileExistsError):
            os.mkdir("{once}")
            re.match(r"(\\w+\\s?)+$", "a" * 60 + "!")
from contextlib import suppress
"""
    more = f"{game(step='stick(self)', head=head)[0]} --max_steps 1 --reward_timeout 1"
    stuck, whole = (replies(run(llama, tmp_path / name, more), 1) for name in ("stuck", "whole"))
    pairs = [(one, other) for one, other in zip(stuck, whole, strict=True) if one["reward"] is not None]
    assert len(pairs) == 11 and all(one["rewards"] == other["rewards"] for one, other in pairs)


def test_each_source_has_its_reward_and_a_stop_string_stays_in_the_text(llama, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "q", "data_source": name} for name in "aab"])
    out = run(llama, tmp_path, f"--prompt_data {data} --rewards {REWARD} --max_steps 1 --stop A B C D X Y Z")
    found = replies(out, 1)
    for name, rows in {"a": (0, 1), "b": (2,)}.items():
        own = [reply["reward"] for reply in found if reply["prompt_index"] in rows]
        assert metrics(out)[0][f"rollout/reward/{name}"] == pytest.approx(fmean(own))
    stopped = [reply["response"] for reply in found if re.search("[A-DX-Z]", reply["response"])]
    assert stopped and all(re.search("[A-DX-Z]", text).end() == len(text) for text in stopped)


@pytest.mark.slow
def test_tied_groups_are_no_cause_for_a_warning_beside_an_entropy_bonus(llama, tmp_path, capsys):
    out = run(llama, tmp_path, "--rewards format --generate_max_len 2 --entropy_coef 0.1")
    assert all(row["rollout/tied_groups"] == 1 and row["actor/grad_norm"] > 0 for row in metrics(out))
    assert "tied for" not in capsys.readouterr().out
