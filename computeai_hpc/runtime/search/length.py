"""Guess a trial's length from its script's options, before any trial has completed. The guess only puts off a stop."""

import re
from collections.abc import Mapping

import msgspec

from computeai_hpc.common import files
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import script_arguments
from computeai_hpc.storage.workspace.history import TaskRecords

_TOTAL = re.compile(r"(?:\w+\.)*(?:(?:max|num|n|total|train|training)_)*(?P<unit>epochs?|steps|iters|iterations)")
_PARSED = msgspec.json.Decoder(dict[str, str | None])


def read_options(history: TaskRecords) -> dict[str, str | None]:
    """Return the options in the task's command, and those that the probe saw the script parse, with their defaults."""
    options: dict[str, str | None] = dict(script_arguments.list_values(history.argv))
    for parsed in files.each_line(history.attempts[-1].folder.parsed_options, _PARSED):
        options |= parsed
    return options


def guess_length(options: Mapping[str, str | None], measured: list[MetricsRow]) -> float | None:
    """Return how many measurements the trial will have, going by an option such as --epochs or --max-steps."""
    lengths = []
    for name, value in options.items():
        match = _TOTAL.fullmatch(name.lower())
        if not match or not (value or "").replace(".", "", 1).isdecimal():
            continue
        interval = _find_interval(measured, in_epochs=match["unit"].startswith("epoch"))
        if interval and float(value or 0):
            lengths.append(float(value or 0) / interval)
    # A script with two limits ends at the first.
    return min(lengths, default=None)


def _find_interval(measured: list[MetricsRow], in_epochs: bool) -> float | None:
    """Return how many epochs or steps lie between two measurements, if that is known."""
    places = [row.epochs_done if in_epochs else row.step for row in measured]
    known = [place for place in places if place is not None]
    if len(known) < 2 or known[-1] <= known[0]:
        return None
    return (known[-1] - known[0]) / (len(known) - 1)
