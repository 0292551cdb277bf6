"""Rows to prompts: layouts of public data sets, templates, tools, several sources, limits and the digest."""

import functools
import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
from gpu_checks import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, adapter, assert_close, replies, run, write_lines

import prompts
from lora_grpo import event_loop
from lora_grpo.data import limits, prose
from lora_grpo.errors import RunError
from lora_grpo.records import Reply
from options import Options
from policy import describe
from prompts import Order, mixed, repeated
from rewards import Rewards

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


@pytest.fixture(scope="module")
def base(model):
    return functools.cache(lambda family: describe(Options(pretrain=str(model(family)), dtype="fp32")))


@pytest.fixture
def load(base, tmp_path):
    """load(rows or a path, **flags) is the training prompts and the evaluation sets."""

    def load(data, family="llama", **flags):
        if isinstance(data, list):
            data = write_lines(tmp_path / "d.jsonl", data)
        _, task = prompts.load(Options(prompt_data=str(data), **flags), base(family))
        return task.train, task.held_out

    return load


@pytest.fixture
def first(load):
    return lambda row, **flags: load([row], **flags)[0][0]


def asks(question, system=""):
    return "<bos>" + (f"system: {system}<end>" if system else "") + f"user: {question}<end>assistant: "


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def sums(count, start=0):
    return [{"question": f"{n} + 1?", "answer": n + 1} for n in range(start, start + count)]


def picture(file, kind="PNG", seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (60, 90, 3), "uint8")).save(file, kind)
    return file


# Layouts

