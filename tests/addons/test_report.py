"""`--mode report`: on real tiny runs, on made-up ones whose truth is known, and in a real browser."""

import io
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
from PIL import Image
from plotly.offline import get_plotlyjs
from scipy import stats

from lora_grpo.addons import report
from lora_grpo.addons.report import excerpts, runs, scores, sections
from lora_grpo.errors import RunError
from lora_grpo.logs import trajectories
from lora_grpo.records import Group, Prompt, Reply

ROOT = Path(__file__).parents[2]
MARKUP = '</script><!--<script>document.title = "ran"</script><img src=x onerror="document.title = \'ran\'">'
NEW_FIELDS = ("group", "turns", "overflowed", "problem", "where", "question", "row", "thumbnails")


def problem(index, system="", gold=None, images=(), **columns):
    question, gold = f"What is {index} + 1?", gold or str(index + 1)
    row = {"question": question, "answer": gold} | columns
    text, chat = f"{system}\nuser\n{question}\nassistant\n", [{"role": "user", "content": question}]
    return Prompt(index, f"sums.jsonl, line {index + 1}", text, [1] * 8, [1] * 8, list(images), gold, row, chat)


def reply(text, reward, tokens=4, **more):
    fields = dict(finished=True, text=text, reward=reward, messages=[{"role": "assistant", "content": text}])
    fields["rewards"] = {} if reward is None else {"accuracy": reward}
    return Reply([7] * tokens, [-0.123456789] * tokens, **fields | more)


def answered(prompt, *answers):
    return Group(prompt, [reply(f"It is {answer}.", float(str(answer) == prompt.answer)) for answer in answers])


def save(run, name, groups, **more):
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_text("".join(json.dumps(more | row) + "\n" for row in trajectories.Rows(run).of(groups)))


def made_up(run, right=None, rows=range(40), system="", **options):
    """A run of 10 steps. `right` holds the held-out rows that it gets right, by step."""
    right = right or {0: range(10), 10: range(3, 30)}
    run.mkdir(parents=True)
    options = dict(pretrain="org/model", rewards=["accuracy"], generate_max_len=4, max_turns=2, seed=1) | options
    (run / "options.json").write_text(json.dumps(options | {"save_path": str(run)}))
    metrics = [{"step": step} | ({"rollout/reward": step / 10} if step else {}) for step in range(11)]
    for step, known in right.items():
        groups = [answered(problem(row, system), row + 1 if row in known else -step) for row in rows]
        save(run, f"evaluations/step{step}.jsonl", groups, set="sums")
        metrics[step]["eval/sums/accuracy/mean@1"] = len(set(known) & set(rows)) / len(rows)
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
    return run


def page(run, *others):
    """The data in a run's report."""
    report.write(str(run), [str(other) for other in others])
    return json.loads(re.search(r'type="application/json">(.*?)</script>', (run / "report.html").read_text())[1])


def as_released(run):
    """Without the fields that earlier releases did not write."""
    for file in run.glob("*/step*.jsonl"):
        rows = map(json.loads, file.read_text().splitlines())
        file.write_text("".join(json.dumps({k: v for k, v in r.items() if k not in NEW_FIELDS}) + "\n" for r in rows))
    return run


