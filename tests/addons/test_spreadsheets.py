"""CSV and TSV files as people save them, and what a spreadsheet writes that must not be read in silence."""

import csv
import re
import sys

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prompts
from lora_grpo import addons
from lora_grpo.addons import spreadsheets
from lora_grpo.errors import RunError
from options import Options
from policy import describe

PAIRS = [("Café, or tea?", "007"), ('Half of "1"?', "1/2"), ("Two\nlines?", "12")]
CSV = 'question,answer\n"Café, or tea?",007\n"Half of ""1""?",1/2\n"Two\nlines?",12\n'


@pytest.fixture(scope="module")
def load(llama):
    base = describe(Options(pretrain=str(llama), dtype="fp32"))
    return lambda file, **flags: prompts.load(Options(prompt_data=str(file), **flags), base)[1].train


def assert_pairs(data):
    found = [(data[index].text, data[index].answer) for index in data.indices]
    assert found == [(f"<bos>user: {question}<end>assistant: ", answer) for question, answer in PAIRS]


FILES = {
    "clean.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "no_break_spaces.csv": CSV.replace(" ", "\u00a0").encode(),
    "utf16.csv": CSV.encode("utf-16"),
    "windows.CSV": CSV.replace("\n", "\r\n").encode(),
    "title.csv": ("My problems, 2026\n,\n" + CSV.replace("question,answer", " Question ,ANSWER") + "\n,\n").encode(),
    "excel.csv": 'sep=;\nquestion;answer;\nCafé, or tea?;007;\n"Half of ""1""?";1/2;\n"Two\nlines?";12;\n'.encode(),
    "tabs.tsv": 'question\tanswer\nCafé, or tea?\t007\nHalf of "1"?\t1/2\n"Two\nlines?"\t12'.encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(load, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert_pairs(load(tmp_path / name))


def test_a_code_page_is_read_as_the_flag_says(load, tmp_path):
    (tmp_path / "d.csv").write_bytes(CSV.encode("cp1252"))
    with pytest.raises(RunError, match="d.csv, line 2: the byte 0xe9 is not utf-8: .* --encoding"):
        load(tmp_path / "d.csv")
    assert_pairs(load(tmp_path / "d.csv", encoding="cp1252"))


def test_messages_as_pandas_writes_them(load, tmp_path):
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
    datasets.Dataset.from_list(rows).to_pandas().to_csv(tmp_path / "d.csv", index=False)
    assert_pairs(load(tmp_path / "d.csv"))


@given(
    st.lists(st.tuples(*[st.text('ab1,;" \né').map(lambda text: f"x{text}y")] * 2), min_size=1), st.sampled_from(",;\t")
)
def test_any_cells_survive_a_csv(tmp_path_factory, rows, delimiter):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    with file.open("w", newline="") as handle:
        csv.writer(handle, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert [tuple(row.values()) for row in spreadsheets.read(file, {"question", "answer"}).rows] == rows


def test_a_huge_cell_is_read_and_pythons_limit_stays_as_it_was(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "d.csv").write_text(f"question,answer\n{'x' * (limit + 1)},1\n")
    assert len(spreadsheets.read(tmp_path / "d.csv", ["question"]).rows[0]["question"]) == limit + 1
    (tmp_path / "d.csv").write_text('question,answer\n"open,1\n')
    with pytest.raises(RunError, match="line 2: broken quotes"):
        spreadsheets.read(tmp_path / "d.csv", ["question"])
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("table", ["| Input | Output |\n| 1 | 2 |", "input,output\n1,2"])
def test_a_table_in_a_cell_is_no_header(load, tmp_path, table):
    (tmp_path / "d.csv").write_text(f'prompt,tests\n"Write f.\n{table}",assert f(1)==2\nWrite g.,assert g()\n')
    train = load(tmp_path / "d.csv")
    assert [train[index].row["prompt"] for index in train.indices] == [f"Write f.\n{table}", "Write g."]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "question,answer\na,1\nb,2\nTotal,3\nAverage:,1.5\n", "line 4: .* row of totals"),
        ("a.csv", "question,answer\na,1\nb,(5)\n", r"line 3: the answer \(5\) may be .* negative"),
        ("a.csv", 'question,answer\na,"($1,200.50)"\n', "line 2: .* negative"),
        ("a.csv", "question;answer\na;7-\n", "line 2: the answer 7- may be .* negative"),
        ("a.csv", "question;answer\na;1,500\n", "line 2: .* ambiguous"),
        ("a.tsv", "question\tanswer\nHalf of 5?\t2,5\n", "line 2: .* ambiguous"),
        ("a.csv", "question,answer\na,1\nb, c,2\n", "line 3: 3 cells under 2"),
    ],
)
def test_a_row_that_would_be_misread_is_a_bad_row(load, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=f"{name}.*{message}.*--skip_bad_rows"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('question,answer\na,1\n"b,2\nc,3\n', "a.csv, line 3: broken quotes"),
        ("question,answer,Answer\na,1,2\n", "two columns are named answer"),
        ("", "no rows"),
    ],
)
def test_a_broken_file_is_a_stop_that_no_flag_skips(load, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(RunError, match=message):
        load(tmp_path / "a.csv", skip_bad_rows=True)


def test_skipped_rows_are_listed_by_their_file_and_line(load, tmp_path, capsys):
    (tmp_path / "train-0.csv").write_text("question,answer\n1 + 1?,2\n2 + 3?,\n")
    (tmp_path / "train-1.csv").write_text("question,answer\n3 + 4?,7\na, b,2\n,5\n")
    assert load(tmp_path, skip_bad_rows=True).indices == [0, 2]
    listed = re.findall(r"^  \S*train-(\d).csv, line (\d):", capsys.readouterr().out, re.MULTILINE)
    assert listed == [("0", "3"), ("1", "3"), ("1", "4")]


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
    train = load(tmp_path / "d.csv")
    assert [tuple(train[index].row.values()) for index in train.indices] == pairs


def test_without_the_add_on_a_spreadsheet_gets_one_message(load, tmp_path, monkeypatch):
    monkeypatch.delattr(addons, "spreadsheets")
    monkeypatch.setitem(sys.modules, "lora_grpo.addons.spreadsheets", None)
    (tmp_path / "d.csv").write_text(CSV, "utf-8")
    with pytest.raises(RunError, match="d.csv needs an add-on"):
        load(tmp_path / "d.csv")
