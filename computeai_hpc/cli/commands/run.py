"""Run a script, a command or a job.toml.

computeai run --name resnet --gpus 1 train.py --epochs 90
computeai run --nodes 2 --gpus-per-node a100:4 --time 4h train.py
computeai run --sweep lr=1e-3,3e-4 --gpus 1 train.py --lr {lr}
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.output import print_notes, print_result, print_status, print_warnings
from computeai_hpc.cli.submitting import report_submitted, submit_options
from computeai_hpc.client import running
from computeai_hpc.errors import InputError
from computeai_hpc.spec.command_line import InSections, job_options, make_spec
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.toml import save_job_file


@click.command(cls=InSections, context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@job_options()
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="JOB.toml",
    help="Write the job to a job file, and submit nothing.",
)
@submit_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT|COMMAND|JOB_FILE [ARGS]...")
def run(
    command: tuple[str, ...],
    save: Path | None,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Run a script, a command, a job.toml or an OpenPAI job file, and bring the job back after every interruption.

    Put computeai's options before the script. The words after the script are passed to the script.
    """
    job = running.describe_job(list(command), make_spec(job_values))
    print_notes(*job.notes)
    if save:
        _save(job.spec, save, has_login=bool(job.logins))
        return
    client = get_client()
    if job.has_image and not dry_run:
        print_status("Looking for its image, which is pulled if this is the first time.")
    submitted = running.submit(client, job, current_folder(), dry_run, print_warnings)
    report_submitted(client, submitted, dry_run, wait, follow, as_json)


def _save(spec: JobSpec, path: Path, has_login: bool) -> None:
    if not save_job_file(spec, path):
        raise InputError(f"{path} exists", fix="another name, or delete the file")
    if has_login:
        print_result(f"Saved {path}. The registry's login is not in it: give --registry-auth")
    else:
        print_result(f"Saved {path}")
