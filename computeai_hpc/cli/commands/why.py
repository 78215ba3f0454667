"""Explain why a job waits, or why each attempt ended.

computeai why resnet
"""

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.job_notices import note_deployment_of_same_name
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_json, print_result
from computeai_hpc.client.text.jobs import format_explanation
from computeai_hpc.client.waiting import raise_if_query_failed


@click.command()
@job_argument
@json_option
def why(job: str, as_json: bool) -> None:
    """Explain why a job waits, or why each attempt ended, with the evidence and the next command."""
    client = get_client()
    note_deployment_of_same_name(client, "why", job)
    explanation = client.jobs.why(job)
    if as_json:
        print_json(explanation)
    else:
        print_result("\n".join(format_explanation(explanation)))
    raise_if_query_failed([explanation])
