"""The steps from what a cluster has to what teams.toml declares."""

import grp
import os
import pwd
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import msgspec

from computeai_hpc.cluster.schedulers.slurm import tres
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.teams.actual import Actual
from computeai_hpc.cluster.teams.declared import Account, DeclaredPool, Limits, Teams
from computeai_hpc.common.problems import Problems
from computeai_hpc.common.units import slurm_seconds

_SACCTMGR = ["sacctmgr", "--immediate"]
_ALWAYS_COUNTED = ("", "cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")


class AdminStep(msgspec.Struct, frozen=True):
    action: Literal["add", "change", "remove"]
    what: str
    command: list[str]
    needs: str = "Operator"  # Slurm's AdminLevel; or, for a folder, nothing of Slurm's


def _limit_text(key: tuple[str, str], value: int | None) -> str:
    field, resource = key
    if value is None:
        return "unlimited"
    return tres.shown("", value / 60) if field == "GrpTRESMins" else tres.shown(resource, value)


def _limit_name(key: tuple[str, str]) -> str:
    noun = tres.label(key[1])
    return {"GrpJobs": "jobs", "GrpTRESMins": f"{noun.removesuffix('s')} hours"}.get(key[0], noun)


def _is_declarable(key: tuple[str, str]) -> bool:
    """What the file cannot say, such as billing, is somebody else's."""
    return key[1] == "gpu" if key[0] == "GrpTRESMins" else key[1].partition(":")[0] in ("", "cpu", "mem", "gpu")