def picture(colour, size=(900, 600)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


# What a run logs


def test_a_problems_columns_and_images_are_logged_once_and_in_short(tmp_path):
    content = picture("red")
    group = answered(problem(1, images=[content], tests="x" * 10**6, image={"bytes": content}), 2, 3, 4)
    for step in (1, 2):
        save(tmp_path, f"trajectories/step{step}.jsonl", [group, group])
    file = tmp_path / "trajectories/step2.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(row["group"], "row" in row) for row in rows] == [(n, first) for n in (0, 1) for first in (1, 0, 0)]
    assert file.stat().st_size < 6000
    [thumbnail] = (tmp_path / "thumbnails").iterdir()
    assert rows[0]["thumbnails"] == [thumbnail.name] and Image.open(thumbnail).size == (448, 299)


def test_a_problem_is_known_by_its_row_or_without_one_by_what_was_asked(tmp_path):
    def identity(prompt):
        return next(trajectories.Rows(tmp_path).of([answered(prompt, 1)]))["problem"]

    games = [problem(1), problem(2)]
    for game in games:
        game.row, game.answer = {}, ""
    assert identity(problem(1)) == identity(problem(1, system="Think."))
    others = [problem(1), problem(2), problem(1, gold="3"), problem(1, images=[picture("red")]), *games]
    assert len(set(map(identity, others))) == len(others)


@pytest.mark.parametrize("tokens", [10, 512])
def test_a_default_runs_sample_is_small_and_holds_the_best_and_the_worst(tokens):
    rewards = [[1] * 8, [0.5, 0.4, 0.5, 0, 1, 0.6, 0.5, 0.5], [0] * 8, [1] * 7 + [0.9], [1] * 8]
    groups = [Group(problem(n), [reply("a", one, tokens) for one in own]) for n, own in enumerate(rewards)]
    samples = [trajectories.sample(groups, step) for step in range(1, 1001)]
    assert {0, 1} <= {one.reward for one in samples[0][0].replies} and len(groups[1].replies) == 8
    kept = [[group.prompt.index for group in sample] for sample in samples[:3]]
    assert kept == ([[1, 2, 0], [2, 0, 1], [0, 1, 2]] if tokens == 10 else [[1], [2], [0]]) and samples[-1]
    assert sum(len(one.ids) for sample in samples for group in sample for one in group.replies) < 500_000


# Real runs


@pytest.mark.slow
def test_a_real_runs_page_has_the_scores_and_errors_that_the_run_printed(llama, tmp_path, capsys):
    from support import metrics, run

    (tmp_path / "r.py").write_text(
        "import zlib\ndef score(response, answer, row):\n    value = zlib.crc32(response.encode()) % 100 / 100 - 0.5\n"
        "    return 1 / 0 if value > 0.38 else value\n"
    )
    more = f"--rewards {tmp_path}/r.py:score --save_trajectories false --save_steps 0 --max_steps 2 --eval_steps 2"
    out = run(llama, tmp_path / "run", f"{more} --max_eval_samples 12 --eval_n_samples 3")
    printed = re.findall(r"Held out at step (\d): .*?/reward (\S+) ± ([\d.]+)", capsys.readouterr().out)
    assert any("eval/arithmetic/reward_failures" in row for row in metrics(out))

    found = page(out)
    [line] = next(chart["lines"] for chart in found["charts"] if chart["tag"] == "eval/arithmetic/reward")
    assert line["steps"] == [int(step) for step, _, _ in printed]
    assert line["errors"] == pytest.approx([float(error) for _, _, error in printed], abs=6e-4)
    assert found["changes"][0]["scores"] == ", ".join(f"{mean} at step {step}" for step, mean, _ in printed)
    steps = [step for step in found["steps"] if step["kind"] == "training"]
    assert [step["step"] for step in steps] == [1, 2] and not (out / "trajectories").exists()
    group = steps[0]["groups"][0]
    assert group["row"] == {"question": group["question"], "answer": group["gold"]} and len(group["replies"]) == 4


def test_the_first_releases_run_gets_a_page_without_torch_or_pillow(tmp_path):
    run = shutil.copytree(ROOT / "tests/data/format_1/dense/run", tmp_path / "run")
    code = (
        "import sys; sys.modules.update(torch=None, PIL=None, transformers=None); from lora_grpo.addons import report; "
        "report.write('~/run', ['~/run'])"
    )
    env = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    said = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "Training reward: 0.383" in said.stdout, said.stderr
    assert "evaluation: arithmetic/reward" in (run / "report.html").read_text()


def test_without_plotly_one_message_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(RunError, match="pip install plotly"):
        report.write(str(made_up(tmp_path / "a")))


def test_a_folder_that_is_no_run_gets_one_message(tmp_path):
    run = made_up(tmp_path / "runs/a")
    (run / "final_ckpt").mkdir()
    for path, compare, words in [
        ("", [], "needs the run's folder"),
        (tmp_path / "none", [], "--save_path .*none has no run's options.json"),
        (run / "final_ckpt", [], "give a folder that a run had"),
        (run, [str(run / "options.json")], "--compare .* has no run's"),
    ]:
        with pytest.raises(RunError, match=words):
            report.write(str(path), compare)
    assert not list(tmp_path.rglob("report.html"))


def test_a_live_runs_half_written_lines_are_passed_over(tmp_path):
    run = made_up(tmp_path / "a")
    save(run, "trajectories/step1.jsonl", [answered(problem(1), 2, 3, 4)])
    for file in (run / "metrics.jsonl", run / "trajectories/step1.jsonl"):
        file.write_bytes(file.read_bytes()[:-9])
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().replace("0.5}", "NaN}"))
    found = page(run)
    assert found["charts"][1]["lines"][0]["steps"] == [1, 2, 3, 4, 6, 7, 8, 9]
    assert len(found["steps"][0]["groups"][0]["replies"]) == 2

    for name in ("evaluations", "trajectories"):
        shutil.rmtree(run / name)
    (run / "metrics.jsonl").unlink()
    assert page(run)["charts"] == []  # it has only begun


