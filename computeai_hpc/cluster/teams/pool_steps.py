"""The steps that add, change and retire pools. A pool is a partition or a QOS."""

from computeai_hpc.cluster.teams.declared import DeclaredPool
from computeai_hpc.cluster.teams.steps import SACCTMGR, Action, TeamChanges

_ADMIN = "Administrator"


def plan_pool(changes: TeamChanges, name: str, pool: DeclaredPool) -> None:
    """Add the steps for one pool."""
    if pool.retired:
        _plan_retirement(changes, name, pool)
    elif pool.kind == "qos":
        _plan_qos(changes, name, pool)
    else:
        _plan_partition(changes, name, pool)


def _plan_retirement(changes: TeamChanges, name: str, pool: DeclaredPool) -> None:
    if pool.kind == "qos" and name in changes.actual.qos:
        changes.add_step("remove", f"QOS {name}", [*SACCTMGR, "delete", "qos", f"name={name}"], _ADMIN)
    elif pool.kind == "partition" and name in changes.actual.partitions:
        changes.slurm_conf.append(f"# Delete the line PartitionName={name}")
        changes.add_step("remove", f"partition {name}", ["scontrol", "delete", f"PartitionName={name}"], _ADMIN)


def _plan_qos(changes: TeamChanges, name: str, pool: DeclaredPool) -> None:
    actual = changes.actual
    teams = changes.teams
    if name not in actual.qos:
        changes.add_step("add", f"QOS {name}", [*SACCTMGR, "add", "qos", f"name={name}"], _ADMIN)
    modify_qos = [*SACCTMGR, "modify", "qos", "where", f"name={name}"]
    changes.add_quota_steps(name, actual.qos.get(name, {}), pool.quota.limits(), modify_qos, _ADMIN)
    admitted = teams.with_projects(pool.accounts) if pool.accounts else list(teams.accounts)
    for account in teams.live_accounts:
        modify_account = [*SACCTMGR, "modify", "account", "where", f"name={account}", actual.cluster_filter, "set"]
        has_qos = name in actual.allowed_qos.get(account, ())
        if account in admitted and not has_qos:
            changes.add_step("add", f"{account} to the pool {name}", [*modify_account, f"qos+={name}"])
        elif has_qos and account not in admitted:
            changes.add_step("remove", f"{account} from the pool {name}", [*modify_account, f"qos-={name}"])


def _plan_partition(changes: TeamChanges, name: str, pool: DeclaredPool) -> None:
    actual = changes.actual
    present = actual.partitions.get(name)
    node_list = pool.nodes or ""
    nodes = actual.expand_nodes(node_list)
    _check_names(changes, name, nodes, pool.accounts)
    # Before Slurm 23.02, a tenant in a partition's list does not stand for its projects.
    accounts = changes.teams.with_projects(pool.accounts)
    old_sharing = _read_sharing(present or {})
    sharing = _choose_sharing(pool) or old_sharing
    line = [
        f"PartitionName={name}",
        f"Nodes={node_list}",
        f"AllowAccounts={','.join(accounts) or 'ALL'}",
        f"OverSubscribe={sharing}",
    ]
    if accounts:
        _warn_of_open_partitions(changes, name, nodes)
    if present is None:
        changes.slurm_conf.append(" ".join(line))
        changes.add_step("add", f"partition {name}", ["scontrol", "create", *line], _ADMIN)
        return
    changes.slurm_conf.append(" ".join(line) + "  # and whatever else its line has")
    if sharing != old_sharing:
        what = f"{name}: OverSubscribe from {old_sharing} to {sharing}"
        _add_update(changes, name, "change", what, f"OverSubscribe={sharing}")
    old_nodes = actual.expand_nodes(present["Nodes"]) - {"(null)"}
    _plan_list(changes, name, "Nodes", old_nodes, nodes, node_list)
    old_accounts = set(present.get("AllowAccounts", "ALL").split(",")) - {"ALL"}
    _plan_allowed_accounts(changes, name, old_accounts, accounts)


def _check_names(changes: TeamChanges, name: str, nodes: set[str], accounts: list[str]) -> None:
    unknown_nodes = nodes - changes.actual.query_nodes()
    if unknown_nodes:
        changes.problems.add(f"{name}.nodes", f"there is no node {min(unknown_nodes)}")
    for account in accounts:
        if account not in changes.teams.accounts and account not in changes.actual.parents:
            changes.problems.add(f"{name}.accounts", f'there is no account "{account}"')


def _read_sharing(partition: dict[str, str]) -> str:
    """Return a partition's OverSubscribe. Later releases show EXCLUSIVE in a field of its own."""
    if partition.get("Exclusive") == "NODE":
        return "EXCLUSIVE"
    return partition.get("OverSubscribe", "NO")


def _choose_sharing(pool: DeclaredPool) -> str | None:
    """Return the OverSubscribe that a pool declares, or None if it leaves that as it is."""
    if pool.whole_nodes:
        return "EXCLUSIVE"
    if pool.is_oversubscribed:
        return f"FORCE:{pool.oversubscribe}"
    if pool.whole_nodes is None and pool.oversubscribe is None:
        return None
    return "NO"


def _warn_of_open_partitions(changes: TeamChanges, name: str, nodes: set[str]) -> None:
    """Warn if anybody can reach the nodes of a dedicated pool through another partition."""
    actual = changes.actual
    overlapping = [
        other
        for other, partition in actual.partitions.items()
        if other != name and partition.get("AllowAccounts") == "ALL" and nodes & actual.expand_nodes(partition["Nodes"])
    ]
    if overlapping:
        changes.warnings.append(f"The nodes of {name} are open to all through {', '.join(overlapping)}.")


def _plan_allowed_accounts(changes: TeamChanges, name: str, old: set[str], accounts: list[str]) -> None:
    """Add the steps that change a partition's accounts. With no accounts, a partition is open to all."""
    if accounts and not old:
        what = f"all but {', '.join(accounts)} from the pool {name}"
        _add_update(changes, name, "remove", what, f"AllowAccounts={','.join(accounts)}")
    else:
        _plan_list(changes, name, "AllowAccounts", old, set(accounts), ",".join(accounts))


def _plan_list(changes: TeamChanges, name: str, key: str, old: set[str], new: set[str], new_text: str) -> None:
    """Add the steps that change one of a partition's lists. A removal is its own step, since it needs --prune."""
    if old and not new:
        _add_update(changes, name, "remove", f"{name}: its limit to {', '.join(sorted(old))}", f"{key}=ALL")
        return
    if new - old:
        what = f"{', '.join(sorted(new - old))} to the pool {name}"
        _add_update(changes, name, "add", what, f"{key}={','.join(sorted(old | new))}")
    if old - new:
        what = f"{', '.join(sorted(old - new))} from the pool {name}"
        _add_update(changes, name, "remove", what, f"{key}={new_text}")


def _add_update(changes: TeamChanges, name: str, action: Action, what: str, setting: str) -> None:
    changes.add_step(action, what, ["scontrol", "update", f"PartitionName={name}", setting], _ADMIN)
