"""Rows of CSV, JSON lines, Parquet and TFRecord files."""

import csv
import gzip
import io
import json
import math
import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from computeai_hpc.formats.protobuf import Message

_HEAD = 2**18
_LARGEST_RECORD = 64 * 2**20
_SAVED_AS = ["utf_8", "utf_16", "cp1252", "gb18030"]


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def text_of(data: bytes) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(data, cp_isolation=_SAVED_AS, threshold=math.inf)
    if not readings:
        raise ValueError("it is not text")
    # Its ranking would take a short text with one accent for Chinese.
    return str(min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset))


def _head(path: Path) -> str:
    with _open(path) as file:
        data = file.read(_HEAD)
        if len(data) == _HEAD:
            data = data.rpartition(b"\n")[0] or data.rpartition(b"\r")[0] or data + file.readline(_LARGEST_RECORD)
    return text_of(data)


def _split(text: str, delimiter: str, quoted: bool = True) -> Iterator[list[str]]:
    csv.field_size_limit(_LARGEST_RECORD)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t", quoting=quoting
    )
    return ([cell.strip() for cell in cells] for cells in reader if "".join(cells).strip())


def csv_rows(text: str) -> tuple[Iterator[list[str]], str]:
    """And the delimiter: the one that gives the most rows the same several columns. TSV may have no quoting."""

    def merit(way: tuple[str, bool]) -> tuple[int, int]:
        with suppress(csv.Error):
            widths = Counter(map(len, islice(_split(text[:_HEAD], *way), 30)))
            return max(
                ((count, width) for width, count in widths.items() if width > 1 and count > widths[1]), default=(0, 0)
            )
        return 0, 0

    text = re.sub(r'\A"?sep=."?(?=[\r\n])', "", text)  # Excel's hint
    way = max((("\t", True), (";", True), ("|", True), (",", True)), key=merit)
    if way[0] == "\t" and merit(("\t", False))[0] > merit(way)[0] and not re.search(r'"(\t|\r?$)', text[:_HEAD], re.M):
        way = ("\t", False)
    return _split(text, *way), way[0]


def delimited(path: Path, most: int) -> Table:
    rows = list(islice(csv_rows(_head(path))[0], most + 10))
    widths = [max(at for at, cell in enumerate(row, 1) if cell) for row in rows]
    width = max(widths, default=0)
    # A title above the header fills one cell.
    first = next((at for at, used in enumerate(widths) if used > 1), 0) if width > 2 else 0
    padded = [(row + [""] * width)[:width] for row in rows[first : first + most + 1]]
    return Table(padded[0] if padded else [], padded[1:])


def _of_records(records: list[Any], note: str = "") -> Table:
    records = [record if isinstance(record, dict) else {"value": record} for record in records]
    columns = list(dict.fromkeys(name for record in records for name in record))
    return Table(columns, [[_cell(record.get(name, "")) for name in columns] for record in records], note)


def _cell(value: Any) -> str:
    def other(item: Any) -> str:
        return f"<{len(item):,} bytes>" if isinstance(item, bytes) else str(item)

    is_json = isinstance(value, dict | list | bool | None)
    return json.dumps(value, ensure_ascii=False, default=other) if is_json else other(value)


def json_records(path: Path, most: int) -> Table:
    """JSON lines, or one array."""
    text, decoder, records = _head(path), json.JSONDecoder(), list[Any]()
    at = text.index("[") + 1 if re.match(r"\s*\[\s*\{", text) else 0
    while len(records) < most and (start := re.compile(r"[^\s,\]]").search(text, at)):
        try:
            record, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if not records:  # one large object, as COCO's annotations are
                lines = [line[at : at + 100] for line in text[:10_000].splitlines() for at in range(0, len(line), 100)]
                return Table(["text"], [[line] for line in lines[: 4 * most]], "its beginning")
            return _of_records(records, f"line {error.lineno} is not JSON, or is past the part that was read")
        records.append(record)
    return _of_records(records)


def parquet(path: Path, most: int) -> Table:
    from pyarrow.parquet import ParquetFile

    # Buffered, or a whole row group would be read for its first rows.
    with ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        batch = next(file.iter_batches(most, use_threads=False), None)
        types = ", ".join(f"{column.name}: {column.type}" for column in file.schema_arrow)
        table = _of_records(batch.to_pylist() if batch else [], f"{file.metadata.num_rows:,} rows; {types}")
        return table._replace(columns=file.schema_arrow.names)


def _feature(feature: Message) -> tuple[str, list[Any]]:
    if 1 in feature:
        blobs = map(bytes, feature.child(1).blobs(1))
        return "bytes", [blob.decode() if blob.isascii() and len(blob) < 200 else blob for blob in blobs]
    if 2 in feature:
        packed = b"".join(feature.child(2).blobs(1))
        return "float32", [float(f"{value:.7g}") for (value,) in struct.iter_unpack("<f", packed)]
    return "int64", feature.child(3).numbers(1)


def tfrecord(path: Path, most: int) -> Table:
    with path.open("rb") as raw:
        compressed, _ = raw.read(3) == b"\x1f\x8b\x08", raw.seek(0)
        file = gzip.GzipFile(fileobj=raw) if compressed else raw
        length, _ = struct.unpack("<QI", file.read(12))
        if length > _LARGEST_RECORD or len(record := file.read(length)) < length:
            raise ValueError("its first record is cut short, or over 64 MB")
    example, rows = Message(record), []
    steps = {name: list(steps.each(1)) for name, steps in example.child(2).mapping(1).items()}
    features = example.child(1).mapping(1) | {f"{name} ({len(s)} steps)": s[0] for name, s in steps.items() if s}
    for name, feature in sorted(features.items()):
        kind, values = _feature(feature)
        rows.append([name, kind, str(len(values)), _cell(values[:5])])
    return Table(["feature", "type", "length", "first values"], rows, "of the first record")
