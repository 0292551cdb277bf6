"""Reading answers as models write them: in prose, after thinking, as options, with units, and with decimals cut."""

from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, lines

from lora_grpo.grading import answers, equality, notation
from lora_grpo.grading.thinking import opened_thought
from rewards import accuracy, brevity, format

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
    (
        "42",
        [
            "<answer>After 3 days she has 42.</answer>",
            "<answer>42 marbles</answer>",
            "The answer is 42!",
            "Answer: 42 (6 * 7)",
        ],
    ),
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


@pytest.mark.parametrize("case", lines(ROOT / "tests/grading.jsonl"), ids=lambda case: case["kind"])
def test_accuracy_on_faults_that_other_graders_had(case):
    """The right values are model-labelled."""
    assert accuracy(case["reply"], case["gold"], {}) == case["accuracy"]


PIECES = st.sampled_from(
    [*"{}$.,-/ \n=0123e^", r"\boxed{", "####", "answer is", r"\frac", "</think>", "<answer>", "²", "٣"]
)
NOISE = st.lists(PIECES | st.text(max_size=3), max_size=30).map("".join)
BRACED = st.recursive(
    st.text("ab1+", min_size=1), lambda inner: st.tuples(inner, inner).map(lambda p: f"{p[0]}{{{p[1]}}}")
)


@given(NOISE, BRACED)
def test_the_last_box_is_read_whole_whatever_comes_before(noise, content):
    assert answers.extract(rf"{noise} So \boxed{{{content}}}.") == content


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


@pytest.mark.parametrize("piece", ["{", r"\boxed{", "1,", "9", "1 or ", " ", "answer is ", "#### ", "$1", "a"])
def test_a_huge_reply_is_scored_and_slow_patterns_see_only_a_little_of_it(piece, monkeypatch):
    def bounded(function):
        def checked(text, *more):
            assert len(text) <= 500
            return function(text, *more)

        return checked

    for module, name in [(notation, "clean"), (notation, "has_prose"), (notation, "quantity"), (answers, "_values")]:
        monkeypatch.setattr(module, name, bounded(getattr(module, name)))
    monkeypatch.setattr(equality, "verify", bounded(lambda answer, gold: False))
    huge = piece * 20_000
    for form in ("%s", r"\boxed{%s}", "<answer>%s</answer>", "The answer is %s", "#### %s"):
        assert accuracy(form % huge, "18", {}) == 0
    for ending in (r"\boxed{18}", "<answer>It is 18.</answer>", "\n#### 18"):
        assert accuracy(f"{huge}. {ending}", "18", {}) == 1


@pytest.mark.slow
def test_endless_gradings_end_and_free_their_graders(monkeypatch):
    monkeypatch.setattr(equality, "_TIME_LIMIT", 2)
    with ThreadPoolExecutor(8) as pool:
        endless = [pool.submit(accuracy, r"\boxed{9^{9^{9^9}}}", r"\sqrt{2}", {}) for _ in range(5)]
        right = pool.submit(accuracy, r"\boxed{\sqrt{8}}", r"2\sqrt{2}", {})
        assert [future.result(120) for future in endless] == [0] * 5 and right.result(120) == 1
    assert accuracy(r"\boxed{9^9^9^9}", "2", {}) == 0 and accuracy(r"\boxed{\sqrt{4}}", "2", {}) == 1


