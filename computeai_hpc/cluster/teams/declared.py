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
Limits = dict[tuple[str, str], int]  # by sacctmgr's field, and the resource
S = TypeVar("S", bound=msgspec.Struct)


class DeclaredQuota(msgspec.Struct, frozen=True, kw_only=True):
    gpus: int | str | list[int | str] = []
    cpus: Count | None = None
    mem: int | str | None = None
    jobs: Count | None = None
    gpu_hours: Annotated[float, msgspec.Meta(ge=0, le=10**9)] | None = None

    def limits(self) -> Limits:
        found: dict[tuple[str, str], int | None] = {("GrpTRES", "cpu"): self.cpus, ("GrpJobs", ""): self.jobs}
        for typed in self.gpus if isinstance(self.gpus, list) else [self.gpus]:
            gpus = parse_gpus(str(typed), "gpus")
            found["GrpTRES", f"gpu:{gpus.type.lower()}" if gpus.type else "gpu"] = gpus.number
        if self.mem is not None:
            found["GrpTRES", "mem"] = math.ceil(parse_size(str(self.mem), "mem") / MEGABYTE)
        if self.gpu_hours is not None:
            found["GrpTRESMins", "gpu"] = round(self.gpu_hours * 60)
        return {key: value for key, value in found.items() if value is not None}


class Account(msgspec.Struct, frozen=True, kw_only=True):
    """A tenant, or a project. What is None is left as the cluster has it."""

    tenant: str | None = None
    description: str | None = None
    members: list[str] | None = None
    group: str | None = None
    quota: DeclaredQuota | None = None
    retired: bool = False


class DeclaredPool(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["partition", "qos"] = "partition"
    nodes: str | None = None
    accounts: list[str] = []  # with any, it is dedicated to them
    oversubscribe: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None = None
    whole_nodes: bool | None = None
    quota: DeclaredQuota = DeclaredQuota()
    retired: bool = False


class Teams(msgspec.Struct, frozen=True, kw_only=True):
    tenants: dict[str, Account] = {}
    projects: dict[str, Account] = {}
    pools: dict[str, DeclaredPool] = {}

    @property
    def accounts(self) -> dict[str, Account]:
        """Parents first."""
        return self.tenants | self.projects

    def with_projects(self, names: list[str]) -> list[str]:
        below = [name for name, one in self.projects.items() if one.tenant in names and not one.retired]
        return sorted({*names, *below})


def _record(file: TomlFile, name: str, table: Any, kind: type[S], without: tuple[str, ...] = ()) -> S:
    values = file.known(table, [field for field in kind.__struct_fields__ if field not in without], name)
    if "quota" in values:
        values["quota"] = _record(file, "quota", values["quota"], DeclaredQuota)
        try:
            values["quota"].limits()
        except InputError as error:
            raise file.error(name, error.title, error.fix) from None
    for key in values.keys() & {"members", "accounts"}:
        listed = values[key].replace(",", " ").split() if isinstance(values[key], str) else values[key]
        values[key] = list(dict.fromkeys(one.strip() for one in file.convert(key, listed, list[str])))
        if wrong := [one for one in values[key] if not projects.NAME.fullmatch(one)]:
            raise file.error(name, f"{wrong[0]!r} in {key} is not a name")
    for key in values.keys() & {"tenant", "accounts"}:  # as Slurm keeps them
        values[key] = [one.lower() for one in values[key]] if key == "accounts" else str(values[key]).lower()
    hints = kind.__annotations__
    return kind(
        **{key: value if key == "quota" else file.convert(key, value, hints[key]) for key, value in values.items()}
    )


def _section(file: TomlFile, title: str, kind: type[S], without: tuple[str, ...] = ()) -> dict[str, S]:
    found = {}
    for typed, table in file.convert(title, file.table.get(title, {}), dict[str, Any]).items():
        name = (
            typed
            if title == "pools" and table and isinstance(table, dict) and table.get("kind") != "qos"
            else typed.lower()
        )
        if not projects.NAME.fullmatch(name) or (title != "pools" and name in ("root", projects.SITE)):
            raise file.error(
                typed, f'"{typed}" cannot be a name', "letters, digits and . _ -, other than root and site"
            )
        if name in found:
            raise file.error(typed, f'"{name}" is given twice')
        found[name] = _record(file, typed, table, kind, without)
    return found


def _check_pool(file: TomlFile, name: str, pool: DeclaredPool, teams: Teams) -> None:
    if pool.kind == "qos" and (pool.nodes or pool.whole_nodes or (pool.oversubscribe or 1) > 1):
        raise file.error(name, f"{name} is a QOS, which has no nodes of its own", 'kind = "partition"')
    if pool.kind == "partition" and pool.quota != DeclaredQuota():
        raise file.error(name, f"{name} is a partition, which has no quota", 'kind = "qos"')
    if pool.kind == "partition" and not pool.retired and not re.fullmatch(r"[\w.,\[\]-]+", pool.nodes or ""):
        raise file.error(name, f"{name} needs its nodes", 'nodes = "gpu[01-04]"')
    if pool.whole_nodes and (pool.oversubscribe or 1) > 1:
        raise file.error(name, f"{name} cannot both give whole nodes and oversubscribe them")
    for account in pool.accounts if pool.kind == "qos" else ():
        if account not in teams.accounts:
            detail = f'{name} would change the account "{account}", which this file does not declare'
            raise file.error(name, detail, f"[projects.{account}]")


def read(path: Path) -> Teams:
    file = TomlFile(path)
    file.known(file.table, Teams.__struct_fields__)
    teams = Teams(
        tenants=_section(file, "tenants", Account, without=("tenant", "group")),
        projects=_section(file, "projects", Account),
        pools=_section(file, "pools", DeclaredPool),
    )
    for name, account in teams.accounts.items():
        if name in teams.tenants and name in teams.projects:
            raise file.error(name, f'"{name}" is both a tenant and a project')
        if account.tenant and account.tenant not in teams.tenants:
            fix = nearest(account.tenant, teams.tenants) or f"[tenants.{account.tenant}]"
            raise file.error(name, f'{name} has the tenant "{account.tenant}", which this file does not declare', fix)
        if account.tenant and teams.tenants[account.tenant].retired and not account.retired:
            raise file.error(name, f"{name} has a tenant that is retired", "retired = true, or another tenant")
        if account.description is not None and not re.fullmatch(r"[^\"'\\=\x00-\x1f]+", account.description):
            raise file.error(name, f"the description of {name} is empty, or has a quote, = or \\, which sacctmgr drops")
    for name, pool in teams.pools.items():
        _check_pool(file, name, pool, teams)
    return teams
