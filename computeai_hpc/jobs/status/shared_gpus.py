"""Count a GPU once, however many tasks run side by side on it."""

from collections import defaultdict
from collections.abc import Iterable

from computeai_hpc.storage.workspace.history import TaskRecords


def add_up_gpus(counts: Iterable[tuple[TaskRecords, int]]) -> int:
    """Add up a number of GPUs for each of a job's tasks. Of the tasks in one allocation, only the highest counts."""
    by_allocation = defaultdict[object, int](int)
    for task, count in counts:
        array = task.plan.array
        key: object = task.index
        if array and array.tasks_per_gpu > 1:
            key = (task.number, array.place(task.index))
        by_allocation[key] = max(by_allocation[key], count)
    return sum(by_allocation.values())


def measure_held_seconds(tasks: Iterable[TaskRecords]) -> float:
    """Return for how long each allocation had at least one attempt running, summed over the allocations."""
    spans = defaultdict[object, list[tuple[float, float]]](list)
    for task in tasks:
        for attempt in task.attempts:
            started = attempt.started
            allocation = (started.request, task.part(started.request), started.slurm_id, started.restarts)
            spans[allocation].append((started.time, started.time + attempt.seconds))
    return sum(map(_measure_union, spans.values()))


def _measure_union(spans: list[tuple[float, float]]) -> float:
    total = 0.0
    counted_until = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return total
