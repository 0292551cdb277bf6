"""A file, a folder or a Hub name to rows.

Parquet, Hub and `save_to_disk` data go through `datasets`. JSON and CSV go through Python's own
readers, because `datasets` would turn an answer such as 007 into 7 and refuses mixed columns.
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

import charset_normalizer

from errors import RunError, first_line

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


@dataclass
class Table:
    name: str  # of the set, in metric tags
    source: str  # in messages
    rows: Any  # dicts, by index
    folder: Path  # image paths are relative to it
    places: list[str] | None = None  # file and line of each row, where there are lines
    decimal_commas: bool = False  # a spreadsheet's semicolons: 1,5 may mean 1.5

    @property
    def columns(self) -> list[str]:
        if isinstance(self.rows, list):
            return list(dict.fromkeys(key for row in self.rows for key in row))
        return self.rows.column_names

    def where(self, index: int) -> str:
        return self.places[index] if self.places else f"{self.source}, row {index + 1}"


class MissingSplit(RunError):
    """The data exists, but not the split that was asked for."""


def read(source: str, split: str, headers: Collection[str] = ()) -> Table:
    """A split of a folder or Hub set, or the whole of a file. One of `headers` marks a CSV's header row."""
    path = Path(source).expanduser()
    try:
        if path.is_file():
            name = path.resolve().parent.name if path.stem.lower() in _SPLITS else path.stem
            return _read_files(name, [path], headers)
        if path.is_dir() and not ((path / "dataset_dict.json").exists() or (path / "state.json").exists()):
            return _read_files(path.resolve().name, _split_files(path, split), headers)
    except OSError as error:
        raise RunError(f"cannot read {source}: {error}") from error
    if not path.is_dir() and (
        path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:.+)?", source)
    ):
        raise RunError(f"there is no data file or folder {source}")
    return _read_dataset(source, split)


def has_splits(source: str) -> bool:
    path = Path(source).expanduser()
    return not (path.is_file() or (path / "state.json").exists())


def _split_files(folder: Path, split: str) -> list[Path]:
    """train.jsonl, gsm8k_train.csv, data/train-00000-of-00002.parquet or train/0.parquet."""
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in _SUFFIXES)
    files = [f for f in files if not any(part.startswith(".") for part in f.relative_to(folder).parts)]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(split.lower())}(?![a-z])")
    chosen = [f for f in files if word.search(str(f.relative_to(folder).with_suffix("")).lower())]
    chosen = [f for f in chosen if f.parent == folder and f.stem.lower() == split.lower()] or chosen
    chosen = [f for f in chosen if f.parent == folder / "main"] or chosen  # as in a download of GSM8K
    if not chosen:
        found = ", ".join(str(f.relative_to(folder)) for f in files[:10]) or "no data files"
        raise MissingSplit(f"{folder} has no {split} file (found {found})")
    if len({re.sub(r"\d+", "", str(f)) for f in chosen}) > 1:  # shards differ only in their numbers
        raise RunError(f"{folder} has several {split} files ({', '.join(map(str, chosen[:6]))}): name one of them")
    return chosen


