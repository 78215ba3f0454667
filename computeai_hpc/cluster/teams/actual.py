"""The accounts and pools that a cluster has now."""

import os
from collections import defaultdict
from collections.abc import Mapping

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import parse_rows, query_config
from computeai_hpc.cluster.schedulers.slurm.limits import show
from computeai_hpc.cluster.teams.declared import Limits

_LIMIT_FIELDS = "GrpJobs,GrpTRES,GrpTRESMins"


class ActualTeams:
    """One reading of the cluster's accounts, users, QOS and partitions."""

    def __init__(self, user: str, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.config = query_config(environ)
        self.cluster = self.config["ClusterName"]
        self.cluster_filter = f"cluster={self.cluster}"  # This keeps sacctmgr to this cluster.
        self.partitions = {row["PartitionName"]: row for row in self._show_all("partition", "PartitionName")}
        # A description may hold the separator.
        self.descriptions = {row[0]: "|".join(row[1:]) for row in show(environ, "account", "format=Account,Descr")}
        self.qos = {row[0]: _parse_limits(*row[1:]) for row in show(environ, "qos", f"format=Name,{_LIMIT_FIELDS}")}
        users = show(environ, "user", self.cluster_filter, "format=User,DefaultAccount")
        self.default_accounts = {row[0]: row[1] for row in users}
        # These four go by the account's name.
        self.parents: dict[str, str] = {}
        self.limits: dict[str, Limits] = {}
        self.allowed_qos: dict[str, set[str]] = {}
        self.members = defaultdict[str, set[str]](set)
        self._read_associations()
        self.admin_level = self._query_admin_level(user)

    def expand_nodes(self, node_list: str) -> set[str]:
        """Return the names in a list such as n[1-4]."""
        return set(commands.run(["scontrol", "show", "hostnames", node_list], self._environ).split())

    def query_nodes(self) -> set[str]:
        """Return the names of all the cluster's nodes."""
        return {row["NodeName"] for row in self._show_all("node", "NodeName")}

    def _show_all(self, what: str, key: str) -> list[dict[str, str]]:
        return parse_rows(commands.run(["scontrol", "--all", "--oneliner", "show", what], self._environ), key)

    def _read_associations(self) -> None:
        # WOPLimits leaves out the limits that an account only inherits.
        fields = f"format=Account,User,ParentName,{_LIMIT_FIELDS}"
        for account, member, parent, *limits in show(self._environ, "assoc", self.cluster_filter, "WOPLimits", fields):
            if member:
                self.members[account].add(member)
            else:
                self.parents[account] = parent
                self.limits[account] = _parse_limits(*limits)
        for account, member, qos in show(self._environ, "assoc", self.cluster_filter, "format=Account,User,QOS"):
            if not member:
                self.allowed_qos[account] = set(qos.split(","))

    def _query_admin_level(self, user: str) -> str:
        rows = show(self._environ, "user", user, "format=AdminLevel")
        slurm_user = self.config.get("SlurmUser", "").partition("(")[0]
        if os.getuid() == 0 or user == slurm_user:
            return "Administrator"
        return rows[0][0] if rows else "None"


def _parse_limits(jobs: str, at_once: str, minutes: str) -> Limits:
    limits = {("GrpJobs", ""): int(jobs)} if jobs.isdecimal() else {}
    for field, text in (("GrpTRES", at_once), ("GrpTRESMins", minutes)):
        for resource, amount in tres.parse(text).items():
            limits[field, resource] = round(amount)
    return limits
