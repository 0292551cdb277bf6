"""CSV and TSV files as people save them: the reader that `prompts.readers` gives those suffixes.

Cells stay text, where `datasets` and pandas would turn the answer 007 into 7. The header and the delimiter are found by
the names of the columns, so a title may stand above them. What a spreadsheet writes for people is never read in
silence: a row of totals, a decimal comma and an accountant's (5) for -5 each make a bad row.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lora_grpo.data.datafiles import Record, Table, table_of, text_of
from lora_grpo.data.golds import Gold
from lora_grpo.errors import RunError

_TITLE_LINES = 50  # a header is looked for this far down
_TITLE_CHARACTERS = 2**20
_NO_DELIMITER = "\0"
_QUOTED_CELL = re.compile(r'(?<![^,;\t|\n]) *+"(?:[^"]|"")*+"(?![^,;\t|\n])')
_SUMMARY = re.compile(
    r"((grand |sub-?)?totals?|sum|average|mean|count|gesamt(summe|ergebnis)?|summe|итого|всего|合计|总计|合計):?", re.I
)
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")
_AMOUNT = r"[$€£]? ?\d+(?:,\d{3})*(?:\.\d+)? ?[€%]?"
_ACCOUNTANTS_MINUS = re.compile(rf"[$€£]? ?\({_AMOUNT}\)|{_AMOUNT}-")


@dataclass
class _Header:
    """One way to read a line as a CSV's header."""

    lines_above: int  # a title, or Excel's `sep=;`
    delimiter: str
    names: int
    known_names: int


def read(file: Path, column_names: Collection[str], encoding: str = "") -> Table:
    """A CSV or TSV file, every cell as text. `column_names` are those that its header is likely to have."""
    text = text_of(file, encoding)
    with _cells_of_any_size():
        header = _find_header(file, text, {name.lower() for name in column_names if name})
        rows = _rows(file, text, header)
    return table_of(file, rows, partial(_doubt_answer, delimiter=header.delimiter))


@contextmanager
def _cells_of_any_size() -> Iterator[None]:
    """Python refuses a cell of over 128 KB. Its limit is the whole process's, so it is put back."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _doubt_answer(text: str, delimiter: str) -> Gold | None:
    """An answer that a spreadsheet may have written for another number than the grader would read."""
    if delimiter in (";", "\t", "|") and _DECIMAL_COMMA.fullmatch(text):
        doubt = f"in a file with semicolons or tabs the answer {text} is ambiguous: write 1.5, 1500, or 1, 5 for a list"
        return Gold(text, doubt=doubt)
    if _ACCOUNTANTS_MINUS.fullmatch(text):
        flaw = rf"the answer {text} may be a spreadsheet's negative number: write a minus first, or \boxed{{{text}}}"
        return Gold(text, flaw=flaw)
    return None


def _find_header(file: Path, text: str, known: Collection[str]) -> _Header:
    """The line and delimiter that give the most `known` names; failing that, the first line with several cells."""
    # A line inside a quoted cell is no header, whatever it says.
    opening = _QUOTED_CELL.sub(lambda cell: "\n" * cell[0].count("\n") or cell[0], text[:_TITLE_CHARACTERS])
    lines = opening.split("\n", _TITLE_LINES)[:_TITLE_LINES]
    delimiters = "\t,;|" if file.suffix.lower() == ".tsv" else ",;\t|"
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells if cell.strip()]
            candidates.append(_Header(number, delimiter, len(names), sum(name in known for name in names)))
    header = max(candidates, key=lambda one: (one.known_names, one.names > 1, -one.lines_above, one.names))
    is_one_column = header.names == header.known_names == 1 and header.delimiter not in lines[header.lines_above]
    if is_one_column and '"' not in text:  # nothing is quoted, so commas are text
        header.delimiter = _NO_DELIMITER
    return header


def _rows(file: Path, text: str, header: _Header) -> list[Record]:
    """The rows under the header, of which the totals at the foot are bad ones."""
    rows = list(_named_cells(file, text, header))
    for number in reversed(range(1, len(rows))):  # only at the foot: further up, "total" may be a word to work on
        place, row = rows[number]
        if isinstance(row, ValueError) or not _is_summary(row):
            break
        rows[number] = place, ValueError("this is a spreadsheet's row of totals, and no prompt: delete it")
    return rows


def _is_summary(row: dict[str, str]) -> bool:
    """A label such as Total, with nothing but numbers beside it."""
    words = [cell for cell in row.values() if re.search(r"[^\W\d]", cell)]
    return len(words) == 1 and bool(_SUMMARY.fullmatch(words[0])) and words[0] == next(filter(None, row.values()))


def _named_cells(file: Path, text: str, header: _Header) -> Iterator[Record]:
    records = _csv_records(file, text, header)
    line, names = next(records, (0, []))
    for name, count in Counter(name.lower() for name in names).items():
        if name and count > 1:
            raise RunError(f"{file}, line {line}: two columns are named {name}")
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    for line, cells in records:
        if cells == names:  # files joined by `cat` repeat their header
            continue
        if len(cells) < width or any(cells[width:]):
            problem = (
                f"{len(cells)} cells under {width} headers; a cell may be empty but not missing, "
                f"and text with a {header.delimiter!r} in it needs double quotes"
            )
            yield f"line {line}", ValueError(problem)
        else:
            yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _csv_records(file: Path, text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each record that is not blank, with the line that it starts on."""
    body = io.StringIO(text.split("\n", header.lines_above)[-1])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.lines_above + 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield line, cells
            line = header.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise RunError(f'{file}, line {line}: broken quotes ({error}); write a " inside a quoted cell as ""') from error