# What opens a thought, what stands between it and the answer, and what may follow the answer.
MARKUP = {
    "qwen": ("<think>", "</think>", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "gemma4": ("<|channel>thought", "<channel|>", ""),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|end|>"),
    "muse": ("to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", ""),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
}


@pytest.mark.parametrize(("opens", "closes", "ends"), MARKUP.values(), ids=MARKUP)
def test_thinking_is_not_the_answer(opens, closes, ends):
    for start in (opens, ""):  # or the template wrote it
        reply = start + r"Maybe \boxed{Porto}." + closes + "Lisbon" + ends
        assert answers.is_right(reply, "Lisbon") and not answers.is_right(reply, "Porto")
    assert answers.extract(opens + r"Maybe \boxed{5}") is None


@pytest.mark.parametrize(("opens", "closes", "ends"), MARKUP.values(), ids=MARKUP)
def test_a_thought_that_the_prompt_opened_is_found(opens, closes, ends):
    assert opened_thought(f"Q {opens}\n", "Hm") == opens
    assert opened_thought(f"Q {opens}\nOkay,", "Okay, hm") == opens  # --reply_prefix
    assert opened_thought(f"Q {opens}", f"{opens}Hm") == ""
    assert opened_thought(f"Q {opens}\n{closes}", "5") == ""
    assert opened_thought(f"Begin with {opens}.\nassistant\n", "5") == ""


def test_only_the_final_channel_is_an_answer():
    assert answers.extract('<|channel|>commentary to=functions.add<|message|>{"a": 5}') is None
    assert answers.is_right('<|channel|>final <|constrain|>json<|message|>{"a": 5}', '{"a": 5}')


@pytest.mark.parametrize(
    "gold", [r"\textbf{(B) } 6", r"\textbf{(B)}\ 6", r"$\mathrm{(B) \ } 6$", r"\text{\textbf{(B)} 6}", "B. 6", "B) 6"]
)
def test_a_gold_with_a_letter_and_a_value_takes_either_or_both(gold):
    right = ["B", "(b)", "option B", "6", "6.0", "(B) 6", r"\textbf{(B)}~6", "B: 6 apples"]
    wrong = ["A", "7", "(A) 6", "(B) 7", "A or B", "(B) 6 or (C) 7", "2B", "x + B"]
    for form in (r"\boxed{%s}", "The answer is %s."):
        assert [answer for answer in right + wrong if answers.is_right(form % answer, gold)] == right


# A gold answer, the boxed answers that match it, and those that do not.
BOXED = [
    (r"\textbf{(C) \frac{1}{2}}", ["C", "0.5", "(C) 1/2"], ["2", "(C) 2"]),
    ("B. Paris", ["B", "paris", "(B) Paris"], ["A", "London", "B. London"]),
    ("6", [r"\textbf{(B) } 6"], ["B", "(B) 7", "(A) 5 or (B) 6"]),
    ("E. coli", ["e. coli"], ["E"]),
    ("J. K. Rowling", ["J.K. Rowling"], ["J"]),
    ("A:B", ["A : B"], ["A", "B"]),
    ("(A), (C)", ["(A), (C)"], ["A", "C"]),
    ("5 km/h", ["5", "5 kph", "5 kilometres per hour", r"5\,\text{km}/\text{h}", "5 km h^{-1}"], ["5 km", "5 mph"]),
    ("9.8 m/s^2", ["9.8 m/s²", "9.8 meters per second squared", r"9.8 \mathrm{m/s^{2}}"], ["9.8 m/s", "9.8 ms"]),
    ("5 cm^2", ["5 square centimeters", "5 sq cm", r"5 \text{ cm}^2"], ["5 cm", "5 cubic cm", "5 square units"]),
    ("5 feet", ["5 ft", "5 foot", "5 feet long"], ["5 in", "5 square feet"]),
    ("5 boxes", ["5 box", "5 boxes in all", "5 boxes per day"], ["5 bags"]),
    ("5 dollars per day", ["5 dollars", "5 dollars/day"], ["5 dollars per week"]),
    ("5 degrees Celsius", ["5 degrees"], ["5 degrees Fahrenheit"]),
    ("2 million km", ["2000000 kilometers"], ["2 km", "2 million miles"]),
    (r"2\sqrt{2} km/h", [r"\sqrt{8} kph"], [r"2\sqrt{2} km/s"]),
    ("18", ["18.000000", "18.000000000000004"], ["18.000001", "17.9999999"]),
    ("1000000.0", ["1000000"], ["1000000.0000001", r"\frac{3000001}{3}"]),
    ("1/2", ["0.5000000"], ["0.5000001", "1500001/3000000"]),
    ("1/1000003", ["9.99997e-7"], ["1/1000004"]),
    ("1234567.89", ["1,234,567.890"], ["1234567.9"]),
    ("8/9", ["0.888888", "0.888889"], ["0.88889", "0.888887"]),
    ("0.333333", ["1/3", "0.33333333"], ["0.333334"]),
    ("0.30000000000000004", ["0.3"], ["0.31"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), BOXED, ids=[case[0] for case in BOXED])
def test_boxed_answers(gold, right, wrong):
    assert [answer for answer in right + wrong if answers.is_right(rf"\boxed{{{answer}}}", gold)] == right


@pytest.mark.parametrize(
    "form", ["The answer is %s.", "After 5 hours it goes at %s, I think", "<answer>It is %s</answer>"]
)
def test_a_measure_counts_in_a_sentence_too(form):
    right = ["5 km/h", "$5$ km per hour", "5 km an hour", "5 in all", "5 or so"]
    wrong = ["5 km/s", "5km", "5 miles per hour", "5 square km"]
    assert [answer for answer in right + wrong if answers.is_right(form % answer, "5 km/h")] == right
    assert all(answers.is_right(form % answer, "5") for answer in right + wrong)


@given(st.integers(1, 10**4), st.sampled_from([3, 7, 11, 13, 81, 997]), st.sampled_from([ROUND_DOWN, ROUND_HALF_UP]))
def test_six_digits_stand_for_a_fraction_and_other_digits_do_not(whole, divisor, rounding):
    six, five = (Context(digits, rounding).divide(whole * divisor + 1, divisor) for digits in (6, 5))
    gold = f"{whole * divisor + 1}/{divisor}"
    assert equality.equal(str(six), gold) == (six != whole)
    assert not equality.equal(str(five), gold) and not equality.equal(
        str(six * Context().create_decimal("1.0001")), gold
    )
