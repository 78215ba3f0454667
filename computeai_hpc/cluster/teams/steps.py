"""What all the steps of `admin apply` share: their record, and the steps that change a quota."""

from typing import Literal

import msgspec

from computeai_hpc.cluster.schedulers.slurm import tres
from computeai_hpc.cluster.teams.actual import ActualTeams
from computeai_hpc.cluster.teams.declared import Limits, Teams
from computeai_hpc.common.problems import Problems

SACCTMGR = ["sacctmgr", "--immediate"]
Action = Literal["add", "change", "remove"]
# Slurm counts these resources whether or not AccountingStorageTRES names them.
_ALWAYS_COUNTED = ("", "cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")


class AdminStep(msgspec.Struct, frozen=True):
    """One command that brings the cluster nearer to teams.toml."""

    action: Action
    what: str
    command: list[str]
    needs: str = "Operator"  # Slurm's AdminLevel. For a folder, it is a Unix right in words, or "" if none is lacking.


class TeamChanges:
    """The steps from what a cluster has to what teams.toml declares, as they are being worked out."""

    def __init__(self, teams: Teams, actual: ActualTeams) -> None:
        self.teams = teams
        self.actual = actual
        self.steps: list[AdminStep] = []
        self.warnings: list[str] = []
        self.slurm_conf: list[str] = []  # The lines that the admin must put into slurm.conf.
        self.problems = Problems("the file cannot be applied to this cluster")

    def add_step(self, action: Action, what: str, command: list[str], needs: str = "Operator") -> None:
        self.steps.append(AdminStep(action, what, command, needs))

    def add_quota_steps(self, name: str, present: Limits, wanted: Limits, modify: list[str], needs: str) -> None:
        """Add a step for each limit that differs. `modify` is the command that selects the account or QOS."""
        self._check_counted(name, wanted)
        for key in wanted | present:
            old = present.get(key)
            new = wanted.get(key)
            if old == new or not _is_declarable(*key):
                continue
            what = f"{name}: {_describe_limit(*key)} from {_format_limit(*key, old)} to {_format_limit(*key, new)}"
            command = [*modify, "set", _format_setting(*key, new)]
            self.add_step("remove" if new is None else "change", what, command, needs)

    def _check_counted(self, name: str, wanted: Limits) -> None:
        """Report a limit on a resource that Slurm does not count, and so would not enforce."""
        counted = self.actual.config.get("AccountingStorageTRES", "").split(",")
        short_names = {"", *map(tres.to_short_name, counted)}
        missing = list(dict.fromkeys(resource for _, resource in wanted if resource not in short_names))
        if not missing:
            return
        needed = [*counted, *map(tres.to_slurm_name, missing)]
        setting = ",".join(resource for resource in needed if resource not in _ALWAYS_COUNTED)
        problem = f"Slurm does not count {', '.join(missing)}; in slurm.conf, AccountingStorageTRES={setting}"
        self.problems.add(f"{name}.quota", problem)


def _is_declarable(field: str, resource: str) -> bool:
    """Return whether teams.toml can set this limit. Any other, such as one on billing, is left alone."""
    if field == "GrpTRESMins":
        return resource == "gpu"
    return resource.partition(":")[0] in ("", "cpu", "mem", "gpu")


def _describe_limit(field: str, resource: str) -> str:
    if field == "GrpJobs":
        return "jobs"
    if field == "GrpTRESMins":
        return tres.describe_hours(resource)
    return tres.describe(resource)


def _format_limit(field: str, resource: str, value: int | None) -> str:
    if value is None:
        return "unlimited"
    if field == "GrpTRESMins":
        return tres.format_amount("", value / 60)
    return tres.format_amount(resource, value)


def _format_setting(field: str, resource: str, value: int | None) -> str:
    """Return a limit as sacctmgr takes it. -1 removes the limit."""
    number = -1 if value is None else value
    if resource:
        return f"{field}={tres.to_slurm_name(resource)}={number}"
    return f"{field}={number}"
