"""Turn what a user asks to run into a submitted job. This runs on the caller's machine, which may be a laptop."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from computeai_hpc.client import Client
from computeai_hpc.errors import UnreachableError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.toml import read_job_file

if TYPE_CHECKING:
    from computeai_hpc.client.types import Submitted

_LONGEST_PAUSE = 60


class DescribedJob(NamedTuple):
    """A job that is ready to be submitted. Only an OpenPAI file gives notes and logins."""

    spec: JobSpec
    notes: list[str]
    logins: dict[str, tuple[str, str]]  # Each image has a user and a password.

    @property
    def has_image(self) -> bool:
        return bool(self.spec.image) or any(role.image for role in self.spec.roles or [])


def describe_job(command: list[str], options: JobSpec) -> DescribedJob:
    """Return the job for a script, a command or a job file, with its arguments. Options override what a file says."""
    first_word = command[0].lower()
    if first_word.endswith(".toml"):
        return DescribedJob(overlay(_read_job_file(Path(command[0]), command[1:]), options), [], {})
    if first_word.endswith((".json", ".yaml", ".yml")):
        from computeai_hpc.spec.openpai import files

        converted, notes, logins = files.read(Path(command[0]))
        typed = msgspec.structs.replace(options, command=command[1:] or None)
        return DescribedJob(overlay(converted, typed), notes, logins)
    return DescribedJob(msgspec.structs.replace(options, command=command), [], {})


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


def submit(client: Client, job: DescribedJob, folder: str, dry_run: bool, warn: Callable[[str], None]) -> Submitted:
    """Submit the job. OpenPAI's retryCount covers the submit too, and one id keeps a retry from making two jobs."""
    job_id = new_id()
    if dry_run:
        return client.jobs.submit(job.spec, folder, job_id, dry_run=True)
    for image, login in job.logins.items():
        client.images.pull(image, login)
    pause = 2
    for _ in range(job.spec.submit_retries):
        try:
            return client.jobs.submit(job.spec, folder, job_id)
        except UnreachableError as error:
            warn(f"{error.title}; trying again in {pause} s")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
    return client.jobs.submit(job.spec, folder, job_id)
