"""Stop jobs, until you resume them.

computeai cancel resnet
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import jobs_argument, json_option
from computeai_hpc.cli.output import print_json, print_result, print_warnings

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus


@click.command()
@jobs_argument
@json_option
def cancel(jobs: tuple[str, ...], as_json: bool) -> None:
    """Stop jobs, until you resume them. Their ranks get SIGTERM, and their files stay."""
    client = get_client()
    # Every job is looked up first, so that a mistyped name cancels nothing.
    ids = [client.jobs.status(job).id for job in jobs]
    statuses = []
    for job_id in ids:
        status = client.jobs.cancel(job_id)
        statuses.append(status)
        if not as_json:
            _print_state(status)
    if as_json:
        print_json(statuses if len(jobs) > 1 else statuses[0])


def _print_state(status: JobStatus) -> None:
    if status.state == "CANCELLED":
        print_result(f"{status.name} is cancelled")
    elif status.is_over:
        print_result(f"{status.name} had already ended, as {status.state}")
    else:
        print_result(f"{status.name} is ending")
        print_warnings(*status.warnings)
