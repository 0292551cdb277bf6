"""Reading answers as models write them, and rewards of one's own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, metrics, replies, run, write_lines

import answers
from errors import RunError
from rewards import Rewards, accuracy, brevity, format

RIGHT = [
    ("1000", ["1,000", "$1000.", "1000.0", "The answer is $1,000.", r"\boxed{1{,}000}", r"\boxed{\$1,000}", "1e3"]),
    ("18", ["#### 18", "9 * 2 = 18", "So 18 eggs are left.", "The answer is 18, as 9 * 2 shows.", "**Answer:** 18"]),
    ("18", [r"\boxed{17} no, \boxed{18}", r"\boxed{x = 18}", r"\boxed{18 \text{ cm}^2}", "<answer>18</answer>"]),
    ("18", ["#### Step 1\nIt is 18.", "It covers 18 m^2.", r"\boxed{18\%}", "The answer is 9 + 9 = 18."]),
    ("Janet sells 9.\n#### 18", [r"\boxed{18}"]),
    ("1/2", ["0.5", r"\boxed{\frac{1}{2}}", "So it is 1/2.", r"The answer is $\dfrac{2}{4}$."]),
    ("90", [r"\boxed{90^\circ}", r"\boxed{90^{\circ}}", "It is 90°.", r"\boxed{90 degrees}"]),
    ("-5", ["\u22125", "It falls to -5.", r"\boxed{- 5}"]),
    ("5", ["10-5"]),
    ("B", ["B", "(B)", "The answer is B.", r"\boxed{\text{B}}", "B. Paris", "Answer: (b)", "The answer is B) 12"]),
    ("Paris", ["paris.", "The answer is Paris."]),
    ("007", ["007", "7"]),
    (
        r"21 \sqrt { 3 }",
        [r"\boxed{21\sqrt3}", r"\boxed{\sqrt{1323}}", "The answer is 21√3", r"\boxed{21\sqrt{3} \text{ cm}}"],
    ),
    (r"\frac { 17 } { 2 } \sqrt { 3 }", [r"\boxed{\frac{17\sqrt{3}}{2}}", r"\boxed{8.5\sqrt{3}}"]),
    (r"4 \frac { 4 } { 11 }", [r"\boxed{\frac{48}{11}}", r"\boxed{4 4/11}"]),
    ("18.8", [r"\boxed{18.80}", r"\boxed{\frac{94}{5}}"]),
    ("1/3", ["0.3333333"]),
    ("1/2", [r"So the probability is $\frac{1}{2}$.", r"The answer is $\frac{1}{2}$ cup"]),
    (r"3\sqrt{2}", [r"The answer is 3\sqrt{2} cm"]),
    ("5000000", ["The answer is 5 million", r"\boxed{5 Million}"]),
    ("18", ["The answer is 18, since x = 3", "The answer is 18. I hope the answer is helpful!", r"\boxed{18cm}"]),
    ("5 km", ["5", r"\boxed{5 km}"]),
]
WRONG = [
    (
        "1000",
        ["-1000", "10000", "100", "1.000", "", "no idea", r"\boxed{1000} or rather \boxed{9}", r"\boxed{1000 million}"],
    ),
    ("18", ["17, 18, 19", "16 17 18", "17 or 18", "The answer is 18 or 19.", r"\boxed{17, 18}", r"\boxed{18 or 19}"]),
    ("18", [r"\boxed{17 \text{ or } 18}", "#### 18 19", r"\boxed{18x}", r"\boxed{18\pi}", r"\boxed{1 8}", r"\boxed{}"]),
    ("18", [r"\boxed{18 \pm 1}", r"\boxed{x=17, x=18}", r"\boxed{9\sqrt{18}}"]),
    ("B", ["A or B", "A, B, C, D", "The answer is A, B.", "C"]),
    ("dog", ["god"]),
    ("2", [r"So the probability is $\frac{1}{2}$."]),
    ("4ab", [r"\boxed{4}", r"\boxed{4xy}"]),
    ("5 km", [r"\boxed{5 cm}"]),
    ("1/3", ["0.33", "1/0"]),
    (r"21 \sqrt { 3 }", [r"\boxed{21}", r"\boxed{3}", r"\boxed{21\sqrt{2}}"]),
    (r"4 \frac { 4 } { 11 }", [r"\boxed{\frac{16}{11}}"]),
    (r"\angle 3 \cong \angle Z", [r"\boxed{\angle 1 \cong \angle 3}"]),
]


@pytest.mark.parametrize(
    ("response", "gold", "score"),
    [
        (response, gold, score)
        for score, cases in enumerate([WRONG, RIGHT])
        for gold, some in cases
        for response in some
    ],
)
def test_accuracy(response, gold, score):
    assert accuracy(response, gold, {}) == score


PIECES = st.sampled_from(
    [*"{}$.,-/ \n=0123e^", r"\boxed{", "####", "answer is", r"\frac", "</think>", "<answer>", "²", "٣"]
)
NOISE = st.lists(PIECES | st.text(max_size=3), max_size=30).map("".join)
BRACED = st.recursive(
    st.text("ab1+", min_size=1), lambda inner: st.tuples(inner, inner).map(lambda p: f"{p[0]}{{{p[1]}}}")
)


@given(NOISE, BRACED)
def test_the_last_box_is_read_whole_whatever_comes_before(noise, content):
    assert answers.extract(rf"{noise}\boxed{{{content}}}.") == content


@given(NOISE)
def test_any_reply_gets_a_score(noise):
    assert (
        accuracy(noise, "18", {}) in (0, 1) and format(noise, "", {}) in (0, 1) and 0 <= brevity(noise, "18", {}) <= 1
    )


@given(
    st.integers(-(10**9), 10**9), st.sampled_from(["#### {}", "The answer is {:,}.", r"\boxed{{{:,}}}", "I get {}.0"])
)
def test_a_number_equals_itself_and_not_its_neighbour(number, form):
    assert [accuracy(form.format(number), str(gold), {}) for gold in (number, number + 1)] == [1, 0]


@pytest.mark.parametrize("piece", ["{", r"\boxed{", "1,", "9", "1 ", " ", "answer is ", "#### ", "<answer>", "a"])
def test_huge_replies_are_scored(piece):
    assert accuracy(piece * 100_000, "18", {}) == accuracy(r"\boxed{" + piece * 100_000 + "}", "18", {}) == 0


def test_endless_gradings_end_and_free_their_graders():
    with ThreadPoolExecutor(8) as pool:
        endless = [pool.submit(accuracy, r"\boxed{9^{9^{9^9}}}", r"\sqrt{2}", {}) for _ in range(5)]
        right = pool.submit(accuracy, r"\boxed{\sqrt{8}}", r"2\sqrt{2}", {})
        assert [future.result(120) for future in endless] == [0] * 5 and right.result(120) == 1
    assert accuracy(r"\boxed{9^9^9^9}", "2", {}) == 0 and accuracy(r"\boxed{\sqrt{4}}", "2", {}) == 1


def test_format_is_one_thought_and_then_a_box():
    assert format("<think>a</think> so \\boxed{1}", "", {}) == 1
    for bad in [
        r"\boxed{1}",
        r"<think>\boxed{1}</think>",
        r"<think></think><think></think>\boxed{1}",
        r"a</think>\boxed{1}",
    ]:
        assert format(bad, "", {}) == 0
    assert (
        Rewards(["format"]).score("format", r"a</think>\boxed{1}", "", {}, where="", prompt="assistant\n<think>\n") == 1
    )


def test_brevity():
    assert [brevity("x" * (chars - 2) + " 7", "5", {}) for chars in (50, 200, 1700, 9000)] == [1, 1, 0.5, 0]
    assert brevity("I cannot say.", "5", {}) == brevity("Hello", "5", {}) == 0


def test_a_reply_that_was_cut_off_needs_a_marked_answer():
    score = Rewards(["accuracy"]).score
    assert [score("accuracy", text, "18", {}, where="", finished=False) for text in ("so 18", r"\boxed{18} as")] == [
        0,
        1,
    ]


def test_rewards_need_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import rewards, sys; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )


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


@pytest.mark.parametrize("body", ["raise SystemExit", "return float('nan')", "return '1'", "return row['missing']"])
def test_a_failing_reward_is_named_with_its_row(llama, tmp_path, body):
    (tmp_path / "mine.py").write_text(f"def judge(response, answer, row):\n    {body}\n")
    data = write_lines(tmp_path / "d.jsonl", [{"prompt": "q"}])
    with pytest.raises(RunError, match="reward judge .* on .*d.jsonl, line 1"):
        run(llama, tmp_path, f"--prompt_data {data} --rewards {tmp_path}/mine.py:judge")


@pytest.mark.parametrize(
    "specs", ["acuracy", "accuracy=high", "nowhere.py:f", f"{ROOT}/examples/my_reward.py:f", "format format"]
)
def test_a_wrong_reward_is_refused(specs):
    with pytest.raises(RunError, match="--rewards"):
        Rewards(specs.split())


def test_runs_that_cannot_learn_are_warned_once(llama, tmp_path, capsys):
    run(llama, tmp_path, "--rewards format --generate_max_len 2 --max_steps 7")
    printed = capsys.readouterr().out
    assert printed.count("every group has been tied") == printed.count("Raise --generate_max_len") == 1
