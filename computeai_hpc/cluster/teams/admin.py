"""Show how a cluster differs from teams.toml, and make it so."""

import msgspec

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.teams.actual import Actual
from computeai_hpc.cluster.teams.changes import AdminStep, Changes
from computeai_hpc.cluster.teams.declared import Teams
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import ComputeAIError

_RIGHTS = {"Operator": ("Operator",), "Administrator": ("Operator", "Administrator")}


class ApplyResult(msgspec.Struct, frozen=True, kw_only=True):
    steps: list[AdminStep]
    withheld: list[AdminStep]  # the removals, without --prune
    lacks: list[str]
    slurm_conf: list[str]
    warnings: list[str]


class Admin:
    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def plan(self, teams: Teams, prune: bool = False) -> ApplyResult:
        quota.require_accounting(self._site, "tenants or projects")
        actual = Actual(self._site.user, self._site.environ)
        changes = Changes(self._site, teams, actual)
        steps = [step for step in changes.steps if prune or step.action != "remove"]
        lacking: dict[str, list[str]] = {}
        for step in (step for step in steps if step.needs not in ("", *_RIGHTS.get(actual.level, ()))):
            right = (
                f"Slurm's AdminLevel {step.needs} (you have {actual.level})" if step.needs in _RIGHTS else step.needs
            )
            lacking.setdefault(right, []).append(f"{step.action} {step.what}")
        return ApplyResult(
            steps=steps,
            withheld=[step for step in changes.steps if step not in steps],
            lacks=[
                f"{right}, to {what[0]}" + f" and {len(what) - 1} more" * (len(what) > 1)
                for right, what in lacking.items()
            ],
            slurm_conf=changes.conf,
            warnings=changes.warnings,
        )

    @remote(once=True)
    def apply(self, teams: Teams, prune: bool = False) -> ApplyResult:
        outcome = self.plan(teams, prune)
        if outcome.lacks:
            raise ComputeAIError(
                "you lack the rights, and nothing was changed", "\n".join(f"It needs {lack}." for lack in outcome.lacks)
            )
        for done, step in enumerate(outcome.steps):
            try:
                commands.run(step.command, self._site.environ)
            except commands.SlurmRefusal as error:
                if "Nothing modified" in error.detail:  # a project has just inherited it
                    continue
                detail = f"{error.detail}\n{done} of {len(outcome.steps)} steps were taken."
                raise ComputeAIError(
                    f"could not {step.action} {step.what}", detail, "mend that, and apply again"
                ) from None
        (self._site.workspace.cache / "associations.json").unlink(missing_ok=True)
        return outcome
