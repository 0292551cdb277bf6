"""Whole runs of --agent and of other people's tasks. `test_endpoint.py` has the single episode."""

import gc
import io
import json
import re
import sys
from statistics import fmean

import pytest
import torch
from support import ONE_GRADIENT, ROOT, adapter, assert_close, lines, metrics, plain_model, replies, run, write_lines
from test_vision import picture_task, processor_output
from worlds import AGENT, CALLING, assert_plain_agent, episode_gap, episodes_of

import train_colocate
from lora_grpo.addons.agents.episode import Episode
from lora_grpo.addons.agents.user_agent import AgentEpisodes
from lora_grpo.errors import RunError
from options import Options

pytestmark = pytest.mark.slow

HEAD = """
import itertools, json, os, threading, time, urllib.request, zlib
numbers = itertools.count()

def ask(base_url, api_key, messages):
    body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {api_key}"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as answer:
        answer = json.load(answer)
    return answer["choices"][0]["message"], answer["usage"]["completion_tokens"]

def agent(messages, base_url, api_key, row, seed):
    number = next(numbers)
    {before}
    said, tokens = ask(base_url, api_key, messages)
    {after}
    return {"score": zlib.crc32(said["content"].encode()) % 100 / 100, "tokens": tokens}
"""
# One to three turns, each with an aside that makes the next a fork. Then twice a history that it has rewritten.
WANDERS = """
def wanders(messages, base_url, api_key):
    said, tokens, on = [], [], {"role": "user", "content": "On."}
    def call(*chat):
        message, count = ask(base_url, api_key, chat)
        said.append(message["content"]), tokens.append(count)
        return [*chat, message]
    chat = call(*messages)
    for _ in range(tokens[0] % 3):
        call(*chat, {"role": "user", "content": "Why?"})
        chat = call(*chat, on)
    for times in (1, 2):
        call(*messages, *[{"role": "assistant", "content": "Mine."}, on] * times)
    return {"score": zlib.crc32(str(said).encode()) % SCORES - 5, "tokens": sum(tokens)}
"""


def own(folder, before="pass", after="pass", more=""):
    """The flags for an agent with these lines around its one call."""
    (folder / "mine.py").write_text(HEAD.replace("{before}", before).replace("{after}", after) + more)
    return f"--agent {folder}/mine.py:agent --rewards agent"


def wandering(folder, scores=100):
    return own(folder, more=f"{WANDERS}SCORES = {scores}").replace(":agent", ":wanders") + " --generate_max_len 200"


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5", "lfm2"])
def test_forks_and_rewritten_histories_have_the_plain_gradient(model, tmp_path, family):
    """With a window, with recurrent layers, and on the plain path."""
    more = f"{ONE_GRADIENT} {wandering(tmp_path)} --rollout_batch_size 2 --n_samples_per_prompt 3"
    episodes = assert_plain_agent(model(family), run(model(family), tmp_path, more))
    assert len({len(episode) for episode in episodes}) > 1


def test_a_run_with_every_option_of_the_objective_resumes_bit_for_bit(llama, tmp_path):
    more = f"{wandering(tmp_path, 2)} --n_samples_per_prompt 2 --train_batch_size 3 --max_steps 2 --dynamic_sampling"
    more += " --use_gspo --use_kl_loss --advantage_estimator rloo --overlong_buffer --overlong_buffer_len 170"
    whole = run(llama, tmp_path / "whole", more)
    run(llama, tmp_path / "resumed", f"{more} --max_steps 1")
    assert_close(adapter(run(llama, tmp_path / "resumed", f"{more} --load_checkpoint")), adapter(whole), 0)
    episodes = episodes_of(replies(whole, 2))
    for one, other in zip(episodes[::2], episodes[1::2], strict=True):
        assert all(row["advantage"] == pytest.approx(one[0]["reward"] - other[0]["reward"]) for row in one)
        longest = max(sum(row["mask"]) for row in one)
        assert one[0]["rewards"]["overlong"] == min(0, (30 - longest) / 170)


