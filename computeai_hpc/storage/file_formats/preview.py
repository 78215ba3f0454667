"""The beginning of any file that we know, as a small table."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from computeai_hpc.errors import InputError, printable
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import pytorch, tables, weights
from computeai_hpc.storage.file_formats.tables import DataRows

_MOST_ARRAYS = 200
_MOST_COLUMNS = 100
_WIDEST = 200
_LONGEST_NOTE = 500
_REQUIREMENTS = {"HDF5": weights.require_h5py, "Parquet": tables.require_pyarrow}

_TableReader = Callable[[Path, int], DataRows]


class Preview(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    kind: str
    columns: list[str] = []
    rows: list[list[str]] = []
    note: str = ""


@contextmanager
def reading(what: str, fix: str = "check that it was copied whole") -> Iterator[None]:
    """Turn any error of a parser into an InputError which says that `what` cannot be read."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Parsers of broken files raise nearly anything.
        detail = "It is cut short, damaged, or of another format."
        if isinstance(error, ValueError | OSError) and str(error):
            detail = as_sentence(error)
        raise InputError(f"{what} cannot be read", detail, fix) from None


def as_sentence(error: Exception) -> str:
    """Return the beginning of an error's message, with a capital and a full stop."""
    message = str(error)
    return f"{message[:1].upper()}{message[1:300]}."


def _list_arrays(read: Callable[[Path], Iterable[Tensor]], path: Path, most: int) -> DataRows:
    most = max(most, _MOST_ARRAYS)
    found = list(islice(read(path), most + 1))
    rows = []
    for tensor in found[:most]:
        shape = "" if tensor.dtype in ("group", "link") else str(tensor.shape)
        rows.append([tensor.name, tensor.dtype, shape])
    note = f"the first {most:,}" if len(found) > most else ""
    return DataRows(["name", "type", "shape"], rows, note)


def _readers(encoding: str | None) -> list[tuple[str, str, _TableReader]]:
    """Return each format that we know: a pattern for the end of a file's name, the format's name, and its reader."""
    return [
        (r"\.[ct]sv(\.gz)?", "CSV", partial(tables.delimited, encoding=encoding)),
        (r"\.(jsonl?|ndjson)(\.gz)?", "JSON", partial(tables.json_records, encoding=encoding)),
        (r"\.(parquet|pq)", "Parquet", tables.parquet),
        (r"\.tfrec(ords?)?([-.].*)?", "TFRecord", tables.tfrecord),
        (r"\.(h5|hdf5?)", "HDF5", partial(_list_arrays, weights.hdf5)),
        (r"\.npy", "NumPy", partial(_list_arrays, weights.npy)),
        (r"\.npz", "NumPy", partial(_list_arrays, weights.npz)),
        (r"\.safetensors", "safetensors", partial(_list_arrays, weights.safetensors)),
        (r"\.gguf", "GGUF", partial(_list_arrays, weights.gguf)),
        (r"\.(pth?|ckpt|pth\.tar)|model[^/]*\.bin", "PyTorch", partial(_list_arrays, pytorch.tensors)),
    ]


def preview_file(path: Path, label: str, most: int, encoding: str | None = None) -> Preview | None:
    """Return a preview, or None for an unknown kind of file. If the file cannot be read, the note says why."""
    for pattern, kind, read in _readers(encoding):
        if re.search(rf"({pattern})$", path.name.lower()):
            return _make_preview(path, label, kind, read, most)
    return None


def _make_preview(path: Path, label: str, kind: str, read: _TableReader, most: int) -> Preview:
    missing = _describe_missing_extra(kind)
    if missing:
        return Preview(path=printable(label), kind=kind, note=missing)
    try:
        with reading(label):
            table = read(path, most)
    except InputError as error:
        why = error.detail or f"{error.title}. Try: {error.fix}"
        return Preview(path=printable(label), kind=kind, note=f"cannot be read: {printable(why)}")
    notes = [table.note[:_LONGEST_NOTE]]
    if len(table.columns) > _MOST_COLUMNS:
        notes.append(f"the first {_MOST_COLUMNS} of {len(table.columns):,} columns")
    return Preview(
        path=printable(label),
        kind=kind,
        columns=_shorten(table.columns),
        rows=list(map(_shorten, table.rows)),
        note="; ".join(filter(None, notes)),
    )


def _describe_missing_extra(kind: str) -> str | None:
    if kind not in _REQUIREMENTS:
        return None
    try:
        _REQUIREMENTS[kind]()
    except InputError as error:
        return f"no preview: {error.title}. Try: {error.fix}"
    return None


def _shorten(row: list[str]) -> list[str]:
    return [cell[:_WIDEST].encode(errors="backslashreplace").decode() for cell in row[:_MOST_COLUMNS]]
