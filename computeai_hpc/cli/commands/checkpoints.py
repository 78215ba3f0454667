"""List a job's checkpoints.

computeai checkpoints resnet
"""

from __future__ import annotations

import math
import os
import time
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_json, print_result, print_status, print_table, round_for_table
from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.spec.goals import is_loss

if TYPE_CHECKING:
    from computeai_hpc.client.types import CheckpointReport


@click.command()
@job_argument
@json_option
def checkpoints(job: str, as_json: bool) -> None:
    """List a job's checkpoints. A star marks the checkpoint that the job would resume from."""
    found = get_client().jobs.checkpoints(job)
    if as_json:
        print_json(found)
    elif found:
        folder = os.path.commonpath([os.path.dirname(checkpoint.path) for checkpoint in found])
        rows = [_make_row(checkpoint, folder) for checkpoint in found]
        print_table(("EPOCH", "STEP", "SIZE", "AGE", "STATE", "LOSS", "ACCURACY", "FILE"), rows)
        print_result(f"in {folder}")
    else:
        print_status(
            "No checkpoints were found. --checkpoint-dir and --checkpoint-pattern cover other places and names."
        )


def _make_row(checkpoint: CheckpointReport, folder: str) -> tuple[object, ...]:
    loss = checkpoint.loss
    if loss is None and any(map(is_loss, checkpoint.metrics)):
        loss = math.nan  # A loss was logged, and a report stores NaN as None.
    return (
        checkpoint.epoch,
        checkpoint.step,
        format_size(checkpoint.size),
        format_duration(max(0, time.time() - checkpoint.modified)),
        _format_state(checkpoint),
        round_for_table(loss),
        round_for_table(checkpoint.accuracy),
        os.path.relpath(checkpoint.path, folder),
    )


def _format_state(checkpoint: CheckpointReport) -> str:
    if checkpoint.problem:
        return f"torn: {checkpoint.problem}"
    state = "the probe's" if checkpoint.by_probe else "intact"
    return f"{state} *" if checkpoint.resumes else state
