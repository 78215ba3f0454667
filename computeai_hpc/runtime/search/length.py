"""Guess a trial's length from its limit on epochs or steps. The guess only ever puts off a stop."""

import re
from collections.abc import Mapping

import msgspec

from computeai_hpc.common import files
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import script_arguments
from computeai_hpc.storage.workspace.history import TaskRecords

_LIMIT = re.compile(
    r"(?:(?:train\w*|optim\w*|solver|run|cfg)\.)*(?:(?:max|num|n|total|train|training)_?)*"
    r"(?P<unit>epochs?|(?:time)?steps|iters?|iterations|updates)"
)
_NUMBER = re.compile(r"\d+(\.\d*)?(e\+?\d{1,2})?")
_PARSED = msgspec.json.Decoder(dict[str, str | None])


def read_options(history: TaskRecords) -> dict[str, str | None]:
    """Return the options in the task's command, and those that the probe saw the script parse, with their defaults."""
    options: dict[str, str | None] = dict(script_arguments.list_values(history.argv))
    for parsed in files.each_line(history.attempts[-1].folder.parsed_options, _PARSED):
        options |= parsed
    return options


def guess_length(options: Mapping[str, str | None], measured: list[MetricsRow]) -> float | None:
    """Return how many measurements the trial will have, by its training loop or by an option such as --epochs."""
    if not measured:
        return None
    last = measured[-1]
    if last.max_epochs or last.max_steps:
        return _count_measurements(measured, last.max_epochs, last.max_steps)
    limits = {}
    for name, value in options.items():
        match = _LIMIT.fullmatch(name.lower())
        if match and value and _NUMBER.fullmatch(value):
            limits["epochs" if match["unit"].startswith("epoch") else "steps"] = float(value)
    return _count_measurements(measured, limits.get("epochs"), limits.get("steps"))


def _count_measurements(measured: list[MetricsRow], epochs: float | None, steps: float | None) -> float | None:
    by_epochs = _divide(epochs, [row.epochs_done for row in measured])
    by_steps = _divide(steps, [row.step for row in measured])
    # A script with two limits ends at the first.
    known = min(filter(None, (by_epochs, by_steps)), default=None)
    if known or not epochs or epochs < 2:
        return known
    # The rows do not show how long an epoch is, so this is the least that the length can be.
    is_in_first_epoch = measured[-1].epoch is not None
    return epochs * len(measured) if is_in_first_epoch else epochs


def _divide(limit: float | None, places: list[float | None]) -> float | None:
    """Return how many measurements fit in so many epochs or steps, given where those so far were made."""
    known = [place for place in places if place is not None]
    if not limit or len(known) < 2 or known[-1] <= known[0]:
        return None
    return limit * (len(known) - 1) / (known[-1] - known[0])
