"""Read the scalars of a TensorBoard event file. TensorBoard's own reader would be a large library in every job."""

import os
import struct
from collections.abc import Iterator

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.runtime.metrics import rows
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

PREFIX = "events.out.tfevents."
_FRAME = struct.Struct("<QI")  # A record's length, and a checksum of that.
_CHECKSUM = 4
_LARGEST_SCALARS = 2**14  # A larger record holds pictures, histograms or a graph.
_MOST_RECORDS = 1_000_000
# These are the field numbers of Event, Summary, Summary.Value and TensorProto.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_VALUES = 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_FORMATS = {1: "<f", 2: "<d"}


def _records(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for _ in range(_MOST_RECORDS):
            frame = file.read(_FRAME.size)
            if len(frame) < _FRAME.size:
                return
            length, _ = _FRAME.unpack(frame)
            if length > 2**31:
                raise ValueError("a record is too long")
            if length > _LARGEST_SCALARS:
                file.seek(length + _CHECKSUM, os.SEEK_CUR)
                continue
            record = file.read(length + _CHECKSUM)
            if len(record) < length + _CHECKSUM:  # It is still being written.
                return
            yield record[:length]
    raise InputError(f"{path} has over {_MOST_RECORDS:,} events")


def _scalar(value: ProtobufMessage) -> float | None:
    if _SIMPLE_VALUE in value:
        form, data = "<f", b"".join(value.blobs(_SIMPLE_VALUE))
    else:
        tensor = value.child(_TENSOR)
        form = _FORMATS.get(tensor.number(_DTYPE), "")
        data = b"".join(blob for field in (_CONTENT, _FLOATS, _DOUBLES) for blob in tensor.blobs(field))
    if not form or len(data) != struct.calcsize(form):
        return None
    (number,) = struct.unpack(form, data)
    return float(f"{number:.7g}" if form == "<f" else number)


def _events(path: str) -> Iterator[tuple[float, int, dict[str, float]]]:
    for record in _records(path):
        event = ProtobufMessage(record)
        scalars = {value.text(_TAG).lower(): _scalar(value) for value in event.child(_SUMMARY).each(_VALUES)}
        numbers = {tag: number for tag, number in scalars.items() if number is not None and tag != "hp_metric"}
        if numbers:
            (time,) = struct.unpack("<d", event.blobs(_WALL_TIME)[0])
            yield time, event.number(_STEP), numbers


def _split_of_folder(folder: str) -> str | None:
    """Say which held-out data the writer of a folder such as runs/val is for. A run's own name may say "test"."""
    name = os.path.basename(folder)
    split = None if any(map(str.isdigit, name)) else goals.split_in(name.rpartition("_")[2])
    # Keras calls the folder "validation", and its metrics val_loss and so on.
    return "val" if split == "validation" else split


def read_scalars(path: str) -> list[MetricsRow]:
    steps: list[tuple[float, int, dict[str, float]]] = []
    try:
        for time, step, numbers in _events(path):
            if steps and steps[-1][1] == step:
                numbers = steps.pop()[2] | numbers
            steps.append((time, step, numbers))
    except (ValueError, IndexError, struct.error):
        raise InputError(f"{path} is damaged") from None
    split = _split_of_folder(os.path.dirname(path))
    return [_row(time, step, numbers, split) for time, step, numbers in steps]


def _row(time: float, step: int, numbers: dict[str, float], split: str | None) -> MetricsRow:
    # Keras logs epoch_loss against the epoch, which it counts from 0 here and from 1 everywhere else.
    if all(tag.startswith("epoch_") for tag in numbers) and "epoch_loss" in numbers:
        named = {tag.removeprefix("epoch_"): number for tag, number in numbers.items()} | {"epoch": step + 1}
    else:
        named = numbers | {"step": step}
    row = rows.make_row(named)
    values = {goals.on_split(name, split): value for name, value in row.values.items()}
    return msgspec.structs.replace(row, values=values, time=time)
