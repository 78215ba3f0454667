"""Read a CSV file as the inputs of a model. Each problem with its contents is a ValueError."""

import math
import re
from typing import Any

import numpy

from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.spec.tensors import Tensor

_Cells = numpy.ndarray[Any, Any]
_NUMBER = re.compile(r"(?i)[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?inf|nan|true|false")
_AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_BOOLEANS = {"true": "1", "false": "0"}
_MISSING = ("na", "null", "none")


def takes_only_text(wanted: list[Tensor]) -> bool:
    """Return whether a model has a single input, which is a string."""
    return [tensor.dtype for tensor in wanted] == ["string"]


def read_table(text: str, file_name: str, wanted: list[Tensor]) -> _Cells | dict[str, _Cells]:
    """Return the cells as one array of strings, or as one for each input if the columns are named after the inputs."""
    if takes_only_text(wanted):
        texts = _read_text_column(text, file_name, wanted[0].name)
        if texts is not None:
            return texts
    file = CsvFile(spaces_to_tabs(text), file_name)
    rows = _drop_empty_columns([row.cells for row in file.rows()])
    if not rows:
        raise ValueError("it has no rows")
    if _names_the_inputs(rows[0], wanted):
        return _read_named_columns(rows[0], rows[1:], wanted, file.delimiter)
    return _read_matrix(rows, wanted, file.delimiter)


def _read_text_column(text: str, file_name: str, name: str) -> _Cells | None:
    """Read a single column that has this name. A comma in such a column is no separator."""
    first_word = next(iter(text.split(maxsplit=1)), "")
    if first_word.strip('"') != name:
        return None
    rows = [",".join(row.cells) for row in CsvFile(text, file_name, ",").rows(keep_spaces=True)]
    if rows[0].strip() != name:
        return None
    return numpy.array(rows[1:], object)


def spaces_to_tabs(text: str) -> str:
    """Make TSV of what numpy.savetxt writes: numbers between spaces, and comments."""
    if re.search(r"[,;|\t]", text):
        return text
    without_comments = re.sub(r"(?m)^#.*$", "", text)
    return re.sub(r"(?<=\d) +(?=[-+.\d])", "\t", without_comments)


def _drop_empty_columns(rows: list[list[str]]) -> list[list[str]]:
    """Return rows of one width, without the columns that have no value in any row."""
    used = sorted({at for row in rows for at, cell in enumerate(row) if cell})
    return [[row[at] if at < len(row) else "" for at in used] for row in rows]


def _names_the_inputs(header: list[str], wanted: list[Tensor]) -> bool:
    return all(tensor.name in header and math.prod(tensor.shape[1:]) == 1 for tensor in wanted)


def _read_named_columns(
    header: list[str], rows: list[list[str]], wanted: list[Tensor], delimiter: str
) -> dict[str, _Cells]:
    numeric = [header.index(tensor.name) for tensor in wanted if tensor.dtype != "string"]
    table = _make_table(rows, len(header), numeric, delimiter)
    return {tensor.name: table[:, header.index(tensor.name)] for tensor in wanted}


def _read_matrix(rows: list[list[str]], wanted: list[Tensor], delimiter: str) -> _Cells:
    text_input = next((tensor.name for tensor in wanted if tensor.dtype == "string"), None)
    if text_input:
        raise ValueError(
            f'its first row may be a header or an example. Call the column "{text_input}", or save the lines as .txt'
        )
    width = len(rows[0])
    columns = list(range(width))
    if has_header(rows):
        if not rows[0][0]:  # pandas saves its index in a first column with no name.
            del columns[0]
        rows = rows[1:]
    return _make_table(rows, width, columns, delimiter)[:, columns]


def has_header(rows: list[list[str]]) -> bool:
    """Return whether a table of numbers begins with the names of its columns."""
    first = rows[0]
    has_index = not first[0]
    names = first[1:] if has_index else first
    # pandas numbers the columns that have no name, with or without its index before them.
    is_numbered = names == [str(number) for number in range(len(names))]
    if is_numbered and (has_index or _has_fractions_below(rows)):
        return True
    return _has_names_beside_numbers(names) or not any(map(_NUMBER.fullmatch, first))


def _has_names_beside_numbers(row: list[str]) -> bool:
    """Return whether a row is like "id,2019,2020", or like pandas' "0,1,2,label"."""
    numbers = [cell for cell in row if _NUMBER.fullmatch(cell)]
    words = [cell.lower() for cell in row if cell.isidentifier() and not _NUMBER.fullmatch(cell)]
    is_numbered = len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]
    return "id" in words or (is_numbered and any(word not in _MISSING for word in words))


def _has_fractions_below(rows: list[list[str]]) -> bool:
    """Return whether the second row is all fractions, so that a first row of 0, 1, 2 is unlikely to be data."""
    if len(rows) < 2 or len(rows[0]) < 2:
        return False
    return all(re.search("[.,]", cell) for cell in rows[1])


def spell_number(cell: str, delimiter: str) -> str:
    """Return a cell's number as NumPy reads it, or raise ValueError."""
    if not _NUMBER.fullmatch(cell):
        raise ValueError(f'"{cell[:40]}" is not a number')
    if _AMBIGUOUS_COMMA.fullmatch(cell) and delimiter != ";":
        raise ValueError(f'"{cell}" may have a decimal comma or a thousands separator')
    return _BOOLEANS.get(cell.lower(), cell.replace(",", "."))


def _make_table(rows: list[list[str]], width: int, numeric_columns: list[int], delimiter: str) -> _Cells:
    """Check the numeric columns, and spell their values as NumPy reads them."""
    for number, row in enumerate(rows, 1):
        for at in numeric_columns:
            cell = row[at]
            if not _NUMBER.fullmatch(cell):
                raise ValueError(f'column {at + 1} of data row {number} has "{cell[:40]}", which is not a number')
            if _AMBIGUOUS_COMMA.fullmatch(cell) and delimiter != ";":
                raise ValueError(f'"{cell}" in data row {number} may have a decimal comma or a thousands separator')
            row[at] = spell_number(cell, delimiter)
    return numpy.array(rows, object).reshape(len(rows), width)