def test_a_step_whose_episodes_all_fail_trains_nothing(llama, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "q", "bad": row == 4} for row in range(5)])
    more = f"--prompt_data {data} --no_shuffle --rollout_batch_size 4 --advantage_estimator reinforce_baseline"
    flags = own(tmp_path, "assert not row['bad']")
    out = run(llama, tmp_path, f"{flags} {more} --max_steps 2")
    assert [(row["rollout/reward_failures"], row["actor/grad_norm"] > 0) for row in metrics(out)] == [(0, 1), (1, 0)]


def test_an_agent_that_gives_up_at_a_limit_is_never_ahead(llama, tmp_path):
    after = "number % 2 or ask(base_url, api_key, messages); return -number"
    more = f"{own(tmp_path, after=after)} --max_turns 1 --rollout_batch_size 1 --max_steps 1"
    rows = replies(run(llama, tmp_path, more), 1)
    assert sorted(row["reward"] for row in rows) == [-3, -3, -3, -1]


def by_kind(rows):
    """The rewards of a step's one group, by the kind of result that the length of each first turn chose."""
    found = {}
    for row in rows:
        found.setdefault(len(row["messages"][0]["content"]) % 3, set()).add(row["reward"])
    return [found[kind].pop() for kind in range(3) if len(found[kind]) == 1]


@pytest.mark.parametrize(
    ("results", "answer", "wanted"),
    [
        ("'7', '8', -1.0", 7, [1, 0, -1]),
        ("-1.0, -3.0, ''", None, [-1, -3, -3]),  # text has no reward to go to
        ("2.0, 1.0, raises", 7, [2, 1, 0]),
    ],
)
def test_each_episode_is_scored_by_what_it_returned(llama, tmp_path, capsys, results, answer, wanted):
    after = f"result = [{results}][len(said['content']) % 3]\n    return result() if result is raises else result"
    own(tmp_path, after=after, more="def raises(): return json.loads('{')")
    data = write_lines(tmp_path / "d.jsonl", [{"question": "3 + 4?"} | ({"answer": answer} if answer else {})])
    given = dict(prompt_data=data, n_samples_per_prompt=24, generate_max_len=12, eval_steps=0, save_trajectories=True)
    train_colocate.train(Options.given(pretrain=llama, save_path=tmp_path, agent=f"{tmp_path}/mine.py:agent", **given))
    rows = replies(tmp_path, 1)
    assert by_kind(rows) == wanted and all(row["advantage"] for row in rows)
    raised = [row for row in rows if row["error"]]
    assert bool(raised) == ("raises" in results) and all("JSONDecodeError" in row["error"] for row in raised)
    assert capsys.readouterr().out.count("Traceback") == bool(raised)


def test_a_step_in_which_every_episode_raises_stops_the_run(llama, tmp_path):
    with pytest.raises(RunError, match="no reply of this step got as far as a score.*ZeroDivisionError"):
        run(llama, tmp_path, own(tmp_path, after="1 / 0"))
    assert len(replies(tmp_path, 1)) == 12


@pytest.mark.parametrize("error", ["ValueError", "TimeoutError"])
def test_held_out_problems_on_which_the_agent_fails_count_against_it(llama, tmp_path, error):
    own(tmp_path, after=f"if row['hard']: raise {error}\n    return row['answer']")
    rows = [{"question": f"q{number}", "answer": "7", "hard": number == 0} for number in range(10)]
    given = dict(prompt_data=write_lines(tmp_path / "a.jsonl", rows[6:]), generate_max_len=4, n_samples_per_prompt=2)
    given |= dict(eval_data=write_lines(tmp_path / "b.jsonl", rows[:6]), agent=f"{tmp_path}/mine.py:agent")
    train_colocate.train(Options.given(pretrain=llama, save_path=tmp_path, save_best=True, **given))
    assert "| b/accuracy/mean@1 | 0.833 | 0.833 |" in (tmp_path / "final_ckpt/README.md").read_text()
    assert json.loads((tmp_path / "best_ckpt/resume.json").read_text())["score"]["value"] == pytest.approx(5 / 6)


