"""Read the metric logs that a job writes itself: CSV files, and the Trainer's state."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from computeai_hpc.common.csv_file import CsvFile, CsvRow
from computeai_hpc.common.encoding import decode
from computeai_hpc.errors import InputError
from computeai_hpc.runtime.metrics import rows
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals

MAX_FILE = 64 * 2**20
_LAST_HEADER_LINE = 10
_PLACES = {"epoch", "epochs", "step", "global_step", "iteration", "iter"}
_MAY_BE_A_LOG = re.compile(rb"(?i)(?<![a-z_])(epochs?|(global_)?step|iter(ation)?)[\"' ]*[,;|\t\r\n]")
_ONE_OR_TWO_WORDS = re.compile(r"[a-z]+([-_ ][a-z\d]+)?", re.IGNORECASE)
_NAME_COLUMNS = ("metric", "name", "tag", "key")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+(e[-+]?\d+)?%?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DOTTED_THOUSANDS = re.compile(r"\d{1,3}(\.\d{3})+")
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(([^,)]+)[,)].*")


def _read_bytes(path: str) -> bytes:
    if os.path.getsize(path) > MAX_FILE:
        raise InputError(f"{path} is over 64 MB")
    return Path(path).read_bytes()


def split_of_file(path: str, columns: list[str]) -> str | None:
    """Return which held-out data a file such as val.csv or validation/log.csv is about."""
    if any(map(goals.names_a_split, columns)):
        return None
    folder, name = os.path.split(path)
    folder_name = os.path.basename(folder)
    if goals.names_a_split(name):
        return goals.split_in(name)
    return goals.split_in(folder_name) if folder_name.isalpha() else None


def _parse_number(cell: str, has_decimal_commas: bool) -> float | None:
    cell = _TENSOR.sub(r"\1", cell).replace(" ", "").replace("\u2212", "-")
    if has_decimal_commas and _DECIMAL_COMMA.fullmatch(cell):
        cell = cell.replace(".", "").replace(",", ".")
    elif _THOUSANDS.fullmatch(cell):
        cell = cell.replace(",", "")
    try:
        if cell.endswith("%"):
            return round(float(cell[:-1]) / 100, 12)
        return float(cell)
    except ValueError:  # The cell holds text.
        return None


def _has_decimal_commas(path: str, file: CsvFile, records: list[dict[str, str]]) -> bool:
    doubtful = None
    for record in records:
        for name, cell in record.items():
            if "," not in cell or not _DECIMAL_COMMA.fullmatch(cell):
                continue
            if file.delimiter == ";" or not _THOUSANDS.fullmatch(cell):
                return True
            if doubtful is None and goals.is_quality(name):
                doubtful = cell
    if doubtful:
        raise InputError(f'{path}: "{doubtful}" may have a decimal comma or a thousands separator')
    return False


def _split_of_record(record: dict[str, str], of_file: str | None) -> str | None:
    """Return the held-out split that a cell such as "val" names, or else that of the whole file."""
    if "is_train" in record:
        return "eval" if record["is_train"].lower() in ("false", "0") else None
    words = (cell for name, cell in record.items() if _ONE_OR_TWO_WORDS.fullmatch(cell) and name not in _NAME_COLUMNS)
    named = next(filter(goals.names_a_split, words), None)
    return goals.split_in(named) if named else of_file


def _parse_cell(column: str, cell: str, has_decimal_commas: bool) -> float | None:
    if column not in _PLACES:
        return _parse_number(cell, has_decimal_commas)
    if has_decimal_commas and _DOTTED_THOUSANDS.fullmatch(cell):  # Step 1.000 is then the thousandth.
        cell = cell.replace(".", "")
    return _parse_number(cell, has_decimal_commas=False)


def _parse_record(record: dict[str, str], of_file: str | None, has_decimal_commas: bool) -> MetricsRow:
    split = _split_of_record(record, of_file)
    numbers = {}
    for column, cell in record.items():
        number = _parse_cell(column, cell, has_decimal_commas)
        if number is not None:
            numbers[column] = number
    # A log may have one metric to a line, with its name in one column and its value in another.
    metric = next((record[column] for column in _NAME_COLUMNS if record.get(column)), None)
    if metric and "value" in numbers:
        numbers[metric.lower()] = numbers.pop("value")
    row = rows.make_row(numbers)
    values = {goals.on_split(name, split): value for name, value in row.values.items()}
    return msgspec.structs.replace(row, values=values)


def read_csv(path: str, is_closed: bool) -> list[MetricsRow]:
    """Read a log. Other tables, such as predictions, have no column for the epoch or the step, and give nothing.

    A last line with no newline may be half written, unless the file is known to be closed.
    """
    with open(path, "rb") as start:
        if not _MAY_BE_A_LOG.search(start.read(2**14).replace(b"\0", b"")):
            return []
    text = decode(_read_bytes(path), path)
    if not is_closed:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    file = CsvFile(text, path)
    lines = file.rows()
    names = _find_header(lines)
    if names is None:
        return []
    records = _read_records(path, names, lines)
    has_decimal_commas = _has_decimal_commas(path, file, records)
    split = split_of_file(path, names)
    found = [_parse_record(record, split, has_decimal_commas) for record in records]
    return _with_empty_as_nan(_without_single_batches(found))


def _find_header(lines: Iterator[CsvRow]) -> list[str] | None:
    """Read up to the first line that names an epoch or a step and has no fractions, and return its names."""
    for line in lines:
        if line.line > _LAST_HEADER_LINE:
            break
        names = [cell.strip().lower() for cell in line.cells]
        has_fractions = any("." in name and _parse_number(name, has_decimal_commas=False) for name in names)
        if _PLACES.intersection(names) and not has_fractions:
            return names
    return None


def _read_records(path: str, names: list[str], lines: Iterator[CsvRow]) -> list[dict[str, str]]:
    for name in names:
        if names.count(name) > 1 and goals.is_quality(name):
            raise InputError(f"{path}: two columns are called {name}")
    records = []
    for line in lines:
        if line.width > len(names):
            raise InputError(f"{path}, line {line.line}: it has more values than there are columns")
        records.append({name: cell for name, cell in zip(names, line.cells, strict=False) if name})
    return records


def _without_single_batches(found: list[MetricsRow]) -> list[MetricsRow]:
    """Drop an evaluation that has a row for each batch, picture or class, since none of them is the whole."""
    evaluations = [row for row in found if not any(map(_is_of_training, row.values))]
    if not _repeats_a_place(evaluations):
        return found
    dropped = _find_crowded_metrics(evaluations)
    kept = []
    for row in found:
        values = {name: value for name, value in row.values.items() if name not in dropped}
        kept.append(msgspec.structs.replace(row, values=values))
    return kept


def _repeats_a_place(found: list[MetricsRow]) -> bool:
    return any(row.place == later.place for row, later in pairwise(found))


def _find_crowded_metrics(found: list[MetricsRow]) -> set[str]:
    """Return the metrics that have several values at most of their epochs or steps."""
    counts = Counter((name, row.place) for row in found for name in filter(goals.is_quality, row.values))
    places = Counter(name for name, _ in counts)
    crowded_places = Counter(name for (name, _), count in counts.items() if count > 1)
    return {name for name, count in crowded_places.items() if count > places[name] / 2}


def _is_of_training(name: str) -> bool:
    return goals.is_quality(name) and not goals.is_held_out(name)


def _with_empty_as_nan(found: list[MetricsRow]) -> list[MetricsRow]:
    """Read a loss that is in every row and then in none as NaN, which pandas writes as an empty cell."""
    if not found or _repeats_a_place(found):
        return found
    for name in filter(goals.is_whole_loss, found[0].values):
        count = sum(name in row.values for row in found)
        rest = found[count:]
        other_names = found[0].values.keys() - {name}
        if all(row.has_place and row.values.keys() <= other_names for row in rest):
            found[count:] = [msgspec.structs.replace(row, values=row.values | {name: None}) for row in rest]
    return found


def trainer_state(path: str) -> dict[str, Any]:
    """Return the contents of a trainer_state.json."""
    # Unlike msgspec, the json module reads the NaN that the Trainer writes.
    try:
        state = json.loads(_read_bytes(path))
    except ValueError:
        raise InputError(f"{path} is not valid JSON") from None
    return state if isinstance(state, dict) else {}


def read_trainer_state(path: str) -> list[MetricsRow]:
    """Return the rows of the log in a trainer_state.json."""
    found = []
    for entry in trainer_state(path).get("log_history") or []:
        # A callback may have logged an entry that is no dictionary, or an epoch that is not finite.
        with suppress(AttributeError, ValueError, OverflowError):
            numbers = {name.lower(): float(value) for name, value in entry.items() if isinstance(value, int | float)}
            row = rows.make_row(numbers)
            if "epoch" in numbers:
                row = rows.make_trainer_row(row, numbers["epoch"])
            found.append(row)
    return found
