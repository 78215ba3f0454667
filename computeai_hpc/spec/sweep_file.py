"""Read --sweep-file: CSV or JSON lines, as a spreadsheet or an editor saves them."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.common.encoding import decode
from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError
from computeai_hpc.spec.sweep import check_name
from computeai_hpc.spec.tasks import MAX_TASKS, too_many

MAX_BYTES = 256 * 2**20
Table = tuple[list[str], list[list[str]]]


def read(path: Path, encoding: str | None = None) -> Table:
    """Return the parameters' names, and each row's values as they were typed."""
    text = _read_text(path, encoding)
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "["))
    parse = _parse_json if is_json else _parse_csv
    names, rows = parse(path, text)
    if not rows:
        detail = "A CSV file has a header, and a row for each task."
        raise InputError(f"{path} is empty: it has no rows of values", detail)
    for name in names:
        check_name(name, str(path))
    return names, rows


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 256 MB", "That is the limit for a sweep file.")
    text = decode(data, str(path), encoding)
    if "\0" in text:
        raise InputError(f"{path} is not text", fix='save it as "CSV UTF-8"')
    if text.count("\n") > 2 * MAX_TASKS + 2:  # This allows for a blank line after each row.
        raise too_many(f"over {MAX_TASKS:,}")
    return text


def _parse_csv(path: Path, text: str) -> Table:
    file = CsvFile(text, str(path))
    lines = file.rows()
    header = next(lines, None)
    if header is None:
        return [], []
    names = [name.strip() for name in header.cells[: header.width]]
    rows = []
    for row in lines:
        where = f"{path}, row {row.line}"
        has_extra_values = any(row.cells[len(names) :])
        if len(row.cells) < len(names) or has_extra_values:
            title = f"{where}: {plural(len(row.cells), 'value')} for {plural(len(names), 'column')}"
            raise InputError(title, f"The columns are: {', '.join(names)}.", "put values with commas in quotes")
        if file.delimiter != ",":
            _refuse_decimal_commas(row.cells, where)
        rows.append(row.cells[: len(names)])
        if len(rows) > MAX_TASKS:
            raise too_many(f"over {MAX_TASKS:,}")
    return names, rows


def _refuse_decimal_commas(cells: list[str], where: str) -> None:
    for cell in cells:
        if re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell):
            title = f'{where}: "{cell}" may be a number with a decimal comma, or a list'
            raise InputError(title, fix=f"{cell.replace(',', '.')} for a number, or JSON lines for a list")


def _decode_objects(path: Path, text: str) -> Iterator[tuple[int, dict[str, msgspec.Raw]]]:
    """Yield each object with its row's number. The values are raw, so that 1e-3 and 0.10 stay as they were typed."""
    number = 1
    try:
        if text.lstrip().startswith("["):
            yield from enumerate(msgspec.json.decode(text, type=list[dict[str, msgspec.Raw]]), 1)
            return
        decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line.strip():
                yield number, decoder.decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        fix = 'one object on each line: {"lr": 0.1}'
        raise InputError(f"{path}, row {number}: not a JSON object", f"{error}.", fix) from None


def _decode_value(raw: msgspec.Raw) -> str:
    typed = bytes(raw)
    if typed.startswith(b'"'):
        return msgspec.json.decode(typed, type=str)
    return typed.decode()


def _list_keys(keys: Iterable[str]) -> str:
    return ", ".join(keys) or "nothing"


def _parse_json(path: Path, text: str) -> Table:
    names: list[str] = []
    rows = []
    for number, record in _decode_objects(path, text):
        if not names:
            names = list(record)
        if not record or record.keys() != set(names):
            detail = f"This row has: {_list_keys(record)}. The first row has: {_list_keys(names)}."
            raise InputError(f"{path}, row {number}: its keys differ from the first row's", detail)
        row = [_decode_value(record[name]) for name in names]
        if "\0" in "".join(row):
            raise InputError(f"{path}, row {number}: a value holds a NUL character", fix="remove that character")
        rows.append(row)
        if len(rows) > MAX_TASKS:
            raise too_many(f"over {MAX_TASKS:,}")
    return names, rows