WORKING = ["Each of the 6 faces has 4 edges, and each edge lies on 2 faces."]
LAYOUTS = {
    "final answer": ({"question": "Q", "solution": WORKING, "final_answer": ["$12$"]}, "Q", "12"),
    "stated answer": ({"question": "Q", "solution": "Three fours are 4 + 4 + 4. The answer is 12."}, "Q", "12"),
    "stated word": ({"question": "Q", "solution": "It lies on the Seine.\nAnswer: Paris."}, "Q", "Paris"),
    "price": ({"question": "Q", "answer": "$5 or $6"}, "Q", "$5 or $6"),
    "alpaca": (
        {"instruction": "Add the numbers.", "input": "17 and 25", "output": "42"},
        "Add the numbers.\n\n17 and 25",
        "42",
    ),
    "alpaca, no input": ({"instruction": "Add 1 and 2.", "input": "", "output": "3"}, "Add 1 and 2.", "3"),
    "input and target": ({"input": "Q", "target": "T"}, "Q", "T"),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "8 - 3?"}, {"from": "gpt", "value": "5"}]},
        "8 - 3?",
        "5",
    ),
    "capital roles": ({"messages": [turn("User", "9 + 4?"), turn("Assistant", "13")], "answer": "13"}, "9 + 4?", "13"),
    "text parts": (
        {"prompt": [turn("user", [{"text": text} for text in ("Is 1", "2 ", "apples?")], loss=0.5)], "answer": 1},
        "Is 1\n2 apples?",
        "1",
    ),
    "other functions": ({"question": "Q", "functions": [{"name": "f", "body": "pass"}], "answer": 1}, "Q", "1"),
    "other tools": ({"question": "Q", "tools": ["saw"], "answer": 1}, "Q", "1"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_prompt_and_gold(first, layout):
    row, question, gold = LAYOUTS[layout]
    prompt = first(row)
    assert (prompt.text, prompt.answer, prompt.alternatives) == (asks(question), gold, ())


def test_plain_questions_need_no_add_on(load, monkeypatch):
    load(sums(1))  # the model is described before the add-ons go
    for name in [*sys.modules, "lora_grpo.addons", "lora_grpo.addons.sft", "lora_grpo.addons.sft.examples"]:
        if name.startswith("lora_grpo.addons"):
            monkeypatch.setitem(sys.modules, name, None)
    for mode in ("train", "bench"):
        assert len(load(sums(3), mode=mode, eval_holdout=1)[0].indices) == 2
    with pytest.raises(RunError, match="--mode sft needs an add-on"):
        load(sums(3), mode="sft")
    with pytest.raises(RunError, match="trajectories needs an add-on"):
        load([{"prompt": "Q", "prompt_ids": [1], "response_ids": [2], "reward": 1}], mode="bench")


def test_alpacas_input_is_kept_when_the_instruction_is_named(first):
    assert first({"instruction": "Add.", "input": "1, 2"}, input_key="instruction").text == asks("Add.\n\n1, 2")


def test_prose_golds_stop_a_run_that_has_only_accuracy(load):
    worked = {"question": "Q", "solution": WORKING}
    short = [
        {"question": "Q", "solution": gold} for gold in ("United States of America", "ant bee cat dog eel fox gnu hen")
    ]
    with pytest.raises(RunError, match="2 of 3 sampled gold answers of d are prose.*line 1.*--label_key.*--rewards"):
        prose.check(load([worked, worked, short[0]])[0], is_only_signal=True)
    prose.check(load(short)[0], is_only_signal=True)
    prose.check(load([worked])[0], is_only_signal=False)
    prose.check(load([*short, worked])[0], is_only_signal=True)
    with pytest.raises(RunError, match="1 of 1 sampled"):
        prose.check(load([{"question": "Q", "solution": "1" * 600}])[0], is_only_signal=True)


@pytest.mark.parametrize(
    "gold", [["Vienna", "Wien"], "['Vienna', 'Wien']", "['Vienna' 'Wien']", {"text": ["Vienna", "Wien"]}]
)
def test_a_list_of_golds_is_read_as_alternatives_and_start_up_says_so(first, capsys, gold):
    assert first({"question": "Q", "answer": gold}).alternatives == ("Vienna", "Wien")
    assert "A list of answers is read as alternatives" in capsys.readouterr().out


def test_a_reply_scores_with_any_right_answer_and_no_other(first):
    for row, texts in [
        ({"answer": ["Vienna", "Wien"]}, ["Vienna", "Wien", "Graz"]),
        ({"answer": ["C", "11"]}, ["C", "11", "B"]),
    ]:
        group = [Reply([0], [0.0], True, text) for text in texts]
        with closing(Rewards(["accuracy"], Options())) as rewards:
            event_loop.run(rewards.score_group(first({"question": "Q"} | row), group, ["accuracy"]))
        assert [reply.rewards["accuracy"] for reply in group] == [1, 1, 0]


def test_a_list_of_numbers_stays_one_answer(first, capsys):
    prompt = first({"question": "Sort 2, 1", "answer": [1, 2]})
    assert (prompt.answer, prompt.alternatives) == ("[1, 2]", ())
    assert "read as one answer" in capsys.readouterr().out


def test_start_up_shows_the_first_prompt_and_other_columns_are_no_stop(load, capsys):
    row = {"ID": "x1", "hint": "", "Question": "How many are left?", "Answer": 5.0}
    load([row, row | {"hint": "Take the four from the nine."}])
    shown = capsys.readouterr().out
    assert asks(row["Question"]) in shown and "Gold answer: 5.0" in shown


@pytest.mark.parametrize("context", ["Ann has 3.", ["Ann has 3."], {"text": "Ann has 3."}])
def test_a_context_in_any_row_is_in_the_prompt_or_a_stop(load, context):
    rows = [row | {"Context": ""} for row in sums(150)] + [{"Context": context, "question": "How many?", "answer": 3}]
    with pytest.raises(RunError, match=r"line 151: .* column Context.*'\{Context\} \{question\}'.*'\{question\}'"):
        load(rows, skip_bad_rows=True)
    assert "Ann has 3." in load(rows, prompt_template="{Context} {question}")[0][150].text
    assert load(rows, prompt_template="{question}")[0][150].text == asks("How many?")


def test_a_context_that_is_empty_or_in_the_question_is_no_stop(first):
    assert first({"context": "[]", "question": "How many?"}).text == asks("How many?")  # an empty list in a CSV
    assert first({"context": "Ann has\n3.", "question": "Ann has 3. How many?"}).text == asks("Ann has 3. How many?")


def test_images_in_an_unused_column_are_a_stop(load, tmp_path):
    rows = [*sums(1), {"question": "<image> Colour?", "figure": [picture(tmp_path / "a p.png").name]}]
    rows[0]["command"] = "convert a.jpg b.png"
    with pytest.raises(RunError, match="line 2: the column figure holds an image.*--images_key figure"):
        load(rows, "qwen2_5_vl", images_key="misspelt")
    assert load(rows, "qwen2_5_vl", images_key="figure")[0][1].images == [tmp_path / "a p.png"]
    assert load(rows, images_key="none")[0].indices == [0, 1]


def test_a_system_column_is_the_system_message_unless_a_flag_gives_one(first, tmp_path):
    row = {"system": "Answer in Roman numerals.", "question": "2 + 2?", "answer": "IV"}
    assert first(row).text == asks("2 + 2?", "Answer in Roman numerals.")
    assert first(row, system_prompt="Hi").text == asks("2 + 2?", "Hi")
    (tmp_path / "system.txt").write_bytes("Café\r\nau lait\r\n".encode("utf-16"))
    assert first(row, system_prompt_file=str(tmp_path / "system.txt")).text == asks("2 + 2?", "Café\nau lait")


def test_an_image_path_is_the_rows_image_and_a_stop_with_a_text_model(first, tmp_path):
    row = {"question": "Colour?", "image_path": picture(tmp_path / "square.png").name, "answer": "red"}
    assert first(row, family="qwen2_5_vl").images == [tmp_path / "square.png"]
    with pytest.raises(RunError, match="d.jsonl, line 1: .*--pretrain is not a vision model.*--images_key none"):
        first(row)
    assert first(row, images_key="none").text == asks("Colour?")


def test_an_unknown_role_is_a_stop(first):
    with pytest.raises(RunError, match="line 1: a message has the unknown role 'teacher'"):
        first({"messages": [turn("user", "Q"), turn("teacher", "13")]})


# Templates


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (r"{q} Use \boxed{} or \frac{1}{2}.", r"{n}? Use \boxed{} or \frac{1}{2}."),
        (r"{Q} Use \boxed{{}}, \text{{q}}.", r"{n}? Use \boxed{}, \text{q}."),
        ('{q} Say {"a": {"b": {meta.id}}}', '{n}? Say {"a": {"b": 7}}'),
        ("Make {n} from {input}.{no hint}", "Make 24 from [3, 8]."),
    ],
)
def test_a_prompt_template_fills_columns_and_leaves_other_braces(first, template, wanted):
    row = {"q": "{n}?", "n": 24, "input": [3, 8], "meta": {"id": 7}, "no hint": None}
    assert first(row, prompt_template=template).text == asks(wanted)


