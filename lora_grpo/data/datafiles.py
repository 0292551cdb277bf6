"""A file, a folder, a Hub name or Python's own rows to a table of rows.

A file is read by the `Reader` for its suffix, which the caller hands in. Parquet, Hub and `save_to_disk` data go
through `datasets`, and stay memory-mapped. JSON goes through Python's own decoder, because `datasets` refuses a column
of mixed types and cannot name the line of a broken row.
"""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from lora_grpo.data import limits
from lora_grpo.data.golds import DoubtAnswer
from lora_grpo.errors import RunError, first_line
from lora_grpo.text import read_text

_PARQUET = ".parquet"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:.+)?")
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_OTHER_ENCODING = "save the file as UTF-8, or name its encoding with --encoding, such as cp1252 for Excel's plain CSV"
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files joined by `cat` have byte order marks inside
_SAMPLE = 100  # rows

# A place in a file, such as "line 3", and the row there. A ValueError stands in for a row that cannot be read.
Record = tuple[str, Any]


@dataclass
class Table:
    """The rows of one split of one source, as they are stored."""

    name: str  # of the set, in metric tags
    source: str  # in messages
    rows: Any  # dicts, by index
    folder: Path  # image paths are relative to it
    places: list[str] | None = None  # file and line of each row, where there are lines
    faults: dict[int, str] = field(default_factory=dict)  # why a row could not be read; it is then empty
    doubt_answer: DoubtAnswer | None = None  # if the file's format makes some answers ambiguous
    is_rendered: bool = False  # its prompts come from a run's trajectories, and have been through a chat template

    @property
    def columns(self) -> list[str]:
        if isinstance(self.rows, list):
            return list(dict.fromkeys(key for row in self.rows for key in row))
        return self.rows.column_names

    @cached_property
    def sample(self) -> list[dict[str, Any]]:
        """The first rows that could be read, by which the columns are found."""
        readable = (row for index, row in enumerate(self.rows) if index not in self.faults)
        return list(islice(readable, _SAMPLE))

    def where(self, index: int) -> str:
        return self.places[index] if self.places else f"{self.source}, row {index + 1}"


Reader = Callable[[Path], Table]


class MissingSplit(RunError):
    """The data exists, but not the split that was asked for."""


def read(source: str, split: str, readers: Mapping[str, Reader] | None = None, skip_bad_rows: bool = False) -> Table:
    """A split of a folder or Hub set, or the whole of a file. Without `readers`, files are JSON or Parquet."""
    readers = readers or json_readers()
    suffixes = [*readers, _PARQUET]
    path = Path(source).expanduser()
    try:
        if path.is_file():
            name = path.resolve().parent.name if path.stem.lower() in _SPLITS else path.stem
            return _read_files(name, [path], readers, skip_bad_rows)
        is_saved_dataset = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
        if path.is_dir() and not is_saved_dataset:
            return _read_files(path.resolve().name, _split_files(path, split, suffixes), readers, skip_bad_rows)
    except OSError as error:
        raise RunError(f"cannot read {source}: {error}") from error
    may_be_on_hub = _HUB_NAME.fullmatch(source) and path.suffix.lower() not in suffixes
    if not (is_saved_dataset or may_be_on_hub):
        raise RunError(f"there is no data file or folder {source}")
    return _read_dataset(source, split)


def from_python(data: Any, split: str, option: str) -> Table:
    """A list of rows or a `Dataset`; or a split of a `DatasetDict`, or of a dict of such lists."""
    if isinstance(data, Mapping):
        if split not in data:
            raise MissingSplit(f"{option} has no {split} split (found {', '.join(map(str, data))})")
        data, option = data[split], f"{option} ({split})"
    name = "data"
    if not isinstance(data, list | tuple):
        if not isinstance(data, _datasets().Dataset):
            raise RunError(f"{option} must be a path, a list of rows or a Dataset, but is a {type(data).__name__}")
        name = data.info.dataset_name or name
        if data.format["type"] != "custom":  # a transform runs only on the rows that are taken out
            return Table(name, option, _undecoded(data), Path())
    rows = [_as_stored(row) for row in data]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise RunError(f"{option}, row {number}: expected a dict with a prompt and an answer")
    return Table(name, option, rows, Path())