SHARED_KEYS = """
import asyncio, subprocess, sys, openai
together = threading.Barrier(4)
def in_a_global(messages, base_url, api_key):
    global key
    key = api_key
    together.wait(60)
    ask(base_url, key, messages)
async def in_a_global_client(messages, base_url, api_key):
    global client
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    await asyncio.to_thread(together.wait, 60)
    await client.chat.completions.create(model="policy", messages=messages)
def for_a_program(messages, base_url, api_key):
    os.environ["OPENAI_API_KEY"] = api_key
    subprocess.run([sys.executable, "-c", "pass"])
"""


@pytest.mark.parametrize("name", ["in_a_global", "in_a_global_client", "for_a_program"])
def test_an_agent_whose_episodes_share_a_key_stops_the_run_before_any_training(llama, tmp_path, name):
    flags = own(tmp_path, more=SHARED_KEYS).replace(":agent", f":{name}")
    with pytest.raises(RunError, match="api_key.*Make the client inside the function"):
        run(llama, tmp_path, f"{flags} --rollout_batch_size 1")
    assert not metrics(tmp_path)


def test_a_warm_up_only_evaluates_with_the_agent_and_a_chat_does_without(llama, tmp_path, monkeypatch, capsys):
    worked = write_lines(tmp_path / "d.jsonl", [{"prompt": f"q{row}", "completion": "Yes."} for row in range(5)])
    more = f"{own(tmp_path)} --mode sft --prompt_data {worked} --eval_holdout 2 --eval_steps 1 --max_steps 1"
    out = run(llama, tmp_path / "run", more)
    rewards = [row["reward"] for row in lines(out / "evaluations/step1.jsonl")]
    assert metrics(out)[-1]["eval/d/agent/mean@1"] == pytest.approx(fmean(rewards)) and metrics(out)[-1]["actor/nll"]
    (tmp_path / "mine.py").unlink()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello.\n")))
    train_colocate.main(Options.parse(["--mode", "chat", "--save_path", str(out)]))
    assert "model> " in capsys.readouterr().out


def test_the_best_of_a_warm_up_goes_by_its_loss_if_the_agent_gives_no_reward(llama, tmp_path):
    said = "That is a question to which I would rather give a long answer, in words of my own, than a short one."
    worked = write_lines(tmp_path / "d.jsonl", [{"prompt": f"q{row}", "completion": said} for row in range(5)])
    own(tmp_path, after="return 'text'")
    more = f"--mode sft --agent {tmp_path}/mine.py:agent --prompt_data {worked} --eval_holdout 2 --eval_steps 2"
    out = run(llama, tmp_path / "run", f"{more} --rewards agent --max_steps 2 --save_best")
    assert json.loads((out / "best_ckpt/resume.json").read_text())["step"] == 2
    with pytest.raises(RunError, match="the mode is bench"):
        train_colocate.train(Options.given(mode="bench", save_path=str(out)))


def test_the_agents_sdk_extends_one_path_in_each_of_its_modes(llama, tmp_path, capsys):
    modes = ["responses", "responses, streamed", "chat", "chat, streamed"]
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": mode} for mode in modes])
    sizes = f"--prompt_data {data} --rollout_batch_size 4 --n_samples_per_prompt 2"
    out = run(llama, tmp_path, f"{ONE_GRADIENT} {AGENT}:with_agents_sdk {sizes}")
    for (row,) in assert_plain_agent(llama, out):
        assert [message["content"] for message in row["messages"] if message["role"] == "tool"] == ["2", "2"]
    assert "The agent calls the model 3.0 times an episode, in 1 branch" in capsys.readouterr().out


def test_smolagents_starts_a_branch_with_each_call_and_is_told_so(llama, tmp_path, capsys):
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "Go."}])
    out = run(llama, tmp_path, f"{ONE_GRADIENT} {AGENT}:with_smolagents --prompt_data {data}")
    for first, second, last in assert_plain_agent(llama, out):
        assert first["mask"][0] == second["mask"][0] == 0 and all(last["mask"])  # a call was required, then none
    printed = capsys.readouterr().out
    assert "calls the model 3.0 times an episode, in 3.0 branches" in printed
    assert re.search(r"d\.jsonl, line 1, call 2 does not go on from call 1: message 3 was \[assistant\]", printed)


