"""Data in the layouts and encodings that people have."""

import functools
import io
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from support import metrics, run, write_lines

import prompts
from lora_grpo.arithmetic import arithmetic
from lora_grpo.data import datafiles
from lora_grpo.errors import RunError
from lora_grpo.text import read_text
from options import Options
from policy import describe

PAIRS = [("Café, or tea?", "007"), ('Half of "1"?', "1/2"), ("Two\nlines?", "12")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


@pytest.fixture(scope="module")
def load(model):
    """load(a path or rows, **flags) is the training prompts and the evaluation sets."""
    base = functools.cache(lambda family: describe(Options(pretrain=str(model(family)), dtype="fp32")))

    def load(data, family="llama", **flags):
        source = str(data) if isinstance(data, Path) else data
        _, task = prompts.load(Options(prompt_data=source, **flags), base(family))
        return task.train, task.held_out

    return load


def assert_pairs(data):
    found = [(data[index].text, data[index].answer) for index in data.indices]
    assert found == [(f"<bos>user: {question}<end>assistant: ", answer) for question, answer in PAIRS]


def user(question):
    return [{"role": "user", "content": question}]


FILES = {
    "array.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "mixed.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).replace('"12"', "12").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(load, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert_pairs(load(tmp_path / name)[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_formulas_are_not_taken_for_another_encoding(tmp_path, encoding):
    text = "question,answer\n∫x²dx ≤ π√2,1\na\u00a0b,1\n£5 €6,1\n"
    (tmp_path / "d.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "d.txt") == text


@pytest.mark.parametrize(
    ("encoding", "question"), [("gbk", "中国的首都是哪里？"), ("cp1251", "Столица России?")], ids=range(2)
)
def test_a_code_page_is_never_guessed_and_is_read_as_the_flag_says(load, tmp_path, encoding, question):
    (tmp_path / "d.jsonl").write_bytes(f'{{"question": "plain"}}\r\n{{"question": "{question}"}}'.encode(encoding))
    with pytest.raises(RunError, match="d.jsonl, line 2: the byte 0x.. is not utf-8: .* --encoding"):
        load(tmp_path / "d.jsonl")
    assert load(tmp_path / "d.jsonl", encoding=encoding)[0][1].row == {"question": question}


def test_one_row_in_a_code_page_is_named_by_its_line(load, tmp_path):
    (tmp_path / "d.jsonl").write_bytes(('{"question": "é"}\n' * 5000).encode("utf-8-sig") + b'{"question": "\xe9"}')
    with pytest.raises(RunError, match="line 5001: the byte 0xe9 is not utf-8"):
        load(tmp_path / "d.jsonl")
    with pytest.raises(RunError, match="--encoding ansi-ish is not one"):
        load(tmp_path / "d.jsonl", encoding="ansi-ish")


def test_a_reader_for_another_suffix_gets_splits_shards_and_bad_rows(tmp_path):
    def read_lines(file):
        lines = enumerate(file.read_text().splitlines(), 1)
        return datafiles.table_of(
            file, ((f"line {n}", {"question": q} if q else ValueError("blank")) for n, q in lines)
        )

    for name, text in {"train-0.txt": "a\nb", "train-1.txt": "\nc", "test.txt": "d"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match="train-1.txt, line 1: blank. --skip_bad_rows"):
        datafiles.read(str(tmp_path), "train", {".txt": read_lines})
    table = datafiles.read(str(tmp_path), "train", {".txt": read_lines}, skip_bad_rows=True)
    assert ([row.get("question") for row in table.rows], table.faults) == (["a", "b", None, "c"], {2: "blank"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"problem": "Show it.", "answer": "proof"}', "line 1: 'proof' only stands in"),
        ('{"problem": "Find x.", "answer": "notfound"}', "line 1: 'notfound' only stands in"),
        (r'{"question": "2 \times 3?", "answer": 6}', r"line 1: the backslash of \\times .* \\\\times"),
        (r'{"question": "Is $1 \neq 2$?", "answer": "yes"}', r"backslash of \\neq"),
        (r'{"question": "Half?", "answer": "\frac{1}{2}"}', r"backslash of \\frac"),
        (r'{"question": "Half?", "answer": "So \\boxed{\frac{1}{2}}"}', r"backslash of \\frac"),
        (r'{"question": "Half?", "answer": "So \boxed{2}"}', r"backslash of \\boxed"),
        (r'{"question": "Half?", "answer": ["0.5", "\frac12"]}', r"backslash of \\frac"),
        (r'{"question": "\sqrt{4}?", "answer": 2}', "not valid JSON .* each backslash"),
    ],
)
def test_a_row_that_would_be_misread_is_a_bad_row(load, tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(RunError, match=f"a.jsonl.*{message}.*--skip_bad_rows"):
        load(tmp_path / "a.jsonl")


def test_rows_that_only_look_misread_stay_as_they_are(load, tmp_path):
    assert load(write_lines(tmp_path / "d.jsonl", [{"question": "Which?", "answer": "(5)"}]))[0][0].answer == "(5)"
    worked = write_lines(tmp_path / "w.jsonl", [{"question": "Twice 3?", "solution": "2 \times 3 is \\boxed{6}."}])
    assert load(worked)[0][0].answer == "6"
    words = write_lines(tmp_path / "words.jsonl", [{"question": "Guess.", "answer": "proof"}])
    assert load(words, rewards=("mine.py:score",))[0][0].answer == "proof"


def renamed(batch):
    return {"question": batch["q"], "answer": batch["answer"]}


IN_PYTHON = {
    "list": lambda: ROWS,
    "numpy": lambda: [{"prompt": np.array(user(q)), "answer": np.str_(a)} for q, a in PAIRS],
    "dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0]).with_format("numpy"),
    "transform": lambda: datasets.Dataset.from_list(ROWS).rename_column("question", "q").with_transform(renamed),
}


@pytest.mark.parametrize("kind", IN_PYTHON)
def test_rows_from_python_are_read_as_a_files_are(load, kind):
    rows, other = IN_PYTHON[kind](), datasets.Dataset.from_list([{"question": "1 + 1?", "answer": "2"}])
    train, held_out = load(rows)
    assert_pairs(train)
    assert not held_out
    assert_pairs(load(other, eval_data=(rows,))[1][0])
    assert_pairs(load({"train": other, "test": rows})[1][0])


def test_images_from_python_count_by_their_content(load):
    def loaded(colour, kind=list):
        return load(kind([{"question": "Colour?", "image": Image.new("RGB", (56, 56), colour)}]), "qwen2_5_vl")[0]

    first, again, other = (loaded(colour).ordering(Options()) for colour in ("red", "red", "blue"))
    assert first == again != other
    for kind in (list, lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows))):
        train = loaded("red", kind)
        assert train.chat.images.open(train[0].images[0]).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "has no rows"), ([ROWS[0], 3], "row 2: expected a dict"), (iter(ROWS), "a list of rows or a Dataset")],
)
def test_other_values_from_python_are_refused(load, data, message):
    with pytest.raises(RunError, match=f"prompt_data.*{message}"):
        load(data)


