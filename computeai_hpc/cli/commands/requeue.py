"""Stop a job, and let it go on from its checkpoint.

computeai requeue resnet
"""

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_outcome


@click.command()
@job_argument
@json_option
def requeue(job: str, as_json: bool) -> None:
    """Stop a running job and queue it again, to go on from its checkpoint. This does not count as a retry."""
    status = get_client().jobs.requeue(job)
    restart = status.restart or "It is not known to have saved anything yet."
    print_outcome(status, f"{status.name} is queued again. {restart}", as_json)