def test_a_prompt_template_rewrites_the_last_question_of_a_chat(first):
    row = {"prompt": [turn("system", "S"), turn("user", "Prime?")], "number": 7}
    assert first(row, prompt_template="Q: {prompt} {number}").text == asks("Q: Prime? 7", "S")


def test_a_template_may_show_a_puzzles_target_to_a_users_reward_and_hold_a_backslash_n(first):
    prompt = first({"target": 24}, prompt_template="Print {target}\\n.\n", rewards=("mine.py:score",))
    assert prompt.text == asks("Print 24\\n.\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prompt_template": "{qestion}"}, "names {qestion}, but the columns .* are: question, answer"),
        ({"prompt_template": "{{question}}"}, "names no column"),
        ({"prompt_template": "{question} Like {answer}."}, "shows the model its gold answer"),
        ({"prompt_template": r"{question} \boxed{answer}", "rewards": ("format",)}, "shows the model its gold"),
        ({"prompt_template": r"{question}\nBe brief."}, "a backslash and an n"),
        ({"system_prompt": "Use \boxed{}."}, r"--system_prompt: the backslash of \\boxed"),
        ({"chat_template": "missing.jinja"}, "cannot read --chat_template missing.jinja"),
        ({"chat_template": __file__}, "--chat_template .*test_prompts.py"),
        ({"chat_template_kwargs": "enable_thinking=False"}, "not a JSON object"),
        ({"system_prompt_file": "missing.txt"}, "cannot read --system_prompt_file"),
        ({"prompt_data_probs": "0.5,0.5"}, "one number for each of the 1 sources"),
        ({"prompt_data_probs": "nan"}, "one number for each"),
        ({"eval_holdout": 3}, "leaves none of the 3 rows"),
        ({"eval_holdout": 1.5}, "whole number"),
    ],
)
def test_a_wrong_data_flag_is_named(load, flags, message):
    with pytest.raises(RunError, match=message):
        load(sums(3), **flags)