LAYOUTS = {
    "verl": lambda q, a: {"prompt": user(q), "reward_model": {"style": "rule", "ground_truth": a}, "data_source": "x"},
    "trl": lambda q, a: {"prompt": user([{"type": "text", "text": q}]), "solution": rf"So \boxed{{{a}}}."},
    "gsm8k": lambda q, a: {"question": q, "answer": f"Working.\n#### {a}"},
    "math": lambda q, a: {"problem": q, "solution": "long", "answer": a},
    "chat": lambda q, a: {"messages": [*user(q), {"role": "assistant", "content": a}]},
}


@pytest.mark.parametrize(
    ("layout", "store"),
    [*((layout, "jsonl") for layout in LAYOUTS), ("verl", "parquet"), ("trl", "parquet"), ("chat", "disk")],
)
def test_the_usual_layouts_need_no_flags(load, tmp_path, layout, store):
    rows, folder = [LAYOUTS[layout](*pair) for pair in PAIRS], tmp_path / "my_set"
    for split in ("train", "test"):
        if store == "jsonl":
            write_lines(folder / f"{split}.jsonl", rows)
        elif store == "parquet":
            (folder / "data").mkdir(parents=True, exist_ok=True)
            datasets.Dataset.from_list(rows[:1]).to_parquet(folder / f"data/{split}-00000-of-00002.parquet")
            datasets.Dataset.from_list(rows[1:]).to_parquet(folder / f"data/{split}-00001-of-00002.parquet")
    if store == "disk":
        datasets.DatasetDict(dict.fromkeys(("train", "test"), datasets.Dataset.from_list(rows))).save_to_disk(folder)
    train, (held_out,) = load(folder)
    assert_pairs(train)
    assert_pairs(held_out)
    assert held_out.name == "my_set"


