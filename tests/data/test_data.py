"""Data in the layouts and encodings that people have."""

import csv
import io
import json

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import metrics, run, write_lines

from lora_grpo.addons.vision.images import Images
from lora_grpo.arithmetic import arithmetic
from lora_grpo.data import datafiles, dataset
from lora_grpo.data.dataset import Order, repeated
from lora_grpo.errors import RunError
from options import Options

PAIRS = [("Café, or tea?", "007"), ('Half of "1"?', "1/2"), ("Two\nlines?", "12")]
CSV = 'question,answer\n"Café, or tea?",007\n"Half of ""1""?",1/2\n"Two\nlines?",12\n'
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


@pytest.fixture(scope="module")
def load(llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    return lambda source, **options: dataset.load(Options(prompt_data=str(source), **options), tokenizer, None)


def assert_pairs(data):
    found = [(data[index].text, data[index].answer) for index in data.indices]
    assert found == [(f"<bos>user: {question}<end>assistant: ", answer) for question, answer in PAIRS]


def user(question):
    return [{"role": "user", "content": question}]


FILES = {
    "clean.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "no_break_spaces.csv": CSV.replace(" ", "\u00a0").encode(),
    "utf16.csv": CSV.encode("utf-16"),
    "windows.CSV": CSV.replace("\n", "\r\n").encode(),
    "title.csv": ("My problems, 2026\n,\n" + CSV.replace("question,answer", " Question ,ANSWER") + "\n,\n").encode(),
    "excel.csv": 'sep=;\nquestion;answer;\nCafé, or tea?;007;\n"Half of ""1""?";1/2;\n"Two\nlines?";12;\n'.encode(),
    "tabs.tsv": 'question\tanswer\nCafé, or tea?\t007\nHalf of "1"?\t1/2\n"Two\nlines?"\t12'.encode(),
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
    (tmp_path / "d.csv").write_bytes(text.encode(encoding))
    assert datafiles.read_text(tmp_path / "d.csv") == text


@pytest.mark.parametrize(
    ("encoding", "rows"),
    [
        ("gbk", "中国的首都是哪里？,北京\n二加二等于几？,4\n"),
        ("cp1251", "Столица России?,Москва\nСколько будет 2+2?,4\n"),
        ("cp932", "日本の首都はどこですか？,東京\n"),
        ("cp1252", "What is 3 × 4?,12\nHalf of Tom’s 30°?,15\n"),
        ("cp1250", "Ile kosztuje żółty długopis?,5\n"),
        ("cp1254", "Kaç ağaç dikilmiş?,5\n"),
        ("cp1253", "Πόσο κάνει δύο και δύο;,4\n"),
        ("cp949", "한국의 수도는 어디입니까?,서울\n"),
    ],
    ids=range(8),
)
def test_a_code_page_is_never_guessed_and_is_read_as_the_flag_says(load, tmp_path, encoding, rows):
    (tmp_path / "d.csv").write_bytes(f"question,answer\r\nplain,1\r\n{rows}".encode(encoding))
    with pytest.raises(RunError, match="d.csv, line 3: the byte 0x.. is not utf-8: .* --encoding"):
        load(tmp_path / "d.csv")
    train, _ = load(tmp_path / "d.csv", encoding=encoding)
    assert ",".join(train[1].row.values()) == rows.partition("\n")[0]


def test_one_row_in_a_code_page_is_named_by_its_line(load, tmp_path):
    (tmp_path / "d.csv").write_bytes(("question,answer\n" + "é,1\n" * 5000).encode("utf-8-sig") + b"caf\xe9,2\n")
    with pytest.raises(RunError, match="line 5002: the byte 0xe9 is not utf-8"):
        load(tmp_path / "d.csv")
    with pytest.raises(RunError, match="--encoding ansi-ish is not one"):
        load(tmp_path / "d.csv", encoding="ansi-ish")


@pytest.mark.parametrize("table", ["| Input | Output |\n| 1 | 2 |", "input,output\n1,2"])
def test_a_table_in_a_cell_is_no_header(load, tmp_path, table):
    (tmp_path / "d.csv").write_text(f'prompt,tests\n"Write f.\n{table}",assert f(1)==2\nWrite g.,assert g()\n')
    train, _ = load(tmp_path / "d.csv")
    assert [train[index].row["prompt"] for index in train.indices] == [f"Write f.\n{table}", "Write g."]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "question,answer\na,1\nb,2\nTotal,3\nAverage:,1.5\n", "line 4: .* row of totals"),
        ("a.csv", "question,answer\na,1\nb,(5)\n", r"line 3: the answer \(5\) may be .* negative"),
        ("a.csv", 'question,answer\na,"($1,200.50)"\n', "line 2: .* negative"),
        ("a.csv", "question;answer\na;7-\n", "line 2: the answer 7- may be .* negative"),
        ("a.jsonl", '{"problem": "Show it.", "answer": "proof"}', "line 1: 'proof' only stands in"),
        ("a.jsonl", '{"problem": "Find x.", "answer": "notfound"}', "line 1: 'notfound' only stands in"),
        ("a.jsonl", r'{"question": "2 \times 3?", "answer": 6}', r"line 1: the backslash of \\times .* \\\\times"),
        ("a.jsonl", r'{"question": "Is $1 \neq 2$?", "answer": "yes"}', r"backslash of \\neq"),
        ("a.jsonl", r'{"question": "Half?", "answer": "\frac{1}{2}"}', r"backslash of \\frac"),
        ("a.jsonl", r'{"question": "Half?", "answer": "So \\boxed{\frac{1}{2}}"}', r"backslash of \\frac"),
        ("a.jsonl", r'{"question": "Half?", "answer": "So \boxed{2}"}', r"backslash of \\boxed"),
        ("a.jsonl", r'{"question": "Half?", "answer": ["0.5", "\frac12"]}', r"backslash of \\frac"),
        ("a.jsonl", r'{"question": "\sqrt{4}?", "answer": 2}', "not valid JSON .* each backslash"),
    ],
)
def test_a_row_that_would_be_misread_is_a_bad_row(load, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=f"{name}.*{message}.*--skip_bad_rows"):
        load(tmp_path / name)