def test_the_page_holds_no_key(tmp_path):
    url = "http://me:s3cret/@host:1"
    run = made_up(tmp_path / "a", engine_url=[url], use_wandb="s3cret" * 7, judge_url="http://host/v1?key=s3cret")
    failed = reply("", None, failure=f"cannot reach {url}")
    save(run, "trajectories/step1.jsonl", [Group(problem(1, api_key="s3cret"), [failed])])
    found = page(run, made_up(tmp_path / "b", engine_url=[], use_wandb=False, judge_url=""))
    text = (run / "report.html").read_text()
    assert "s3cret" not in text and "holds your data" in text
    assert ["--engine_url", "http://(hidden)@host:1", "(none)"] in found["flags"]


# What changed, and between runs


def test_problems_that_changed_stand_with_both_replies(tmp_path, capsys):
    [changes] = page(made_up(tmp_path / "a"))["changes"]
    assert (
        "25.0% at step 0, 67.5% at step 10\n  better than before, judged on 40 problems: +42.5"
        in capsys.readouterr().out
    )
    broken = {
        one["gold"]: [side["chat"][0][1] for side in one["replies"]] for one in changes["moves"] if not one["rose"]
    }
    assert broken == {str(gold): [f"It is {gold}.", "It is -10."] for gold in (1, 2, 3)}
    assert (changes["rose"], changes["fell"], len(changes["moves"])) == (20, 3, 23)


def test_runs_are_paired_by_their_rows_or_not_at_all(tmp_path):
    others = [
        made_up(tmp_path / "close", {10: range(4, 32)}, rows=range(39, -1, -1), system="Think.", seed=2),
        made_up(tmp_path / "worse", {10: range(3, 18)}),
        as_released(made_up(tmp_path / "older", {10: range(40)})),
        made_up(tmp_path / "shifted", rows=range(1, 41)),
        made_up(tmp_path / "fewer", rows=range(20)),
    ]
    found = page(made_up(tmp_path / "a"), *others, tmp_path / "a")
    assert [one.get("verdict") or one["unpaired"] for one in found["between"]] == [
        "no clear difference on 40 problems",
        "a is better, judged on 40 problems",
        "older is better, judged on 40 problems",
        "shifted has other evaluation rows: 39 of these 40 are among its 40",
        "fewer has other evaluation rows: 20 of these 40 are among its 20",
    ]
    assert (found["between"][0]["rose"], found["between"][0]["fell"]) == (1, 2)
    assert found["flags"] == [["--seed", "1", "2", "1", "1", "1", "1"]]
    assert all(len(chart["lines"]) == 6 for chart in found["charts"])


def test_sums_of_other_rewards_are_not_compared_and_an_edited_reward_is_named(tmp_path):
    def run(name, spec, digest="a"):
        return made_up(tmp_path / name, rewards=[spec], files={"r.py": digest})

    others = run("b", "r.py:f=2"), run("c", "r.py:f", digest="b")
    reweighed, edited = page(run("a", "r.py:f"), *others)["between"]
    assert reweighed["title"].endswith("/accuracy") and not reweighed["caveat"]
    assert edited["title"].endswith("/reward") and edited["caveat"].startswith("r.py changed")


