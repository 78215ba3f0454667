"""Read a dataset's rows one by one, whatever their number."""

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy

from computeai_hpc.common import encoding as encodings
from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.errors import InputError
from computeai_hpc.storage.file_formats import csv_inputs, tables
from computeai_hpc.storage.file_formats.preview import reading
from computeai_hpc.storage.inference.records import RowSource, TableFile
from computeai_hpc.storage.versions import manifest
from computeai_hpc.storage.versions.manifest import FOLDER

SAMPLE_SIZE = 2**18
_LARGEST_JSON = 2**28
_PARQUET_BATCH = 64
_ROWS_FOR_WIDTH = 100
_ONLY_COLUMN = "value"  # A row that has no names is called so.


class DataRow(NamedTuple):
    """One row of a table, or the reason why it cannot be read."""

    cells: dict[str, Any]
    problem: str | None = None
    delimiter: str = ""  # In a CSV file, this tells how numbers are written.


def fold(column: str) -> str:
    """Return a column's name as it is compared."""
    return column.strip().lower()


def get_suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def list_paths(listing: Path, inner: str) -> Iterator[str]:
    """Yield the paths of a dataset's files at or under `inner`, in order, without hidden ones."""
    if not listing.exists():
        raise InputError(f"{listing} has been removed or purged", fix="add the dataset again")
    top = f"/{inner}/" if inner else "/"
    for entry in manifest.read(listing):
        path = f"/{entry.path}/"
        is_hidden = "/." in path[len(top) - 1 :]
        if path.startswith(top) and not is_hidden and entry.digest != FOLDER:
            yield entry.path


def list_files(source: RowSource) -> Iterator[str]:
    """Yield the paths of the files that are rows."""
    suffixes = set(source.suffixes)
    paths = list_paths(Path(source.manifest), source.inner)
    return (path for path in paths if Path(path).suffix.lower() in suffixes)


@contextmanager
def _open_text(path: Path, name: str, encoding: str | None, errors: str = "surrogateescape") -> Iterator[IO[str]]:
    """Open a table. By default, bytes that are no text spoil only their own row."""
    try:
        with tables.open_bytes(path) as raw, encodings.opened(raw, name, encoding) as file:
            file.reconfigure(errors=errors)  # type: ignore[attr-defined]
            yield file
    except (EOFError, BadGzipFile, zlib.error):
        raise InputError(f"{name} is cut short, or is not a gzip file", fix="add the whole file") from None


def check_encoding(source: RowSource, table: TableFile) -> None:
    """Raise InputError if the beginning of a table is not text."""
    with _open_text(Path(source.root, table.path), table.path, source.encoding, "strict") as file:
        file.read(SAMPLE_SIZE)


def _find_repeated(columns: Iterable[str]) -> str | None:
    return next((column for column, count in Counter(columns).items() if column and count > 1), None)


def _read_csv(file: IO[str], name: str, is_numeric: bool) -> Iterator[DataRow]:
    head = file.read(SAMPLE_SIZE) + file.readline()
    rest: Iterator[str] = file
    if is_numeric and (with_tabs := csv_inputs.spaces_to_tabs(head)) != head:
        head = with_tabs
        rest = map(csv_inputs.spaces_to_tabs, file)
    table = CsvFile(head, name, rest=rest)
    rows = table.rows(keep_spaces=True, keep_broken=True)
    first = list(islice(rows, _ROWS_FOR_WIDTH))
    if not first:
        return
    if not first[0].cells:
        raise InputError(f"{name}: a quote in its header is not closed", fix="close it")
    columns = [fold(cell) for cell in first[0].cells]
    if is_numeric and not csv_inputs.has_header([[cell.strip() for cell in row.cells] for row in first if row.cells]):
        # The first row's last values may be missing, or every row may end with a delimiter.
        width = min(len(columns), max(row.width for row in first))
        columns = [str(number) for number in range(1, width + 1)]
    else:
        del first[0]
    if repeated := _find_repeated(columns):
        raise InputError(f'{name} has two columns called "{repeated}"', fix="rename one of them")
    for row in chain(first, rows):
        cells = dict.fromkeys(columns) | dict(zip(columns, row.cells, strict=False))
        problem = None
        if not row.cells:
            problem = f"line {row.line} has a quote that is not closed, or text after its end"
        elif len(columns) == 1:  # A comma in a single column is no separator.
            cells = {columns[0]: table.delimiter.join(row.cells)}
        elif len(row.cells) > len(columns) and row.width > len(columns):
            problem = f"line {row.line} has more values than there are columns"
        yield DataRow(cells, problem, table.delimiter)


def _name_fields(value: Any) -> DataRow:
    if not isinstance(value, dict):
        return DataRow({_ONLY_COLUMN: value})
    cells = {fold(key): item for key, item in value.items()}
    if len(cells) < len(value) and (repeated := _find_repeated(map(fold, value))):
        return DataRow({}, f'it has two columns called "{repeated}", since capitals do not count')
    return DataRow(cells)


def _parse_line(line: str) -> DataRow:
    try:
        return _name_fields(json.loads(line.lstrip("\ufeff")))  # Files that were joined by cat have a mark each.
    except (ValueError, RecursionError) as error:
        return DataRow({}, f"it is not valid JSON: {getattr(error, 'msg', error)}")


