"""Multiple choice: the layouts of public data sets, and the ways in which an answer names a choice."""

import sys

import pytest
from support import write_lines

import prompts
from lora_grpo import addons
from lora_grpo.errors import RunError
from options import Options
from policy import describe

PRIMES = ["8", "9", "11", "15"]
LETTERED = "Prime?\nA. 8\nB. 9\nC. 11\nD. 15"


@pytest.fixture(scope="module")
def load(llama, tmp_path_factory):
    base, file = describe(Options(pretrain=str(llama), dtype="fp32")), tmp_path_factory.mktemp("choices") / "d.jsonl"
    return lambda rows, **flags: prompts.load(Options(prompt_data=str(write_lines(file, rows)), **flags), base)[1].train


def asks(question):
    return f"<bos>user: {question}<end>assistant: "


@pytest.mark.parametrize(
    "rows",
    [
        [{"choices": PRIMES, "answer": 2}, {"choices": PRIMES, "answer": 0}],
        [{"options": PRIMES, "answer": "2"}, {"options": PRIMES, "answer": "0"}],
        [{"choices": PRIMES, "answer": 3}, {"choices": PRIMES, "answer": 4}],
        [{"options": [8, 9, 11, 15], "answer": "(c)"}],
        [{"options": "['8' '9' '11' '15']", "answer": "C"}],
        [{"options": ["A)8", "B)9", "C)11", "D)15"], "answer": "C"}],
        [{"options": dict(zip("ABCD", PRIMES, strict=True)), "answer": "C"}],
        [{"choices": {"text": PRIMES, "label": ["1", "2", "3", "4"]}, "answerKey": "3"}],
        [dict(zip("ABCD", PRIMES, strict=True)) | {"answer": "C"}],
        [{"question": LETTERED, "choices": PRIMES, "answer": "C"}],
    ],
)
def test_choices_stand_in_the_prompt_and_the_gold_is_a_letter(load, rows):
    prompt = load([{"question": "Prime?"} | row for row in rows])[0]
    assert (prompt.text, prompt.answer, prompt.alternatives) == (asks(LETTERED), "C", ("C", "11"))


def test_a_gold_that_is_a_choices_text_stays_and_its_letter_counts_too(load):
    prompt = load([{"question": "Prime?", "choices": PRIMES, "answer": "11"}])[0]
    assert (prompt.text, prompt.answer, prompt.alternatives) == (asks(LETTERED), "11", ("11", "C"))


def test_an_index_that_could_count_from_0_or_1_is_never_read_in_silence(load):
    with pytest.raises(RunError, match="d.jsonl.*index from 0 or an index from 1.*--label_key"):
        load([{"question": "Prime?", "choices": PRIMES, "answer": 2}])
    with pytest.raises(RunError, match="choice's text or an index from 0"):
        load([{"question": "Even?", "choices": [2, 3, 5, 7], "answer": 2}])
    with pytest.raises(RunError, match="line 3: the answer '7' is none of the choices"):
        load([{"question": "Prime?", "choices": PRIMES, "answer": index} for index in (0, 2, 7)])


def test_a_prompt_template_places_the_choices(load):
    row = {"question": "Prime?", "choices": PRIMES, "answer": "C"}
    assert load([row], prompt_template="Q: {question}\n{choices}")[0].text == asks(f"Q: {LETTERED}")


@pytest.mark.parametrize("more", [{"a": 1, "b": 2, "c": 3, "d": 4}, {"options": {"strict": True}}])
def test_columns_that_only_look_like_choices_are_not_shown(load, more):
    prompt = load([{"question": "Q", "answer": 4} | more])[0]
    assert (prompt.text, prompt.answer, prompt.alternatives) == (asks("Q"), "4", ())


@pytest.mark.parametrize("choices", [{"choices": PRIMES}, dict(zip("ABCD", PRIMES, strict=True))])
def test_without_the_add_on_choices_get_one_message_unless_a_template_leaves_them_out(load, choices, monkeypatch):
    monkeypatch.delattr(addons, "choices", raising=False)
    monkeypatch.setitem(sys.modules, "lora_grpo.addons.choices", None)
    rows = [{"question": "Prime?", "answer": "C"} | choices]
    with pytest.raises(RunError, match="multiple choice .* needs an add-on"):
        load(rows, skip_bad_rows=True)
    assert load(rows, prompt_template="{question}")[0].text == asks("Prime?")
