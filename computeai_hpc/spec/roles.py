"""Roles: ranks of one job that differ in their command or their resources."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from computeai_hpc.common.problems import Problems
from computeai_hpc.common.units import MEGABYTE, parse_size
from computeai_hpc.errors import InputError

MOST_ROLES = 64
MOST_RANKS = 100_000
MOST_PORTS = 100
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
_SET_BY_A_FLAVOR = ("cpus", "mem", "gpus", "gpu-type")
_PLAIN_FIELDS = ("ranks", "cpus", "mem", "gpus", "gpu_type", "flavor", "shell", "image", "min_succeeded", "min_failed")


class Role(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Some ranks with one command. The resources are those of each rank."""

    name: str
    ranks: int = 1
    cpus: int = 1
    mem: str = "2G"
    gpus: int = 0
    gpu_type: str = ""
    flavor: str = ""  # This takes the place of the four fields above.
    command: list[str] = []
    shell: str = ""  # This takes the place of a command.
    image: str = ""
    ports: dict[str, int] = {}  # Each rank gets this many free ports under each name.
    min_succeeded: int = 0  # The job completes once this many of the ranks have succeeded. 0 turns the rule off.
    min_failed: int = 1  # The job fails once this many of the ranks have failed. 0 turns the rule off.
    fields: dict[str, str] = {}  # These are the fields' paths in an OpenPAI file, for messages.

    def field(self, name: str, position: int) -> str:
        """Return the path of a field in the user's file, given the role's position there."""
        return self.fields.get(name, f"roles[{position}].{_as_key(name)}")


def _as_key(field: str) -> str:
    return field.replace("_", "-")


def as_variable(name: str) -> str:
    """Return a role's name as it appears in the names of variables."""
    return re.sub(r"\W", "_", name)


def check(roles: list[Role], end_after: str | None, problems: Problems) -> None:
    """Add to `problems` all that is wrong with these roles on any cluster."""
    if not 1 <= len(roles) <= MOST_ROLES:
        problems.add("roles", f"there must be from 1 to {MOST_ROLES}")
    for position, role in enumerate(roles[:MOST_ROLES]):
        for field, problem in _find_problems(role, roles[:position]):
            problems.add(role.field(field, position), problem)
    total = sum(role.ranks for role in roles)
    names = [role.name for role in roles]
    if end_after and end_after not in names and not _is_count_up_to(end_after, total):
        problems.add("end-after", f"it must be a role's name, or a number of ranks from 1 to {total:,}")


def _is_count_up_to(text: str, most: int) -> bool:
    return text.isdecimal() and len(text) < 9 and 0 < int(text) <= most


def _find_problems(role: Role, earlier: list[Role]) -> Iterator[tuple[str, str]]:
    """Yield each field of a role that is wrong, with its problem."""
    if not re.fullmatch(_NAME, role.name):
        yield "name", "a name has up to 63 letters, digits and . _ -"
    elif as_variable(role.name) in (as_variable(other.name) for other in earlier):
        yield "name", f'another role is called "{role.name}" too'
    yield from _check_counts(role)
    yield from _check_memory(role)
    yield from _check_command(role)
    if role.gpu_type and not re.fullmatch(r"\w[\w.+-]*", role.gpu_type):
        yield "gpu_type", "it must be a name, such as a100"
    if not _are_valid_ports(role.ports):
        yield "ports", f"each port needs a plain name and a count above 0, and a rank has at most {MOST_PORTS} ports"


def _check_counts(role: Role) -> Iterator[tuple[str, str]]:
    bounds = {
        "ranks": (1, MOST_RANKS),
        "cpus": (1, 10_000),
        "gpus": (0, 1000),
        "min_succeeded": (0, max(1, role.ranks)),
        "min_failed": (0, MOST_RANKS),
    }
    for field, (least, most) in bounds.items():
        value = getattr(role, field)
        if not least <= value <= most:
            yield field, f"it must be from {least} to {most:,}, not {value}"


def _check_memory(role: Role) -> Iterator[tuple[str, str]]:
    try:
        size = parse_size(role.mem, "memory")
    except InputError:
        yield "mem", f"it must be a size of at least 100 MB, such as 8G, not {role.mem}"
        return
    if size < 100 * MEGABYTE:
        yield "mem", f"it must be at least 100 MB, not {role.mem}"


def _check_command(role: Role) -> Iterator[tuple[str, str]]:
    has_command = bool("".join(role.command).strip())
    has_shell = bool(role.shell.strip())
    if has_command and has_shell:
        yield "command", "give a command or a shell line, not both"
    elif not has_command and not has_shell:
        yield "command", "it is empty"


def _are_valid_ports(ports: dict[str, int]) -> bool:
    if sum(ports.values()) > MOST_PORTS:
        return False
    return all(count > 0 and re.fullmatch(_NAME, name) for name, count in ports.items())


def parse_role(given: Any, prefix: str, problems: Problems) -> Role:
    """Read one [[roles]] table of job.toml. `prefix` is the table's path, such as "roles[0].", for messages."""
    typed = problems.convert(prefix.rstrip("."), given, dict)
    values = problems.match_fields(typed, prefix, ("name", "command", "ports", *_PLAIN_FIELDS))
    table = {_as_key(field): value for field, value in values.items()}
    ports = _take_ports(table, prefix, problems)
    for key in _SET_BY_A_FLAVOR:
        if table.get("flavor") and key in table:
            problems.add(prefix + key, "the role's flavor sets this, so keep only one of the two")
    name = problems.take(table, prefix, "name", str)
    role = Role(name=name, command=_take_command(table, prefix, problems), ports=ports)
    for field in _PLAIN_FIELDS:
        default = getattr(role, field)
        value = problems.take(table, prefix, _as_key(field), type(default), default)
        role = msgspec.structs.replace(role, **{field: value})
    return role


def _take_ports(table: dict[str, Any], prefix: str, problems: Problems) -> dict[str, int]:
    """Read a table of counts by name, or a list of names that get one port each."""
    if isinstance(table.get("ports"), list):
        return dict.fromkeys(map(str, table.pop("ports")), 1)
    counts = problems.take(table, prefix, "ports", dict, {})
    return {name: problems.convert(f"{prefix}ports.{name}", count, int) for name, count in counts.items()}


def _take_command(table: dict[str, Any], prefix: str, problems: Problems) -> list[str]:
    command = table.pop("command", [])
    if isinstance(command, list):
        return [str(word).lower() if isinstance(word, bool) else str(word) for word in command]
    try:
        return shlex.split(str(command))
    except ValueError as error:
        problems.add(f"{prefix}command", f"it cannot be split into words: {error}")
        return []


def as_table(role: Role) -> dict[str, Any]:
    """Return a role as a [[roles]] table of job.toml."""
    fields = msgspec.to_builtins(msgspec.structs.replace(role, fields={}))
    return {_as_key(name): value for name, value in fields.items()}
