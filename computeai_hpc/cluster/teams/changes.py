"""Work out the steps from what a cluster has to what teams.toml declares."""

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.teams import account_steps, pool_steps
from computeai_hpc.cluster.teams.actual import ActualTeams
from computeai_hpc.cluster.teams.declared import Teams
from computeai_hpc.cluster.teams.steps import TeamChanges
from computeai_hpc.common.units import slurm_seconds


def plan_changes(site: Site, teams: Teams, actual: ActualTeams) -> TeamChanges:
    """Return the steps in the order in which Slurm takes them. Raise one error for all that cannot be applied."""
    changes = TeamChanges(teams, actual)
    for name, account in teams.live_accounts.items():
        account_steps.plan_account(site, changes, name, account)
    for name, pool in teams.pools.items():
        pool_steps.plan_pool(changes, name, pool)
    account_steps.plan_departures(changes)
    _check_enforcement(changes)
    changes.problems.check()
    return changes


def _check_enforcement(changes: TeamChanges) -> None:
    """Say what slurm.conf lacks for Slurm to enforce the file."""
    config = changes.actual.config
    needed = _list_needed_enforcement(changes.teams)
    decay = config.get("PriorityDecayHalfLife", "")
    if "safe" in needed and slurm_seconds(decay):
        changes.warnings.append(
            f"Used gpu-hours are halved every {decay}. For a budget that runs out, set PriorityDecayHalfLife=0 "
            "and a PriorityUsageResetPeriod."
        )
    enforced = [word for word in config.get("AccountingStorageEnforce", "").split(",") if word not in ("", "none")]
    missing = [word for word in needed if word not in enforced]
    if missing:
        changes.slurm_conf.append(f"AccountingStorageEnforce={','.join(enforced + missing)}")


def _list_needed_enforcement(teams: Teams) -> list[str]:
    """Return the words that AccountingStorageEnforce must have."""
    quotas = [account.quota for account in teams.accounts.values() if account.quota]
    quotas += [pool.quota for pool in teams.pools.values()]
    limited_fields = {field for quota in quotas for field, _ in quota.limits()}
    needed = ["associations"]
    if limited_fields:
        needed.append("limits")
    if any(pool.kind == "qos" for pool in teams.pools.values()):
        needed.append("qos")
    if "GrpTRESMins" in limited_fields:
        needed.append("safe")
    return needed