class Changes:
    def __init__(self, site: Site, teams: Teams, actual: Actual) -> None:
        self._site, self._teams, self._actual = site, teams, actual
        self._here = f"cluster={actual.cluster}"
        self._problems = Problems("the file cannot be applied to this cluster")
        self.warnings: list[str] = []
        self.conf: list[str] = []
        live = {name: account for name, account in teams.accounts.items() if not account.retired}
        self.steps = [step for name, account in live.items() for step in self._account(name, account)]
        self.steps += [step for name, pool in teams.pools.items() for step in self._pool(name, pool)]
        self.steps += self._departures(live)
        self._enforcement()
        self._problems.check()

    def _quota(self, name: str, has: Limits, wants: Limits, modify: list[str], needs: str) -> Iterator[AdminStep]:
        counted = self._actual.config.get("AccountingStorageTRES", "").split(",")
        missing = [
            tres.long(resource) for _, resource in wants if resource and resource not in map(tres.short, counted)
        ]
        if missing := list(dict.fromkeys(missing)):
            line = ",".join(one for one in (*counted, *missing) if one not in _ALWAYS_COUNTED)
            what = ", ".join(map(tres.short, missing))
            self._problems.add(
                f"{name}.quota", f"Slurm does not count {what}; in slurm.conf, AccountingStorageTRES={line}"
            )
        for key in (key for key in {**wants, **has} if has.get(key) != wants.get(key) and _is_declarable(key)):
            (field, resource), value = key, wants.get(key)
            setting = f"{field}={tres.long(resource) + '=' if resource else ''}{-1 if value is None else value}"
            what = f"{name}: {_limit_name(key)} from {_limit_text(key, has.get(key))} to {_limit_text(key, value)}"
            yield AdminStep("remove" if value is None else "change", what, [*_SACCTMGR, *modify, "set", setting], needs)

    def _account(self, name: str, account: Account) -> Iterator[AdminStep]:
        actual, modify = self._actual, ["modify", "account", "where", f"name={name}"]
        noun, parent = "tenant" if name in self._teams.tenants else "project", account.tenant
        if name not in actual.parents:
            about = (
                [f"description={account.description}"]
                if account.description and name not in actual.descriptions
                else []
            )
            command = [*_SACCTMGR, "add", "account", f"name={name}", self._here, f"parent={parent or 'root'}", *about]
            yield AdminStep("add", f"{noun} {name}" + f" of {parent}" * bool(parent), command)
        elif parent and actual.parents[name] != parent:
            what = f"{name}: tenant from {actual.parents[name]} to {parent}"
            yield AdminStep("change", what, [*_SACCTMGR, *modify, self._here, "set", f"parent={parent}"])
        # Slurm keeps it in lower case.
        described = (account.description or "").strip().lower()
        if described and actual.descriptions.get(name, described).lower() != described:
            yield AdminStep("change", f"{name}: description", [*_SACCTMGR, *modify, "set", f"description={described}"])
        if account.quota is not None:
            has = actual.limits.get(name, {})
            yield from self._quota(name, has, account.quota.limits(), [*modify, self._here], "Operator")
        for member in (member for member in account.members or () if member not in actual.members[name]):
            try:
                pwd.getpwnam(member)
            except KeyError:
                self._problems.add(f"{name}.members", f'there is no Unix user "{member}"')
            yield AdminStep(
                "add",
                f"{member} to {name}",
                [*_SACCTMGR, "add", "user", f"name={member}", f"account={name}", self._here],
            )
        if account.group:
            yield from self._folder(name, account, account.group)

    def _folder(self, name: str, account: Account, group: str) -> Iterator[AdminStep]:
        try:
            number = grp.getgrnam(group).gr_gid
        except (KeyError, ValueError):
            self._problems.add(f"{name}.group", f'there is no Unix group "{group}"')
            return
        for member in account.members or ():
            with suppress(KeyError):
                if number not in os.getgrouplist(member, pwd.getpwnam(member).pw_gid):
                    self.warnings.append(f"{member} is not in the Unix group {group}, so cannot share in {name}.")
        if (place := projects.place(self._site, name)) is None:
            self.warnings.append(f"The site's profile has no project_folder, so {name} gets no folder.")
        elif not place.exists():
            above = next(parent for parent in place.parents if parent.exists())
            may = os.getuid() == 0 or (os.access(above, os.W_OK) and number in (os.getgid(), *os.getgroups()))
            needs = "" if may else f"root, or to be in the group {group} and able to write in {above}"
            yield AdminStep(
                "add", f"folder {place}", ["install", "-d", "-m", "2770", "-g", group, "--", str(place)], needs
            )
        elif place.stat().st_gid != number:
            self.warnings.append(f"{place} is not of the group {group}. Its files are left as they are.")

    def _pool(self, name: str, pool: DeclaredPool) -> Iterator[AdminStep]:
        actual = self._actual
        if not pool.retired:
            yield from self._qos(name, pool) if pool.kind == "qos" else self._partition(name, pool)
        elif pool.kind == "qos" and name in actual.qos:
            yield AdminStep("remove", f"QOS {name}", [*_SACCTMGR, "delete", "qos", f"name={name}"], "Administrator")
        elif pool.kind == "partition" and name in actual.partitions:
            self.conf.append(f"# Delete the line PartitionName={name}")
            yield AdminStep(
                "remove", f"partition {name}", ["scontrol", "delete", f"PartitionName={name}"], "Administrator"
            )

    def _qos(self, name: str, pool: DeclaredPool) -> Iterator[AdminStep]:
        actual, teams = self._actual, self._teams
        if name not in actual.qos:
            yield AdminStep("add", f"QOS {name}", [*_SACCTMGR, "add", "qos", f"name={name}"], "Administrator")
        modify = ["modify", "qos", "where", f"name={name}"]
        yield from self._quota(name, actual.qos.get(name, {}), pool.quota.limits(), modify, "Administrator")
        admitted = teams.with_projects(pool.accounts) if pool.accounts else list(teams.accounts)
        for account in (account for account, one in teams.accounts.items() if not one.retired):
            command = [*_SACCTMGR, "modify", "account", "where", f"name={account}", self._here, "set"]
            has = name in actual.granted.get(account, ())
            if account in admitted and not has:
                yield AdminStep("add", f"{account} to the pool {name}", [*command, f"qos+={name}"])
            elif has and account not in admitted:
                yield AdminStep("remove", f"{account} from the pool {name}", [*command, f"qos-={name}"])

    def _partition(self, name: str, pool: DeclaredPool) -> Iterator[AdminStep]:
        actual = self._actual
        hosts, has = actual.hosts(pool.nodes or ""), actual.partitions.get(name)
        if unknown := sorted(hosts - actual.nodes()):
            self._problems.add(f"{name}.nodes", f"there is no node {unknown[0]}")
        for account in (a for a in pool.accounts if a not in self._teams.accounts and a not in actual.parents):
            self._problems.add(f"{name}.accounts", f'there is no account "{account}"')
        # Before 23.02 a tenant's place in the list is not its projects'.
        accounts = self._teams.with_projects(pool.accounts)
        was = "NO" if has is None else "EXCLUSIVE" if has.get("Exclusive") == "NODE" else has.get("OverSubscribe", "NO")
        sharing = (
            "EXCLUSIVE"
            if pool.whole_nodes
            else f"FORCE:{pool.oversubscribe}"
            if (pool.oversubscribe or 1) > 1
            else "NO"
        )
        sharing = was if pool.whole_nodes is None and pool.oversubscribe is None else sharing
        wants = {"Nodes": pool.nodes, "AllowAccounts": ",".join(accounts) or "ALL", "OverSubscribe": sharing}
        line = [f"PartitionName={name}", *(f"{key}={value}" for key, value in wants.items())]
        self.conf.append(" ".join(line) + "  # and whatever else its line has" * (has is not None))
        others = {
            other: row
            for other, row in actual.partitions.items()
            if other != name and row.get("AllowAccounts") == "ALL"
        }
        if accounts and (also := [other for other, row in others.items() if hosts & actual.hosts(row["Nodes"])]):
            self.warnings.append(f"The nodes of {name} are open to all through {', '.join(also)}.")
        if has is None:
            yield AdminStep("add", f"partition {name}", ["scontrol", "create", *line], "Administrator")
            return
        update = ["scontrol", "update", line[0]]
        if was != sharing:
            yield AdminStep(
                "change", f"{name}: OverSubscribe from {was} to {sharing}", [*update, line[3]], "Administrator"
            )
        allowed = set(has.get("AllowAccounts", "ALL").split(",")) - {"ALL"}
        for key, old, new in (
            ("Nodes", actual.hosts(has["Nodes"]) - {"(null)"}, hosts),
            ("AllowAccounts", allowed, set(accounts)),
        ):
            if old and not new:
                yield AdminStep(
                    "remove", f"{name}: its limit to {', '.join(sorted(old))}", [*update, f"{key}=ALL"], "Administrator"
                )
                continue
            if key == "AllowAccounts" and new and not old:
                what = f"all but {', '.join(sorted(new))} from the pool {name}"
                yield AdminStep("remove", what, [*update, f"{key}={wants[key]}"], "Administrator")
                continue
            if new - old:
                command = [*update, f"{key}={','.join(sorted(old | new))}"]
                yield AdminStep("add", f"{', '.join(sorted(new - old))} to the pool {name}", command, "Administrator")
            if old - new:
                command = [*update, f"{key}={wants[key]}"]
                yield AdminStep(
                    "remove", f"{', '.join(sorted(old - new))} from the pool {name}", command, "Administrator"
                )

    def _departures(self, live: dict[str, Account]) -> Iterator[AdminStep]:
        actual, declared = self._actual, self._teams.accounts
        leaving = {
            name: actual.members[name] - set(account.members or () if name in live else ())
            for name, account in declared.items()
            if name in actual.parents and (account.retired or account.members is not None)
        }
        # Slurm will not take a user's default account while they have others; so that goes last, or is changed.
        pairs = [(member, name) for name, members in leaving.items() for member in sorted(members)]
        for member, name in sorted(pairs, key=lambda pair: actual.default_accounts.get(pair[0]) == pair[1]):
            staying = [other for other, account in live.items() if member in (account.members or ())]
            staying += [
                other for other, members in actual.members.items() if member in members and other not in leaving
            ]
            if actual.default_accounts.get(member) == name and staying:
                command = [*_SACCTMGR, "modify", "user", "where", f"name={member}", self._here, "set"]
                yield AdminStep(
                    "remove",
                    f"{name} as the default of {member}, for {staying[0]}",
                    [*command, f"defaultaccount={staying[0]}"],
                )
            yield AdminStep(
                "remove",
                f"{member} from {name}",
                [*_SACCTMGR, "delete", "user", f"name={member}", f"account={name}", self._here],
            )
        for name in reversed([name for name in leaving if name not in live]):
            held = (other for other, parent in actual.parents.items() if parent == name)
            if below := [one for one in held if one not in declared or (one in live and not live[one].tenant)]:
                self._problems.add(
                    name, f"it cannot be retired while it holds {below[0]}, which is not retired or moved"
                )
            yield AdminStep("remove", f"account {name}", [*_SACCTMGR, "delete", "account", f"name={name}", self._here])

    def _enforcement(self) -> None:
        teams = self._teams
        quotas = [one.quota for one in teams.accounts.values() if one.quota] + [
            one.quota for one in teams.pools.values()
        ]
        limits = [key for quota in quotas for key in quota.limits()]
        needed = [
            "associations",
            *["limits"] * bool(limits),
            *["qos"] * any(p.kind == "qos" for p in teams.pools.values()),
        ]
        needed += ["safe"] * any(field == "GrpTRESMins" for field, _ in limits)
        decay = self._actual.config.get("PriorityDecayHalfLife", "")
        if "safe" in needed and slurm_seconds(decay):
            self.warnings.append(
                f"Used gpu-hours are halved every {decay}. For a budget that runs out, set PriorityDecayHalfLife=0 "
                "and a PriorityUsageResetPeriod."
            )
        has = [
            word
            for word in self._actual.config.get("AccountingStorageEnforce", "").split(",")
            if word not in ("", "none")
        ]
        if set(needed) - set(has):
            self.conf.append(f"AccountingStorageEnforce={','.join(dict.fromkeys([*has, *needed]))}")