def test_rows_that_only_look_misread_stay_as_they_are(load, tmp_path):
    pairs = [
        ("Total", "5"),
        (r"$2 \times \frac{1}{4} \neq 1$", r"\frac{1}{2}"),
        ("a\tan\text\ntimes\neq = 1\n$$\nu = 1$$\nd) $5\ne) $6\fpage", "(1, 2)"),
        ("Which word?", r"\boxed{proof}"),
        ("What is it called?", "Total"),
    ]
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *pairs])
    train, _ = load(tmp_path / "d.csv")
    assert [tuple(train[index].row.values()) for index in train.indices] == pairs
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
def test_rows_from_python_are_read_as_a_files_are(llama, kind):
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(llama), IN_PYTHON[kind]()
    other = datasets.Dataset.from_list([{"question": "1 + 1?", "answer": "2"}])
    train, held_out = dataset.load(Options(prompt_data=rows), tokenizer, None)
    assert_pairs(train)
    assert not held_out
    for data in (Options(prompt_data=other, eval_data=(rows,)), Options(prompt_data={"train": other, "test": rows})):
        assert_pairs(dataset.load(data, tokenizer, None)[1][0])


def test_images_from_python_count_by_their_content(model):
    processor = transformers.AutoProcessor.from_pretrained(model("qwen2_5_vl"))

    def loaded(colour, kind=list):
        rows = [{"question": "Colour?", "image": Image.new("RGB", (56, 56), colour)}]
        return dataset.load(Options(prompt_data=kind(rows)), processor.tokenizer, Images(processor))[0]

    first, again, other = (loaded(colour).ordering(Options()) for colour in ("red", "red", "blue"))
    assert first == again != other
    for kind in (list, lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows))):
        assert Images(processor).open(loaded("red", kind)[0].images[0]).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "has no rows"), ([ROWS[0], 3], "row 2: expected a dict"), (iter(ROWS), "a list of rows or a Dataset")],
)
def test_other_things_from_python_are_refused(llama, data, message):
    with pytest.raises(RunError, match=f"prompt_data.*{message}"):
        dataset.load(Options(prompt_data=data), transformers.AutoTokenizer.from_pretrained(llama), None)