BROKEN_IMAGE = """
def is_refused(base_url, api_key):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    try:
        ask(base_url, api_key, [{"role": "user", "content": [image]}])
    except urllib.error.HTTPError as error:
        assert b"cannot read an image" in error.read()
    else:
        raise AssertionError
"""


def test_a_rows_images_go_to_the_agent_and_come_back_and_a_broken_one_is_refused(model, tmp_path):
    after = "tokens += ask(base_url, api_key, [*messages, said, {'role': 'user', 'content': 'On.'}])[1]"
    agent = own(tmp_path, "is_refused(base_url, api_key)", after, BROKEN_IMAGE)
    more = f"{ONE_GRADIENT} {agent} --prompt_data {picture_task(tmp_path)} --generate_max_len 150"
    out = run(model("qwen3_vl"), tmp_path, more)
    episodes = assert_plain_agent(model("qwen3_vl"), out, processor_output(model("qwen3_vl"), tmp_path))
    assert {len(episode) for episode in episodes} == {1}


def test_sampling_ahead_and_evaluation_keep_one_version_an_episode(llama, tmp_path):
    after = "time.sleep(number % 3 / 20); ask(base_url, api_key, [{'role': 'user', 'content': str(seed)}])"
    more = f"{own(tmp_path, after=after)} --max_staleness 1 --eval_steps 3 --max_eval_samples 2"
    out = run(llama, tmp_path, more)
    rows = replies(out, 3)
    assert {row["weight_version"] for row in rows} == {1} and len({row["prompt"] for row in rows[1::2]}) == 3
    with torch.no_grad():
        sampler, base = plain_model(llama, out / "global_step1_lora"), plain_model(llama)
        assert max(episode_gap(sampler, row)[1] for row in rows) < 1e-4 < max(episode_gap(base, row)[1] for row in rows)
    held_out = episodes_of(lines(out / "evaluations/step3.jsonl"))
    assert [len(episode) for episode in held_out] == [2, 2]
    assert metrics(out)[-1]["eval/arithmetic/agent/mean@1"] == sum(one[0]["reward"] for one in held_out) / 2


def test_an_agent_that_hangs_raises_or_never_calls_costs_only_its_own_episode(llama, tmp_path, capsys):
    before = "if number == 0: return 1.0"
    after = "if number == 5: threading.Event().wait()\n    if number == 9: raise OSError('the database is down')"
    out = run(llama, tmp_path, f"{own(tmp_path, before, after)} --max_steps 1 --reward_timeout 1.5 --teacher {llama}")
    rows = replies(out, 1)
    failed = [row for row in rows if row["reward"] is None]
    assert sorted(bool(row["response_ids"]) for row in failed) == [False, True, True] and len(rows) == 12
    assert not any(row["advantage"] for row in failed) and metrics(out)[0]["actor/grad_norm"] > 0
    assert capsys.readouterr().out.count("That reply is left out") == 1


def test_episodes_begin_again_when_one_agent_ends_their_process(llama, tmp_path):
    """The culprit ends it a second time, alone, and is blamed."""
    after = "if row['bad'] and claim(api_key): os._exit(3)"
    more = f"""
def claim(key, file="{tmp_path}/culprit"):
    with open(file, "a") as keys:
        keys.write(key + "\\n")
    return open(file).readline() == key + "\\n"
"""
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "q", "bad": bad} for bad in (True, False)])
    flags = f"{own(tmp_path, after=after, more=more)} --prompt_data {data}"
    rows = replies(run(llama, tmp_path, f"{flags} --max_steps 1"), 1)
    scored = [row for row in rows if row["reward"] is not None]
    assert (len(rows), len(scored)) == (8, 7)
    assert all(sum(row["mask"]) == row["rewards"]["agent/tokens"] for row in scored)


