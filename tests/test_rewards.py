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
    # Thinking, and which marker counts
    ("9", [r"\boxed{8}</think>So 9.", r"[THINK]\boxed{8}[/THINK] Answer: 9", r"\boxed{8}? <answer>9</answer>"]),
    ("9", [r"<answer>So $\boxed{9}$, in 3 steps</answer>", r"\boxed{9} and \boxed{9}", "<think>#### 8\n</think>9"]),
    ("2, 3", [r"\boxed{3} and \boxed{2}", "The answer is 2 and 3.", "<answer>The roots are $2$ and $3$.</answer>"]),
    # A sentence around the answer
    ("42", ["<answer>After 3 days she has 42.</answer>", "<answer>42 marbles</answer>", "The answer is 42!"]),
    ("42", ["<answer>" + "Add 1. " * 200 + "So it is $42$.</answer>", "It costs $5 more than $37, so $42."]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"<answer>In polar form the point is \((3, \frac{\pi}{2})\).</answer>"]),
    ("x^2 + 2x + 1", ["<answer>The value of $f(x)$ is $(x+1)^2$.</answer>", "The answer is:\n$$\n(x + 1)^2\n$$"]),
    ("p - q", ["<answer>The sum is $p - q$.</answer>", "The answer is -q + p."]),
    (r"\text{Evelyn}", [r"<answer>The fastest is $\text{Evelyn}$.</answer>", "<answer>The answer is Evelyn.</answer>"]),
    ("y = 2x + 3", ["<answer>The line is $y = 2x + 3$.</answer>", r"\boxed{2x - y + 3 = 0}"]),
    (r"(-\infty, 2] \cup (3, \infty)", [r"<answer>The domain is $(-\infty,2]\cup(3,\infty)$.</answer>"]),
    ("6 - 5i", ["The answer is 6 - 5i in the end.", "So we arrive at $-5i + 6$."]),
    ("Apollo 11", ["<answer>Apollo 11</answer>", "The answer is Apollo 11.", "apollo 11"]),
    ("(2,-5)", ["The vertex lies at (2, -5).", "(2, -5)"]),
    # Notation
    ("4.5e33", [r"\boxed{45 \cdot 10^{32}}", "The answer is 4.5 x 10^33 erg/s.", "It is 4.5 × 10^33.", "4.5E+33"]),
    (
        "1e-5",
        [r"\boxed{10^{-5}}", r"\boxed{0.00001}", r"\boxed{\frac{1}{10^5}}", r"\boxed{1 \times 10^{-5} \text{ cm}}"],
    ),
    (r"\frac{1}{3^{60}}", [r"\boxed{3^{-60}}"]),
    ("1024", [r"\boxed{2**10}", r"\boxed{2^10}", r"\boxed{**1024**}", r"\boxed{4 ** 5}", "答案为１０２４个"]),
    (r"2\sqrt{3}", [r"\boxed{2*sqrt(3)}", "The answer is sqrt(12).", r"\boxed{12**(1/2)}"]),
    (r"\pm 14", [r"\boxed{14, -14}", r"\boxed{±14}"]),
    (r"4, 11, \text{ and } 20", [r"\boxed{20, 4, 11}", r"\boxed{4, 11 and 20}"]),
    ("2x + 3y + 8 = 0", [r"\boxed{3y + 2x = -8}"]),
    ("7:05", [r"\boxed{07:05}", "She arrives at 7:05 p.m.", r"\boxed{7:05 \text{ AM}}"]),
    ("3:4", [r"\boxed{6:8}", "The ratio is 3:4."]),
    ("B", ["故选B。", "The best choice is (B).", "<answer>B. 12 apples</answer>", "**Answer: B**"]),
    ('{"a": [1, 2], "b": true}', ['```json\n{"b": true, "a": [1, 2.0]}\n```']),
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
    ("8", [r"\boxed{8}</think>So 9.", r"<thinking>\boxed{8}", r"<think>\boxed{8}</think>", "<think>The answer is 8"]),
    ("18", [r"\boxed{17} or \boxed{18}", r"$\boxed{17}$, $\boxed{18}$", "The answer is 18 eggs or 19 eggs."]),
    ("18", ["<answer>It could be 17, or it could be 18.</answer>", "<answer>Either $17$ or $18$.</answer>"]),
    (
        "18",
        ["The answer is 9 + 9.", "We need $9 + 9$.", "The answer is not 18.", "答案是17或18", "It is $17$ or $18$."],
    ),
    (
        "7",
        ["The answer is 7 - sqrt(2) meters.", "The answer is 7:45.", "It is at (3, 7).", "The answer is 7^2 in all."],
    ),
    ("2e-9", [r"\boxed{0}", r"\boxed{\frac{3}{10^9}}", r"\boxed{2 \times 10^{9}}"]),
    (r"(10^{-9}, 1)", [r"\boxed{(10^{-8}, 1)}"]),
    ("0", [r"\boxed{2^{-80}}"]),
    (r"\pm 14", [r"\boxed{14}"]),
    ("7:05 pm", [r"\boxed{7:05 am}", r"\boxed{1.4}"]),
    ("2019-03-08", [r"\boxed{2008}", r"\boxed{2019-08-03}"]),
    ("A", [r"\boxed{\text{D: A triangle}}", r"\boxed{A triangle}", "A. 12, B. 13", "The answer is not A."]),
    ('{"a": 1, "b": 3}', ['{"a": true, "b": 3}', '{"a": 2, "b": 3}', "3"]),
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
