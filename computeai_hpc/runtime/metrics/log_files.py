"""Read the metric logs that a job writes itself: CSV files, and the Trainer's state."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.common.encoding import text_of
from computeai_hpc.errors import InputError
from computeai_hpc.runtime.metrics import rows
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals

MAX_FILE = 64 * 2**20
_PLACES = {"epoch", "epochs", "step", "global_step", "iteration", "iter"}
_MAY_BE_A_LOG = re.compile(rb"(?i)(?<![a-z_])(epochs?|(global_)?step|iter(ation)?)[\"' ]*[,;|\t\r\n]")
_ONE_OR_TWO_WORDS = re.compile(r"[a-z]+([-_ ][a-z\d]+)?", re.IGNORECASE)
_NAME_COLUMNS = ("metric", "name", "tag", "key")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+(e[-+]?\d+)?%?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(([^,)]+)[,)].*")


def _read(path: str) -> bytes:
    if os.path.getsize(path) > MAX_FILE:
        raise InputError(f"{path} is over 64 MB")
    return Path(path).read_bytes()


def split_of_file(path: str, columns: list[str]) -> str | None:
    """Say which held-out data a file such as val.csv or validation/log.csv is about."""
    if any(map(goals.names_a_split, columns)):
        return None
    folder, name = os.path.split(path)
    folder_name = os.path.basename(folder)
    if goals.names_a_split(name):
        return goals.split_in(name)
    return goals.split_in(folder_name) if folder_name.isalpha() else None


def _number(cell: str, has_decimal_commas: bool) -> float | None:
    cell = _TENSOR.sub(r"\1", cell).replace(" ", "").replace("\u2212", "-")
    if has_decimal_commas and _DECIMAL_COMMA.fullmatch(cell):
        cell = cell.replace(".", "").replace(",", ".")
    elif _THOUSANDS.fullmatch(cell):
        cell = cell.replace(",", "")
    try:
        return round(float(cell[:-1]) / 100, 12) if cell.endswith("%") else float(cell)
    except ValueError:
        return None


def _has_decimal_commas(path: str, file: CsvFile, records: list[dict[str, str]]) -> bool:
    doubtful = None
    for record in records:
        for name, cell in record.items():
            if "," not in cell or not _DECIMAL_COMMA.fullmatch(cell):
                continue
            if file.delimiter == ";" or not _THOUSANDS.fullmatch(cell):
                return True
            doubtful = doubtful or (cell if goals.is_quality(name) else None)
    if doubtful:
        raise InputError(f'{path}: "{doubtful}" may have a decimal comma or a thousands separator')
    return False


def _split_of_record(record: dict[str, str], of_file: str | None) -> str | None:
    if "is_train" in record:
        return "eval" if record["is_train"].lower() in ("false", "0") else None
    words = (cell for name, cell in record.items() if _ONE_OR_TWO_WORDS.fullmatch(cell) and name not in _NAME_COLUMNS)
    named = next(filter(goals.names_a_split, words), None)
    return goals.split_in(named) if named else of_file


def _row(record: dict[str, str], of_file: str | None, has_decimal_commas: bool) -> MetricsRow:
    split = _split_of_record(record, of_file)
    numbers = {}
    for name, cell in record.items():
        is_grouped = has_decimal_commas and name in _PLACES and re.fullmatch(r"\d{1,3}(\.\d{3})+", cell)
        number = _number(cell.replace(".", "") if is_grouped else cell, has_decimal_commas and name not in _PLACES)
        if number is not None:
            numbers[name] = number
    metric = next((record[column] for column in _NAME_COLUMNS if record.get(column)), None)
    if metric and "value" in numbers:
        numbers[metric.lower()] = numbers.pop("value")
    row = rows.make_row(numbers)
    return msgspec.structs.replace(row, values={goals.on_split(name, split): x for name, x in row.values.items()})


def read_csv(path: str, is_closed: bool) -> list[MetricsRow]:
    """Read a log. Other tables, such as predictions, have no column for the epoch or the step, and give nothing.

    A last line with no newline may be half written, unless the file is known to be closed.
    """
    with open(path, "rb") as start:
        if not _MAY_BE_A_LOG.search(start.read(2**14).replace(b"\0", b"")):
            return []
    text = text_of(_read(path), path)
    if not is_closed:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    file = CsvFile(text, path)
    lines = file.rows()
    names: list[str] = []
    while not _PLACES.intersection(names) or any("." in name and _number(name, False) for name in names):
        header = next(lines, None)
        if header is None or header.line > 10:
            return []
        names = [cell.strip().lower() for cell in header.cells]
    if twice := [name for name in names if names.count(name) > 1 and goals.is_quality(name)]:
        raise InputError(f"{path}: two columns are called {twice[0]}")
    records = []
    for line in lines:
        if line.width > len(names):
            raise InputError(f"{path}, line {line.line}: it has more values than there are columns")
        records.append({name: cell for name, cell in zip(names, line.cells, strict=False) if name})
    has_decimal_commas = _has_decimal_commas(path, file, records)
    split = split_of_file(path, names)
    found = [_row(record, split, has_decimal_commas) for record in records]
    return _with_empty_as_nan(_without_single_batches(found))


def _without_single_batches(found: list[MetricsRow]) -> list[MetricsRow]:
    """Drop an evaluation that has a row for each batch, picture or class, since none of them is the whole."""
    alone = [row for row in found if not any(map(_is_of_training, row.values))]
    counts = Counter((name, row.epoch, row.step) for row in alone for name in filter(goals.is_quality, row.values))
    places = Counter(name for name, _, _ in counts)
    crowded = Counter(name for (name, _, _), count in counts.items() if count > 1)
    in_turn = any((row.epoch, row.step) == (later.epoch, later.step) for row, later in pairwise(alone))
    parts = {name for name in crowded if in_turn and crowded[name] > places[name] / 2}
    return [
        msgspec.structs.replace(row, values={name: x for name, x in row.values.items() if name not in parts})
        for row in found
    ]


def _is_of_training(name: str) -> bool:
    return goals.is_quality(name) and not goals.is_held_out(name)


def _with_empty_as_nan(found: list[MetricsRow]) -> list[MetricsRow]:
    """Read a loss that is in every row and then in none as NaN, which pandas writes as an empty cell."""
    for name in filter(goals.is_whole_loss, found[0].values if found else ()):
        count = sum(name in row.values for row in found)
        rest = found[count:]
        is_new_place = all((row.epoch, row.step) != (later.epoch, later.step) for row, later in pairwise(found))
        is_alike = all(row.values.keys() <= found[0].values.keys() - {name} for row in rest)
        if is_new_place and is_alike and all((row.epoch, row.step) != (None, None) for row in rest):
            found[count:] = [msgspec.structs.replace(row, values=row.values | {name: None}) for row in rest]
    return found


def trainer_state(path: str) -> dict[str, Any]:
    # The json module reads the NaN that the Trainer writes.
    try:
        state = json.loads(_read(path))
    except ValueError:
        raise InputError(f"{path} is not valid JSON") from None
    return state if isinstance(state, dict) else {}


def read_trainer_state(path: str) -> list[MetricsRow]:
    found = []
    for entry in trainer_state(path).get("log_history") or []:
        with suppress(AttributeError, ValueError, OverflowError):
            numbers = {name.lower(): float(x) for name, x in entry.items() if isinstance(x, int | float)}
            row = rows.make_row(numbers)
            found.append(rows.make_trainer_row(row, numbers["epoch"]) if "epoch" in numbers else row)
    return found
