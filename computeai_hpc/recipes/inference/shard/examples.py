"""Turn each row into what the model takes, with its id, or into the reason why it is bad."""

import json
import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from computeai_hpc.recipes.inference.shard import sources
from computeai_hpc.recipes.inference.shard.sources import DataRow
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import arrays, csv_inputs
from computeai_hpc.storage.file_formats.arrays import Array
from computeai_hpc.storage.inference.records import ModelSettings, RowSource

Arrays = dict[str, Array]
BESIDE_A_PROMPT = ("system", "tools")  # A language model is given these columns too.


class RowInput(NamedTuple):
    """One row as a batch of its own. A file is its Path, so that only the process that decodes it reads it."""

    id: str
    given: Arrays
    problem: str | None = None


def is_numeric(settings: ModelSettings) -> bool:
    return not any(tensor.dtype in ("string", "bytes") for tensor in settings.inputs)


def spell(text: str) -> str:
    """Return text that JSON can hold, with escapes for any bytes of a name or an id that are no text."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:  # JSON's own escapes can give half of a character.
        return text.encode(errors="backslashreplace").decode()


def _wrap(value: object, tensor: Tensor) -> Array:
    return numpy.array([value], object).reshape([1] * len(tensor.shape))


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not text in the file's encoding") from None


def _drop_nan(value: Any) -> Any:
    """Return None for NaN, which is what pandas has in place of a text or an id that is missing."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _to_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list | dict):
        raise ValueError("it is a list or an object, and the model takes text")
    return str(value)


def _find_file(typed: str, root: Path, table: str) -> Path:
    """Return the dataset's file that a cell names, from the table's folder or else from the top."""
    for inner in (os.path.normpath(os.path.join(os.path.dirname(table), typed)), os.path.normpath(typed)):
        if inner.split("/")[0] not in ("", "..") and os.path.isfile(root / inner):
            return root / inner
    raise ValueError(f'the dataset has no file "{typed[:200]}"')


def _to_file(value: Any, root: Path, table: str) -> bytes | Path:
    if isinstance(value, dict):  # Hugging Face's datasets keep a picture or a sound so.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise ValueError("it is neither a file's bytes nor a file's path")
    return _find_file(value, root, table)


def _read_numbers(value: Any, delimiter: str) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):  # pandas writes a list so.
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError(f'"{value[:40]}" is not a list of numbers with commas between them') from None
    return csv_inputs.spell_number(value.strip(), delimiter)


def _make_request(cells: dict[str, list[Any]]) -> bytes:
    """Return what a language model is asked, as JSON. Several columns are joined, as Alpaca's are."""
    cells = {name: list(map(_drop_nan, values)) for name, values in cells.items()}
    request = {name: values[0] for name, values in cells.items()}
    if len(cells["prompt"]) > 1:
        request["prompt"] = "\n".join(_to_text(part) for part in cells["prompt"] if part not in (None, ""))
    return _encode(json.dumps(request, ensure_ascii=False, default=_to_text))


class ExampleReader:
    """Reads the examples of one dataset for one model."""

    def __init__(self, source: RowSource, settings: ModelSettings) -> None:
        self._source = source
        self._settings = settings
        self._root = Path(source.root)

    def _convert_cells(self, values: list[Any], tensor: Tensor, table: str, delimiter: str) -> Array:
        if tensor.dtype in ("string", "bytes"):
            values = list(map(_drop_nan, values))
        if any(value is None for value in values):
            raise ValueError("it has no value")
        if tensor.dtype == "bytes":
            return _wrap(_to_file(values[0], self._root, table), tensor)
        if tensor.dtype == "string":
            if isinstance(values[0], list) and len(tensor.shape) > 1:
                values = values[0]
            texts = [_encode(_to_text(value)) for value in values]
            return _wrap(b"\n".join(texts), tensor) if len(tensor.shape) == 1 else arrays.fit_row(texts, tensor)
        numbers = [_read_numbers(value, delimiter) for value in values]
        return arrays.fit_row(numbers[0] if len(numbers) == 1 else numbers, tensor)

    def _convert_row(self, row: DataRow, table: str) -> Arrays:
        cells = {name: list(map(row.cells.get, columns)) for name, columns in self._source.columns.items()}
        given = {}
        for tensor in self._settings.inputs:
            try:
                if self._settings.generation:
                    given[tensor.name] = _wrap(_make_request(cells), tensor)
                else:
                    given[tensor.name] = self._convert_cells(cells[tensor.name], tensor, table, row.delimiter)
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                raise ValueError(f'input "{tensor.name}": {error}') from None
        return given

    def convert(self, row: DataRow, table: str, number: int) -> RowInput:
        """Return the example in a row, which is the table's row of this number."""
        own_id = _drop_nan(row.cells.get(self._source.id_column)) if self._source.id_column is not None else None
        if isinstance(own_id, bytes):
            own_id = _to_text(own_id)
        row_id = spell(f"{table}:{number}" if own_id in (None, "") else str(own_id))
        if row.problem:
            return RowInput(row_id, {}, row.problem)
        try:
            return RowInput(row_id, self._convert_row(row, table))
        except ValueError as error:
            return RowInput(row_id, {}, str(error))

    def read(self, counts: list[int], start: int) -> Iterator[RowInput]:
        """Yield the examples from this row of the whole dataset on. `counts` has the rows of each table."""
        source = self._source
        if not source.tables:
            tensor = self._settings.inputs[0]
            for path in islice(sources.list_files(source), start, None):
                yield RowInput(spell(path), {tensor.name: _wrap(self._root / path, tensor)})
            return
        for table, count in zip(source.tables, counts, strict=True):
            if start < count:
                rows = sources.read_table(source, table, is_numeric(self._settings), start)
                yield from (self.convert(row, table.path, number) for number, row in enumerate(rows, start + 1))
            start = max(0, start - count)
