"""Limits that only sacctmgr shows."""

import os
import pwd
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, Partition, QosLimits
from computeai_hpc.common.units import slurm_seconds
from computeai_hpc.spec.plan import Resources


class _JobAssociation(NamedTuple):
    """The fields of a job's association, as sacctmgr prints them."""

    partition: str = ""
    max_submit: str = ""
    group_submit: str = ""
    default_qos: str = ""


def show(environ: Mapping[str, str], *query: str) -> list[list[str]]:
    """Run `sacctmgr show`, and return its rows."""
    output = commands.run(["sacctmgr", "--noheader", "--parsable2", "show", *query], environ, timeout=20)
    return [line.split("|") for line in output.splitlines()]


def query_default_account(user: str, cluster: str, environ: Mapping[str, str]) -> str:
    """Return the user's default account on a cluster, or "" if they have none."""
    rows = show(environ, "user", user, f"cluster={cluster}", "format=DefaultAccount")
    return rows[0][0] if rows else ""


def with_qos(cluster: ClusterFacts, user: str, environ: Mapping[str, str]) -> ClusterFacts:
    """Add the limits of each QOS, and the QOS that the user's jobs get by default."""
    rows = show(environ, "qos", "format=Name,MaxWall,MaxTRES,MaxTRESPU,MaxTRESPerNode")
    qos = {
        name: QosLimits(
            max_seconds=slurm_seconds(wall),
            per_job=tres.parse(per_job),
            per_user=tres.parse(per_user),
            per_node=tres.parse(per_node),
        )
        for name, wall, per_job, per_user, per_node in rows
    }
    fields = "format=Account,DefaultAccount,DefaultQOS,QOS"
    associations = show(environ, "user", user, "withassoc", f"cluster={cluster.name}", fields)
    default_qos = {}
    for account, default_account, chosen_qos, allowed_qos in associations:
        # With no default, Slurm takes an association's only QOS.
        fallback = allowed_qos if allowed_qos in qos else "normal"
        default_qos[account] = chosen_qos or fallback
        if account == default_account:
            default_qos[""] = default_qos[account]
    return msgspec.structs.replace(cluster, qos=qos, default_qos=default_qos)


def list_set_by_qos(cluster: ClusterFacts, asked: Resources, environ: Mapping[str, str]) -> set[tuple[str, str]]:
    """Return each kind of limit, with its resource, for which a QOS overrides the job's association."""
    association = _query_association(cluster, asked, environ)
    rows = _query_qos(cluster, asked, association, ["GrpTRES", "GrpTRESMins", "MaxTRES", "GrpJobs"], environ)
    found: set[tuple[str, str]] = set()
    for at_once, hours, each_job, jobs in rows:
        found.update(("at once", resource) for resource in tres.parse(at_once))
        found.update(("hours", resource) for resource in tres.parse(hours))
        found.update(("each job", resource) for resource in tres.parse(each_job))
        if jobs:
            found.add(("at once", "jobs"))
    return found


def submit_limit(cluster: ClusterFacts, asked: Resources, environ: Mapping[str, str]) -> int | None:
    """Return how many such jobs the user may have submitted at once, or None if there is no limit.

    Every element of an array counts, and Slurm's refusal gives no number.
    """
    association = _query_association(cluster, asked, environ)
    rows = _query_qos(cluster, asked, association, ["MaxSubmitPU", "MaxSubmitPA", "GrpSubmit"], environ)
    rows.append([association.max_submit, "", association.group_submit])
    limits = []
    for column in zip(*rows, strict=True):
        # For each kind of limit, the first row that sets it holds.
        numbers = [int(value) for value in column if value.isdecimal()]
        limits += numbers[:1]
    return min(limits, default=None)


def _find_partition(cluster: ClusterFacts, asked: Resources) -> Partition | None:
    partitions = cluster.partitions_for(asked.partition)
    return partitions[0] if partitions else None


def _query_association(cluster: ClusterFacts, asked: Resources, environ: Mapping[str, str]) -> _JobAssociation:
    """Return the association for the job's partition, or else the one for all partitions."""
    user = pwd.getpwuid(os.getuid()).pw_name
    account = asked.account or query_default_account(user, cluster.name, environ)
    where = (f"user={user}", f"cluster={cluster.name}", f"account={account}")
    rows = show(environ, "assoc", *where, "format=Partition,MaxSubmit,GrpSubmit,DefaultQOS")
    partition = _find_partition(cluster, asked)
    names = ("", partition.name) if partition else ("",)
    return max((_JobAssociation(*row) for row in rows if row[0] in names), default=_JobAssociation())


def _query_qos(
    cluster: ClusterFacts, asked: Resources, association: _JobAssociation, fields: list[str], environ: Mapping[str, str]
) -> list[list[str]]:
    """Return these fields of the partition's QOS and then of the job's QOS, where each exists."""
    rows = {row[0]: row[1:] for row in show(environ, "qos", f"format=Name,{','.join(fields)}")}
    partition = _find_partition(cluster, asked)
    partition_qos = partition.qos if partition else None
    job_qos = asked.qos or association.default_qos or "normal"
    return [rows[name] for name in (partition_qos, job_qos) if name and name in rows]