def test_512_episodes_run_at_once_past_a_proxy_and_leave_nothing_behind(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "nothing://that.can.be.opened")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    flags = own(tmp_path, "together.wait(100)", "together.wait(100)", "together = threading.Barrier(512)")
    alive, begin = [], AgentEpisodes.begin

    def counting(self, *args):
        gc.collect()
        alive.append(sum(type(one) is Episode for one in gc.get_objects()))
        begin(self, *args)

    monkeypatch.setattr(AgentEpisodes, "begin", counting)
    out = run(
        llama, tmp_path, f"{flags} --rollout_batch_size 2 --n_samples_per_prompt 256 --generate_max_len 1 --max_steps 2"
    )
    assert [row["rollout/reward_failures"] for row in metrics(out)] == [0, 0] and alive[1] - alive[0] < 5


@pytest.mark.parametrize(
    ("result", "flags", "reward"),
    [("row['answer']", "", 1), ("0.25", "agent=2 format", 0.5)],
)
def test_what_the_agent_returns_chooses_the_reward(llama, tmp_path, capsys, result, flags, reward):
    own(tmp_path, after=f"return {result}")
    (tmp_path / "thinks.jinja").write_text("{% for m in messages %}{{ m.content }}<end>{% endfor %}<think>")
    given = dict(rewards=flags.split(), rollout_batch_size=1, n_samples_per_prompt=2, max_steps=1, eval_steps=0)
    given |= dict(chat_template=f"{tmp_path}/thinks.jinja", generate_max_len=200)  # an answer is not a part of that
    opts = Options.given(pretrain=str(llama), save_path=str(tmp_path), agent=f"{tmp_path}/mine.py:agent", **given)
    train_colocate.train(opts)
    assert metrics(tmp_path)[0]["rollout/reward"] == reward and "Warning" not in capsys.readouterr().out


def test_an_agent_that_cannot_be_called_or_never_calls_is_named(llama, tmp_path):
    own(tmp_path, more="def wants(question): pass\ndef silent(seed): return 1")
    with pytest.raises(RunError, match=r"--agent wants takes \(question\); but an agent is given only row, messages"):
        run(llama, tmp_path / "a", f"--agent {tmp_path}/mine.py:wants")
    with pytest.raises(RunError, match="agent silent got no reply from the model on silent.*call `base_url`"):
        run(llama, tmp_path / "b", f"--agent {tmp_path}/mine.py:silent")


def test_a_separate_program_finds_the_endpoint_in_its_environment(llama, tmp_path):
    flags = f"{CALLING} --agent {ROOT}/examples/program.py:run --rewards accuracy"
    call = '<tool_call>{"name":"calculator","arguments":{"expression":"2+3"}}</tool_call>'
    out = run(
        llama, tmp_path, f"{flags} --reply_prefix {call} --rollout_batch_size 1 --n_samples_per_prompt 2 --max_steps 1"
    )
    for row in replies(out, 1):
        assert row["reward"] is not None and row["prompt"].startswith("calculator user: What is")
        assert row["messages"][1]["content"] == "5" and 0 in row["mask"]


def test_a_game_of_gem_is_played_through_a_factory(llama, tmp_path):
    more = r"--reply_prefix \boxed{5} --generate_max_len 700 --max_turns 3 --max_steps 1 --rewards environment"
    rows = replies(run(llama, tmp_path, f"--environment {ROOT}/examples/gem_game.py:guess_the_number {more}"), 1)
    assert all("Guess The Number" in row["prompt"] and row["reward"] is not None for row in rows)
    assert any(re.search("you guessed 5, and the target number is", str(row["messages"][1:2])) for row in rows)


def test_a_task_of_reasoning_gym_is_scored_by_its_own_scorer(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    more = "--reply_prefix <answer>7</answer> --max_steps 1 --rewards environment"
    out = run(llama, tmp_path, f"--environment examples.reasoning_task:Task {more}")
    assert len({row["prompt"] for row in replies(out, 1) if "legs" in row["prompt"]}) == 3
    (logged,) = metrics(out)
    assert logged["rollout/reward_environment/answered"] == 1 and logged["rollout/reward_environment/success"] == 0
