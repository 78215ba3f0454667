"""checkpoints."""

import math
import os
import time
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.common import (
    connect,
    job_argument,
    json_option,
    print_result,
    print_status,
    say_json,
    say_table,
    shown,
)
from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.spec.goals import is_loss

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.results import CheckpointReport


@click.command()
@job_argument()
@json_option
def checkpoints(job: str, as_json: bool) -> None:
    """List a job's checkpoints. A star marks the one that it would go on from."""
    found = connect().jobs.checkpoints(job)
    if as_json:
        return say_json(found)
    if not found:
        return print_status(
            "No checkpoints were found. --checkpoint-dir and --checkpoint-pattern cover other places and names."
        )
    folder = os.path.commonpath([os.path.dirname(checkpoint.path) for checkpoint in found])
    rows = [
        (
            checkpoint.epoch,
            checkpoint.step,
            format_size(checkpoint.size),
            format_duration(max(0, time.time() - checkpoint.modified)),
            _state(checkpoint),
            shown(math.nan if _is_nan(checkpoint) else checkpoint.loss),
            shown(checkpoint.accuracy),
            os.path.relpath(checkpoint.path, folder),
        )
        for checkpoint in found
    ]
    say_table(("EPOCH", "STEP", "SIZE", "AGE", "STATE", "LOSS", "ACCURACY", "FILE"), rows)
    return print_result(f"in {folder}")


def _state(checkpoint: "CheckpointReport") -> str:
    if checkpoint.problem:
        return f"torn: {checkpoint.problem}"
    state = "the probe's" if checkpoint.by_probe else "intact"
    return f"{state} *" if checkpoint.resumes else state


def _is_nan(checkpoint: "CheckpointReport") -> bool:
    return checkpoint.loss is None and any(map(is_loss, checkpoint.metrics))