def _as_stored(value: Any) -> Any:
    """A copy of `value` as a file would hold it, so that its digest is the same in every process."""
    if isinstance(value, Mapping):
        return {key: _as_stored(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_stored(item) for item in value]
    if isinstance(value, Image.Image):
        upright, file = ImageOps.exif_transpose(value), io.BytesIO()
        (upright.convert("RGB") if upright.mode == "CMYK" else upright).save(file, "PNG")  # PNG has no CMYK
        return {"bytes": file.getvalue(), "path": None}
    if isinstance(value, Path):
        return str(value)
    return _as_stored(value.tolist()) if hasattr(value, "tolist") else value  # NumPy's and torch's


def has_splits(source: Any) -> bool:
    """Whether a source may have an evaluation split too, as a file or a list of rows cannot."""
    if not isinstance(source, str):
        return isinstance(source, Mapping)
    path = Path(source).expanduser()
    return not (path.is_file() or (path / "state.json").exists())


def _split_files(folder: Path, split: str, suffixes: list[str]) -> list[Path]:
    """train.jsonl, gsm8k_train.csv, data/train-00000-of-00002.parquet or train/0.parquet."""
    files = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() in suffixes)
    files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(split.lower())}(?![a-z])")
    named = [file for file in files if word.search(str(file.with_suffix("")).lower())]
    if not named:
        found = ", ".join(map(str, files[:10])) or "no data files"
        raise MissingSplit(f"{folder} has no {split} file (found {found})")
    exact = [file for file in named if str(file.with_suffix("")).lower() == split.lower()]
    in_main = [file for file in named if file.parent == Path("main")]  # as in a download of GSM8K
    chosen = [folder / file for file in exact or in_main or named]
    if len({re.sub(r"\d+", "", str(file)) for file in chosen}) > 1:  # shards differ only in their numbers
        raise RunError(f"{folder} has several {split} files ({', '.join(map(str, chosen[:6]))}): name one of them")
    return chosen


def _read_files(name: str, files: list[Path], readers: Mapping[str, Reader], skip_bad_rows: bool) -> Table:
    """The shards of one split, which have one suffix, as one table."""
    table, suffix = Table(name, str(files[0]), [], files[0].parent), files[0].suffix.lower()
    if suffix == _PARQUET:
        datasets = _datasets()
        try:
            table.rows = _undecoded(datasets.Dataset.from_parquet([str(file) for file in files]))
        except Exception as error:
            raise RunError(f"cannot read {files[0]} as Parquet: {first_line(error.__cause__ or error)}") from error
        return table
    if suffix not in readers:
        raise RunError(f"{files[0]}: the name of a data file must end in one of {', '.join([*readers, _PARQUET])}")

    table.places = []
    for shard in map(readers[suffix], files):
        for index, problem in shard.faults.items():
            if not skip_bad_rows:
                raise RunError(f"{shard.where(index)}: {problem}. --skip_bad_rows goes on without such rows.")
            table.faults[len(table.rows) + index] = problem
        table.rows += shard.rows
        table.places += map(shard.where, range(len(shard.rows)))
        table.doubt_answer = shard.doubt_answer
    return table


def _read_dataset(source: str, split: str) -> Table:
    """A `save_to_disk` folder, or NAME[:CONFIG] on the Hub."""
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

    return datasets


def _undecoded(data: Any) -> Any:
    """The same memory-mapped rows as plain values: an image stays bytes until it is needed."""
    data = data.flatten_indices() if data._indices is not None else data
    return _datasets().Dataset(data.data.replace_schema_metadata(None), fingerprint=data._fingerprint)


# Readers of text files


def table_of(file: Path, records: Iterable[Record], doubt_answer: DoubtAnswer | None = None) -> Table:
    """What a `Reader` returns. A bad row keeps its index, so that skipping it moves no other."""
    rows: list[dict[str, Any]] = []
    places, faults = [], {}
    for place, row in records:
        if isinstance(row, ValueError):
            faults[len(rows)] = str(row)
        elif not isinstance(row, dict):
            faults[len(rows)] = "expected an object with a prompt and an answer"
        rows.append(row if isinstance(row, dict) else {})
        places.append(f"{file}, {place}")
    return Table(file.stem, str(file), rows, file.parent, places, faults, doubt_answer)


def text_of(file: Path, encoding: str) -> str:
    return read_text(file, encoding=encoding, advice=_OTHER_ENCODING)


def json_readers(encoding: str = "") -> dict[str, Reader]:
    return dict.fromkeys((".jsonl", ".ndjson", ".json"), partial(_read_json, encoding=encoding))


def _read_json(file: Path, encoding: str) -> Table:
    return table_of(file, _json_records(file, text_of(file, encoding)))


def _json_records(file: Path, text: str) -> Iterator[Record]:
    """Objects one after another, arrays of them, or one object with such an array under `data`."""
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


def _json_lines(text: str, first: int) -> Iterator[Record]:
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
