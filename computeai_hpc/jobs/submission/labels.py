"""Labels: values that describe the tasks of a job, such as Hydra's overrides, and that are not passed to them."""

from collections.abc import Mapping

import msgspec

from computeai_hpc.jobs.planning.plan import Planned
from computeai_hpc.jobs.results import redaction


def add_labels(planned: Planned, labels: Mapping[str, list[str]]) -> Planned:
    """Return the planned job with a row for each task, given each label's value for every task."""
    columns = [_hide_secret(name, values) for name, values in labels.items()]
    rows = msgspec.json.Encoder().encode_lines(zip(*columns, strict=True))
    return planned._replace(rows=rows, labels=list(labels))


def _hide_secret(name: str, values: list[str]) -> list[str]:
    """Hide a key that all tasks are given, since labels go into tables and a model's lineage. Nobody sweeps a key."""
    if len(set(values)) > 1:
        return values
    return [redaction.show_setting(name, values[0])] * len(values)
