"""Roles: ranks of one job that differ in their command or their resources."""

import re
import shlex
from typing import Any

import msgspec

from computeai_hpc.common.problems import Problems
from computeai_hpc.common.units import MEGABYTE, parse_size
from computeai_hpc.errors import InputError

MOST_ROLES, MOST_RANKS, MOST_PORTS = 64, 100_000, 100
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


class Role(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Its resources are for each rank."""

    name: str
    ranks: int = 1
    cpus: int = 1
    mem: str = "2G"
    gpus: int = 0
    gpu_type: str = ""
    flavor: str = ""  # in place of those four
    command: list[str] = []
    shell: str = ""  # in place of a command
    image: str = ""
    ports: dict[str, int] = {}  # how many under each name
    min_succeeded: int = 0  # so many of its ranks complete the job; 0 for no such rule
    min_failed: int = 1  # so many fail it; 0 for none
    fields: dict[str, str] = {}  # where each of these came from, for messages

    def field(self, name: str, position: int) -> str:
        return self.fields.get(name, f"roles[{position}].{name.replace('_', '-')}")


def as_variable(name: str) -> str:
    return re.sub(r"\W", "_", name)


def check(roles: list[Role], end_after: str | None, problems: Problems) -> None:
    if not 1 <= len(roles) <= MOST_ROLES:
        problems.add("roles", f"there must be from 1 to {MOST_ROLES}")
    for at, role in enumerate(roles[:MOST_ROLES]):
        if not re.fullmatch(_NAME, role.name):
            problems.add(role.field("name", at), "a name has up to 63 letters, digits and . _ -")
        elif as_variable(role.name) in (as_variable(other.name) for other in roles[:at]):
            problems.add(role.field("name", at), f'another role is called "{role.name}" too')
        bounds = {
            "ranks": (1, MOST_RANKS),
            "cpus": (1, 10_000),
            "gpus": (0, 1000),
            "min_succeeded": (0, max(1, role.ranks)),
            "min_failed": (0, MOST_RANKS),
        }
        for name, (least, most) in bounds.items():
            if not least <= (value := getattr(role, name)) <= most:
                problems.add(role.field(name, at), f"it must be from {least} to {most:,}, not {value}")
        try:
            if parse_size(role.mem, "memory") < 100 * MEGABYTE:
                problems.add(role.field("mem", at), f"it must be at least 100 MB, not {role.mem}")
        except InputError:
            problems.add(role.field("mem", at), f"it must be a size of at least 100 MB, such as 8G, not {role.mem}")
        if bool("".join(role.command).strip()) == bool(role.shell.strip()):
            problems.add(
                role.field("command", at),
                "give a command or a shell line, not both" if role.shell.strip() else "it is empty",
            )
        if role.gpu_type and not re.fullmatch(r"\w[\w.+-]*", role.gpu_type):
            problems.add(role.field("gpu_type", at), "it must be a name, such as a100")
        if sum(role.ports.values()) > MOST_PORTS or not all(
            n > 0 and re.fullmatch(_NAME, name) for name, n in role.ports.items()
        ):
            problems.add(
                role.field("ports", at), f"each has a plain name and a count above 0, and they are at most {MOST_PORTS}"
            )
    total = sum(role.ranks for role in roles)
    is_count = end_after and end_after.isdecimal() and len(end_after) < 9 and 0 < int(end_after) <= total
    if end_after and not is_count and end_after not in (role.name for role in roles):
        problems.add("end-after", f"it must be a role's name, or a number of ranks from 1 to {total:,}")


def _words(table: dict[str, Any], prefix: str, problems: Problems) -> list[str]:
    if isinstance(command := table.pop("command", []), list):
        return [str(word).lower() if isinstance(word, bool) else str(word) for word in command]
    try:
        return shlex.split(str(command))
    except ValueError as error:
        problems.add(f"{prefix}command", f"it cannot be split into words: {error}")
        return []


def parse_role(given: Any, prefix: str, problems: Problems) -> Role:
    """As job.toml has one."""
    table = {
        key.replace("_", "-"): value for key, value in problems.take({"": given}, prefix.rstrip("."), "", dict).items()
    }
    if isinstance(table.get("ports"), list):
        table["ports"] = dict.fromkeys(map(str, table["ports"]), 1)
    ports, usual = problems.take(table, prefix, "ports", dict, {}), Role(name="")
    for name in table.keys() & {"cpus", "mem", "gpus", "gpu-type"} if table.get("flavor") else ():
        problems.add(prefix + name, "its flavor says that")
    plain = ("ranks", "cpus", "mem", "gpus", "gpu_type", "flavor", "shell", "image", "min_succeeded", "min_failed")
    role = Role(
        name=problems.take(table, prefix, "name", str),
        command=_words(table, prefix, problems),
        ports={name: problems.take(ports, f"{prefix}ports.", name, int) for name in list(ports)},
        **{
            name: problems.take(table, prefix, name.replace("_", "-"), type(d := getattr(usual, name)), d)
            for name in plain
        },
    )
    problems.refuse_the_rest(table, prefix, [name.replace("_", "-") for name in Role.__struct_fields__])
    return role


def as_table(role: Role) -> dict[str, Any]:
    fields = msgspec.to_builtins(msgspec.structs.replace(role, fields={}))
    return {name.replace("_", "-"): value for name, value in fields.items()}