@given(
    st.lists(st.tuples(*[st.text('ab1,;" \né').map(lambda text: f"x{text}y")] * 2), min_size=1), st.sampled_from(",;\t")
)
def test_any_cells_survive_a_csv(tmp_path_factory, rows, delimiter):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    with file.open("w", newline="") as handle:
        csv.writer(handle, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert [tuple(row.values()) for row in datafiles.read(str(file), "train", {"question", "answer"}).rows] == rows


LAYOUTS = {
    "verl": lambda q, a: {"prompt": user(q), "reward_model": {"style": "rule", "ground_truth": a}, "data_source": "x"},
    "trl": lambda q, a: {"prompt": user([{"type": "text", "text": q}]), "solution": rf"So \boxed{{{a}}}."},
    "gsm8k": lambda q, a: {"question": q, "answer": f"Working.\n#### {a}"},
    "math": lambda q, a: {"problem": q, "solution": "long", "answer": a},
    "chat": lambda q, a: {"messages": [*user(q), {"role": "assistant", "content": a}]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("store", ["jsonl", "parquet", "disk"])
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


def test_images_as_bytes_stay_undecoded(model, tmp_path):
    Image.new("RGB", (56, 112)).save(file := io.BytesIO(), "PNG")
    data = datasets.Dataset.from_list(
        [{"images": [{"bytes": file.getvalue(), "path": None}], "problem": "<image>x", "answer": "1"}]
    )
    data.cast_column("images", datasets.List(datasets.Image())).to_parquet(tmp_path / "train.parquet")
    processor = transformers.AutoProcessor.from_pretrained(model("qwen2_5_vl"))
    prompt = dataset.load(Options(prompt_data=str(tmp_path)), processor.tokenizer, Images(processor))[0][0]
    assert prompt.images == [file.getvalue()] and len(prompt.ids) == len(prompt.bare_ids) + 2 * 4 - 1


def test_messages_as_pandas_writes_them(load, tmp_path):
    rows = [{"messages": [*user(q), {"role": "assistant", "content": a}]} for q, a in PAIRS]
    datasets.Dataset.from_list(rows).to_pandas().to_csv(tmp_path / "d.csv", index=False)
    assert_pairs(load(tmp_path / "d.csv")[0])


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
        ("a.csv", "question,answer\na,1\nb, c,2\n", "a.csv, line 3: 3 cells under 2"),
        ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "a.csv, line 3: broken quotes"),
        ("a.csv", "question,answer\na,1\nb,\n", "a.csv, line 3 has no answer"),
        ("a.csv", "question;answer\na;1,500\n", "a.csv, line 2: .* ambiguous"),
        ("a.tsv", "question\tanswer\nHalf of 5?\t2,5\n", "a.tsv, line 2: .* ambiguous"),
        ("a.csv", "question,answer,Answer\na,1,2\n", "two columns are named answer"),
        ("a.csv", "question,gold\na,1\n", "columns are: question, gold. Set --label_key"),
        ("a.csv", "question,answer\na,You double it and then you are done.\n", "prose.*a.csv, line 2"),
        ("a.csv", "", "no rows"),
        ("a.jsonl", '{"question": "a", "answer": 0}\n\n{"question": "b"\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"question": "a", "answer": 0}\n{"answer": 1}\n', "a.jsonl, line 2: the prompt"),
        ("a.jsonl", '{"question": "a", "prompt": "b", "answer": 0}\n', "which column is the prompt"),
        ("a.jsonl", json.dumps({"question": "a" * 3000, "answer": 0}), "no prompts are left; dropped 1"),
        ("a.parquet", "not parquet", "cannot read .*a.parquet"),
    ],
)
def test_broken_data_is_named_with_its_row(llama, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=message):
        run(llama, tmp_path / "run", f"--prompt_data {tmp_path / name} --rewards accuracy")


def test_fewer_prompts_than_a_batch_train_without_an_evaluation_split(llama, tmp_path, capsys):
    data = write_lines(tmp_path / "d.jsonl", ROWS[:2])
    assert len(metrics(run(llama, tmp_path, f"--prompt_data {data} --eval_steps 1 --num_episodes 2"))) == 2
    assert "No evaluation" in capsys.readouterr().out


def test_the_built_in_task_never_trains_on_a_held_out_problem():
    train, test = ({row["question"] for row in arithmetic(split)} for split in ("train", "test"))
    assert len(test) >= 100 and not train & test


@given(st.integers(1, 30), st.integers(1, 9))
def test_each_pass_takes_every_row_once_from_any_position(rows, batch):
    taken = []
    while more := Order(repeated(list(range(rows)), 0, True), rows, 2, len(taken)).take(batch):
        taken += more
    assert sorted(taken[:rows]) == sorted(taken[rows:]) == list(range(rows))
