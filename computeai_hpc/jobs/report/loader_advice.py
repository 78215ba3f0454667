"""Advise a job that waits for its batches. Pure."""

import math
import re

from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.jobs.report.evidence import Evidence, Room
from computeai_hpc.jobs.report.options import Advice, format_memory, size_memory

_LEAST_SHARE = 0.2
_LEAST_SECONDS = 5
_FEWEST_STEPS = 20
_BUSY_GPU = 80  # A GPU works through its queue while the script waits for a batch, and such a wait costs nothing.
_BUSY_CPUS = 0.8
_SPARE_WORKERS = 1.25
_USUAL_MOST_WORKERS = 8
_WORKERS_OPTION = r"(--[\w.-]*workers|[\w.]*workers(?==))(=.*)?"


def advise(evidence: Evidence, room: Room) -> Advice | None:
    """Return the advice to load with more workers, and with the CPUs and the memory that they need."""
    times = evidence.times
    data = times.time.data or 0.0
    compute = times.time.compute or 0.0
    workers = times.loader_workers
    is_long_enough = data + compute >= _LEAST_SECONDS * evidence.tasks and (times.steps or 0) >= _FEWEST_STEPS
    if workers is None or not is_long_enough or (evidence.gpu_percent or 0) >= _BUSY_GPU:
        return None
    share = data / (data + compute)
    # Workers take memory, so a job gets none unless it is known how much it has to spare.
    if share < _LEAST_SHARE or evidence.memory_bound is None:
        return None
    limit = evidence.memory_limit or math.inf
    wanted = _fit_to_memory(evidence.memory_bound, limit, workers, _count_wanted(workers, data, compute))
    cpus = _choose_cpus(evidence, room, wanted)
    if cpus is None and (evidence.cpu_share or 0) >= _BUSY_CPUS:
        return None  # More workers would only share the same busy CPUs.
    options = [f"--cpus-per-task {cpus}"] if cpus else []
    memory = project_memory(evidence.memory_bound, workers, wanted)
    if memory > limit:
        size = size_memory(memory, room)
        if size is None:
            return None
        options.append(format_memory(size))
    return Advice(
        kind="workers",
        title="Use more loader workers.",
        evidence=(
            f"The steps waited {format_duration(data)} for batches, which is {share:.0%} of their time. "
            f"The DataLoader had {plural(workers, 'worker')}."
        ),
        options=" ".join(options),
        script=_describe_change(evidence.words, wanted),
        workers=wanted,
    )


def _count_wanted(workers: int, data: float, compute: float) -> int:
    """Return how many workers would load a batch in the time of a step."""
    # Without workers, the script loads only while it waits. Workers load all the time.
    loading = workers * (data + compute) if workers else data
    most = max(_USUAL_MOST_WORKERS, 2 * workers)
    enough = math.ceil(_SPARE_WORKERS * loading / compute) if compute else most
    return min(max(enough, workers + 2), most)


def project_memory(memory: int, workers: int, wanted: int) -> int:
    """Return a node's memory if each new worker came to take as much as the mean process does now."""
    return memory * (wanted + 1) // (workers + 1)


def _fit_to_memory(memory: int, limit: float, workers: int, wanted: int) -> int:
    """Return the most workers that fit into the job's memory, or else the smallest step that is worth taking."""
    fitting = (count for count in range(wanted, workers + 2, -1) if project_memory(memory, workers, count) <= limit)
    return next(fitting, workers + 2)


def _choose_cpus(evidence: Evidence, room: Room, wanted: int) -> int | None:
    """Return the CPUs for a rank with so many workers, or None if it has enough or can have no more."""
    asked = evidence.asked
    if not room.nodes or room.policy.lock_on("cpus_per_task") or evidence.cpus_per_rank is None:
        return None
    ranks_per_node = asked.ranks_per_node or math.ceil(asked.ranks / (asked.nodes or 1))
    most = max(kind.cpus // kind.threads for kind in room.nodes) // ranks_per_node
    # A rank that starts a process for each GPU has a loader in each.
    loaders = max(asked.gpus // asked.ranks, 1)
    cpus = room.policy.within("cpus_per_task", min((wanted + 1) * loaders, most))
    return cpus if cpus > evidence.cpus_per_rank else None


def _describe_change(words: list[str], wanted: int) -> str:
    """Name the script's own option for its workers, if the command has one."""
    for word in words:
        if match := re.fullmatch(_WORKERS_OPTION, word):
            separator = "=" if match[2] else " "
            return f"{match[1]}{separator}{wanted} after the script's name"
    return f"num_workers={wanted} in the script's DataLoader"
