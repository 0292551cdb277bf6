"""The built-in rewards, and rewards of one's own in each convention."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from textwrap import dedent

import psutil
import pytest
from processes import alive, wait_for
from support import ROOT, adapter, metrics, replies, run, write_lines
from worlds import PEEK, watching

from lora_grpo import event_loop
from lora_grpo.errors import RunError
from lora_grpo.logs.rollout_report import RolloutReport, RunWarnings
from lora_grpo.records import Group, Prompt, Reply
from options import Options
from rewards import Rewards, accuracy, brevity, format, weigh


def test_format_is_one_thought_and_then_a_box():
    assert format("<think>a</think> so \\boxed{1}", "", {}) == 1
    for bad in [
        r"\boxed{1}",
        r"<think>\boxed{1}</think>",
        r"<think></think><think></think>\boxed{1}",
        r"a</think>\boxed{1}",
    ]:
        assert format(bad, "", {}) == 0
    assert scored(rewards_of(["format"]), [r"a</think>\boxed{1}"], prompt(text="assistant\n<think>\n"))[0].reward == 1


def test_brevity():
    assert [brevity("x" * (chars - 2) + " 7", "5", {}) for chars in (50, 200, 1700, 9000)] == [1, 1, 0.5, 0]
    assert brevity("I cannot say.", "5", {}) == brevity("Hello", "5", {}) == 0


def test_a_reply_that_was_cut_off_needs_a_marked_answer():
    assert totals(scored(rewards_of(["accuracy"]), ["so 18", r"\boxed{18} as"], finished=False)) == [0, 1]


def test_a_thought_that_the_template_opened_holds_no_answer():
    texts = (r"\boxed{18}?", r"\boxed{17}?</think>\boxed{18}")
    assert totals(scored(rewards_of(["accuracy"]), texts, prompt(text="assistant\n<think>\n"))) == [0, 1]
    gemma = [text.replace("</think>", "<channel|>") for text in texts]
    assert totals(scored(rewards_of(["accuracy"]), gemma, prompt(text="<|channel>thought\n"))) == [0, 1]


@pytest.mark.slow
def test_own_rewards_load_once_see_the_row_and_run_concurrently(llama, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import threading\n"
        "open(__file__ + '.loads', 'a').write('x')\n"
        "together = threading.Barrier(12)\n"
        "def judge(response, answer, row):\n"
        "    together.wait(60)\n"
        "    return row['extra']['points']\n"
    )
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": f"q{i}", "extra": {"points": 4}} for i in range(3)])
    out = run(llama, tmp_path, f"--prompt_data {data} --rewards format=0.9 {tmp_path}/mine.py:judge=0.1")
    assert (
        replies(out, 1)[0]["rewards"] == {"format": 0, "judge": 4} and (tmp_path / "mine.py.loads").read_text() == "x"
    )
    assert metrics(out)[0]["rollout/reward_judge"] == 4 and metrics(out)[0]["rollout/reward"] == pytest.approx(0.4)


@pytest.mark.slow
def test_a_failing_reward_is_named_with_its_row(llama, tmp_path):
    (tmp_path / "mine.py").write_text("def judge(response, answer, row): return row['missing']")
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "q"}])
    with pytest.raises(RunError, match="reward judge .* on .*d.jsonl, line 1"):
        run(llama, tmp_path, f"--prompt_data {data} --rewards {tmp_path}/mine.py:judge")


def test_a_result_that_is_no_finite_number_fails_its_reply():
    def f(response, answer, row):
        return {"nan": float("nan"), "text": "1", "parts": {"acc": 1}, "fine": 1}[response]

    group = scored(rewards_of([f]), ["nan", "text", "parts", "fine"])
    assert totals(group) == [None, None, None, 1] and all("a dict with a score" in one.failure for one in group[:3])


@pytest.mark.parametrize(
    "specs", ["acuracy", "accuracy=high", "nowhere.py:f", f"{ROOT}/examples/my_reward.py:f", "format format"]
)
def test_a_wrong_reward_is_refused(specs):
    with pytest.raises(RunError, match="--rewards"):
        rewards_of(specs.split())


def test_runs_that_cannot_learn_are_warned_once(llama, tmp_path, capsys):
    run(llama, tmp_path, "--rewards format --generate_max_len 2 --max_steps 4")
    printed = capsys.readouterr().out
    assert printed.count("every group has been tied") == printed.count("Raise --generate_max_len") == 1


def prompt(answer="18", row=None, text="<user>Q", **more):
    return Prompt(0, "d.jsonl, line 7", text, [], [], [], answer, row or {}, **more)


def rewards_of(specs, workers=32, timeout=600):
    return Rewards(specs, Options(reward_workers=workers, reward_timeout=timeout))


def own(folder, source, *names, file="mine.py", **settings):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(dedent(source))
    return rewards_of([f"{folder / file}:{name}" for name in names], **settings)


def scored(scorer, texts, about=None, finished=True):
    group = [Reply([place], [0.0], finished, text) for place, text in enumerate(texts)]
    with closing(scorer):
        event_loop.start(scorer.score_group(about or prompt(), group, scorer.weights)).result(300)
    weigh(group, [scorer.weights] * len(group))
    return group


def totals(group):
    return [reply.reward for reply in group]


def scored_and_seen(folder, name, texts, about):
    scorer = own(folder, dedent(SEEN) + PEEK, name)
    with watching(folder / "mine.py") as peek:
        return scored(scorer, texts, about), peek("seen")


def test_any_of_several_golds_scores():
    group = scored(rewards_of(["accuracy"]), ["Wien", "Vienna.", "Graz"], prompt("[]", alternatives=("Vienna", "Wien")))
    assert [reply.reward for reply in group] == [1, 1, 0]


SEEN = """
    seen = []
    def trl(prompts, completions, completion_ids, level, **kwargs):
        seen.append((prompts, completions, completion_ids, level, kwargs["trainer_state"].global_step))
        kwargs["log_metric"]("calls", 1), kwargs["log_extra"]("place", [0, 1]), kwargs["log_extra"]("t", ["a", "b"])
        return [0.5, None]
    def verl(solution_str, ground_truth, data_source, extra_info=None):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": 2, "acc": True, "pred": "text"}
