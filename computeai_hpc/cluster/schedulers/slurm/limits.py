"""Limits that only sacctmgr shows."""

import os
import pwd
from collections.abc import Mapping

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, QosLimits
from computeai_hpc.common.units import slurm_seconds
from computeai_hpc.spec.plan import Resources


def show(environ: Mapping[str, str], *query: str) -> list[list[str]]:
    output = commands.run(["sacctmgr", "--noheader", "--parsable2", "show", *query], environ, timeout=20)
    return [line.split("|") for line in output.splitlines()]


def default_account(user: str, cluster: str, environ: Mapping[str, str]) -> str:
    return next((row[0] for row in show(environ, "user", user, f"cluster={cluster}", "format=DefaultAccount")), "")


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
    default_qos = {}
    for account, default, chosen, allowed in show(
        environ, "user", user, "withassoc", f"cluster={cluster.name}", fields
    ):
        # With no default, Slurm takes an association's only QOS.
        default_qos[account] = chosen or (allowed if allowed in qos else "normal")
        if account == default:
            default_qos[""] = default_qos[account]
    return msgspec.structs.replace(cluster, qos=qos, default_qos=default_qos)


def _by_qos(
    cluster: ClusterFacts, asked: Resources, environ: Mapping[str, str], fields: str
) -> tuple[list[list[str]], list[str]]:
    """These fields of the partition's QOS and of the job's; and the association's limits on submitting."""
    user = pwd.getpwuid(os.getuid()).pw_name
    partition = next(iter(cluster.partitions_for(asked.partition)), None)
    account = asked.account or default_account(user, cluster.name, environ)
    where = (f"user={user}", f"cluster={cluster.name}", f"account={account}")
    rows = show(environ, "assoc", *where, "format=Partition,MaxSubmit,GrpSubmit,DefaultQOS")
    own = max((row for row in rows if row[0] in ("", partition and partition.name)), default=[""] * 4)
    by_qos = {row[0]: row[1:] for row in show(environ, "qos", f"format=Name,{fields}")}
    names = (partition and partition.qos, asked.qos or own[3] or "normal")
    return [by_qos.get(name or "", [""] * len(fields.split(","))) for name in names], own


def set_by_qos(cluster: ClusterFacts, asked: Resources, environ: Mapping[str, str]) -> set[tuple[str, str]]:
    """The kinds of limit and the resources for which a QOS overrides the association."""
    layers, _ = _by_qos(cluster, asked, environ, "GrpTRES,GrpTRESMins,MaxTRES,GrpJobs")
    kinds = ("at once", "hours", "each job")
    found = {
        (kind, name) for layer in layers for kind, text in zip(kinds, layer, strict=False) for name in tres.parse(text)
    }
    return found | {("at once", "jobs") for layer in layers if layer[3]}


def submit_limit(cluster: ClusterFacts, asked: Resources, environ: Mapping[str, str]) -> int | None:
    """Every element of an array counts, and Slurm's refusal gives no number."""
    layers, own = _by_qos(cluster, asked, environ, "MaxSubmitPU,MaxSubmitPA,GrpSubmit")
    # For each kind of limit, the first of these that sets it holds.
    kinds = zip(*layers, [own[1], "", own[2]], strict=True)
    limits = [next((int(value) for value in kind if value.isdecimal()), None) for kind in kinds]
    return min((limit for limit in limits if limit is not None), default=None)
