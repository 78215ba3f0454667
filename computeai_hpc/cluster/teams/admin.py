"""Show how a cluster differs from teams.toml, and make it so."""

import msgspec

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.teams.actual import ActualTeams
from computeai_hpc.cluster.teams.changes import plan_changes
from computeai_hpc.cluster.teams.declared import Teams
from computeai_hpc.cluster.teams.steps import AdminStep
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import ComputeAIError

# Each of Slurm's AdminLevels has the rights of these levels.
_RIGHTS = {"Operator": ("Operator",), "Administrator": ("Operator", "Administrator")}


class ApplyResult(msgspec.Struct, frozen=True, kw_only=True):
    """The steps of `admin plan` or `admin apply`, and what is left for the admin to do."""

    steps: list[AdminStep]
    withheld: list[AdminStep]  # Without --prune, these are the removals.
    lacks: list[str]  # Each right that the user lacks, with what it is needed for.
    slurm_conf: list[str]
    warnings: list[str]


class Admin:
    """The client's calls for the admin of a cluster."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def plan(self, teams: Teams, prune: bool = False) -> ApplyResult:
        """Return what `apply` would do, and change nothing."""
        quota.require_accounting(self._site, "tenants or projects")
        actual = ActualTeams(self._site.user, self._site.environ)
        changes = plan_changes(self._site, teams, actual)
        steps = [step for step in changes.steps if prune or step.action != "remove"]
        return ApplyResult(
            steps=steps,
            withheld=[step for step in changes.steps if step not in steps],
            lacks=_list_lacking_rights(steps, actual.admin_level),
            slurm_conf=changes.slurm_conf,
            warnings=changes.warnings,
        )

    @remote(once=True)
    def apply(self, teams: Teams, prune: bool = False) -> ApplyResult:
        """Take the steps that make the cluster match the file. Nothing is removed unless `prune` is set."""
        result = self.plan(teams, prune)
        if result.lacks:
            detail = "\n".join(f"You need {lack}." for lack in result.lacks)
            raise ComputeAIError("you lack the rights, and nothing was changed", detail)
        for done, step in enumerate(result.steps):
            try:
                commands.run(step.command, self._site.environ)
            except commands.SlurmRefusal as error:
                if "Nothing modified" in error.detail:  # A project has just inherited the change from its tenant.
                    continue
                detail = f"{error.detail}\n{done} of {len(result.steps)} steps were taken."
                title = f"could not {step.action} {step.what}"
                raise ComputeAIError(title, detail, "mend that, and apply again") from None
        (self._site.workspace.cache / "associations.json").unlink(missing_ok=True)
        return result


def _list_lacking_rights(steps: list[AdminStep], admin_level: str) -> list[str]:
    """Return a phrase for each right that the user lacks, which names the first step that needs it."""
    steps_by_right: dict[str, list[AdminStep]] = {}
    for step in steps:
        if step.needs and step.needs not in _RIGHTS.get(admin_level, ()):
            steps_by_right.setdefault(step.needs, []).append(step)
    phrases = []
    for right, (first, *others) in steps_by_right.items():
        named = f"Slurm's AdminLevel {right} (you have {admin_level})" if right in _RIGHTS else right
        phrase = f"{named}, to {first.action} {first.what}"
        if others:
            phrase += f" and {len(others)} more"
        phrases.append(phrase)
    return phrases
