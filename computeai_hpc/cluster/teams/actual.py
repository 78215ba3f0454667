"""The accounts and pools that a cluster has now."""

import os
from collections import defaultdict
from collections.abc import Mapping

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import rows_of, settings_of
from computeai_hpc.cluster.schedulers.slurm.limits import show
from computeai_hpc.cluster.teams.declared import Limits

_LIMITS = "GrpJobs,GrpTRES,GrpTRESMins"


def _limits(jobs: str, at_once: str, minutes: str) -> Limits:
    found = {("GrpJobs", ""): int(jobs)} if jobs.isdecimal() else {}
    for field, text in (("GrpTRES", at_once), ("GrpTRESMins", minutes)):
        found |= {(field, name): round(amount) for name, amount in tres.parse(text).items()}
    return found


class Actual:
    def __init__(self, user: str, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.config = settings_of(commands.run(["scontrol", "show", "config"], environ))
        self.cluster = self.config["ClusterName"]
        shown = commands.run(["scontrol", "--all", "--oneliner", "show", "partition"], environ)
        self.partitions = {row["PartitionName"]: row for row in rows_of(shown, "PartitionName")}
        self.descriptions = {row[0]: "|".join(row[1:]) for row in show(environ, "account", "format=Account,Descr")}
        self.qos = {row[0]: _limits(*row[1:]) for row in show(environ, "qos", f"format=Name,{_LIMITS}")}
        users = show(environ, "user", f"cluster={self.cluster}", "format=User,DefaultAccount")
        self.default_accounts = {row[0]: row[1] for row in users}
        self.parents, self.limits, self.granted = dict[str, str](), dict[str, Limits](), dict[str, set[str]]()
        self.members = defaultdict[str, set[str]](set)
        fields = f"format=Account,User,ParentName,{_LIMITS}"
        for account, member, parent, *limits in show(environ, "assoc", f"cluster={self.cluster}", "WOPLimits", fields):
            if member:
                self.members[account].add(member)
            else:
                self.parents[account], self.limits[account] = parent, _limits(*limits)
        for account, member, qos in show(environ, "assoc", f"cluster={self.cluster}", "format=Account,User,QOS"):
            if not member:
                self.granted[account] = set(qos.split(","))
        runs_slurm = os.getuid() == 0 or self.config.get("SlurmUser", "").partition("(")[0] == user
        levels = [row[0] for row in show(environ, "user", user, "format=AdminLevel")]
        self.level = "Administrator" if runs_slurm else next(iter(levels), "None")

    def hosts(self, nodes: str) -> set[str]:
        return set(commands.run(["scontrol", "show", "hostnames", nodes], self._environ).split())

    def nodes(self) -> set[str]:
        shown = commands.run(["scontrol", "--all", "--oneliner", "show", "node"], self._environ)
        return {row["NodeName"] for row in rows_of(shown, "NodeName")}
