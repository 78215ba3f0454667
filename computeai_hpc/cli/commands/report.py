"""Show where a job's time went.

computeai report resnet
"""

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.job_notices import note_deployment_of_same_name
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_outcome
from computeai_hpc.client.text.report import format_report
from computeai_hpc.client.waiting import raise_if_query_failed


@click.command()
@job_argument
@json_option
def report(job: str, as_json: bool) -> None:
    """Show where a job's time went, what its GPUs, CPUs and memory did, and what to ask for next time.

    A running job is reported so far. A sweep's times are the sums of its tasks', and JOB/3 is one task.
    """
    client = get_client()
    note_deployment_of_same_name(client, "report", job)
    found = client.jobs.report(job)
    print_outcome(found, "\n".join(format_report(found)), as_json)
    raise_if_query_failed([found])