def test_runs_without_rewards_get_no_verdict(tmp_path):
    both = [made_up(tmp_path / name, rewards=[]) for name in "ab"]
    unscored = [Group(problem(row), [reply("a", 0.0, rewards={})]) for row in range(9)]
    for run, step in itertools.product(both, (0, 10)):
        save(run, f"evaluations/step{step}.jsonl", unscored, set="sums")
    found = page(*both)
    assert found["changes"] == [] and found["between"][0]["unpaired"] == "a has no scored evaluation"


def test_a_last_evaluation_whose_replies_all_failed_is_a_fall(tmp_path):
    run = made_up(tmp_path / "a")
    failed = [Group(problem(row), [reply("", None, failure="ValueError")]) for row in range(40)]
    save(run, "evaluations/step10.jsonl", failed, set="sums")
    assert page(run)["changes"][0]["verdict"].startswith("worse than before")


def test_many_rewards_do_not_crowd_out_the_other_curves(tmp_path):
    run = made_up(tmp_path / "a")
    row = {"step": 1, "actor/entropy": 1.0} | {f"rollout/reward_part{number}": 0.5 for number in range(50)}
    (run / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    found = page(run)
    assert found["charts"][-1]["title"] == "entropy" and found["sampled"][-1].startswith("14 more curves")


def test_a_verdict_between_greedy_and_sampled_replies_says_so(tmp_path):
    ours, theirs = made_up(tmp_path / "a"), made_up(tmp_path / "b")
    save(ours, "evaluations/step10.jsonl", [answered(problem(row), 99, 1) for row in range(40)], set="renamed")
    assert "greedy" in page(ours, theirs)["between"][1]["caveat"]


def scored(rng, kind, count, gain=0.0):
    """Two runs' scores. They share each problem's difficulty, and are equal but for `gain`."""
    draws = {
        "greedy": lambda chance: float(rng.random() < chance),
        "four replies": lambda chance: sum(rng.random() < chance for _ in range(4)) / 4,
        "skewed": lambda chance: chance * rng.expovariate(1) ** 2,
    }
    chances = [rng.choice([0, 1] * 9 + [0.5] * 2) if kind == "alike" else rng.random() for _ in range(count)]
    draw = draws.get(kind, draws["greedy"])
    return [draw(chance) for chance in chances], [draw(chance + gain * (1 - chance)) for chance in chances]


@pytest.mark.parametrize("kind", ["greedy", "alike", "four replies", "skewed"])
@pytest.mark.parametrize("count", [8, 128])
def test_equal_runs_are_called_different_at_most_one_time_in_twenty(kind, count):
    rng = random.Random(0)
    intervals = [scores.interval(*scored(rng, kind, count)) for _ in range(1000)]
    assert sum(not low <= 0 <= high for low, high in intervals) <= 50


def test_the_interval_finds_a_real_gain_and_on_many_problems_is_students():
    rng = random.Random(0)
    intervals = [scores.interval(*scored(rng, "greedy", 128, gain=0.4)) for _ in range(200)]  # of 20 points
    assert sum(low > 0 for low, _ in intervals) > 180 and sum(low < 0.2 < high for low, high in intervals) >= 190
    before, after = scored(rng, "greedy", 5000, gain=0.1)
    students = stats.ttest_rel(after, before).confidence_interval()
    assert scores.interval(before, after) == pytest.approx(students, abs=2e-4)


def test_a_row_is_suspect_if_its_replies_agree_and_none_was_ever_right(tmp_path):
    run, mislabelled = made_up(tmp_path / "a", {step: range(1, 40) for step in range(4)}), problem(1, gold="7")
    cut = Group(problem(5), [reply("First, 5", 0.0, finished=False)] * 4)
    save(run, "trajectories/step1.jsonl", [answered(mislabelled, 1, 2, 3, 4), answered(problem(2), 3, 9, 9, 9)])
    later = [answered(mislabelled, 2, 2, 2, 5), answered(problem(2), 9, 9, 9, 9), answered(problem(3), 1, 1, 2, 2), cut]
    save(run, "trajectories/step2.jsonl", later)
    for step in range(4):  # one greedy reply a step
        save(run, f"evaluations/step{step}.jsonl", [answered(problem(1, gold="8"), 2)], set="sums")
    found = [(one["set"], one["gold"], one["agreed"], one["votes"]) for one in page(run)["suspects"]["groups"]]
    assert found == [("sums", "8", "2", "4 of 4"), (None, "7", "2", "3 of 4")]


def test_the_parts_of_the_page_leave_room_for_the_installed_plotly():
    replies = sections._TRAINING + sections._EVALUATIONS + sections._CHANGES + sections._BETWEEN + sections._SUSPECTS
    curves = 2_000_000
    assert replies + excerpts._IMAGE_BYTES + curves + len(get_plotlyjs().encode()) < 19_500_000


@pytest.mark.slow
def test_the_page_and_the_memory_do_not_grow_with_the_replies(tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "_TRAINING", 200_000)
    sizes = []
    for steps in (10, 50):
        run = made_up(tmp_path / str(steps))
        groups = [Group(problem(row), [reply("é<" * 500, n % 2) for n in range(8)]) for row in range(16)]
        save(run, "trajectories/step1.jsonl", groups)
        for step in range(2, steps + 1):
            os.link(run / "trajectories/step1.jsonl", run / f"trajectories/step{step}.jsonl")
        tracemalloc.start()
        found = sections.of(runs.read(str(run), []))  # without plotly's script, whose size would hide a growth
        sizes.append((tracemalloc.get_traced_memory()[1], excerpts.size(found)))
        tracemalloc.stop()
    assert all(more < 1.1 * fewer for fewer, more in zip(*sizes, strict=True)) and sizes[1][1] < 400_000
    assert "out of 50 steps with replies" in found["sampled"][0]


# In a browser


class Browser:
    """Headless Chromium, driven through the DevTools protocol on a pipe."""

    def __init__(self, profile):
        flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
            --disable-component-update --disable-sync --remote-debugging-pipe --window-size=1366,900""".split()  # noqa: SIM905
        flags += [f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *flags]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.events, self._ids, self._unread, self._session = [], itertools.count(1), b"", {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")

    def send(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params} | self._session
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self._unread:
                assert (more := self.process.stdout.read(2**20)), "Chromium has ended"
                self._unread += more
            text, _, self._unread = self._unread.partition(b"\0")
            if (message := json.loads(text)).get("id") == request["id"]:
                return message["result"]
            self.events.append(message)

    def js(self, code):
        return self.send("Runtime.evaluate", expression=code, returnByValue=True)["result"].get("value")

    def wait(self, condition):
        deadline = time.monotonic() + 60
        while not self.js(f"Boolean({condition})"):
            assert time.monotonic() < deadline, condition
            time.sleep(0.05)

    def open(self, file):
        self.send("Page.navigate", url=file.as_uri())
        self.wait("document.querySelector('nav a[aria-current]')")

    def hover(self, selector, across=0.5):
        node = f"document.querySelector({selector!r})"
        box = self.js(f"{node}.scrollIntoView({{block: 'center'}}); {node}.getBoundingClientRect().toJSON()")
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        self.send("Input.dispatchMouseEvent", type="mouseMoved", **place)
        return place

    def click(self, selector, across=0.5):
        place = self.hover(selector, across)
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def choose(self, name, value):
        self.js(f"{name}.value = {value!r}; {name}.dispatchEvent(new Event('input'))")

    def texts(self, selector):
        return self.js(f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)")

    def close(self):
        self.process.stdin.close()  # which ends it
        self.process.wait(60)
        self.process.stdout.close()


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("no chromium on the PATH")
    yield (browser := Browser(tmp_path / "profile"))
    browser.close()


def eventful(run):
    """Steps with an image, a failure, cuts, an episode with a tool, and markup wherever text may stand."""
    call = {"function": {"name": "add", "arguments": {"a": 3, "b": 1}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "name": "add", "content": f"4{MARKUP}"}, {"role": "assistant", "content": "It is 4."}]
    episode = reply("It is 4.", 1.0, 3, messages=messages, mask=[1, 0, 1], turns=2, advantage=0.7)
    cuts = [reply("Let me", 0.0, finished=False), reply("Again", 0.0, 3, finished=False, turns=2)]
    failed = reply(MARKUP, None, failure=f"ZeroDivisionError {MARKUP}")
    shown = problem(3, MARKUP, images=[picture("teal")], level="hard", **{MARKUP: MARKUP})
    save(run, "trajectories/step4.jsonl", [Group(shown, [cuts[0], failed, episode, cuts[1]])])
    save(run, "trajectories/step9.jsonl", [answered(problem(row), row + 1, 0) for row in range(30)])
    save(run, "trajectories/step10.jsonl", [answered(problem(50, gold=MARKUP), 51, 51, 51, 51)])
    return run


@pytest.mark.slow
def test_the_page_works_in_a_browser_and_text_stays_text(browser, tmp_path):
    run = eventful(made_up(tmp_path / "<b>a", tools=["t.py:add"], system_prompt=MARKUP))
    page(run, made_up(tmp_path / "b", {10: range(3, 18)}, system_prompt=""))
    browser.open(run / "report.html")
    assert browser.texts("figcaption") == ["evaluation: sums/accuracy", "reward"]
    browser.wait("document.querySelectorAll('.chart .trace').length == 4")
    assert len(browser.texts(".chart .errorbar path")) == 3 and not browser.texts(".chart a")
    browser.hover("figure:nth-child(1) .nsewdrag", across=0.9)
    browser.wait("document.querySelector('.legendtext')")
    assert browser.texts(".legendtext") == ["<b>a : 67.5% ± 7.5%", "b : 37.5% ± 7.8%"]
    browser.click("#legend label:last-child")
    browser.choose("smoothing", "5")
    browser.wait("document.querySelectorAll('.chart .trace').length == 2")
    assert browser.js("document.querySelectorAll('.chart')[1].data[0].y.at(-1)") == pytest.approx(0.8)

    browser.hover("figure:nth-child(2) .point:nth-child(5)")
    browser.wait("document.querySelector('figure:nth-child(2) .hovertext, figure:nth-child(2) .legendtext')")
    browser.click("figure:nth-child(2) .point:nth-child(5)")
    browser.wait("!document.getElementById('replies-view').hidden")
    assert "no training replies of step 5. Step 4 is the nearest" in browser.texts("#found")[0]
    assert browser.texts("#groups .untrained") == [f"tool add (not trained on)4{MARKUP}"]
    assert browser.texts("#groups .message pre")[0] == '→ add({"a": 3, "b": 1})'
    assert browser.texts("#groups span.good") == ["advantage 0.7"]
    browser.wait("document.querySelector('#groups img').naturalWidth == 448")
    browser.click("#groups summary", across=0.02)
    browser.wait("document.querySelector('#groups td')")
    assert browser.texts("#groups tr")[2:] == ["levelhard", MARKUP * 2]

    browser.choose("step", "training")
    assert len(browser.texts("#groups article")) == 25
    browser.click("#groups button")
    assert len(browser.texts("#groups article")) == 32
    browser.choose("filter", "cut")
    assert [text.split()[-2] for text in browser.texts("#groups .warn")] == ["--generate_max_len", "--max_turns"]
    browser.choose("filter", "failed")
    assert browser.texts("#groups span.bad") == [f"failed: ZeroDivisionError {MARKUP}"]
    browser.choose("filter", "all")
    browser.choose("order", "worst")
    assert browser.texts("#groups .question")[0] == "What is 50 + 1?"
    browser.click("#search")
    browser.send("Input.insertText", text="IS 17 + 1?")
    assert browser.texts("#groups mark") == ["is 17 + 1?"]

    for name, words in (("changes", "It is -10."), ("between", "<b>a is better"), ("suspects", "replies say 51")):
        browser.click(f"nav a[href='#{name}']")
        browser.wait(f"document.querySelector('section:not([hidden])').textContent.includes({words!r})")
    assert MARKUP in browser.texts("#between-view td") and browser.js("document.title") == "<b>a: report"
    assert browser.js("document.scripts.length") == 2
    requests = [one["params"]["request"]["url"] for one in browser.events if one["method"].endswith("WillBeSent")]
    assert [url for url in requests if not url.startswith("data:")] == [(run / "report.html").as_uri()]
    assert not [one for one in browser.events if one["method"] in ("Runtime.exceptionThrown", "Log.entryAdded")]
