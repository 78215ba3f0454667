"""Read --sweep-file: CSV or JSON lines, as a spreadsheet or an editor saves them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.spec.sweep import check_name
from computeai_hpc.spec.tasks import MAX_TASKS, too_many
from computeai_hpc.spec.units import plural

MAX_BYTES = 256 * 2**20
Table = tuple[list[str], list[list[str]]]


def read(path: Path) -> Table:
    """The parameters' names, and each row's values as typed."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over 256 MB", "That is the limit for a sweep file.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text", fix='save it as "CSV UTF-8"')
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


def _lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True
    )
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, row {reader.line_num}: {error}", fix="check its quotes") from None


def _csv(path: Path, text: str) -> Table:
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel's hint, which the header makes needless
    delimiter = max(",;\t", key=re.split(r"[\r\n]", text.lstrip()[:100_000])[0].count)
    lines = _lines(path, text, delimiter)
    names = [name.strip() for name in next(lines, (0, []))[1]]
    while names and not names[-1]:
        names.pop()
    rows = []
    for number, cells in lines:
        if len(cells) != len(names) and (len(cells) < len(names) or "".join(cells[len(names) :]).strip()):
            title = f"{path}, row {number}: {plural(len(cells), 'value')} for {plural(len(names), 'column')}"
            raise InputError(title, f"The columns are: {', '.join(names)}.", "put values with commas in quotes")
        if delimiter != "," and (odd := next((c for c in cells if re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", c)), None)):
            title = f'{path}, row {number}: "{odd}" may be a number with a decimal comma, or a list'
            raise InputError(title, fix=f"{odd.replace(',', '.')} for a number, or JSON lines for a list")
        rows.append([cell.strip() for cell in cells[: len(names)]])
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
