"""The rows of a dataset's files, each with where it is."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from computeai_hpc.common import encoding as encodings
from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.errors import InputError
from computeai_hpc.storage.file_formats import tables
from computeai_hpc.storage.file_formats.preview import reading

_DATA = re.compile(r"(?i)(?!dataset_infos?\.json$|state\.json$).*\.((jsonl?|ndjson|[ct]sv)(\.gz)?|parquet)")
_TRAINING, _TESTING, _VALIDATION = "train(ing)?", "test", "val(id|idation)?|dev|eval"
_LARGEST_AT_ONCE = 2**30


def _named(paths: list[Path], root: Path, split: str) -> list[Path]:
    """By the files' own names; or, where none of those says a split, by their folders'."""
    by_name = any(_says(path.name, f"{_TRAINING}|{_TESTING}|{_VALIDATION}") for path in paths)
    return [path for path in paths if _says(path.name if by_name else str(path.relative_to(root)), split)]


def _says(name: str, split: str) -> bool:
    return re.search(rf"(?i)(?<![a-z])({split})(?![a-z])", name) is not None


def files_of(root: Path, label: str, inner: str, to_train: bool) -> list[Path]:
    """`inner` is a file or folder in it. Of a dataset with splits, those of the right one."""
    top = root / inner
    if ".." in Path(inner).parts or inner.startswith("/") or not top.exists():
        raise InputError(f'{label} has no "{inner}"', fix=f"computeai data show {label}")
    visible = (path for path in top.rglob("*") if "/." not in f"/{path.relative_to(top)}")
    found = [
        path for path in ([top] if top.is_file() else sorted(visible)) if _DATA.fullmatch(path.name) and path.is_file()
    ]
    if not found:
        raise InputError(f"{label} has no JSON, JSON lines, CSV or Parquet file", fix=f"computeai data show {label}")
    held_out = _named(found, root, _TESTING), _named(found, root, _VALIDATION)
    if to_train:
        return _named(found, root, _TRAINING) or sorted(set(found).difference(*held_out)) or found
    return held_out[0] or held_out[1] or found


def _json(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    first = next((line.strip() for line in file if line.strip()), "")
    file.seek(0)
    if first.startswith("[") or first == "{":
        yield from _one_json_value(file, name)
        return
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield f"{name}, line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{name}, line {number}: it is not valid JSON", f"{error.msg}.") from None


def _one_json_value(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    text = file.read(_LARGEST_AT_ONCE + 1)
    if len(text) > _LARGEST_AT_ONCE:
        raise InputError(f"{name} is one JSON value of over 1 GB", fix="JSON lines")
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: it is not valid JSON", f"{error.msg}.") from None
    for number, row in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield f"{name}, row {number}", row


def _table(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    rows = CsvFile(file.read(), name).rows(keep_spaces=True)
    header = next(rows, None)
    columns = [column.strip().lower() for column in header.cells] if header else []
    for row in rows:
        where = f"{name}, line {row.line}"
        if row.width > len(columns):
            raise InputError(f"{where}: it has more values than there are columns", fix="check its quotes")
        yield where, dict(zip(columns, row.cells, strict=False))


def _parquet(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with reading(name):
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def of(path: Path, name: str, encoding: str | None) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() == ".parquet":
        yield from _parquet(path, name)
        return
    read = _table if re.search(r"(?i)\.[ct]sv(\.gz)?$", path.name) else _json
    try:
        with tables.open_bytes(path) as raw, encodings.opened(raw, name, encoding) as file:
            yield from read(file, name)
    except (OSError, EOFError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read", f"{error}.") from None
