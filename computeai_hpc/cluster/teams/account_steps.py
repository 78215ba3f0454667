"""The steps that add, change and retire tenants and projects, with their members and folders."""

import grp
import os
import pwd
from contextlib import suppress
from pathlib import Path

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.teams.declared import Account
from computeai_hpc.cluster.teams.steps import SACCTMGR, TeamChanges


def plan_account(site: Site, changes: TeamChanges, name: str, account: Account) -> None:
    """Add the steps for a tenant or project that is not retired. `plan_departures` removes its members."""
    actual = changes.actual
    modify = [*SACCTMGR, "modify", "account", "where", f"name={name}"]
    modify_here = [*modify, actual.cluster_filter]
    if name not in actual.parents:
        _plan_creation(changes, name, account)
    elif account.tenant and actual.parents[name] != account.tenant:
        what = f"{name}: tenant from {actual.parents[name]} to {account.tenant}"
        changes.add_step("change", what, [*modify_here, "set", f"parent={account.tenant}"])
    # Slurm keeps a description in lower case, and for all clusters together.
    description = (account.description or "").strip().lower()
    if description and actual.descriptions.get(name, description).lower() != description:
        changes.add_step("change", f"{name}: description", [*modify, "set", f"description={description}"])
    if account.quota is not None:
        changes.add_quota_steps(name, actual.limits.get(name, {}), account.quota.limits(), modify_here, "Operator")
    _plan_new_members(changes, name, account.members or [])
    if account.group:
        _plan_folder(site, changes, name, account, account.group)


def plan_departures(changes: TeamChanges) -> None:
    """Add the steps that remove the members who are no longer listed, and then the retired accounts."""
    actual = changes.actual
    leaving = _find_leaving_members(changes)
    departures = [(member, name) for name, members in leaving.items() for member in sorted(members)]
    # Slurm does not remove a user from their default account while they have others, so that account goes last.
    departures.sort(key=lambda departure: actual.default_accounts.get(departure[0]) == departure[1])
    for member, name in departures:
        if actual.default_accounts.get(member) == name:
            _plan_new_default(changes, member, name, leaving)
        command = [*SACCTMGR, "delete", "user", f"name={member}", f"account={name}", actual.cluster_filter]
        changes.add_step("remove", f"{member} from {name}", command)
    # In this order, projects go before their tenants.
    for name in reversed(leaving):
        if changes.teams.accounts[name].retired:
            _plan_retirement(changes, name)


def _plan_creation(changes: TeamChanges, name: str, account: Account) -> None:
    actual = changes.actual
    command = [*SACCTMGR, "add", "account", f"name={name}", actual.cluster_filter, f"parent={account.tenant or 'root'}"]
    # The account may exist on another cluster, and then it has a description already.
    if account.description and name not in actual.descriptions:
        command.append(f"description={account.description}")
    what = f"tenant {name}" if name in changes.teams.tenants else f"project {name}"
    if account.tenant:
        what += f" of {account.tenant}"
    changes.add_step("add", what, command)


def _plan_new_members(changes: TeamChanges, name: str, members: list[str]) -> None:
    for member in members:
        if member in changes.actual.members[name]:
            continue
        try:
            pwd.getpwnam(member)
        except KeyError:
            changes.problems.add(f"{name}.members", f'there is no Unix user "{member}"')
        command = [*SACCTMGR, "add", "user", f"name={member}", f"account={name}", changes.actual.cluster_filter]
        changes.add_step("add", f"{member} to {name}", command)


def _plan_folder(site: Site, changes: TeamChanges, name: str, account: Account, group: str) -> None:
    try:
        group_id = grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        changes.problems.add(f"{name}.group", f'there is no Unix group "{group}"')
        return
    for member in account.members or ():
        with suppress(KeyError):  # A new member who is no Unix user has been reported already.
            if group_id not in os.getgrouplist(member, pwd.getpwnam(member).pw_gid):
                changes.warnings.append(f"{member} is not in the Unix group {group}, so cannot share in {name}.")
    folder = projects.locate_group_folder(site, name)
    if folder is None:
        changes.warnings.append(f"The site's profile has no project_folder, so {name} gets no folder.")
    elif not folder.exists():
        command = ["install", "-d", "-m", "2770", "-g", group, "--", str(folder)]
        changes.add_step("add", f"folder {folder}", command, _find_lacking_right(folder, group, group_id))
    elif folder.stat().st_gid != group_id:
        changes.warnings.append(f"{folder} is not of the group {group}. Its files are left as they are.")


def _find_lacking_right(folder: Path, group: str, group_id: int) -> str:
    """Return what the user lacks to make this folder for the group, or "" if nothing."""
    above = next(parent for parent in folder.parents if parent.exists())
    is_member = group_id in (os.getgid(), *os.getgroups())
    if os.getuid() == 0 or (is_member and os.access(above, os.W_OK)):
        return ""
    return f"root, or to be in the group {group} and able to write in {above}"


def _find_leaving_members(changes: TeamChanges) -> dict[str, set[str]]:
    """Return the members to remove from each existing account whose members the file decides."""
    leaving = {}
    for name, account in changes.teams.accounts.items():
        if name not in changes.actual.parents:
            continue
        if account.retired:
            leaving[name] = set(changes.actual.members[name])
        elif account.members is not None:
            leaving[name] = changes.actual.members[name] - set(account.members)
    return leaving


def _plan_new_default(changes: TeamChanges, member: str, old_default: str, leaving: dict[str, set[str]]) -> None:
    """Make another of a member's accounts their default, if they stay in any."""
    actual = changes.actual
    declared = [name for name, account in changes.teams.live_accounts.items() if member in (account.members or ())]
    untouched = [name for name, members in actual.members.items() if member in members and name not in leaving]
    staying = declared + untouched
    if staying:
        modify = [*SACCTMGR, "modify", "user", "where", f"name={member}", actual.cluster_filter]
        what = f"{old_default} as the default of {member}, for {staying[0]}"
        changes.add_step("remove", what, [*modify, "set", f"defaultaccount={staying[0]}"])


def _plan_retirement(changes: TeamChanges, name: str) -> None:
    children = [child for child, parent in changes.actual.parents.items() if parent == name]
    for child in children:
        declared = changes.teams.accounts.get(child)
        # A child that the file gives a tenant is moved to that tenant.
        if declared is None or not (declared.retired or declared.tenant):
            changes.problems.add(name, f"it cannot be retired while it holds {child}, which is not retired or moved")
            break
    command = [*SACCTMGR, "delete", "account", f"name={name}", changes.actual.cluster_filter]
    changes.add_step("remove", f"account {name}", command)
