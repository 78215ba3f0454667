"""Rows of CSV, JSON lines, Parquet and TFRecord files."""

import gzip
import json
import re
import struct
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from computeai_hpc.common import encoding as encodings
from computeai_hpc.common import extras
from computeai_hpc.common.csv_file import CsvFile, CsvRow, QuoteError
from computeai_hpc.storage.file_formats import field_numbers as fields
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

_HEAD = 2**18
_LARGEST_RECORD = 64 * 2**20
_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_TFRECORD_FRAME = struct.Struct("<QI")  # This is a record's length, and a checksum of the length.
_JSON_VALUE_START = re.compile(r"[^\s,\]]")
_TEXT_WIDTH = 100


class DataRows(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Open a file for reading, through gzip if its name says so."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _read_head(path: Path, encoding: str | None) -> str:
    with open_bytes(path) as raw, encodings.opened(raw, "it", encoding) as file:
        return file.read(_HEAD) + file.readline(_LARGEST_RECORD)


def delimited(path: Path, most: int, encoding: str | None = None) -> DataRows:
    """Return the header and the first rows of a CSV or TSV file."""
    text = _read_head(path, encoding)
    rows: list[CsvRow] = []
    # The beginning of a long file may end inside a value.
    try:
        rows.extend(islice(CsvFile(text, path.name).rows(), most + 1))
    except QuoteError:
        if len(text) < _HEAD:
            raise
    if not rows:
        return DataRows([], [])
    width = max(row.width for row in rows)
    padded = [(row.cells + [""] * width)[:width] for row in rows]
    return DataRows(padded[0], padded[1:])


def _tabulate_records(records: list[Any], note: str = "") -> DataRows:
    records = [record if isinstance(record, dict) else {"value": record} for record in records]
    columns = list(dict.fromkeys(name for record in records for name in record))
    return DataRows(columns, [[_format_cell(record.get(name, "")) for name in columns] for record in records], note)


def _format_cell(value: Any) -> str:
    if isinstance(value, dict | list | bool | None):
        return json.dumps(value, ensure_ascii=False, default=_format_scalar)
    return _format_scalar(value)


def _format_scalar(value: Any) -> str:
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else str(value)


def json_records(path: Path, most: int, encoding: str | None = None) -> DataRows:
    """Return the first records of a file of JSON lines, or of one JSON array."""
    text = _read_head(path, encoding)
    decoder = json.JSONDecoder()
    records: list[Any] = []
    is_array = re.match(r"\s*\[\s*\{", text)
    at = text.index("[") + 1 if is_array else 0
    while len(records) < most:
        start = _JSON_VALUE_START.search(text, at)
        if start is None:
            break
        try:
            record, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if not records:  # The file may be one large object, as COCO's annotations are.
                return _show_as_text(text, 4 * most)
            return _tabulate_records(records, f"line {error.lineno} is not JSON, or is past the part that was read")
        records.append(record)
    return _tabulate_records(records)


def _show_as_text(text: str, most: int) -> DataRows:
    rows = []
    for line in text[:10_000].splitlines():
        rows += [[line[at : at + _TEXT_WIDTH]] for at in range(0, len(line), _TEXT_WIDTH)]
    return DataRows(["text"], rows[:most], "its beginning")


def require_pyarrow() -> None:
    """Raise an error that names the extra to install, unless pyarrow is there."""
    extras.require("pyarrow", "parquet", "reading a Parquet file")


def parquet(path: Path, most: int) -> DataRows:
    """Return the first rows of a Parquet file, with a note of its size and types."""
    require_pyarrow()
    from pyarrow.parquet import ParquetFile

    # Without a buffer, a whole row group would be read for its first rows.
    with ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        batch = next(file.iter_batches(most, use_threads=False), None)
        types = ", ".join(f"{column.name}: {column.type}" for column in file.schema_arrow)
        records = batch.to_pylist() if batch else []
        table = _tabulate_records(records, f"{file.metadata.num_rows:,} rows; {types}")
        return table._replace(columns=file.schema_arrow.names)


def _read_feature(feature: ProtobufMessage) -> tuple[str, list[Any]]:
    """Return the type and the values of one feature."""
    if fields.TfFeature.BYTES_LIST in feature:
        blobs = map(bytes, feature.child(fields.TfFeature.BYTES_LIST).blobs(fields.TfValueList.VALUE))
        return "bytes", [blob.decode() if blob.isascii() and len(blob) < 200 else blob for blob in blobs]
    if fields.TfFeature.FLOAT_LIST in feature:
        packed = b"".join(feature.child(fields.TfFeature.FLOAT_LIST).blobs(fields.TfValueList.VALUE))
        return "float32", [float(f"{value:.7g}") for (value,) in struct.iter_unpack("<f", packed)]
    return "int64", feature.child(fields.TfFeature.INT64_LIST).numbers(fields.TfValueList.VALUE)


def _read_first_record(path: Path) -> bytes:
    with path.open("rb") as raw:
        is_compressed = raw.read(len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE
        raw.seek(0)
        file = gzip.GzipFile(fileobj=raw) if is_compressed else raw
        length, _ = _TFRECORD_FRAME.unpack(file.read(_TFRECORD_FRAME.size))
        if length <= _LARGEST_RECORD:
            record = file.read(length)
            if len(record) == length:
                return record
    raise ValueError("its first record is cut short, or over 64 MB")


def tfrecord(path: Path, most: int) -> DataRows:
    """Return a row for each feature of the first record. Of a sequence, the first step is shown."""
    example = ProtobufMessage(_read_first_record(path))
    features = example.child(fields.TfSequenceExample.CONTEXT).mapping(fields.TfFeatures.FEATURE)
    sequences = example.child(fields.TfSequenceExample.FEATURE_LISTS).mapping(fields.TfFeatureLists.FEATURE_LIST)
    for name, sequence in sequences.items():
        steps = list(sequence.each(fields.TfFeatureList.FEATURE))
        if steps:
            features[f"{name} ({len(steps)} steps)"] = steps[0]
    rows = []
    for name, feature in sorted(features.items()):
        dtype, values = _read_feature(feature)
        rows.append([name, dtype, str(len(values)), _format_cell(values[:5])])
    return DataRows(["feature", "type", "length", "first values"], rows, "of the first record")
