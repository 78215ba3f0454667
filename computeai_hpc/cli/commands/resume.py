"""Continue an ended job from its checkpoint.

computeai resume resnet --time 8h
"""

from typing import Any

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import job_argument
from computeai_hpc.cli.output import print_status
from computeai_hpc.cli.submitting import report_submitted, submit_options
from computeai_hpc.spec.command_line import InSections, job_options, make_spec

_FIXED_AT_SUBMIT = (
    "name", "sweep", "sweep_file", "encoding", "array", "from_", "overwrite", "trials", "sweep_seed", "sampler", "goal",
    "stop_after",
)  # fmt: skip


@click.command(cls=InSections)
@job_argument
@click.option("--fresh-code", is_flag=True, help="Freeze the project again, as it is now.")
@click.option("--failed", "only_failed", is_flag=True, help="Resume only the tasks of a sweep that failed.")
@click.option("--stopped", "only_stopped", is_flag=True, help="Run the tasks that were stopped to their end.")
@job_options(without=_FIXED_AT_SUBMIT)
@submit_options
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS...]")
def resume(
    job: str,
    arguments: tuple[str, ...],
    fresh_code: bool,
    only_failed: bool,
    only_stopped: bool,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Continue an ended job from its checkpoint, with its retries and total time counted afresh.

    In a sweep, the tasks that ended without completing are resumed, except those that were stopped early.
    Options replace the job's own. Arguments after -- are added to the job's command.
    """
    client = get_client()
    changes = make_spec(job_values, arguments)
    submitted = client.jobs.resume(job, changes, fresh_code, only_failed, dry_run, only_stopped)
    if submitted.plan.code.snapshot and not fresh_code:
        print_status("The job runs the code as it was frozen. --fresh-code takes your changes since then.")
    report_submitted(client, submitted, dry_run, wait, follow, as_json)
