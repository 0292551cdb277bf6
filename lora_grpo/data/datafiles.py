"""A file, a folder, a Hub name or Python's own rows to a table of rows.

Parquet, Hub and `save_to_disk` data go through `datasets`; JSON and CSV through `lora_grpo/data/textfiles.py`.
"""

import io
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from lora_grpo.data import textfiles
from lora_grpo.errors import RunError, first_line
from lora_grpo.text import read_text

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:.+)?")
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_OTHER_ENCODING = "save the file as UTF-8, or name its encoding with --encoding, such as cp1252 for Excel's plain CSV"


@dataclass
class Table:
    name: str  # of the set, in metric tags
    source: str  # in messages
    rows: Any  # dicts, by index
    folder: Path  # image paths are relative to it
    places: list[str] | None = None  # file and line of each row, where there are lines
    delimiter: str = ""  # of a CSV's cells
    faults: dict[int, str] = field(default_factory=dict)  # why a row could not be read; it is then empty

    @property
    def columns(self) -> list[str]:
        if isinstance(self.rows, list):
            return list(dict.fromkeys(key for row in self.rows for key in row))
        return self.rows.column_names

    def where(self, index: int) -> str:
        return self.places[index] if self.places else f"{self.source}, row {index + 1}"


class MissingSplit(RunError):
    """The data exists, but not the split that was asked for."""


def read(
    source: str, split: str, headers: Collection[str] = (), skip_bad_rows: bool = False, encoding: str = ""
) -> Table:
    """A split of a folder or Hub set, or the whole of a file. One of `headers` marks a CSV's header row."""
    path = Path(source).expanduser()
    try:
        if path.is_file():
            name = path.resolve().parent.name if path.stem.lower() in _SPLITS else path.stem
            return _read_files(name, [path], headers, skip_bad_rows, encoding)
        is_saved_dataset = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
        if path.is_dir() and not is_saved_dataset:
            return _read_files(path.resolve().name, _split_files(path, split), headers, skip_bad_rows, encoding)
    except OSError as error:
        raise RunError(f"cannot read {source}: {error}") from error
    may_be_on_hub = _HUB_NAME.fullmatch(source) and path.suffix.lower() not in _SUFFIXES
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
    if not isinstance(source, str):
        return isinstance(source, Mapping)
    path = Path(source).expanduser()
    return not (path.is_file() or (path / "state.json").exists())


def _split_files(folder: Path, split: str) -> list[Path]:
    """train.jsonl, gsm8k_train.csv, data/train-00000-of-00002.parquet or train/0.parquet."""
    files = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() in _SUFFIXES)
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


def _read_files(name: str, files: list[Path], headers: Collection[str], skip_bad_rows: bool, encoding: str) -> Table:
    table, suffix = Table(name, str(files[0]), [], files[0].parent), files[0].suffix.lower()
    if suffix not in _SUFFIXES:
        raise RunError(f"{files[0]}: the name of a data file must end in one of {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        datasets = _datasets()
        try:
            table.rows = _undecoded(datasets.Dataset.from_parquet([str(file) for file in files]))
        except Exception as error:
            raise RunError(f"cannot read {files[0]} as Parquet: {first_line(error.__cause__ or error)}") from error
        return table
    table.places = []
    rows: Iterable[tuple[str, Any]]
    for file in files:
        text = read_text(file, encoding=encoding, advice=_OTHER_ENCODING)
        if suffix in (".csv", ".tsv"):
            header = textfiles.find_header(file, text, headers)
            table.delimiter = header.delimiter
            rows = textfiles.csv_rows(file, text, header)
        else:
            rows = textfiles.json_rows(file, text)
        for place, row in rows:
            if not isinstance(row, dict):
                problem = str(row) if isinstance(row, ValueError) else "expected an object with a prompt and an answer"
                if not skip_bad_rows:
                    raise RunError(f"{file}, {place}: {problem}. --skip_bad_rows goes on without such rows.")
                table.faults[len(table.rows)], row = problem, {}
            table.rows.append(row)
            table.places.append(f"{file}, {place}")
    return table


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

    return datasets


def _undecoded(data: Any) -> Any:
    """The same memory-mapped rows as plain values: an image stays bytes until it is needed."""
    data = data.flatten_indices() if data._indices is not None else data
    return _datasets().Dataset(data.data.replace_schema_metadata(None), fingerprint=data._fingerprint)
