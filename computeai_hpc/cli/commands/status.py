"""Show one job.

computeai status resnet
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_json, print_result, print_table
from computeai_hpc.client.text import jobs as job_text
from computeai_hpc.client.waiting import raise_if_query_failed

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus

_FEW_TASKS = 20


@click.command()
@job_argument
@click.option("--tasks", "list_tasks", is_flag=True, help=f"List a sweep's tasks, even if there are over {_FEW_TASKS}.")
@json_option
def status(job: str, list_tasks: bool, as_json: bool) -> None:
    """Show a job's state, its attempts, and the folders that it writes to."""
    report = get_client().jobs.status(job, brief=not (list_tasks or as_json))
    if as_json:
        print_json(report)
    else:
        _print_job(report, list_tasks)
    raise_if_query_failed([report])


def _print_job(job: JobStatus, list_tasks: bool) -> None:
    print_result("\n".join([job_text.format_headline(job), *job_text.format_details(job)]))
    tail = job_text.format_failure_tail(job)
    if tail is not None:
        print_result(tail)
    if job.failures:
        print_result("\n".join(["Failures, by cause:", *job_text.format_task_failures(job)]))
    if job.tasks and (list_tasks or sum(job.counts.values()) <= _FEW_TASKS):
        rows = [(task.name, task.state, len(task.attempts), *task.parameters.values()) for task in job.tasks]
        print_table(("TASK", "STATE", "ATTEMPTS", *job.tasks[0].parameters), rows)
    for line in job_text.format_advice(job):
        print_result(line)
