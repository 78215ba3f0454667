"""Wait for jobs to end.

computeai wait resnet --timeout 2h
"""

from __future__ import annotations

import math
import sys
import time

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.following import print_ending, summarise_run, wait_for
from computeai_hpc.cli.options import jobs_argument, json_option
from computeai_hpc.cli.output import print_json, print_result, print_status
from computeai_hpc.client.waiting import raise_if_unfinished
from computeai_hpc.common.units import parse_duration


@click.command()
@jobs_argument
@click.option("--timeout", metavar="TIME", help="Give up after this long, such as 90s or 2h.")
@json_option
def wait(jobs: tuple[str, ...], timeout: str | None, as_json: bool) -> None:
    """Wait for jobs to end, through any interruptions. The exit status is 0 if all of them completed."""
    deadline = math.inf
    if timeout:
        deadline = time.monotonic() + parse_duration(timeout, "--timeout")
    client = get_client()
    # Every job is looked up first, so that a mistyped name is refused before any waiting.
    found = list(map(client.jobs.status, jobs))
    statuses = []
    for job in found:
        status = wait_for(client, job.id, job.name, deadline)
        statuses.append(status)
        if status.is_over:
            print_ending(status, print_status if as_json else print_result, summarise_run(client, status))
    if as_json:
        print_json(statuses if len(jobs) > 1 else statuses[0])
    for status in statuses:
        raise_if_unfinished(status)
    if any(status.state != "COMPLETED" for status in statuses):
        sys.exit(1)
