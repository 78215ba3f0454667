"""Refuse an export that would take the job past its memory, since Slurm may then kill all of it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from .records import NotExportedError

_FOR_TRACING = 300 * 2**20


def _read_number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _list_cgroup_limits(proc: Path, cgroups: Path) -> list[int]:
    """Return the limits of this process's cgroup and of those above it, in either version of cgroups."""
    limits = []
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", (proc / "cgroup").read_text(), re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(path), *Path(path).parents):
            with suppress(OSError, ValueError):  # A cgroup without a limit has "max".
                limits.append(int((cgroups / controller / folder / name).read_text()))
    return limits


def check(weight_bytes: int, proc: Path = Path("/proc/self"), cgroups: Path = Path("/sys/fs/cgroup")) -> None:
    """Raise NotExportedError unless there is room to export a model of this size."""
    by_cpus = _read_number("SLURM_MEM_PER_CPU") * _read_number("SLURM_CPUS_ON_NODE")
    allowed = (_read_number("SLURM_MEM_PER_NODE") or by_cpus) * 2**20
    if not allowed:
        return
    found = re.findall(r"^(\w+):\s+(\d+) kB$", (proc / "status").read_text(errors="replace"), re.MULTILINE)
    sizes = {name: int(size) * 1024 for name, size in found}
    needed = sizes.get("RssAnon", sizes["VmRSS"]) + 2 * weight_bytes + _FOR_TRACING
    # Slurm's polling would have ended a script that has passed --mem, if the site used it. A cgroup may yet hold it.
    limits = _list_cgroup_limits(proc, cgroups) if sizes.get("VmHWM", 0) > allowed else [allowed]
    if any(limit < needed for limit in limits):
        raise NotExportedError(f"that needs about {needed // 2**20:,} MB of memory, which is more than the job's --mem")
