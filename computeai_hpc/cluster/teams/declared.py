"""teams.toml: the tenants, projects and pools that an admin wants."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.common.units import MEGABYTE, parse_gpus, parse_size
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.toml import TomlFile

Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Limits = dict[tuple[str, str], int]  # The key is sacctmgr's field and the resource.
S = TypeVar("S", bound=msgspec.Struct)


class DeclaredQuota(msgspec.Struct, frozen=True, kw_only=True):
    """The quota of an account or a QOS. A resource that it leaves out has no limit."""

    gpus: int | str | list[int | str] = []
    cpus: Count | None = None
    mem: int | str | None = None
    jobs: Count | None = None
    gpu_hours: Annotated[float, msgspec.Meta(ge=0, le=10**9)] | None = None

    def limits(self) -> Limits:
        """Return the limits in Slurm's units, which are megabytes for memory and minutes for time."""
        found: dict[tuple[str, str], int | None] = {("GrpTRES", "cpu"): self.cpus, ("GrpJobs", ""): self.jobs}
        gpu_limits = self.gpus if isinstance(self.gpus, list) else [self.gpus]
        for typed in gpu_limits:
            gpus = parse_gpus(str(typed), "gpus")
            resource = f"gpu:{gpus.type.lower()}" if gpus.type else "gpu"
            found["GrpTRES", resource] = gpus.number
        if self.mem is not None:
            found["GrpTRES", "mem"] = math.ceil(parse_size(str(self.mem), "mem") / MEGABYTE)
        if self.gpu_hours is not None:
            found["GrpTRESMins", "gpu"] = round(self.gpu_hours * 60)
        return {key: value for key, value in found.items() if value is not None}


class Account(msgspec.Struct, frozen=True, kw_only=True):
    """A tenant, or a project. A field that is None is left as the cluster has it."""

    tenant: str | None = None
    description: str | None = None
    members: list[str] | None = None
    group: str | None = None
    quota: DeclaredQuota | None = None
    retired: bool = False


class DeclaredPool(msgspec.Struct, frozen=True, kw_only=True):
    """A share of the cluster: a partition with nodes of its own, or a QOS with a quota."""

    kind: Literal["partition", "qos"] = "partition"
    nodes: str | None = None
    accounts: list[str] = []  # If there are any, the pool is dedicated to them.
    oversubscribe: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None = None
    whole_nodes: bool | None = None
    quota: DeclaredQuota = DeclaredQuota()
    retired: bool = False

    @property
    def is_oversubscribed(self) -> bool:
        return (self.oversubscribe or 1) > 1


