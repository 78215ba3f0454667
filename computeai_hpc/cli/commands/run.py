"""Run a script, a command or a job.toml.

computeai run --name resnet --gpus 1 train.py --epochs 90
computeai run --nodes 2 --gpus-per-node a100:4 --time 4h train.py
computeai run --sweep lr=1e-3,3e-4 --gpus 1 train.py --lr {lr}
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.output import print_notes, print_result, print_status, print_warnings
from computeai_hpc.cli.submitting import report_submitted, submit_options
from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.spec.command_line import InSections, job_options, make_spec
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.toml import read_job_file, save_job_file

if TYPE_CHECKING:
    from computeai_hpc.client.types import Submitted

RegistryLogins = dict[str, tuple[str, str]]  # Each image has a user and a password.
_LONGEST_PAUSE = 60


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
    spec, logins = _make_spec(command, job_values)
    if save:
        _save(spec, save, has_login=bool(logins))
        return
    client = get_client()
    if not dry_run:
        _prepare_images(client, spec, logins)
    report_submitted(client, _submit(client, spec, dry_run), dry_run, wait, follow, as_json)


def _make_spec(command: tuple[str, ...], job_values: dict[str, Any]) -> tuple[JobSpec, RegistryLogins]:
    """Return the job that the command line describes. Options override what a job file says."""
    first_word = command[0].lower()
    if first_word.endswith(".toml"):
        typed = make_spec(job_values)
        return overlay(_read_job_file(Path(command[0]), list(command[1:])), typed), {}
    if first_word.endswith((".json", ".yaml", ".yml")):
        from computeai_hpc.spec.openpai import files

        typed = make_spec(job_values, command[1:])
        converted, notes, logins = files.read(Path(command[0]))
        spec = overlay(converted, typed)
        print_notes(*notes)
        return spec, logins
    return make_spec(job_values, command), {}


def _read_job_file(path: Path, arguments: list[str]) -> JobSpec:
    """Read a job.toml. The files that it names are looked for in its own folder first."""
    spec = read_job_file(path)
    folder = path.parent
    command = _find_script_in(folder, spec.command or []) + arguments
    roles = [msgspec.structs.replace(role, command=_find_script_in(folder, role.command)) for role in spec.roles or []]
    sweep_file = spec.sweep_file
    if sweep_file and (folder / sweep_file).is_file():
        sweep_file = str(folder / sweep_file)
    return msgspec.structs.replace(spec, command=command or None, sweep_file=sweep_file, roles=roles or None)


def _find_script_in(folder: Path, command: list[str]) -> list[str]:
    """Return the command with the path of its script, which is its first or second word, if the folder has it."""
    words = list(command)
    if folder == Path():
        return words
    for index, word in enumerate(command[:2]):
        if word.endswith((".py", ".sh")) and os.path.isfile(folder / word):
            words[index] = str(folder / word)
    return words


def _prepare_images(client: Client, spec: JobSpec, logins: RegistryLogins) -> None:
    """Pull the images that need a login, and say that the submit may have to pull others."""
    for image, login in logins.items():
        client.images.pull(image, login)
    if spec.image or any(role.image for role in spec.roles or []):
        print_status("Looking for its image, which is pulled if this is the first time.")


def _submit(client: Client, spec: JobSpec, dry_run: bool) -> Submitted:
    """Submit the job. OpenPAI's retryCount covers the submit too, and one id keeps a retry from making two jobs."""
    job_id = new_job_id()
    retries = 0 if dry_run else spec.submit_retries
    pause = 2
    for _ in range(retries):
        try:
            return client.jobs.submit(spec, current_folder(), job_id, dry_run)
        except UnreachableError as error:
            print_warnings(f"{error.title}; trying again in {pause} s")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
    return client.jobs.submit(spec, current_folder(), job_id, dry_run)


def _save(spec: JobSpec, path: Path, has_login: bool) -> None:
    if not save_job_file(spec, path):
        raise InputError(f"{path} exists", fix="another name, or delete the file")
    if has_login:
        print_result(f"Saved {path}. The registry's login is not in it: give --registry-auth")
    else:
        print_result(f"Saved {path}")
