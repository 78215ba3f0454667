"""Read the rows of a dataset's files, each with its place."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from computeai_hpc.common import encoding as encodings
from computeai_hpc.common import extras
from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.errors import InputError
from computeai_hpc.storage.file_formats import tables
from computeai_hpc.storage.file_formats.preview import reading

_DATA_FILE = re.compile(r"(?i)(?!dataset_infos?\.json$|state\.json$).*\.((jsonl?|ndjson|[ct]sv)(\.gz)?|parquet)")
_TRAINING = "train(ing)?"
_TESTING = "test"
_VALIDATION = "val(id|idation)?|dev|eval"
_LARGEST_AT_ONCE = 2**30


def _names_split(name: str, split: str) -> bool:
    return re.search(rf"(?i)(?<![a-z])({split})(?![a-z])", name) is not None


def _select_split(paths: list[Path], root: Path, split: str) -> list[Path]:
    """Return the files of a split by their own names, or by their folders' if no file's name has a split."""
    if any(_names_split(path.name, f"{_TRAINING}|{_TESTING}|{_VALIDATION}") for path in paths):
        return [path for path in paths if _names_split(path.name, split)]
    return [path for path in paths if _names_split(str(path.relative_to(root)), split)]


def _list_data_files(top: Path) -> list[Path]:
    """Return the files with rows in a folder, without hidden ones. `top` may be such a file itself."""
    candidates = [top]
    if not top.is_file():
        candidates = sorted(path for path in top.rglob("*") if "/." not in f"/{path.relative_to(top)}")
    return [path for path in candidates if _DATA_FILE.fullmatch(path.name) and path.is_file()]


def choose_files(root: Path, label: str, inner: str, to_train: bool) -> list[Path]:
    """Return the files to train or to test on, from a file or folder within a dataset that may have splits."""
    top = root / inner
    if ".." in Path(inner).parts or inner.startswith("/") or not top.exists():
        raise InputError(f'{label} has no "{inner}"', fix=f"computeai data show {label}")
    found = _list_data_files(top)
    if not found:
        raise InputError(f"{label} has no JSON, JSON lines, CSV or Parquet file", fix=f"computeai data show {label}")
    testing = _select_split(found, root, _TESTING)
    validation = _select_split(found, root, _VALIDATION)
    if not to_train:
        return testing or validation or found
    not_held_out = sorted(set(found).difference(testing, validation))
    return _select_split(found, root, _TRAINING) or not_held_out or found


def _read_json(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a file that is one JSON value, or has one on each line."""
    first = next((line.strip() for line in file if line.strip()), "")
    file.seek(0)
    if first.startswith("[") or first == "{":
        yield from _read_one_json_value(file, name)
        return
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield f"{name}, line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{name}, line {number}: it is not valid JSON", f"{error.msg}.") from None


def _read_one_json_value(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    text = file.read(_LARGEST_AT_ONCE + 1)
    if len(text) > _LARGEST_AT_ONCE:
        raise InputError(f"{name} is one JSON value of over 1 GB", fix="JSON lines")
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: it is not valid JSON", f"{error.msg}.") from None
    rows = whole if isinstance(whole, list) else [whole]
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", row


def _read_table(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    rows = CsvFile(file.read(), name).rows(keep_spaces=True)
    header = next(rows, None)
    columns = [column.strip().lower() for column in header.cells] if header else []
    for row in rows:
        where = f"{name}, line {row.line}"
        if row.width > len(columns):
            raise InputError(f"{where}: it has more values than there are columns", fix="check its quotes")
        yield where, dict(zip(columns, row.cells, strict=False))


def _read_parquet(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    extras.require("pyarrow", "parquet", f"reading {name}")
    import pyarrow.parquet

    with reading(name):
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def read_rows(path: Path, name: str, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield each row of a file after its place, such as "train.csv, line 3"."""
    if path.suffix.lower() == ".parquet":
        yield from _read_parquet(path, name)
        return
    read = _read_table if re.search(r"(?i)\.[ct]sv(\.gz)?$", path.name) else _read_json
    try:
        with tables.open_bytes(path) as raw, encodings.opened(raw, name, encoding) as file:
            yield from read(file, name)
    except (OSError, EOFError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read", f"{error}.") from None