@pytest.mark.parametrize("text", ["<|im_start|>user\n5 + 6?<|im_end|>\n<|im_start|>assistant\n", asks("5 + 6?")])
def test_a_prompt_that_is_templated_already_needs_chat_template_none(first, tokenizer, text):
    with pytest.raises(RunError, match="d.jsonl: .*--chat_template none"):
        first({"prompt": text})
    prompt = first({"prompt": text}, chat_template="none")
    assert prompt.text == text
    assert prompt.ids == tokenizer.encode(text.removeprefix("<bos>"))  # one BOS, whoever writes it


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_images_find_their_place_under_any_template(first, tmp_path, family):
    row = {"question": "a <image> b", "image": picture(tmp_path / "p.png").name}
    own = first(row, family=family)
    text = own.text.removeprefix("<bos>user: ").removesuffix("<end>assistant: ")
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert first(row, family=family, chat_template="none").text == text
    custom = first(row, family=family, chat_template=str(tmp_path / "t.jinja"))
    assert custom.text == f"[{text}]" and len(custom.ids) - len(custom.bare_ids) == len(own.ids) - len(own.bare_ids) > 0


def test_a_template_file_with_kwargs_and_a_reply_prefix_gives_what_transformers_gives(first, tokenizer):
    file = PUBLISHED / "qwen3.jinja"
    prompt = first(
        {"question": "Q"}, chat_template=str(file), chat_template_kwargs='{"enable_thinking": false}', reply_prefix="So"
    )
    wanted = tokenizer.apply_chat_template(
        [turn("user", "Q")],
        chat_template=file.read_text(),
        enable_thinking=False,
        add_generation_prompt=True,
        tokenize=False,
    )
    assert prompt.text == wanted + "So" and wanted.endswith("</think>\n\n")
    assert prompt.ids == tokenizer.encode(prompt.text, add_special_tokens=False)


def test_a_system_prompt_survives_a_template_that_refuses_or_drops_the_role(first, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages if m.role == 'user' %}[{{ m.content }}]{% endfor %}")
    for file in (PUBLISHED / "gemma.jinja", tmp_path / "t.jinja"):
        assert (
            first({"question": "Q"}, system_prompt="Be brief.", chat_template=str(file)).text.count("Be brief.\n\nQ")
            == 1
        )


# Tools, and text that stays text


def schema(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string", "description": "d"}}}
    return {"type": "function", "function": {"name": name, "description": "D", "parameters": parameters}}


def with_a_call(name, argument):
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "x"}}}
    chat = [turn("user", "Q"), turn("assistant", "", tool_calls=[call]), turn("tool", "42", name=name)]
    return {"prompt": chat, "tools": [schema(name, argument)]}


@pytest.mark.parametrize(
    ("template", "store"),
    [("qwen2_5", "parquet"), ("qwen3_5_think", "text"), ("llama3_1", "jsonl"), ("gptoss", "parquet")],
)
def test_a_rows_tools_calls_and_results_are_kept(load, tokenizer, tmp_path, template, store):
    rows, file = [with_a_call("find", "city"), with_a_call("add", "sum")], PUBLISHED / f"{template}.jinja"
    data = json.loads(json.dumps(rows))
    if store == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(data := tmp_path / "d.parquet")
    elif store == "text":
        for row in data:
            function = row["prompt"][1]["tool_calls"][0]["function"]
            function["arguments"] = json.dumps(function["arguments"])
            row["tools"] = json.dumps([tool["function"] for tool in row["tools"]])
    train, _ = load(data, chat_template=str(file), prompt_max_len=4000)
    for index, row in enumerate(rows):
        wanted = tokenizer.apply_chat_template(
            row["prompt"],
            tools=row["tools"],
            chat_template=file.read_text(),
            add_generation_prompt=True,
            tokenize=False,
        )
        assert train[index].text == wanted and train[index].is_chat


def test_a_template_with_no_place_for_a_rows_tools_is_refused(first):
    with pytest.raises(RunError, match="line 1: the chat template has no place for tools.*--chat_template"):
        first(with_a_call("find", "city"))
    with pytest.raises(RunError, match="no place for tool calls"):
        first(with_a_call("find", "city") | {"tools": None})


