"""What the readers of both versions of OpenPAI's job file share."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from unicodedata import normalize

from msgspec.structs import replace

from computeai_hpc.common.problems import Problems
from computeai_hpc.spec import roles
from computeai_hpc.spec.job import JobSpec, slug

# OpenPAI gives these two retry counts a meaning of their own.
RETRY_FOR_EVER = -1
_NEVER_RETRY = -2
_MANY_RETRIES = 999
USUAL_PORTS = {"http": 1, "ssh": 1}  # OpenPAI gives these to every task.
_IN_A_CONTAINER = "Commands run as you, not root, in the job's folder rather than the image's, which is read-only."


class Converted(NamedTuple):
    """An OpenPAI job as a JobSpec, with notes on what differs on Slurm."""

    spec: JobSpec
    notes: list[str]
    credentials: dict[str, tuple[str, str]]  # These are the user and the password for each private image.


def note_unused(keys: Iterable[str], prefix: str) -> list[str]:
    """Return a note for each key that was left in a table after it was read."""
    return [f"{prefix}{key} has no meaning on Slurm, and is not used." for key in keys]


def make_job_name(name: str) -> str:
    """Return the nearest name that a job can have."""
    if name.isdigit():
        return slug(name)
    dashed = re.sub(r"[^\w.]+", "-", normalize("NFC", name))
    return dashed.strip("-.")[:64] or "job"


def choose_partition(virtual_cluster: str) -> str | None:
    """Return the partition that stands for a virtual cluster."""
    return None if virtual_cluster == "default" else virtual_cluster


def finish(spec: JobSpec, retry_field: str, retry_count: int, problems: Problems) -> tuple[JobSpec, list[str]]:
    """Check the roles, and return the job with OpenPAI's rules for its ranks and retries, and notes on those."""
    if retry_count < _NEVER_RETRY:
        problems.add(retry_field, f"it must be -2, -1, or a number of retries, not {retry_count}")
    roles.check(spec.roles or [], None, problems)
    spec = replace(spec, pai_variables=True, launcher="none")
    notes = []
    if retry_count == RETRY_FOR_EVER:
        spec = replace(spec, retries=_MANY_RETRIES)
        notes.append(f"{retry_field} -1 becomes {_MANY_RETRIES} retries, within the job's total time.")
    elif retry_count == _NEVER_RETRY:
        spec = replace(spec, requeue=False)
    elif retry_count > 0:
        spec = replace(spec, retries=retry_count)
    return spec, [*notes, _IN_A_CONTAINER]
