"""What both versions share."""

import re
from typing import Any, NamedTuple
from unicodedata import normalize

from computeai_hpc.common.problems import Problems
from computeai_hpc.spec import roles
from computeai_hpc.spec.job import JobSpec, slug
from computeai_hpc.spec.roles import Role

_WITHOUT_END = 999
_IN_A_CONTAINER = "Commands run as you, not root, in the job's folder rather than the image's, which is read-only."


class Converted(NamedTuple):
    spec: JobSpec
    notes: list[str]
    credentials: dict[str, tuple[str, str]] = {}  # noqa: RUF012  # by image


def unused(table: dict[str, Any], prefix: str) -> list[str]:
    return [f"{prefix}{key} has no meaning on Slurm, and is not used." for key in table]


def job(
    name: str,
    every: list[Role],
    retries: tuple[str, int],
    cluster: str,
    notes: list[str],
    problems: Problems,
    **more: Any,
) -> JobSpec:
    field, count = retries
    if count < -2:
        problems.add(field, f"it must be -2, -1, or a number of retries, not {count}")
    notes += [f"{field} -1 becomes {_WITHOUT_END} retries, within the job's total time."] * (count == -1)
    notes.append(_IN_A_CONTAINER)
    roles.check(every, None, problems)
    return JobSpec(
        name=slug(name)
        if name.isdigit()
        else re.sub(r"[^\w.]+", "-", normalize("NFC", name)).strip("-.")[:64] or "job",
        roles=every,
        pai_variables=True,
        launcher="none",
        partition=None if cluster == "default" else cluster,
        retries=(_WITHOUT_END if count == -1 else max(0, count)) or None,
        requeue=False if count == -2 else None,
        **more,
    )
