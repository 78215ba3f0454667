"""How many more jobs a user may submit. Every element of an array counts, and Slurm's refusal gives no number."""

import os
import pwd
from collections.abc import Mapping

from computeai_hpc.schedulers.slurm import commands
from computeai_hpc.schedulers.slurm.discovery import Cluster
from computeai_hpc.spec.plan import Allocation


def _show(environ: Mapping[str, str], *query: str) -> list[list[str]]:
    output = commands.run(["sacctmgr", "--noheader", "--parsable2", "show", *query], environ, timeout=20)
    return [line.split("|") for line in output.splitlines()]


def submit_limit(cluster: Cluster, asked: Allocation, environ: Mapping[str, str]) -> int | None:
    user = pwd.getpwuid(os.getuid()).pw_name
    partition = next(
        (p for p in cluster.partitions if p.name == asked.partition or (p.default and not asked.partition)), None
    )
    account = asked.account or next((row[0] for row in _show(environ, "user", user, "format=DefaultAccount")), "")
    where = (f"user={user}", f"cluster={cluster.name}", f"account={account}")
    rows = _show(environ, "assoc", *where, "format=Partition,MaxSubmit,GrpSubmit,DefaultQOS")
    own = max((row for row in rows if row[0] in ("", partition and partition.name)), default=[""] * 4)
    by_qos = {row[0]: row[1:] for row in _show(environ, "qos", "format=Name,MaxSubmitPU,MaxSubmitPA,GrpSubmit")}
    # For each kind of limit, the first of these that sets it holds.
    layers = [
        by_qos.get(name or "", [""] * 3) for name in (partition and partition.qos, asked.qos or own[3] or "normal")
    ]
    kinds = zip(*layers, [own[1], "", own[2]], strict=True)
    limits = [next((int(value) for value in kind if value.isdecimal()), None) for kind in kinds]
    return min((limit for limit in limits if limit is not None), default=None)
