"""Print the folder that a job works in.

computeai path resnet --output
"""

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_outcome, print_status
from computeai_hpc.errors import ComputeAIError


@click.command()
@job_argument
@click.option("--output", "which", flag_value="output", help="Print the job's $JOB_OUTPUT_DIR.")
@click.option("--checkpoints", "which", flag_value="checkpoints", help="Print the job's $CHECKPOINT_DIR.")
@click.option("--job", "which", flag_value="job", help="Print the folder of the job's records and logs.")
@json_option
def path(job: str, which: str | None, as_json: bool) -> None:
    """Print the folder that a job works in: cd "$(computeai path JOB)".

    In that folder, the links job-output and job-checkpoints lead to the job's other two folders.
    """
    status = get_client().jobs.status(job, brief=True)
    if not status.folders:
        raise ComputeAIError(status.summary, fix=status.next or "")
    folder = status.folders[which or "work"]
    if not which and not status.attempts_in_all:
        print_status(f"{status.name} has no working folder until it starts. This is the folder of its records.")
        folder = status.folders["job"]
    print_outcome({"name": status.name, "path": folder, **status.folders}, folder, as_json)
