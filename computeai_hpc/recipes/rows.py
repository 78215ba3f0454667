"""The rows of a dataset's files, each with where it is."""

import csv
import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from computeai_hpc.errors import InputError
from computeai_hpc.formats import tables
from computeai_hpc.formats.preview import reading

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


def _lines(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
        file.seek(0)
        if first.lstrip().startswith("[") or first.strip() == "{":
            if len(text := file.read(_LARGEST_AT_ONCE + 1)) > _LARGEST_AT_ONCE:
                raise InputError(f"{name} is one JSON value of over 1 GB", fix="JSON lines")
            try:
                whole = json.loads(text)
            except json.JSONDecodeError as error:
                raise InputError(f"{name}, line {error.lineno}: it is not valid JSON", f"{error.msg}.") from None
            yield from (
                (f"{name}, row {n}", row) for n, row in enumerate(whole if isinstance(whole, list) else [whole], 1)
            )
            return
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"{name}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{name}, line {number}: it is not valid JSON", f"{error.msg}.") from None


def _table(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    rows = tables.csv_rows(tables.text_of(data))[0]
    columns = [column.lower() for column in next(rows, [])]
    for number, cells in enumerate(rows, 2):
        if "".join(cells[len(columns) :]):
            raise InputError(f"{name}, row {number}: it has more values than there are columns", fix="check its quotes")
        yield f"{name}, row {number}", dict(zip(columns, cells, strict=False))


def of(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    try:
        if path.suffix.lower() == ".parquet":
            import pyarrow.parquet

            with reading(name):
                rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
                yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield from (_table if re.search(r"(?i)\.[ct]sv(\.gz)?$", path.name) else _lines)(path, name)
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text", fix="save it as UTF-8") from None
    except (OSError, EOFError, ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"{name} cannot be read", f"{error}.") from None