"""


@pytest.mark.parametrize("is_chat", [False, True])
def test_trls_convention_gets_what_trl_gives(tmp_path, is_chat):
    chat = [{"role": "user", "content": "Q"}]
    group, seen = scored_and_seen(tmp_path, "trl", "ab", prompt(row={"level": 3}, messages=chat, is_chat=is_chat))
    completions = [[{"role": "assistant", "content": text}] if is_chat else text for text in "ab"]
    assert seen == [([chat if is_chat else "Q"] * 2, completions, [[0], [1]], [3, 3], 0)]
    assert group[0].rewards == {"trl": 0.5, "trl/calls": 1, "trl/place": 0} and "trl" not in group[1].rewards


def test_verls_convention_gets_what_verl_gives_and_its_parts_are_logged(tmp_path):
    row = {"data_source": "countdown", "reward_model": {"ground_truth": {"target": 5}}, "extra_info": {"index": 1}}
    (reply,), seen = scored_and_seen(tmp_path, "verl=0.5", "a", prompt(row=row))
    assert seen == [("countdown", "a", {"target": 5}, {"index": 1})]
    assert reply.rewards == {"verl": 2, "verl/acc": 1} and reply.reward == 1


def test_a_scorers_setting_is_not_taken_for_the_row(tmp_path):
    (reply,) = scored(own(tmp_path, "def f(prediction, truth, credit=0.25): return credit", "f"), "a")
    assert reply.reward == 0.25


def test_the_time_limit_is_not_for_built_in_rewards():
    assert scored(rewards_of(["accuracy"], timeout=1e-6), [r"\boxed{\sqrt{324}}"])[0].reward == 1


@pytest.mark.slow
def test_trls_own_rewards_run(tmp_path):
    source = """
        from trl.rewards import get_soft_overlong_punishment, think_format_reward
        short = get_soft_overlong_punishment(max_completion_len=2, soft_punish_cache=2)
    """
    group = scored(
        own(tmp_path, source, "think_format_reward", "short"), ["<think>a</think>b", "b"], prompt(is_chat=True)
    )
    assert [reply.rewards for reply in group] == [{"think_format_reward": n, "short": -0.5} for n in (1, 0)]


def test_where_a_reward_is_none_a_reply_gets_its_groups_mean_of_it(tmp_path):
    source = """
        def first(response, answer, row): return {"a": 1, "b": 3}.get(response)
        async def second(response, answer, row): return {"a": 10}.get(response)
    """
    assert [reply.reward for reply in scored(own(tmp_path, source, "first", "second"), "abc")] == [11, 13, 12]


@pytest.mark.slow
def test_each_convention_trains_the_same_adapter(llama, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import zlib\n"
        "def ours(response, answer, row): return zlib.crc32((response + answer).encode()) % 7\n"
        "def verl(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': ours(solution_str, ground_truth, {}), 'chars': len(solution_str)}\n"
        "async def trl(completions, answer, **kwargs): return [ours(c, a, {}) for c, a in zip(completions, answer)]\n"
    )
    runs = [
        run(llama, tmp_path / n, f"--rewards {tmp_path}/mine.py:{n} --max_steps 2") for n in ("ours", "verl", "trl")
    ]
    ours, *others = map(adapter, runs)
    assert any(tensor.any() for name, tensor in ours.items() if "lora_B" in name)
    assert all(other[name].equal(ours[name]) for other in others for name in ours)
    assert metrics(runs[1])[0]["rollout/reward_verl/chars"] > 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(a, b, c): raise SystemExit(0)", r"raised SystemExit: 0 on d.jsonl, line 7 \(.*mine.py, line 1\)"),
        ("async def f(a, b, c): raise SystemExit(0)", "raised SystemExit: 0 on d.jsonl, line 7"),
        ("raise SystemExit", "mine.py raised SystemExit"),
        ("import os; os._exit(1)", "mine.py ended its process"),
        ("def f(completions, level): pass", "asks for level on d.jsonl, line 7; there is only"),
        ("def f(data_source, solution, truth, extra=None): pass", "but a reward takes"),
        ("def f(response): pass", "but a reward takes"),
    ],
)
def test_a_broken_reward_is_one_message(tmp_path, source, message):
    with pytest.raises(RunError, match=message):
        scored(own(tmp_path, source, "f"), "ab")


@pytest.mark.parametrize("kind", ["def", pytest.param("async def", marks=pytest.mark.slow)])
def test_a_reward_may_call_math_verify_even_if_it_hides_errors(tmp_path, kind):
    source = f"""
        {kind} f(response, answer, row):
            from math_verify import parse, verify
            try:
                return verify(parse(answer), parse(response))
            except:
                return 0
    """
    group = scored(own(tmp_path, source, "f", workers=1), [r"$\frac{36}{2}$", "17", "18"])
    assert [reply.reward for reply in group] == [1, 0, 1]


@pytest.mark.skipif(os.cpu_count() < 2, reason="there is at most one process for each core")
def test_calls_that_need_a_main_thread_run_side_by_side_and_end_with_the_run(tmp_path):
    source = f"""
        import os, pathlib, signal, time
        def f(response, answer, row):
            signal.signal(signal.SIGALRM, print)
            pathlib.Path("{tmp_path}", response).touch()
            while not all(pathlib.Path("{tmp_path}", name).exists() for name in "ab"):
                time.sleep(0.01)
            return os.getpid()
    """
    hosts = totals(scored(own(tmp_path, source, "f", timeout=20), "ab"))
    assert None not in hosts and not any(psutil.pid_exists(int(pid)) for pid in hosts)


def test_threads_that_come_together_share_one_event_loop(tmp_path):
    source = """
        import asyncio, threading
        from lora_grpo import event_loop as loop
        together = threading.Barrier(16)
        async def its_loop(): return id(asyncio.get_running_loop())
        def f(response, answer, row):
            together.wait(60)
            return loop.run(its_loop())
    """
    (which,) = set(totals(scored(own(tmp_path, source, "f"), "a" * 16)))
    assert which


def test_grading_on_the_event_loop_is_an_error_and_no_hang():
    async def grade():
        return accuracy(r"\boxed{\sqrt{8}}", r"2\sqrt{2}", {})

    with pytest.raises(RuntimeError, match="asyncio.to_thread"):
        event_loop.start(grade()).result(60)


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("def", "raise OSError('no https://a:HIDDEN@x.invalid/?k=HIDDEN')", r"raised OSError.*mine.py, line 5\)"),
        ("def", "signal.signal(signal.SIGALRM, print); 1 / 0", "ZeroDivision.*line 5"),
        pytest.param(
            "def",
            "signal.signal(signal.SIGALRM, print); time.sleep(999)",
            "within 1 s.*mine.py, line 5",
            marks=pytest.mark.slow,
        ),
        ("def", "os._exit(3)", "status 3"),
        ("def", "time.sleep(999)", r"within 1 s \(--reward_timeout\) on d.jsonl, line 7 \(.*mine.py, line 5\)"),
        pytest.param(
            "def", r"re.match(r'(\w+\s?)+$', 'a' * 60 + '!')", "within 1 s.*mine.py, line 5", marks=pytest.mark.slow
        ),
        pytest.param(
            "async def", "await asyncio.Event().wait()", "within 1 s.*mine.py, line 5", marks=pytest.mark.slow
        ),
        pytest.param("async def", "time.sleep(999)", "within 1 s.*mine.py, line 5", marks=pytest.mark.slow),
    ],
)
def test_a_call_that_fails_costs_only_its_own_reply(tmp_path, kind, fault, message):
    """The first reply's call is under way when the fault comes, and the last one's waits for a worker."""
    source = f"""import asyncio, os, re, signal, time
{kind} f(response, answer, row):
    {"await asyncio" if "async" in kind else "time"}.sleep(0.1 if response == "bad" else 0.2)
    if response == "bad":
        {fault}
    return len(response)