def _list_json_lines(file: IO[str], name: str) -> Iterator[str]:
    while line := file.readline(_LARGEST_JSON):
        if len(line) == _LARGEST_JSON:
            raise InputError(f"{name} has a line of over 256 MB", fix="JSON lines, with a row on each line")
        if not line.isspace():
            yield line


def _has_columns_of_rows(line: str) -> bool:
    """Return whether a line is a whole table, as pandas writes it by default: {"text": {"0": "a", "1": "b"}}."""
    columns = _parse_line(line).cells.values()
    return bool(columns) and all(isinstance(column, dict) and "0" in column for column in columns)


def _read_json(file: IO[str], name: str) -> Iterator[DataRow]:
    lines = _list_json_lines(file, name)
    first = list(islice(lines, 2))
    opens_a_list = bool(first) and first[0].lstrip().startswith("[")
    is_one_list = opens_a_list and (len(first) == 1 or _parse_line(first[0]).problem is not None)
    is_whole_file = get_suffix(name) == ".json" and is_one_list
    if not is_whole_file and first and first[0].strip() in ("{", "["):
        detail = "It has neither a row on each line, nor a list of rows in a .json file."
        raise InputError(f"{name} is one JSON value", detail, "JSON lines; or --data NAME/PATH, to leave it out")
    if len(first) == 1 and not opens_a_list and _has_columns_of_rows(first[0]):
        fix = 'in pandas: to_json(path, orient="records", lines=True)'
        raise InputError(f"{name} has an object for each column, and none for a row", fix=fix)
    if not is_whole_file:
        yield from map(_parse_line, chain(first, lines))
        return
    text = "".join(first) + file.read(_LARGEST_JSON)
    if len(text) >= _LARGEST_JSON:
        raise InputError(f"{name} is one JSON list of over 256 MB", fix="JSON lines, with a row on each line")
    with reading(name, "correct it"):
        yield from map(_name_fields, json.loads(text))


def _read_parquet(path: Path, name: str, wanted: set[str] | None, skip: int) -> Iterator[DataRow]:
    tables.require_pyarrow()
    from pyarrow.parquet import ParquetFile

    # Without a buffer, a whole row group would be held in memory.
    with reading(name), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = [column for column in file.schema_arrow.names if wanted is None or fold(column) in wanted]
        for group in range(file.num_row_groups):
            size = file.metadata.row_group(group).num_rows
            if skip >= size:
                skip -= size
                continue
            batches = file.iter_batches(_PARQUET_BATCH, [group], columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from map(_name_fields, islice(rows, skip, None))
            skip = 0


def _read_array(path: Path, name: str, skip: int) -> Iterator[DataRow]:
    with reading(name):
        array = numpy.load(path, mmap_mode="r", allow_pickle=False)
        yield from (DataRow({_ONLY_COLUMN: row}) for row in array[skip:])


def _read_text(file: IO[str], name: str, is_numeric: bool) -> Iterator[DataRow]:
    suffix = get_suffix(name)
    if suffix in (".csv", ".tsv"):
        return _read_csv(file, name, is_numeric)
    if suffix == ".txt":
        return (DataRow({_ONLY_COLUMN: line.rstrip("\r\n")}) for line in file)
    return _read_json(file, name)


def _locate(source: RowSource, table: TableFile) -> Path:
    path = Path(source.root, table.path)
    status = path.stat()
    if TableFile(table.path, status.st_size, status.st_mtime_ns) != table:
        detail = "Its rows may no longer be those that have been answered."
        raise InputError(f"{table.path} has changed since the job was submitted", detail, "computeai infer, again")
    return path


def read_table(source: RowSource, table: TableFile, is_numeric: bool, skip: int = 0) -> Iterator[DataRow]:
    """Yield a table's rows after the first `skip`. Only a table for a model that `is_numeric` may lack a header."""
    path = _locate(source, table)
    suffix = get_suffix(table.path)
    if suffix == ".parquet":
        wanted = {source.id_column or "", *chain(*source.columns.values())} if source.columns else None
        yield from _read_parquet(path, table.path, wanted, skip)
    elif suffix == ".npy":
        yield from _read_array(path, table.path, skip)
    else:
        with _open_text(path, table.path, source.encoding) as file:
            yield from islice(_read_text(file, table.path, is_numeric), skip, None)
    _locate(source, table)


def _count_table(source: RowSource, table: TableFile, is_numeric: bool) -> int:
    path = _locate(source, table)
    suffix = get_suffix(table.path)
    if suffix == ".parquet":
        tables.require_pyarrow()
        from pyarrow.parquet import read_metadata

        with reading(table.path):
            return int(read_metadata(path).num_rows)
    if suffix in (".jsonl", ".ndjson"):
        with _open_text(path, table.path, source.encoding) as file:
            return sum(1 for _ in _list_json_lines(file, table.path))
    return sum(1 for _ in read_table(source, table, is_numeric))


def count_rows(source: RowSource, is_numeric: bool) -> list[int]:
    """Return the number of rows in each table. Files that are rows count as one table."""
    if not source.tables:
        return [sum(1 for _ in list_files(source))]
    return [_count_table(source, table, is_numeric) for table in source.tables]
