"""Plan --tasks-per-gpu: how many tasks of a sweep run at once on the GPU of each Slurm job."""

from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources

MOST_TASKS_PER_GPU = 64


def choose_tasks_per_gpu(spec: JobSpec, asked: Resources, tasks: int, throttle: int | None) -> int:
    """Return how many tasks share a GPU, which is never more than there are. Refuse tasks that cannot share one."""
    wanted = spec.tasks_per_gpu or 1
    chosen = min(wanted, tasks)
    if chosen == 1:
        return 1
    if wanted > MOST_TASKS_PER_GPU:
        detail = f"The limit is {MOST_TASKS_PER_GPU}."
        raise InputError(f"--tasks-per-gpu {wanted} is too many", detail, f"--tasks-per-gpu {MOST_TASKS_PER_GPU}")
    _check_resources(asked)
    if throttle and throttle < chosen:
        raise InputError(
            f"--max-parallel {throttle} is less than --tasks-per-gpu {wanted}",
            "--max-parallel counts tasks, and not GPUs.",
            f"--max-parallel {throttle * wanted}, which uses {plural(throttle, 'GPU')}",
        )
    return chosen


def _check_resources(asked: Resources) -> None:
    if not asked.has_gpu:
        raise InputError("--tasks-per-gpu needs a GPU for the tasks to share", fix="add --gpus 1")
    if asked.gpus > 1:
        detail = "The sweep gets as many GPUs as its tasks need, one in each Slurm job."
        raise InputError(f"--tasks-per-gpu is for tasks with one GPU, and these have {asked.gpus}", detail, "--gpus 1")
    if asked.ranks > 1:
        raise InputError(f"--tasks-per-gpu is for tasks with one rank, and these have {asked.ranks}", fix="--ntasks 1")


def round_throttle(throttle: int | None, tasks_per_gpu: int, tasks: int) -> int | None:
    """Return the most tasks that run at once. Slurm can hold back only whole jobs, so it is a multiple."""
    if not throttle or throttle >= tasks:
        return throttle
    return throttle - throttle % tasks_per_gpu


def list_notes(asked: Resources, tasks_per_gpu: int) -> list[str]:
    """Return a note if the tasks have less than a CPU each."""
    cpus = asked.cpus_per_task
    if not cpus or cpus >= tasks_per_gpu or asked.cpus_follow_node:
        return []
    return [f"{tasks_per_gpu} tasks share {plural(cpus, 'CPU')}. --cpus-per-task {tasks_per_gpu} gives each task one."]
