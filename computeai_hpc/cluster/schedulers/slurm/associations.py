"""Accounts, their limits and how much of each is in use, as the controller enforces them."""

import re
from collections.abc import Mapping
from typing import Literal

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, limits, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import parse_rows, query_config
from computeai_hpc.common import log

Kind = Literal["at once", "hours", "each job"]
_LIMIT_FIELDS: dict[str, Kind] = {"GrpTRES": "at once", "GrpTRESMins": "hours", "MaxTRESPJ": "each job"}


class AssociationLimit(msgspec.Struct, frozen=True):
    """One limit of an association, and how much of it is used."""

    kind: Kind
    resource: str  # A short name from tres.py, or "jobs".
    limit: float
    used: float = 0


class Association(msgspec.Struct, frozen=True, kw_only=True):
    """Slurm's record of an account, or of one user in an account."""

    account: str
    user: str = ""  # It is empty for the account's own association.
    parent: str = ""
    partition: str = ""
    is_default: bool = False
    limits: list[AssociationLimit] = []


def _parse_limits(row: dict[str, str]) -> list[AssociationLimit]:
    found = []
    for field, kind in _LIMIT_FIELDS.items():
        # Slurm counts minutes, and prints each limit as NAME=LIMIT(USED).
        scale = 60 if kind == "hours" else 1
        for name, limit, used in re.findall(r"([^=,]+)=(\d+)(?:\((\d+)\))?", row.get(field, "")):
            found.append(AssociationLimit(kind, tres.to_short_name(name), int(limit) / scale, int(used or 0) / scale))
    job_fields = ["GrpJobs"]
    if row.get("UserName"):
        job_fields.append("MaxJobs")
    for field in job_fields:
        jobs = re.fullmatch(r"(\d+)\((\d+)\)", row.get(field, ""))
        if jobs:
            found.append(AssociationLimit("at once", "jobs", int(jobs[1]), int(jobs[2])))
    return found


def parse(text: str) -> list[Association]:
    """Parse the output of `scontrol --oneliner show assoc_mgr`."""
    return [
        Association(
            account=row["Account"],
            user=row.get("UserName", "").partition("(")[0],
            parent=row.get("ParentAccount", "").partition("(")[0],
            partition=row.get("Partition", ""),
            is_default=row.get("DefAssoc") == "Yes",
            limits=_parse_limits(row),
        )
        for row in parse_rows(text, "ClusterName")
    ]


def query_for_user(user: str, environ: Mapping[str, str]) -> list[Association]:
    """Return the user's own associations, and that of every account which PrivateData does not hide."""
    command = ["scontrol", "--oneliner", "show", "assoc_mgr", "flags=assoc", f"users={user}"]
    try:
        found = parse(commands.run(command, environ))
    except commands.SlurmRefusal as refusal:
        # Under PrivateData, Slurm 22.05 sends a malformed reply.
        log.warning("the controller does not show the accounts' limits: %s", refusal.detail)
        return _query_without_limits(user, environ)
    return [association for association in found if association.user in ("", user)]


def _query_without_limits(user: str, environ: Mapping[str, str]) -> list[Association]:
    cluster = query_config(environ)["ClusterName"]
    default = limits.query_default_account(user, cluster, environ)
    rows = limits.show(environ, "assoc", f"user={user}", f"cluster={cluster}", "format=Account,Partition")
    return [
        Association(account=account, user=user, partition=partition, is_default=account == default)
        for account, partition in rows
    ]


def list_upwards(associations: list[Association], account: str) -> list[Association]:
    """Return the account's own association, and then those of the accounts above it."""
    unvisited = {association.account: association for association in associations if not association.user}
    chain = []
    while account in unvisited:
        association = unvisited.pop(account)
        chain.append(association)
        account = association.parent
    return chain


def list_downwards(associations: list[Association], account: str) -> list[str]:
    """Return the name of the account, and the names of all accounts below it."""
    accounts = [association for association in associations if not association.user]
    names = [account]
    for name in names:  # The list grows as the loop runs.
        names += [child.account for child in accounts if child.parent == name and child.account not in names]
    return names