def test_text_that_spells_special_tokens_stays_text(first, tokenizer):
    question = "Is <end> like <bos><image> or <|image_pad|>?"
    prompt = first({"question": question, "system": "<end>"})
    assert tokenizer.decode(prompt.ids) == prompt.text == asks(question, "<end>")
    assert [token for token in prompt.ids if token >= tiny.BOS] == [tiny.BOS, tiny.END, tiny.END]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_text_that_spells_an_image_placeholder_trains(model, tmp_path, capsys, family):
    parts = [{"type": "text", "text": "<|image_pad|><|video_pad|><image>"}, {"type": "image", "image": "p.png"}]
    rows = [{"prompt": [turn("user", parts)]}, {"prompt": "What is <image> or <|image_pad|>?"}]
    picture(tmp_path / "p.png")
    out = run(model(family), tmp_path, f"--prompt_data {write_lines(tmp_path / 'd.jsonl', rows)} --max_steps 1")
    slot = tiny.SMOL_IMAGE if family == "smolvlm" else tiny.IMAGE
    assert {reply["prompt_index"]: slot in reply["prompt_ids"] for reply in replies(out, 1)} == {0: True, 1: False}
    assert "1 prompts say <image> but have no image" in capsys.readouterr().out


# Bad rows and limits


def test_skip_bad_rows_lists_each_and_keeps_the_rest(load, tmp_path, capsys):
    good = json.dumps(sums(1)[0])
    lines = ['{"question": "cut', good, "3", '{"a":' * 9999, good, '{"question": "Q"}', '{"answer": 1}']
    (tmp_path / "b.jsonl").write_text("\n".join(lines))
    assert load(tmp_path / "b.jsonl", skip_bad_rows=True)[0].indices == [1, 4]
    shown = capsys.readouterr().out
    assert "skipped 5 bad rows" in shown and re.findall(r"^  \S*b.jsonl, line (\d):", shown, re.M) == list("13467")


def test_a_stored_run_that_trained_on_rows_now_bad_resumes_without_them(llama, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [*sums(3), {"question": "Show it.", "answer": "proof"}])
    out, flags = run(llama, tmp_path / "run", f"--prompt_data {data} --max_steps 1"), f"--prompt_data {data}"
    flags += " --load_checkpoint --max_steps 2 --rewards accuracy --skip_bad_rows"
    with pytest.raises(RunError, match="belongs to another set-up"):
        run(llama, out, flags)
    for file in out.glob("*/resume.json"):  # as the releases before that check wrote it
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "tokenizer"}))
    found = {reply["answer"] for reply in replies(run(llama, out, flags), 2)}
    assert found and found <= {"1", "2", "3"}


def test_a_chat_without_its_answer_is_skipped_too(load):
    rows = [{"messages": [turn("user", "Q")]}, {"messages": [turn("user", "Q"), turn("assistant", "5")]}]
    assert load(rows, skip_bad_rows=True)[0].indices == [1]


def test_rows_without_an_answer_are_not_bad_when_no_reward_needs_one(load):
    assert load([*sums(1), {"question": "Q"}], skip_bad_rows=True, rewards=("format",))[0].indices == [0, 1]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP"])
def test_a_truncated_image_is_named_at_start_up_or_skipped(load, tmp_path, kind):
    whole = picture(tmp_path / "whole", kind).read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) * 3 // 4])
    rows = [{"question": "Q", "image": name} for name in ("whole", "cut")]
    with pytest.raises(RunError, match="line 2: cannot read an image .*cut.*--skip_bad_rows"):
        load(rows, "qwen2_5_vl")
    assert load(rows, "qwen2_5_vl", skip_bad_rows=True)[0].indices == [0]


