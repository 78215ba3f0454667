"""Submit a job again, with changes.

computeai rerun resnet -- --lr 0.01
computeai rerun resnet --same-code --gpus 4
computeai rerun resnet --from resnet@30 -- --epochs 120
"""

import shlex
from typing import Any

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import complete_names
from computeai_hpc.cli.output import print_status
from computeai_hpc.cli.submitting import report_submitted, submit_options
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.errors import InputError
from computeai_hpc.spec.command_line import WithArguments, job_options, make_spec


class _WithScriptArguments(WithArguments):
    """A command that takes an unknown option for one of the script's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            detail = f"{error.format_message()} The script's own options go after --."
            raise InputError(f"rerun has no option {error.option_name}", detail, f"-- {error.option_name} …") from None


@click.command(cls=_WithScriptArguments)
@click.argument("job", metavar="JOB [-- ARGS...]", shell_complete=complete_names("jobs"))
@click.option("--same-code", is_flag=True, help="Run the job's frozen code, and not the project as it is now.")
@click.option("--replace-args", is_flag=True, help="Give the script only the arguments after --.")
@click.option("--unset", multiple=True, metavar="OPTION", help="Leave out this option of the job. Repeatable.")
@job_options()
@submit_options
def rerun(
    job: str,
    arguments: list[str],
    same_code: bool,
    replace_args: bool,
    unset: tuple[str, ...],
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Submit a new job with the options of JOB, or of one task of a sweep, and the changes given.

    Options replace the job's own. Each option or NAME=VALUE after -- replaces the script's argument of that name, or
    else is added. The new job gets the next free name, and its model becomes the next version of the first job's.
    """
    client = get_client()
    changes = make_spec(job_values, tuple(arguments))
    submitted = client.jobs.rerun(job, changes, new_job_id(), same_code, replace_args, list(unset), dry_run)
    if not submitted.plan.roles:
        print_status(f"{submitted.name} runs: {shlex.join(submitted.plan.program.argv)}")
    report_submitted(client, submitted, dry_run, wait, follow, as_json)
