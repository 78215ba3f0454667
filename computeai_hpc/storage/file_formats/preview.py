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

_MOST_ARRAYS, _MOST_COLUMNS, _WIDEST = 200, 100, 200


class Preview(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    kind: str
    columns: list[str] = []
    rows: list[list[str]] = []
    note: str = ""


@contextmanager
def reading(what: str, fix: str = "check that it was copied whole") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # parsers of broken files raise nearly anything
        told = isinstance(error, ValueError | OSError) and str(error)
        detail = f"{told[0].upper()}{told[1:300]}." if told else "It is cut short, damaged, or of another format."
        raise InputError(f"{what} cannot be read", detail, fix) from None


def _arrays(read: Callable[[Path], Iterable[Tensor]], path: Path, most: int) -> DataRows:
    most = max(most, _MOST_ARRAYS)
    found = list(islice(read(path), most + 1))
    rows = [[t.name, t.dtype, "" if t.dtype in ("group", "link") else str(t.shape)] for t in found[:most]]
    return DataRows(["name", "type", "shape"], rows, f"the first {most:,}" if len(found) > most else "")


def _readers(encoding: str | None) -> list[tuple[str, str, Callable[[Path, int], DataRows]]]:
    return [
        (r"\.[ct]sv(\.gz)?", "CSV", partial(tables.delimited, encoding=encoding)),
        (r"\.(jsonl?|ndjson)(\.gz)?", "JSON", partial(tables.json_records, encoding=encoding)),
        (r"\.(parquet|pq)", "Parquet", tables.parquet),
        (r"\.tfrec(ords?)?([-.].*)?", "TFRecord", tables.tfrecord),
        (r"\.(h5|hdf5?)", "HDF5", partial(_arrays, weights.hdf5)),
        (r"\.npy", "NumPy", partial(_arrays, weights.npy)),
        (r"\.npz", "NumPy", partial(_arrays, weights.npz)),
        (r"\.safetensors", "safetensors", partial(_arrays, weights.safetensors)),
        (r"\.gguf", "GGUF", partial(_arrays, weights.gguf)),
        (r"\.(pth?|ckpt|pth\.tar)|model[^/]*\.bin", "PyTorch", partial(_arrays, pytorch.tensors)),
    ]


def preview_file(path: Path, label: str, most: int, encoding: str | None = None) -> Preview | None:
    """None for a kind of file that we do not know."""
    for pattern, kind, read in _readers(encoding):
        if re.search(rf"({pattern})$", path.name.lower()):
            try:
                with reading(label):
                    table = read(path, most)
            except InputError as error:
                why = error.detail or f"{error.title}. Try: {error.fix}"
                return Preview(path=printable(label), kind=kind, note=f"cannot be read: {printable(why)}")
            columns, *rows = (
                [cell[:_WIDEST].encode(errors="backslashreplace").decode() for cell in row[:_MOST_COLUMNS]]
                for row in (table.columns, *table.rows)
            )
            more = f"the first {_MOST_COLUMNS} of {len(table.columns):,} columns" * (len(table.columns) > len(columns))
            note = "; ".join(filter(None, (table.note[:500], more)))
            return Preview(path=printable(label), kind=kind, columns=columns, rows=rows, note=note)
    return None
