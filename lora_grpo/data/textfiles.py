"""The text of a JSON or CSV file to rows, each with its place in the file.

These go through Python's own readers, because `datasets` would turn an answer such as 007 into 7 and
refuses mixed columns. A ValueError stands in for a row that cannot be read, where the rows after it still can.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_grpo.data import limits
from lora_grpo.errors import RunError

_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files joined by `cat` have byte order marks inside
_TITLE_LINES = 50  # a header is looked for this far down
_TITLE_CHARACTERS = 2**20
_NO_DELIMITER = "\0"
_QUOTED_CELL = re.compile(r'(?<![^,;\t|\n]) *+"(?:[^"]|"")*+"(?![^,;\t|\n])')
_SUMMARY = re.compile(
    r"((grand |sub-?)?totals?|sum|average|mean|count|gesamt(summe|ergebnis)?|summe|итого|всего|合计|总计|合計):?", re.I
)


def json_rows(file: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, or arrays of them."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while found := _NOT_BLANK.search(text, end):
        start = found.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            is_one_document = text[start] == "[" and (line == 1 or file.suffix.lower() == ".json")
            if is_one_document or text.startswith("{\n", start):  # nothing shows where the next row starts
                raise RunError(f"{file}, line {getattr(error, 'lineno', line)}: {_json_problem(error)}") from error
            yield from _json_lines(text[start:], line)
            return
        is_whole_file = file.suffix.lower() == ".json" and line == 1 and not _NOT_BLANK.search(text, end)
        if is_whole_file and isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        if isinstance(value, list):
            for number, row in enumerate(value, 1):
                yield f"row {number}", row
        else:
            yield f"line {line}", value
        line += text.count("\n", start, end)


def _json_lines(text: str, first: int) -> Iterator[tuple[str, Any]]:
    """A row on each line, so that a broken one spoils no other."""
    for number, line in enumerate(text.split("\n"), first):
        if found := _NOT_BLANK.search(line):
            try:
                yield f"line {number}", json.loads(line[found.start() :])
            except (ValueError, RecursionError) as error:
                yield f"line {number}", ValueError(_json_problem(error))


def _json_problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return limits.TOO_DEEP
    problem = f"not valid JSON ({getattr(error, 'msg', error)})"
    return rf"{problem}: write each backslash as \\" if "escape" in problem else problem


@dataclass
class Header:
    """One way to read a line as a CSV's header."""

    lines_above: int  # a title, or Excel's `sep=;`
    delimiter: str
    names: int
    known_names: int


def find_header(file: Path, text: str, known: Collection[str]) -> Header:
    """The line and delimiter that give the most `known` names; failing that, the first line with several cells."""
    csv.field_size_limit(2**31 - 1)
    # A line inside a quoted cell is no header, whatever it says.
    opening = _QUOTED_CELL.sub(lambda cell: "\n" * cell[0].count("\n") or cell[0], text[:_TITLE_CHARACTERS])
    lines = opening.split("\n", _TITLE_LINES)[:_TITLE_LINES]
    delimiters = "\t,;|" if file.suffix.lower() == ".tsv" else ",;\t|"
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells if cell.strip()]
            candidates.append(Header(number, delimiter, len(names), sum(name in known for name in names)))
    header = max(candidates, key=lambda one: (one.known_names, one.names > 1, -one.lines_above, one.names))
    is_one_column = header.names == header.known_names == 1 and header.delimiter not in lines[header.lines_above]
    if is_one_column and '"' not in text:  # nothing is quoted, so commas are text
        header.delimiter = _NO_DELIMITER
    return header


def csv_rows(file: Path, text: str, header: Header) -> list[tuple[str, Any]]:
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


def _named_cells(file: Path, text: str, header: Header) -> Iterator[tuple[str, Any]]:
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


def _csv_records(file: Path, text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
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