"""
    group = scored(own(tmp_path, source, "f", workers=2, timeout=1), ["a", "bad", "ab", "abcd"])
    assert totals(group) == [1, None, 2, 4] and re.search(message, group[1].failure) and "HIDDEN" not in repr(group)


@pytest.mark.slow
def test_a_call_is_not_blamed_for_the_time_that_a_neighbour_held_the_interpreter():
    def f(response, answer, row):
        if response == "holds":
            time.sleep(0.3)
            re.match(r"(\w+\s?)+$", "a" * 60 + "!")
        time.sleep(0.5)  # it began first, so its time would be up first
        return 1

    assert totals(scored(rewards_of([f], timeout=1.5), ["waits", "holds"])) == [1, None]


@pytest.mark.slow
def test_what_an_overdue_call_left_running_is_ended(tmp_path):
    source = f"""
        import subprocess, sys
        def f(response, answer, row):
            child = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            open("{tmp_path}/pid", "w").write(str(child.pid))
            child.wait()
    """
    with closing(own(tmp_path, source, "f", timeout=0.5)) as scorer:
        event_loop.run(scorer.score_group(prompt(), [Reply([0], [0.0], True)], ["f"]))
        with suppress(psutil.NoSuchProcess):
            child = psutil.Process(int((tmp_path / "pid").read_text()))
            wait_for(lambda: not alive([child]), 10)


def test_a_host_that_is_stuck_dies_with_the_trainer_and_needs_no_torch(tmp_path):
    """The reward comes from the script itself."""
    script = f"""
        import builtins, os, re, signal, sys, types
        sys.path.insert(0, "{ROOT}")
        before = signal.signal, builtins.__import__
        import rewards
        from lora_grpo import event_loop as loop
        from options import Options
        def f(response, answer, row):
            print(os.getpid(), "torch" in sys.modules)
            re.match(r"(\\w+\\s?)+$", "a" * 60 + "!")
        scorer = rewards.Rewards([__file__ + ":f"], Options())
        assert before == (signal.signal, builtins.__import__)
        about = types.SimpleNamespace(where="", answer="", row={{}})
        loop.run(scorer.score_group(about, [rewards.Reply([], [], True)], ["f"]))
    """
    (tmp_path / "train.py").write_text(dedent(script))
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], stdout=subprocess.PIPE, text=True) as trainer:
        try:
            pid, has_torch = trainer.stdout.readline().split()
            host = psutil.Process(int(pid))
        finally:
            trainer.kill()
    wait_for(lambda: not alive([host]), 30)
    assert has_torch == "False"


def test_a_run_goes_on_past_failed_replies_and_names_a_reward_that_returns_nothing(llama, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "calls = iter(range(999))\n"
        "def flaky(response, answer, row): return len(response) / (next(calls) % 6)\n"
        "def forgot(response, answer, row): pass\n"
    )
    more = f"--rewards {tmp_path}/mine.py:flaky {tmp_path}/mine.py:forgot --max_steps 2 --overlong_buffer"
    out = run(llama, tmp_path, f"{more} --eval_steps 2 --max_eval_samples 3")
    steps = [(row["rollout/reward_failures"], row["rollout/reward_forgot/none"]) for row in metrics(out)[1:]]
    assert steps == [(2 / 12, 1)] * 2
    assert [reply["advantage"] for reply in replies(out, 1) if reply["reward"] is None] == [0, 0]
    printed = capsys.readouterr().out
    assert printed.count("Traceback") == printed.count("the reward forgot returned None") == 1


def test_a_step_of_one_reply_has_its_tags():
    group = Group(prompt(), [Reply([0], [0.0], True, reward=2.0), Reply([0], [0.0], True, reward=None)])
    tags = RolloutReport(RunWarnings()).of([group])
    assert [tags[f"rollout/{tag}"] for tag in ("reward", "reward_std", "reward_failures", "tied_groups")] == [
        2,
        0,
        0.5,
        1,
    ]


def test_one_step_may_lose_all_its_replies_but_not_two_in_a_row():
    lost, kept = Reply([0], [0.0], True), Reply([0], [0.0], True)
    lost.fail("the judge is down")
    report = RolloutReport(RunWarnings(), ["judge"])
    steps = [report.of([Group(prompt(), [reply])]) for reply in (kept, kept, lost, kept, lost)]
    assert [tags["rollout/reward_failures"] for tags in steps] == [0, 0, 1, 0, 1]
    with pytest.raises(RunError, match="two steps in a row .* the judge is down"):
        report.of([Group(prompt(), [lost])])


def test_a_reward_cannot_edit_the_data():
    def pops(response, answer, row):
        return row["tests"].pop()

    def pops_each(completions, tests):
        return [own.pop() for own in tests]

    about = prompt(row={"tests": [1, 2]})
    assert totals(scored(rewards_of([pops, (pops_each, 10)]), "abc", about)) == [22] * 3 and about.row == {
        "tests": [1, 2]
    }


def test_a_reward_that_reads_messages_gets_them_from_plain_questions():
    def has_answer(prompts, completions, **kwargs):
        return [(turns[0]["content"] == "8") + len(prompts[0]) for turns in completions]

    about = prompt(messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}])
    assert totals(scored(rewards_of([has_answer]), ["", "8"], about)) == [2, 3]


def test_functions_from_python_share_what_they_close_over_and_one_worker_is_one_thread():
    threads = set()

    def notes(response, answer, row):
        threads.add(threading.get_ident())
        return 0

    scorer = rewards_of([notes, (lambda response, answer, row: len(threads), 2), accuracy], workers=1)
    assert scored(scorer, ["18"] * 20)[-1].rewards == {"notes": 0, "lambda": 1, "accuracy": 1}
    lock = threading.Lock()
    with pytest.raises(RunError, match="lambda cannot be sent .*lock.* a file of its own"):
        rewards_of([lambda response, answer, row: lock.locked()])


POOL = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
POOL = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
def grade():
    import yaml
    return yaml.safe_load("1")
def f(response, answer, row): return POOL.submit(grade).result()
"""


