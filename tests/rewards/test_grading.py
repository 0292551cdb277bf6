"""Thinking in each family's markup, options with a value, units, and decimals that were cut."""

from decimal import ROUND_DOWN, ROUND_HALF_UP, Context

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_grpo.grading import answers, equality
from lora_grpo.grading.thinking import opened_thought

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