def _read_files(name: str, files: list[Path], headers: Collection[str]) -> Table:
    table, suffix = Table(name, str(files[0]), [], files[0].parent), files[0].suffix.lower()
    if suffix not in _SUFFIXES:
        raise RunError(f"{files[0]}: the name of a data file must end in one of {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        try:
            table.rows = _undecoded(_datasets().Dataset.from_parquet([str(file) for file in files]))
        except Exception as error:
            raise RunError(f"cannot read {files[0]} as Parquet: {first_line(error.__cause__ or error)}") from error
        return table
    table.places = []
    for file in files:
        text = read_text(file)
        for place, row in _csv_rows(file, text, headers, table) if suffix.endswith("sv") else _json_rows(file, text):
            if not isinstance(row, dict):
                raise RunError(f"{file}, {place}: expected an object with a prompt and an answer")
            table.rows.append(row)
            table.places.append(f"{file}, {place}")
    return table


def read_text(file: Path, flag: str = "") -> str:
    """A text file in any of the usual encodings, with plain line ends."""
    try:
        data = file.expanduser().read_bytes()
    except OSError as error:
        raise RunError(f"cannot read {flag} {file}: {error.strerror}") from error
    decoded = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise RunError(f"{file} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return re.sub(r"\r+\n|\r", "\n", str(decoded)).rstrip("\x1a")


def _json_rows(file: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, or one array of them."""
    decoder, blank, at, line = json.JSONDecoder(), re.compile(r"[\s\ufeff]*"), 0, 1
    while (start := blank.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = error.lineno if text[start] == "[" else line
            raise RunError(f"{file}, line {line}: not valid JSON ({error.msg})") from error
        alone = file.suffix.lower() == ".json" and line == 1 and not text[at : at + 99].strip()
        if alone and isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        if isinstance(value, list):
            yield from ((f"row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _csv_rows(file: Path, text: str, headers: Collection[str], table: Table) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    skipped, delimiter = _find_header(file, text, headers)
    table.decimal_commas = delimiter == ";"
    body = io.StringIO(text.split("\n", skipped)[-1])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    names: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not names:
                names = cells
                if twice := [name for name, count in Counter(map(str.lower, names)).items() if name and count > 1]:
                    raise RunError(f"{file}, line {line}: two columns are named {twice[0]}")
            elif any(cells) and cells != names:
                named = max(index for index, name in enumerate(names) if name) + 1
                if any(cells[named:]) or len(cells) < named:
                    raise RunError(
                        f"{file}, line {line}: {len(cells)} cells under {named} headers; a cell may be empty but "
                        f"not missing, and text with a {delimiter!r} in it needs double quotes"
                    )
                yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise RunError(f'{file}, line {line}: broken quotes ({error}); write a " inside a quoted cell as ""') from error


def _find_header(file: Path, text: str, headers: Collection[str]) -> tuple[int, str]:
    """The lines above the header (a title, Excel's `sep=;`), and the delimiter."""
    lines = text.split("\n", 50)[:50]
    splits = [
        ([cell.strip().lower() for cell in next(csv.reader([line], delimiter=d, skipinitialspace=True), [])], number, d)
        for number, line in enumerate(lines)
        for d in ("\t,;|" if file.suffix.lower() == ".tsv" else ",;\t|")
    ]
    known = [(sum(cell in headers for cell in cells), sum(map(bool, cells)), -n, d) for cells, n, d in splits]
    best = max(known, key=lambda found: (found[0], found[1] > 1, found[2], found[1]))
    if best[:2] == (1, 1):  # one column: commas in it are text, unless the cells are quoted
        return -best[2], best[3] if '"' in text or best[3] in lines[-best[2]] else "\0"
    return -best[2], best[3]


def _read_dataset(source: str, split: str) -> Table:
    datasets, path = _datasets(), Path(source).expanduser()
    name, _, config = source.partition(":")
    try:
        if path.is_dir():
            name, data = path.resolve().name, datasets.load_from_disk(str(path))
        else:
            configs = [config] if config else datasets.get_dataset_config_names(name)
            data = datasets.load_dataset(name, config or ("main" if "main" in configs else None))
    except Exception as error:
        raise RunError(
            f"{source} is not a data file or folder here, nor a Hub data set (NAME or NAME:CONFIG) that loads: "
            + " ".join(str(error).splitlines()[:2])
        ) from error
    if isinstance(data, dict):
        if split not in data:
            raise MissingSplit(f"{source} has no {split} split (found {', '.join(data)})")
        data = data[split]
    return Table(name.rpartition("/")[2], f"{source} ({split})", _undecoded(data), path)


def _datasets() -> Any:
    import datasets  # slow to import, and JSON and CSV do without

    datasets.disable_progress_bars()
    return datasets


def _undecoded(data: Any) -> Any:
    """The same memory-mapped rows as plain values: an image stays bytes until it is needed."""
    data = data.flatten_indices() if data._indices is not None else data
    return _datasets().Dataset(data.data.replace_schema_metadata(None), fingerprint=data._fingerprint)
