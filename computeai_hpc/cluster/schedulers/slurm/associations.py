"""Accounts, their limits and how much of each is in use, as the controller enforces them."""

import re
from collections.abc import Mapping
from typing import Literal

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, limits, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import rows_of, settings_of

Kind = Literal["at once", "hours", "each job"]
_LISTS: dict[str, Kind] = {"GrpTRES": "at once", "GrpTRESMins": "hours", "MaxTRESPJ": "each job"}


class AssociationLimit(msgspec.Struct, frozen=True):
    kind: Kind
    resource: str  # as in tres.py, or "jobs"
    limit: float
    used: float = 0


class Association(msgspec.Struct, frozen=True, kw_only=True):
    account: str
    user: str = ""  # empty for the account's own
    parent: str = ""
    partition: str = ""
    is_default: bool = False
    limits: list[AssociationLimit] = []


def _limits(row: dict[str, str]) -> list[AssociationLimit]:
    found = []
    for field, kind in _LISTS.items():
        scale = 60 if kind == "hours" else 1
        for name, limit, used in re.findall(r"([^=,]+)=(\d+)(?:\((\d+)\))?", row.get(field, "")):
            found.append(AssociationLimit(kind, tres.short(name), int(limit) / scale, int(used or 0) / scale))
    for field in ("GrpJobs", "MaxJobs") if row.get("UserName") else ("GrpJobs",):
        if jobs := re.fullmatch(r"(\d+)\((\d+)\)", row.get(field, "")):
            found.append(AssociationLimit("at once", "jobs", int(jobs[1]), int(jobs[2])))
    return found


def parse(text: str) -> list[Association]:
    return [
        Association(
            account=row["Account"],
            user=row.get("UserName", "").partition("(")[0],
            parent=row.get("ParentAccount", "").partition("(")[0],
            partition=row.get("Partition", ""),
            is_default=row.get("DefAssoc") == "Yes",
            limits=_limits(row),
        )
        for row in rows_of(text, "ClusterName")
    ]


def query_for_user(user: str, environ: Mapping[str, str]) -> list[Association]:
    """The user's own, and every account's that PrivateData does not hide."""
    try:
        found = parse(
            commands.run(["scontrol", "--oneliner", "show", "assoc_mgr", "flags=assoc", f"users={user}"], environ)
        )
    except commands.SlurmRefusal:  # under PrivateData, 22.05 sends a malformed reply
        cluster = settings_of(commands.run(["scontrol", "show", "config"], environ))["ClusterName"]
        default = limits.default_account(user, cluster, environ)
        rows = limits.show(environ, "assoc", f"user={user}", f"cluster={cluster}", "format=Account,Partition")
        return [
            Association(account=account, user=user, partition=partition, is_default=account == default)
            for account, partition in rows
        ]
    return [one for one in found if one.user in ("", user)]


def lineage(every: list[Association], account: str) -> list[Association]:
    """The account's own, then those of the accounts above it."""
    accounts = {one.account: one for one in every if not one.user}
    chain: list[Association] = []
    while one := accounts.pop(account, None):
        chain.append(one)
        account = one.parent
    return chain


def family(every: list[Association], account: str) -> list[str]:
    """The account, and all below it."""
    names = [account]
    for name in names:
        names += [one.account for one in every if not one.user and one.parent == name and one.account not in names]
    return names
