"""Refusals of a whole job: text that cannot be stored, accounts that may not pay, and launchers that do not fit."""

from pathlib import Path

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec, flag, given_fields, texts_with_placeholders
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.plan import Plan, Resources
from computeai_hpc.storage.workspace.layout import JobFolder


def check_text(spec: JobSpec, folder: Path) -> None:
    """Refuse options and a folder that JSON or an sbatch file cannot hold. The command may be any bytes."""
    for name, value in given_fields(spec).items():
        if name != "command":
            _check_storable(flag(name), value)
    _check_storable("the current folder's path", str(folder))
    if not str(folder).isprintable():
        raise InputError(f"the path {str(folder)!r} has a control character", fix="rename the folder")


def _check_storable(subject: str, value: object) -> None:
    try:
        encoded = msgspec.json.encode(value)
    except UnicodeError:
        raise InputError(f"{subject} is not UTF-8 text", fix="rename or retype it") from None
    without_backslashes = encoded.replace(b"\\\\", b"")
    if b"\\u0000" in without_backslashes:
        raise InputError(f"{subject} holds a NUL character", fix="remove that character")


def check_path_placeholders(spec: JobSpec, plan: Plan, job: JobFolder) -> None:
    """Refuse a {job.…} that cannot be filled in. A service has none."""
    if plan.kind.is_service or not any("{job." in text for text in texts_with_placeholders(spec)):
        return
    from computeai_hpc.jobs.planning import path_placeholders

    path_placeholders.check(spec, plan, job)


def check_charging(site: Site, spec: JobSpec, parts: list[Resources]) -> None:
    """Refuse a job that the user's accounts, the partitions or the quotas do not allow."""
    if not site.scheduler.has_compute_nodes:
        return
    # Most submits have nothing to check, and so need not ask Slurm's accounting.
    if not (spec.project or site.cluster().enforces_limits or _may_be_barred(site, parts)):
        return
    from computeai_hpc.cluster import quota

    if spec.project:
        quota.require_member(site, projects.checked_name(parts[0].account or spec.project))
    for part in parts:
        quota.check_partitions(site, part)
    quota.check(site, parts)


def _may_be_barred(site: Site, parts: list[Resources]) -> bool:
    """Return whether the job names a partition on a cluster where some partitions are not for everyone."""
    if not any(part.partition for part in parts):
        return False
    return any(not partition.open or partition.denied_accounts for partition in site.cluster().partitions)


def check_launcher(launcher: str, site: Site, components: list[Resources]) -> None:
    """Refuse a launcher that cannot work without Slurm, or with the `components` of a job with roles."""
    traits = LAUNCHERS[launcher]
    option = f"--launcher {launcher}"
    if traits.needs_one_step and not site.scheduler.has_compute_nodes:
        raise InputError(f"{option} needs Slurm", fix="--launcher none mpirun -n 2 PROGRAM")
    if traits.runs_on_first_node and components:
        raise InputError(f"{option} cannot be used with roles", "This launcher starts its own workers on every node.")
    if traits.needs_one_step and len(components) > 1:
        raise InputError(f"{option} needs roles with the same resources", "Its ranks must be one Slurm step.")
