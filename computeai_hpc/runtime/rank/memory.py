"""Measure the host memory of some processes, without counting a page twice that they share."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.runtime.rank.processes import ProcessInfo

SHM = "/dev/shm"
_MOST_SHM_FILES = 100_000
# Each version of cgroups has a line that names the step, a file of the peak, and a prefix for sums in memory.stat.
_CGROUP_VERSIONS = (
    (r"^\d+:(?P<controller>memory):/(?P<path>.*slurm.*/step_\w+)", "memory.max_usage_in_bytes", "total_"),
    (r"^0:(?P<controller>):/(?P<path>.*slurm.*/step_\w+)", "memory.peak", ""),
)


class MemoryUse(NamedTuple):
    total: int = 0
    is_proportional: bool = True
    shm_files: int = 0
    bound: int = 0  # The processes are not known to have needed more than this at any time.
    largest_process: int = 0


def read_sizes(path: str) -> dict[str, int]:
    """Return the bytes of each "Name: 12 kB" line in a file of /proc."""
    with suppress(OSError):  # A process may exit at any moment, and a setuid one hides its maps.
        text = Path(path).read_text(errors="replace")
        return {name: int(size) * 1024 for name, size in re.findall(r"^(\w+):\s+(\d+) kB$", text, re.MULTILINE)}
    return {}


def measure_tmpfs() -> int:
    """Return the bytes of all shared memory and tmpfs files on this node."""
    return read_sizes("/proc/meminfo").get("Shmem", 0)


def measure(processes: list[ProcessInfo], tmpfs_at_start: int, shm: str = SHM) -> MemoryUse:
    """Add up the processes' proportional set sizes, in which each has its share of a shared page."""
    total = 0
    guessed = 0
    mapped_tmpfs = 0
    given_back = 0
    largest = 0
    for process in processes:
        sizes = read_sizes(f"/proc/{process.pid}/smaps_rollup")
        status = read_sizes(f"/proc/{process.pid}/status")
        resident = status.get("VmRSS", 0)
        peak = status.get("VmHWM", 0)
        total += sizes.get("Pss", resident)
        if "Pss" not in sizes:
            guessed += resident
        mapped_tmpfs += sizes.get("Pss_Shmem", 0)
        given_back += max(0, peak - resident)
        largest = max(largest, peak)
    shm_files = _measure_unmapped_files(shm, processes)
    # This finds batches on their way from a loader's workers, and files in a /tmp that is memory.
    new_tmpfs = measure_tmpfs() - tmpfs_at_start - mapped_tmpfs
    return MemoryUse(
        total=total,
        is_proportional=guessed <= total / 10,
        shm_files=shm_files,
        bound=max(total + given_back + max(shm_files, new_tmpfs), read_step_peak(Path("/"))),
        largest_process=largest,
    )


def read_step_peak(root: Path) -> int:
    """Return the peak of this Slurm step's cgroup without its present cache of files, or 0 if it has none.

    This includes processes that began and ended between two looks.
    """
    for pattern, peak_file, prefix in _CGROUP_VERSIONS:
        with suppress(OSError, ValueError):  # An old kernel keeps no peak.
            if step := re.search(pattern, (root / "proc/self/cgroup").read_text(), re.MULTILINE):
                folder = root / "sys/fs/cgroup" / step["controller"] / step["path"]
                sizes = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(sizes.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                return int((folder / peak_file).read_text()) - cache
    return 0


def _measure_unmapped_files(shm: str, processes: list[ProcessInfo]) -> int:
    """Return the bytes of the user's files in /dev/shm that none of the processes maps. Slurm may count them too."""
    sizes = _list_own_files(shm)
    for process in processes:
        if not sizes:
            break
        with suppress(OSError), open(f"/proc/{process.pid}/maps", errors="replace") as maps:
            for line in maps:
                if shm in line:
                    sizes.pop(int(line.split()[4]), None)
    return sum(sizes.values())


def _list_own_files(top: str) -> dict[int, int]:
    """Return the bytes of each of this user's files below a folder, by inode."""
    sizes: dict[int, int] = {}
    user = os.getuid()
    folders = [top]
    while folders and len(sizes) < _MOST_SHM_FILES:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    found = entry.stat(follow_symlinks=False)
                    if found.st_uid != user:
                        continue
                    if stat.S_ISDIR(found.st_mode):
                        folders.append(entry.path)
                    elif found.st_blocks:
                        sizes[found.st_ino] = found.st_blocks * 512
    return sizes