@pytest.mark.slow
@pytest.mark.parametrize("file", ["rewards.py", "yaml.py", "random.py", "site-packages/verl/yaml.py"])
def test_a_file_of_any_name_may_use_a_pool_of_spawned_processes(tmp_path, file):
    assert totals(scored(own(tmp_path, POOL, "f", file=file), "a")) == [1]


def test_a_users_files_import_each_other_whatever_their_names(tmp_path):
    files = {
        "one/rewards.py": "import helper, metrics\n"
        "def f(a, b, c):\n from models.judge import POINTS\n return metrics.X + helper.X + POINTS",
        "one/metrics.py": "X = 10",
        "one/helper.py": "import metrics\nX = 10 * metrics.X",
        "one/models/judge.py": "POINTS = 1000",
        "two/grpo/__init__.py": "",
        "two/grpo/helper.py": "X = 2",
        "two/grpo/score.py": "import helper\nfrom . import helper as same\nfrom grpo.helper import X\n"
        "def g(a, b, c): return helper.X + same.X + X",
        "three/rewards.py": "from rewards_too import h",
        "three/rewards_too.py": "from lora_grpo.grading.answers import is_right\ndef h(a, b, c): return is_right(a, b)",
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    specs = ["one/rewards.py:f", "two/grpo/score.py:g", "three/rewards.py:h"]
    (reply,) = scored(rewards_of([f"{tmp_path}/{spec}" for spec in specs]), ["18"])
    assert reply.rewards == {"f": 1110, "g": 6, "h": 1}


@pytest.mark.parametrize(
    "order",
    [
        pytest.param("mine.py", marks=pytest.mark.slow),
        "rewards.py",
        "mine.py other/rewards.py",
        "other/rewards.py mine.py",
    ],
)
def test_a_users_file_imports_our_rewards_without_torch(tmp_path, order):
    ours = """
        import sys
        from rewards import accuracy, brevity
        def f(*given): return 0 if "torch" in sys.modules else accuracy(*given) * brevity(*given)
    """
    for name in order.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("def f(*given): return 10" if "other" in name else dedent(ours))
    texts = [r"\boxed{\sqrt{324}}" if order == "mine.py" else "18", "17"]  # a formula needs a grader's process
    others = 10 * ("other" in order)
    assert totals(scored(rewards_of([f"{tmp_path}/{name}:f" for name in order.split()]), texts)) == [1 + others, others]
