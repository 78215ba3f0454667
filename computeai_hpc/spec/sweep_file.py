"""Read --sweep-file: CSV or JSON lines, as a spreadsheet or an editor saves them."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.common.encoding import text_of
from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError
from computeai_hpc.spec.sweep import check_name
from computeai_hpc.spec.tasks import MAX_TASKS, too_many

MAX_BYTES = 256 * 2**20
Table = tuple[list[str], list[list[str]]]


def read(path: Path, encoding: str | None = None) -> Table:
    """The parameters' names, and each row's values as typed."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over 256 MB", "That is the limit for a sweep file.")
    except OSError as error:
        raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
    text = text_of(data, str(path), encoding)
    if "\0" in text:
        raise InputError(f"{path} is not text", fix='save it as "CSV UTF-8"')
    if text.count("\n") > 2 * MAX_TASKS + 2:
        raise too_many(f"over {MAX_TASKS:,}")
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "["))
    names, rows = (_json if is_json else _csv)(path, text)
    if not rows:
        raise InputError(
            f"{path} is empty: it has no rows of values", "A CSV file has a header, and a row for each task."
        )
    for name in names:
        check_name(name, str(path))
    return names, rows


def _csv(path: Path, text: str) -> Table:
    file = CsvFile(text, str(path))
    lines = file.rows()
    header = next(lines, None)
    names = [name.strip() for name in header.cells[: header.width]] if header else []
    rows = []
    for row in lines:
        where = f"{path}, row {row.line}"
        if len(row.cells) < len(names) or "".join(row.cells[len(names) :]):
            title = f"{where}: {plural(len(row.cells), 'value')} for {plural(len(names), 'column')}"
            raise InputError(title, f"The columns are: {', '.join(names)}.", "put values with commas in quotes")
        for cell in row.cells if file.delimiter != "," else ():
            if re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell):
                title = f'{where}: "{cell}" may be a number with a decimal comma, or a list'
                raise InputError(title, fix=f"{cell.replace(',', '.')} for a number, or JSON lines for a list")
        rows.append(row.cells[: len(names)])
        if len(rows) > MAX_TASKS:
            raise too_many(f"over {MAX_TASKS:,}")
    return names, rows


def _records(path: Path, text: str) -> Iterator[tuple[int, dict[str, msgspec.Raw]]]:
    """Raw, so that 1e-3 and 0.10 stay as typed."""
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
        raise InputError(
            f"{path}, row {number}: not a JSON object", f"{error}.", 'one on each line: {"lr": 0.1}'
        ) from None


def _json(path: Path, text: str) -> Table:
    names: list[str] = []
    rows = []
    for number, record in _records(path, text):
        names = names or list(record)
        if record.keys() != set(names) or not record:
            detail = f"It has: {', '.join(record) or 'nothing'}. The first has: {', '.join(names) or 'nothing'}."
            raise InputError(f"{path}, row {number}: its keys differ from the first row's", detail)
        typed = (bytes(record[name]) for name in names)
        rows.append([msgspec.json.decode(raw) if raw.startswith(b'"') else raw.decode() for raw in typed])
        if any("\0" in value for value in rows[-1]):
            raise InputError(f"{path}, row {number}: a value holds a NUL character", fix="remove it")
        if len(rows) > MAX_TASKS:
            raise too_many(f"over {MAX_TASKS:,}")
    return names, rows