class Teams(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of teams.toml."""

    tenants: dict[str, Account] = {}
    projects: dict[str, Account] = {}
    pools: dict[str, DeclaredPool] = {}

    @property
    def accounts(self) -> dict[str, Account]:
        """Return the tenants, and then the projects."""
        return self.tenants | self.projects

    @property
    def live_accounts(self) -> dict[str, Account]:
        """Return the tenants, and then the projects, that are not retired."""
        return {name: account for name, account in self.accounts.items() if not account.retired}

    def with_projects(self, names: list[str]) -> list[str]:
        """Return these accounts and the live projects of those that are tenants, sorted."""
        below = [name for name, project in self.projects.items() if project.tenant in names and not project.retired]
        return sorted({*names, *below})


def read(path: Path) -> Teams:
    """Read teams.toml, and check all that can be checked without the cluster."""
    file = TomlFile(path)
    file.known(file.table, Teams.__struct_fields__)
    teams = Teams(
        tenants=_read_section(file, "tenants", Account, without=("tenant", "group")),
        projects=_read_section(file, "projects", Account),
        pools=_read_section(file, "pools", DeclaredPool),
    )
    for name, account in teams.accounts.items():
        _check_account(file, name, account, teams)
    for name, pool in teams.pools.items():
        if pool.kind == "qos":
            _check_qos(file, name, pool, teams)
        else:
            _check_partition(file, name, pool)
    return teams


def _read_section(file: TomlFile, title: str, kind: type[S], without: tuple[str, ...] = ()) -> dict[str, S]:
    """Read each table of a section as a `kind`, which may have all its fields but those in `without`."""
    is_pools = title == "pools"
    reserved = () if is_pools else ("root", projects.SITE)
    records = {}
    for typed, table in file.convert(title, file.table.get(title, {}), dict[str, Any]).items():
        # Slurm keeps the case of a partition's name, and puts accounts and QOS in lower case.
        name = typed if is_pools and _is_partition(table) else typed.lower()
        if not projects.NAME.fullmatch(name) or name in reserved:
            fix = "letters, digits and . _ -, other than root and site"
            raise file.error(typed, f'"{typed}" cannot be a name', fix)
        if name in records:
            raise file.error(typed, f'"{name}" is given twice')
        records[name] = _read_record(file, typed, table, kind, without)
    return records


def _is_partition(table: Any) -> bool:
    return bool(table) and isinstance(table, dict) and table.get("kind") != "qos"


def _read_record(file: TomlFile, name: str, table: Any, kind: type[S], without: tuple[str, ...] = ()) -> S:
    values = file.known(table, [field for field in kind.__struct_fields__ if field not in without], name)
    if "quota" in values:
        values["quota"] = _read_quota(file, name, values["quota"])
    if "members" in values:
        values["members"] = _read_names(file, name, "members", values["members"])
    # Slurm keeps the names of accounts in lower case.
    if "accounts" in values:
        values["accounts"] = list(map(str.lower, _read_names(file, name, "accounts", values["accounts"])))
    if "tenant" in values:
        values["tenant"] = str(values["tenant"]).lower()
    for key, value in values.items():
        if key != "quota":
            values[key] = file.convert(key, value, kind.__annotations__[key])
    return kind(**values)


def _read_quota(file: TomlFile, name: str, table: Any) -> DeclaredQuota:
    quota = _read_record(file, "quota", table, DeclaredQuota)
    try:
        quota.limits()
    except InputError as error:
        raise file.error(name, error.title, error.fix) from None
    return quota


def _read_names(file: TomlFile, table_name: str, key: str, value: Any) -> list[str]:
    """Read a list of names, or one string that has commas or spaces between them."""
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    names = list(dict.fromkeys(name.strip() for name in file.convert(key, value, list[str])))
    for name in names:
        if not projects.NAME.fullmatch(name):
            raise file.error(table_name, f"{name!r} in {key} is not a name")
    return names


def _check_account(file: TomlFile, name: str, account: Account, teams: Teams) -> None:
    if name in teams.tenants and name in teams.projects:
        raise file.error(name, f'"{name}" is both a tenant and a project')
    if account.tenant:
        if account.tenant not in teams.tenants:
            fix = nearest(account.tenant, teams.tenants) or f"[tenants.{account.tenant}]"
            raise file.error(name, f'{name} has the tenant "{account.tenant}", which this file does not declare', fix)
        if teams.tenants[account.tenant].retired and not account.retired:
            raise file.error(name, f"{name} has a tenant that is retired", "retired = true, or another tenant")
    if account.description is not None and not re.fullmatch(r"[^\"'\\=\x00-\x1f]+", account.description):
        raise file.error(name, f"the description of {name} is empty, or has a quote, = or \\, which sacctmgr drops")


def _check_qos(file: TomlFile, name: str, pool: DeclaredPool, teams: Teams) -> None:
    if pool.nodes or pool.whole_nodes or pool.is_oversubscribed:
        raise file.error(name, f"{name} is a QOS, which has no nodes of its own", 'kind = "partition"')
    for account in pool.accounts:
        if account not in teams.accounts:
            title = f'{name} would change the account "{account}", which this file does not declare'
            raise file.error(name, title, f"[projects.{account}]")


def _check_partition(file: TomlFile, name: str, pool: DeclaredPool) -> None:
    if pool.quota != DeclaredQuota():
        raise file.error(name, f"{name} is a partition, which has no quota", 'kind = "qos"')
    if not pool.retired and not re.fullmatch(r"[\w.,\[\]-]+", pool.nodes or ""):
        raise file.error(name, f"{name} needs its nodes", 'nodes = "gpu[01-04]"')
    if pool.whole_nodes and pool.is_oversubscribed:
        raise file.error(name, f"{name} cannot both give whole nodes and oversubscribe them")