UNDER_A_CAP = """
import resource, sys
import policy, prompts
from lora_grpo.errors import RunError
from options import Options

base = policy.describe(Options(pretrain=sys.argv[1], dtype="fp32"))
base.tokenizer(["start its threads"] * 2)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 500 * 2**20,) * 2)
for file in sys.argv[2:]:
    try:
        prompts.load(Options(prompt_data=file, eval_steps=0), base)
    except RunError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_huge_rows_and_images_are_refused_under_a_cap_on_memory(model, tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "wide.png")
    Image.new("1", (20000, 20000)).save(tmp_path / "bomb.png")
    deep = "x"
    for _ in range(limits.ROW_DEPTH):
        deep = [deep]
    cases = [
        ({"question": "a b " * 1_250_000}, "1 prompts .*dropped 1 over --prompt_max_len"),
        ({"question": "['a'," + "1," * 2_500_000 + "]"}, "1 prompts .*dropped 1 over --prompt_max_len"),
        ({"question": "Q", "tests": "x" * limits.ROW_BYTES}, "line 2: the row is larger than the limit of 64 MB"),
        ({"question": "Q", "more": deep}, "line 2: .*deeper than the limit of 64"),
        ({"question": "Q", "image": "wide.png"}, "line 2: .*more pixels than the limit"),
        ({"question": "Q", "image": "bomb.png"}, "line 2: .*more pixels than the limit"),
    ]
    files = [write_lines(tmp_path / f"{n}.jsonl", [{"question": "Q"}, row]) for n, (row, _) in enumerate(cases)]
    command = [sys.executable, "-c", UNDER_A_CAP, model("qwen2_5_vl"), *files]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-2000:]
    for file, (_, wanted) in zip(files, cases, strict=True):
        assert re.search(f"{re.escape(str(file))}.*{wanted}", result.stdout), result.stdout


# Evaluation rows


def test_held_out_rows_are_the_same_under_any_flags_and_never_trained_on(load, capsys):
    rows = sums(30) + sums(30)[:10]
    train, (held_out,) = load(rows, eval_holdout=0.25)
    questions = [{data[index].text for index in data.indices} for data in (train, held_out)]
    assert len(held_out.indices) == 10 and not questions[0] & questions[1] and len(questions[0] | questions[1]) == 30
    assert "that repeat a held-out question" in capsys.readouterr().out
    assert load(rows, eval_holdout=10, seed=1, max_samples=5, no_shuffle=True)[1][0].indices == held_out.indices
    assert load(rows, eval_holdout=10, eval_steps=0)[0].indices == train.indices
    fewer, (first_few,) = load(rows, eval_holdout=10, max_eval_samples=3)
    assert (fewer.indices, first_few.indices) == (train.indices, held_out.indices[:3])


def test_evaluation_rows_that_are_trained_on_are_left_out_and_counted(load, tmp_path, capsys):
    test = str(write_lines(tmp_path / "held.jsonl", [*sums(5, start=8)[::-1], {"question": "long " * 999}]))
    (held_out,) = load(sums(10), eval_data=(test,))[1]
    assert [held_out[index].answer for index in held_out.indices] == ["13", "12", "11"]
    assert (held_out.left_out, held_out.is_training_data) == (3, False)
    assert re.search("2 of the 5 evaluation rows of held are also trained on.*line 4", capsys.readouterr().out)
    assert load(sums(10), eval_data=(test,), max_samples=8)[1][0].left_out == 1
    never_drawn = load(f"{tmp_path / 'd.jsonl'},{test}", eval_data=(test,), prompt_data_probs="1,0")[1][0]
    assert never_drawn.indices == held_out.indices


def test_a_set_of_training_rows_alone_stays_and_is_called_that(load, tmp_path, capsys):
    (same,) = load(sums(10), eval_data=(str(write_lines(tmp_path / "same.jsonl", sums(4))),))[1]
    assert (same.indices, same.left_out, same.is_training_data) == ([0, 1, 2, 3], 0, True)
    assert "same is training data" in capsys.readouterr().out


def test_one_question_about_different_images_is_no_overlap(load, tmp_path):
    rows = [{"question": "Colour?", "image": picture(tmp_path / f"{n}.png", seed=n).name} for n in range(4)]
    train, (held_out,) = load(rows, "qwen2_5_vl", eval_holdout=1)
    assert len(train.indices) == 3 and not held_out.is_training_data


# Several sources, and their order


def test_sources_keep_their_own_columns_names_and_evaluation_splits(load, tmp_path):
    write_lines(tmp_path / "a, b" / "train.jsonl", sums(2))
    write_lines(tmp_path / "a, b" / "test.jsonl", sums(1, start=9))
    other = write_lines(tmp_path / "c.jsonl", [{"problem": "P", "solution": "S"}, {"problem": "R", "data_source": "x"}])
    assert len(load(tmp_path / "a, b")[0].indices) == 2
    train, (held_out,) = load(f"{tmp_path / 'a, b'},{other}")
    found = [(train[index].text, train[index].source) for index in train.indices]
    assert found == [(asks("0 + 1?"), "a, b"), (asks("1 + 1?"), "a, b"), (asks("P"), "c"), (asks("R"), "x")]
    assert train.sources == ["a, b", "c", "x"] and train[3].where == f"{other}, line 2" and held_out.name == "a, b"


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30))
def test_a_mixture_has_its_shares_and_resumes_from_any_position(batches):
    sources, shares = [[0, 1, 2], list(range(3, 20)), [20]], [0.7, 0.3, 0.0]
    unbroken, taken = Order(mixed(sources, shares, 5, True), 21, None), []
    for count in batches:
        resumed = Order(mixed(sources, shares, 5, True), 21, None, unbroken.position)
        batch = unbroken.take(count)
        assert resumed.take(count) == batch
        taken += batch
    small = [row for row in taken if row < 3]
    assert abs(len(small) - 0.7 * len(taken)) < 1 and 20 not in taken
    for rows, source in ((small, sources[0]), ([row for row in taken if row >= 3], sources[1])):
        counts = [Counter(rows)[row] for row in source]
        assert max(counts) - min(counts) <= 1  # a source repeats a row only after all of them


def test_a_mixed_run_trains_on_its_shares_and_resumes_exactly(llama, tmp_path):
    files = [write_lines(tmp_path / "a.jsonl", sums(20)), write_lines(tmp_path / "b.jsonl", sums(5, start=20))]
    flags = f"--prompt_data {files[0]},{files[1]} --prompt_data_probs 1,3 --rollout_batch_size 4"
    whole = run(llama, tmp_path / "whole", flags)
    for step in (1, 2, 3):
        assert sum(index >= 20 for index in {reply["prompt_index"] for reply in replies(whole, step)}) >= 2
        assert sum(reply["prompt_index"] < 20 for reply in replies(whole, step)) == 4
    run(llama, tmp_path / "parts", f"{flags} --max_steps 1")
    with pytest.raises(RunError, match="--prompt_data_probs was 0.25,0.75 and is now 0.5,0.5"):
        run(llama, tmp_path / "parts", f"{flags} --load_checkpoint --prompt_data_probs 1,1")
    assert_close(adapter(run(llama, tmp_path / "parts", f"{flags} --load_checkpoint")), adapter(whole), 0)


@given(st.integers(1, 30), st.integers(1, 9))
def test_each_epoch_takes_every_row_once_from_any_position(rows, batch):
    taken = []
    while more := Order(repeated(list(range(rows)), 0, True), rows, 2, len(taken)).take(batch):
        taken += more
    assert sorted(taken[:rows]) == sorted(taken[rows:]) == list(range(rows))


def test_the_order_is_pythons_shuffle_of_each_epoch():
    wanted = [list(range(100)), list(range(100))]
    for number, rows in enumerate(wanted):
        random.Random(f"7 {number}").shuffle(rows)
    order = Order(repeated(list(range(100)), 7, True), 100, 2)
    assert [row for _ in range(30) for row in order.take(8)] == wanted[0] + wanted[1]


def test_the_digest_covers_every_row_and_image_but_no_path_or_template(load, tmp_path):
    rows = [row | {"image": "p.png", "tests": ["t"]} for row in sums(3)]

    def ordering(rows, folder=tmp_path, **flags):
        return load(write_lines(folder / "d.jsonl", rows), "qwen2_5_vl", **flags)[0].ordering(Options())

    picture(tmp_path / "p.png")
    before = ordering(rows)
    (tmp_path / "moved").mkdir()
    shutil.copy(tmp_path / "p.png", tmp_path / "moved")
    assert ordering([dict(reversed(row.items())) for row in rows], tmp_path / "moved") == before
    assert ordering(rows, system_prompt="S", prompt_template="Q: {question}", reply_prefix="So") == before
    for change in ({"question": "other"}, {"answer": 0}, {"tests": ["u"]}):
        assert ordering([*rows[:2], rows[2] | change]) != before
    picture(tmp_path / "p.png", seed=1)
    assert ordering(rows) != before


def test_an_environment_without_data_gets_empty_rows(base):
    opts = Options(environment="game.py:Game", system_prompt="S", max_eval_samples=2)
    _, task = prompts.load(opts, base("llama"), own_tasks="Game")
    train, (held_out,) = task.train, task.held_out
    assert len(held_out.indices) == 2 and held_out.name == "Game"
    blank = train[train.indices[0]]
    assert train.with_messages(blank, [blank.messages[0], turn("user", "Guess.")]).text == asks("Guess.", "S")


@pytest.mark.parametrize("code", ["def f(x):\n\tfrac = x / 2", "enum {\n\textern{", "$a = 1;\neq = $b", "\tfrac2 = 1"])
def test_a_tab_or_a_new_line_in_code_is_no_lost_backslash(first, code):
    assert code in first({"question": f"Run this:\n{code}", "answer": 1}).text
