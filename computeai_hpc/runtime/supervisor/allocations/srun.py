"""The srun commands that start an attempt's launchers."""

from computeai_hpc.runtime.own_command import make_own_command
from computeai_hpc.runtime.supervisor.batch_shell import LauncherCommand
from computeai_hpc.spec.plan import Plan, order_by_need
from computeai_hpc.storage.workspace.layout import AttemptFolder

# These would show each task only its own GPU, and then set_device(LOCAL_RANK) fails.
_PER_TASK_VARIABLES = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


def make_steps(plan: Plan, attempt: AttemptFolder, environ: dict[str, str]) -> list[LauncherCommand]:
    """Return an srun command for each component of the job.

    A heterogeneous job cannot use one step, because only its first component would get the supervisor's orders.
    """
    components = plan.components or [plan.allocation]
    environ = {name: value for name, value in environ.items() if not name.startswith(_PER_TASK_VARIABLES)}
    launcher = make_own_command("launch", str(attempt.path))
    steps = []
    first_rank = 0
    for index, component in enumerate(components):
        flags = [f"--ntasks={component.ranks}", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--input=all"]
        if len(components) > 1:
            flags.append(f"--het-group={order_by_need(components).index(index)}")
        if plan.tasks_per_gpu > 1:
            flags.append("--overlap")  # The steps of the other tasks have the same GPU, CPUs and memory.
        cpus = component.count_cpus_per_rank(environ)
        if cpus:
            flags.append(f"--cpus-per-task={cpus}")
        argv = ["srun", *flags, *plan.srun_flags, *launcher]
        steps.append(LauncherCommand(argv, environ | {"COMPUTEAI_FIRST_RANK": str(first_rank)}))
        first_rank += component.ranks
    return steps
