"""Rows of CSV, JSON lines, Parquet and TFRecord files."""

import gzip
import json
import re
import struct
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from computeai_hpc.common import encoding as encodings
from computeai_hpc.common.csv_file import CsvFile, CsvRow, QuoteError
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

_HEAD = 2**18
_LARGEST_RECORD = 64 * 2**20


class DataRows(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _head(path: Path, encoding: str | None) -> str:
    with open_bytes(path) as raw, encodings.opened(raw, "it", encoding) as file:
        return file.read(_HEAD) + file.readline(_LARGEST_RECORD)


def delimited(path: Path, most: int, encoding: str | None = None) -> DataRows:
    text = _head(path, encoding)
    rows: list[CsvRow] = []
    # The beginning of a long file may end inside a value.
    with suppress(QuoteError) if len(text) >= _HEAD else nullcontext():
        rows.extend(islice(CsvFile(text, path.name).rows(), most + 1))
    width = max((row.width for row in rows), default=0)
    padded = [(row.cells + [""] * width)[:width] for row in rows]
    return DataRows(padded[0] if padded else [], padded[1:])


def _tabulate_records(records: list[Any], note: str = "") -> DataRows:
    records = [record if isinstance(record, dict) else {"value": record} for record in records]
    columns = list(dict.fromkeys(name for record in records for name in record))
    return DataRows(columns, [[_cell(record.get(name, "")) for name in columns] for record in records], note)


def _cell(value: Any) -> str:
    def other(item: Any) -> str:
        return f"<{len(item):,} bytes>" if isinstance(item, bytes) else str(item)

    is_json = isinstance(value, dict | list | bool | None)
    return json.dumps(value, ensure_ascii=False, default=other) if is_json else other(value)


def json_records(path: Path, most: int, encoding: str | None = None) -> DataRows:
    """JSON lines, or one array."""
    text, decoder, records = _head(path, encoding), json.JSONDecoder(), list[Any]()
    at = text.index("[") + 1 if re.match(r"\s*\[\s*\{", text) else 0
    while len(records) < most and (start := re.compile(r"[^\s,\]]").search(text, at)):
        try:
            record, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if not records:  # one large object, as COCO's annotations are
                lines = [line[at : at + 100] for line in text[:10_000].splitlines() for at in range(0, len(line), 100)]
                return DataRows(["text"], [[line] for line in lines[: 4 * most]], "its beginning")
            return _tabulate_records(records, f"line {error.lineno} is not JSON, or is past the part that was read")
        records.append(record)
    return _tabulate_records(records)


def parquet(path: Path, most: int) -> DataRows:
    from pyarrow.parquet import ParquetFile

    # Buffered, or a whole row group would be read for its first rows.
    with ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        batch = next(file.iter_batches(most, use_threads=False), None)
        types = ", ".join(f"{column.name}: {column.type}" for column in file.schema_arrow)
        table = _tabulate_records(batch.to_pylist() if batch else [], f"{file.metadata.num_rows:,} rows; {types}")
        return table._replace(columns=file.schema_arrow.names)


def _feature(feature: ProtobufMessage) -> tuple[str, list[Any]]:
    if 1 in feature:
        blobs = map(bytes, feature.child(1).blobs(1))
        return "bytes", [blob.decode() if blob.isascii() and len(blob) < 200 else blob for blob in blobs]
    if 2 in feature:
        packed = b"".join(feature.child(2).blobs(1))
        return "float32", [float(f"{value:.7g}") for (value,) in struct.iter_unpack("<f", packed)]
    return "int64", feature.child(3).numbers(1)


def tfrecord(path: Path, most: int) -> DataRows:
    with path.open("rb") as raw:
        compressed, _ = raw.read(3) == b"\x1f\x8b\x08", raw.seek(0)
        file = gzip.GzipFile(fileobj=raw) if compressed else raw
        length, _ = struct.unpack("<QI", file.read(12))
        if length > _LARGEST_RECORD or len(record := file.read(length)) < length:
            raise ValueError("its first record is cut short, or over 64 MB")
    example, rows = ProtobufMessage(record), []
    steps = {name: list(steps.each(1)) for name, steps in example.child(2).mapping(1).items()}
    features = example.child(1).mapping(1) | {f"{name} ({len(s)} steps)": s[0] for name, s in steps.items() if s}
    for name, feature in sorted(features.items()):
        kind, values = _feature(feature)
        rows.append([name, kind, str(len(values)), _cell(values[:5])])
    return DataRows(["feature", "type", "length", "first values"], rows, "of the first record")
