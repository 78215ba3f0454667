"""Read the scalars of a TensorBoard event file. TensorBoard's own reader would be a large library in every job."""

import os
import struct
from collections.abc import Iterator

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.runtime.metrics import rows
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals
from computeai_hpc.storage.file_formats.field_numbers import TfEvent, TfSummary, TfSummaryValue, TfTensorProto
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

PREFIX = "events.out.tfevents."
_FRAME = struct.Struct("<QI")  # A record's length, and a checksum of that.
_CHECKSUM = 4
_LARGEST_SCALARS = 2**14  # A larger record holds pictures, histograms or a graph.
_MOST_RECORDS = 1_000_000
_FORMATS = {1: "<f", 2: "<d"}  # The keys are TensorFlow's DT_FLOAT and DT_DOUBLE.
_DATA_FIELDS = (TfTensorProto.TENSOR_CONTENT, TfTensorProto.FLOAT_VAL, TfTensorProto.DOUBLE_VAL)


def _read_records(path: str) -> Iterator[bytes]:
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


def _read_scalar(value: ProtobufMessage) -> float | None:
    if TfSummaryValue.SIMPLE_VALUE in value:
        form = "<f"
        data = b"".join(value.blobs(TfSummaryValue.SIMPLE_VALUE))
    else:
        tensor = value.child(TfSummaryValue.TENSOR)
        form = _FORMATS.get(tensor.number(TfTensorProto.DTYPE), "")
        data = b"".join(blob for field in _DATA_FIELDS for blob in tensor.blobs(field))
    if not form or len(data) != struct.calcsize(form):
        return None
    (number,) = struct.unpack(form, data)
    return float(f"{number:.7g}" if form == "<f" else number)


def _read_events(path: str) -> Iterator[tuple[float, int, dict[str, float]]]:
    """Yield the time, the step and the scalars of each event that has any."""
    for record in _read_records(path):
        event = ProtobufMessage(record)
        values = event.child(TfEvent.SUMMARY).each(TfSummary.VALUE)
        scalars = {value.text(TfSummaryValue.TAG).lower(): _read_scalar(value) for value in values}
        numbers = {tag: number for tag, number in scalars.items() if number is not None and tag != "hp_metric"}
        if numbers:
            (time,) = struct.unpack("<d", event.blobs(TfEvent.WALL_TIME)[0])
            yield time, event.number(TfEvent.STEP), numbers


def _split_of_folder(folder: str) -> str | None:
    """Return the held-out split of a folder such as runs/val. A run's own name may say "test" too."""
    name = os.path.basename(folder)
    split = None if any(map(str.isdigit, name)) else goals.split_in(name.rpartition("_")[2])
    # Keras calls the folder "validation", and its metrics val_loss and so on.
    return "val" if split == "validation" else split


def read_scalars(path: str) -> list[MetricsRow]:
    """Return a row for each step of an event file."""
    steps: list[tuple[float, int, dict[str, float]]] = []
    try:
        for time, step, numbers in _read_events(path):
            if steps and steps[-1][1] == step:
                numbers = steps.pop()[2] | numbers
            steps.append((time, step, numbers))
    except (ValueError, IndexError, struct.error):
        raise InputError(f"{path} is damaged") from None
    split = _split_of_folder(os.path.dirname(path))
    return [_make_row(time, step, numbers, split) for time, step, numbers in steps]


def _make_row(time: float, step: int, numbers: dict[str, float], split: str | None) -> MetricsRow:
    # Keras logs epoch_loss against the epoch, which it counts from 0 here and from 1 everywhere else.
    if all(tag.startswith("epoch_") for tag in numbers) and "epoch_loss" in numbers:
        named = {tag.removeprefix("epoch_"): number for tag, number in numbers.items()} | {"epoch": step + 1}
    else:
        named = numbers | {"step": step}
    row = rows.make_row(named)
    values = {goals.on_split(name, split): value for name, value in row.values.items()}
    return msgspec.structs.replace(row, values=values, time=time)
