"""run and resume."""

import os
import time
from pathlib import Path
from typing import Any

import click
import msgspec

from computeai_hpc.cli.common import connect, current_folder, job_argument, print_result, print_status
from computeai_hpc.cli.submitted import report, ways_to_submit
from computeai_hpc.client import Client
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.spec.command_line import InSections, job_options, spec_from
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.toml import read_job_file, save_job_file


def _from_file(path: Path, arguments: list[str]) -> JobSpec:
    spec = read_job_file(path)

    def beside_it(words: list[str]) -> list[str]:
        """Files named in it are looked for there first."""
        moved = (
            path.parent != Path() and at < 2 and word.endswith((".py", ".sh")) and os.path.isfile(path.parent / word)
            for at, word in enumerate(words)
        )
        return [str(path.parent / word) if is_moved else word for word, is_moved in zip(words, moved, strict=True)]

    roles = [msgspec.structs.replace(role, command=beside_it(role.command)) for role in spec.roles or []]
    rows = spec.sweep_file and (str(beside) if (beside := path.parent / spec.sweep_file).is_file() else spec.sweep_file)
    return msgspec.structs.replace(
        spec, command=beside_it(spec.command or []) + arguments or None, sweep_file=rows, roles=roles or None
    )


@click.command(cls=InSections, context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@job_options()
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="JOB.toml",
    help="Write it as a job file, and submit nothing.",
)
@ways_to_submit
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT|COMMAND|JOB_FILE [ARGS]...")
def run(
    command: tuple[str, ...], save: Path | None, dry_run: bool, wait: bool, follow: bool, as_json: bool, **values: Any
) -> None:
    """Run a script, a command, a job.toml or an OpenPAI job file, and bring it back after every interruption.

    What follows the script belongs to the script.
    """
    spec = spec_from(values, command)
    if command[0].lower().endswith(".toml"):
        spec = overlay(_from_file(Path(command[0]), list(command[1:])), spec_from(values))
    credentials: dict[str, tuple[str, str]] = {}
    if command[0].lower().endswith((".json", ".yaml", ".yml")):
        from computeai_hpc.spec.openpai import files

        converted, notes, credentials = files.read(Path(command[0]))
        spec = overlay(converted, spec_from(values, command[1:]))
        for note in notes:
            print_status(f"note: {note}")
    if save:
        return _save(spec, save, bool(credentials))
    client = connect()
    for image, login in credentials.items() if not dry_run else ():
        client.images.pull(image, login)
    if not dry_run and (spec.image or any(role.image for role in spec.roles or [])):
        print_status("Looking for its image, which is pulled if this is the first time.")
    return report(client, _submit(client, spec, dry_run), dry_run, wait, follow, as_json)


def _submit(client: Client, spec: JobSpec, dry_run: bool) -> Submitted:
    """OpenPAI's retryCount covers the submit too. Its id stays the same, so it cannot be doubled."""
    job_id, tries = new_id(), 0 if dry_run else spec.submit_retries
    for number in range(tries):
        try:
            return client.jobs.submit(spec, current_folder(), job_id, dry_run)
        except UnreachableError as error:
            print_status(f"warning: {error.title}; trying again in {(pause := min(60, 2 ** min(number + 1, 6)))} s")
            time.sleep(pause)
    return client.jobs.submit(spec, current_folder(), job_id, dry_run)


def _save(spec: JobSpec, path: Path, has_login: bool) -> None:
    if not save_job_file(spec, path):
        raise InputError(f"{path} exists", fix="another name, or delete it")
    print_result(f"Saved {path}" + ". The registry's login is not in it: give --registry-auth" * has_login)


@click.command(cls=InSections)
@job_argument()
@click.option("--fresh-code", is_flag=True, help="Freeze the project again, as it is now.")
@click.option("--failed", "only_failed", is_flag=True, help="Of a sweep, only the tasks that failed.")
@job_options(without=["name", "sweep", "sweep_file", "encoding", "array"])
@ways_to_submit
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS...]")
def resume(
    job: str,
    arguments: tuple[str, ...],
    fresh_code: bool,
    only_failed: bool,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Continue an ended job from its checkpoint, with its retries and total time counted afresh.

    Of a sweep, the tasks that have ended without completing go on. Options replace the job's own.
    Arguments after -- are added to its command.
    """
    client = connect()
    submitted = client.jobs.resume(job, spec_from(values, arguments), fresh_code, only_failed, dry_run)
    if submitted.plan.code.snapshot and not fresh_code:
        print_status("It runs the code as it was frozen. --fresh-code takes your changes since.")
    report(client, submitted, dry_run, wait, follow, as_json)