def test_a_hub_name_with_configs(load, tmp_path, monkeypatch):
    """`datasets` reads a local copy of a Hub repository as it reads the Hub's."""
    for config, rows in (("main", ROWS), ("socratic", ROWS[:1])):
        write_lines(tmp_path / config / "train.jsonl", rows)
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/train.jsonl\n" for name in ("socratic", "main"))
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    for name in ("load_dataset", "get_dataset_config_names"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda path, *a, real=real: real({"team/sums": str(tmp_path)}[path], *a))
    assert_pairs(load("team/sums")[0])
    assert len(load("team/sums:socratic")[0].indices) == 1 and load("team/sums")[0].name == "sums"


def test_images_as_bytes_stay_undecoded(load, tmp_path):
    Image.new("RGB", (56, 112)).save(file := io.BytesIO(), "PNG")
    data = datasets.Dataset.from_list(
        [{"images": [{"bytes": file.getvalue(), "path": None}], "problem": "<image>x", "answer": "1"}]
    )
    data.cast_column("images", datasets.List(datasets.Image())).to_parquet(tmp_path / "train.parquet")
    prompt = load(tmp_path, "qwen2_5_vl")[0][0]
    assert prompt.images == [file.getvalue()] and len(prompt.ids) == len(prompt.bare_ids) + 2 * 4 - 1


def test_a_column_named_data_is_only_a_column(load, tmp_path):
    assert_pairs(load(write_lines(tmp_path / "d.jsonl", [row | {"data": []} for row in ROWS]))[0])


def test_images_are_noticed_after_many_rows_of_text(load, tmp_path):
    with pytest.raises(RunError, match="line 301: this row has an image"):
        load(write_lines(tmp_path / "d.jsonl", [*ROWS * 100, ROWS[0] | {"image": "a.png"}]))


def test_dotted_keys_and_unclear_columns(load, tmp_path):
    file = write_lines(tmp_path / "d.jsonl", [{"task": {"text": q}, "gold": {"value": a}} for q, a in PAIRS])
    assert_pairs(load(file, input_key="task.text", label_key="gold.value")[0])
    with pytest.raises(RunError, match="columns are: task, gold. Set --input_key"):
        load(file)
    with pytest.raises(RunError, match="no column gold.nope"):
        load(file, input_key="task.text", label_key="gold.nope")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"question": "a", "answer": 0}\n\n{"question": "b"\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"question": "a", "answer": 0}\n{"answer": 1}\n', "a.jsonl, line 2: the prompt"),
        ("a.jsonl", '{"question": "a", "prompt": "b", "answer": 0}\n', "which column is the prompt"),
        ("a.jsonl", json.dumps({"question": "a" * 3000, "answer": 0}), "no prompts are left; dropped 1"),
        ("a.parquet", "not parquet", "cannot read .*a.parquet"),
        ("a.jsonl", "", "no rows"),
        ("a.txt", "a", "must end in one of .jsonl, .* .csv"),
    ],
)
def test_broken_data_is_named_with_its_row(load, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0], {"question": "b", "answer": ""}], "a.jsonl, line 2 has no answer"),
        ([{"question": "a", "gold": 1}], "columns are: question, gold. Set --label_key"),
        ([{"question": "a", "answer": "You double it and then you are done."}], "prose.*a.jsonl, line 1"),
    ],
)
def test_a_run_stops_at_answers_that_accuracy_cannot_grade(llama, tmp_path, rows, message):
    with pytest.raises(RunError, match=message):
        run(llama, tmp_path / "run", f"--prompt_data {write_lines(tmp_path / 'a.jsonl', rows)} --rewards accuracy")


def test_fewer_prompts_than_a_batch_train_without_an_evaluation_split(llama, tmp_path, capsys):
    data = write_lines(tmp_path / "d.jsonl", ROWS[:2])
    assert len(metrics(run(llama, tmp_path, f"--prompt_data {data} --eval_steps 1 --num_episodes 2"))) == 2
    assert "No evaluation" in capsys.readouterr().out


def test_the_built_in_task_never_trains_on_a_held_out_problem():
    train, test = ({row["question"] for row in arithmetic(split)} for split in ("train", "test"))
    assert len(test) >= 100 and not train & test
