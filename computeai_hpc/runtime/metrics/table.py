"""A task's metrics as one table, from whichever source has them."""

import csv
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from computeai_hpc.runtime.metrics.lines import LineReader, Row, finite
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import Attempt, History
from computeai_hpc.workspace.layout import AttemptFolder

By = Literal["epoch", "step"]
MAX_FILE = 64 * 2**20
_BEGINNING = 2**18
_ROWS = msgspec.json.Decoder(Row)


def of_attempt(attempt: AttemptFolder, source: Literal["logged", "parsed"]) -> list[Row]:
    """From the lowest rank that has any: some scripts print from their last rank."""
    path = _file_of(attempt, source)
    return files.read_lines(path, _ROWS) if path else []


def _file_of(attempt: AttemptFolder, source: str) -> Path | None:
    matches = (re.fullmatch(rf"{source}-(\d+)\.jsonl", name) for name in files.names_in(attempt.path))
    first = min(filter(None, matches), key=lambda match: int(match[1]), default=None)
    return attempt.path / first[0] if first else None


def first_rows(attempt: Attempt, count: int) -> list[Row]:
    """Return the first rows that an attempt logged or printed, without reading the rest."""
    path = _file_of(attempt.folder, "logged") or _file_of(attempt.folder, "parsed")
    return files.read_lines(path, _ROWS, count) if path else _printed(attempt, _BEGINNING)[:count]


def _row(record: dict[str, Any]) -> Row:
    numbers = {}
    for name, value in record.items():
        with suppress(TypeError, ValueError, AttributeError):
            numbers[name.strip().lower()] = finite(float(value))
    epoch, global_step = numbers.pop("epoch", None), numbers.pop("global_step", None)
    step = numbers.pop("step", global_step)
    return Row(None if epoch is None else math.ceil(epoch), None if step is None else int(step), numbers)


def of_file(path: str) -> list[Row]:
    """A CSV log or a trainer_state.json. Other tables, such as predictions, have no epoch or step column."""
    with suppress(OSError, ValueError, csv.Error, KeyError, TypeError, AttributeError):
        if os.path.getsize(path) > MAX_FILE:
            return []
        if path.endswith(".json"):
            import json  # since the Trainer writes NaN

            return [_row(entry) for entry in json.loads(Path(path).read_bytes())["log_history"]]
        with open(path, encoding="utf-8-sig", newline="") as file:
            header = file.readline(2**16)
            delimiter = max(",;\t", key=header.count)
            names = [name.strip().lower() for name in next(csv.reader([header], delimiter=delimiter))]
            if {"epoch", "step", "global_step"} & set(names):
                whole_lines = (line for line in file if line.endswith(("\n", "\r")))
                return [_row(record) for record in csv.DictReader(whole_lines, names, delimiter=delimiter)]
    return []


def merge(runs: Iterable[list[Row]], by: By | None) -> list[Row]:
    """One row for each epoch or step. Where a later run repeats one, its values win."""
    rows = [row for run in runs for row in run if row.values]
    if by is None:
        several_epochs = len({row.epoch for row in rows} - {None}) > 1
        by = "epoch" if several_epochs or all(row.step is None for row in rows) else "step"
    if all(row.step is None and row.epoch is None for row in rows):
        rows, by = [Row(None, number, row.values) for number, row in enumerate(rows)], "step"
    merged: dict[int, Row] = {}
    for row in rows:
        if (key := getattr(row, by)) is not None:
            earlier = merged.get(key, Row())
            step = earlier.step if row.step is None else row.step
            merged[key] = Row(earlier.epoch if row.epoch is None else row.epoch, step, earlier.values | row.values)
    return [merged[key] for key in sorted(merged)]


def _sources(history: History, logs: list[str]) -> Iterator[list[list[Row]]]:
    in_order = sorted(filter(os.path.exists, logs), key=os.path.getmtime)
    yield [of_file(path) for path in in_order if path.endswith(".csv")]
    # Each holds the whole history up to its own step.
    states = (of_file(path) for path in reversed(in_order) if path.endswith(".json"))
    yield [next(filter(None, states), [])]
    yield [_printed(attempt) for attempt in history.attempts]


def _printed(attempt: Attempt, most: int = MAX_FILE) -> list[Row]:
    started, reader = attempt.started, LineReader()
    if started.stdout is None:
        return of_attempt(attempt.folder, "parsed")
    # A wrapped script's output does not pass through us.
    lines = files.read_text(Path(started.stdout), started.stdout_start, most).splitlines()
    return [row for line in lines if (row := reader.read(line[:4000]))]


def of_task(history: History, logs: list[str], by: By | None = None) -> list[Row]:
    """Sources are not mixed, since they number epochs differently: Keras prints 1 where its CSV says 0."""
    if logged := merge((of_attempt(attempt.folder, "logged") for attempt in history.attempts), by):
        return logged
    tables = [merge(runs, by) for runs in _sources(history, logs)]
    return max(tables, key=lambda table: len({row.epoch for row in table} - {None}) or bool(table))
