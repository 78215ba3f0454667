"""Make the allocation of the scheduler that a job's plan names."""

from computeai_hpc.runtime.supervisor.allocations.base import Allocation, Assignment, SbatchCall
from computeai_hpc.runtime.supervisor.allocations.local import LocalAllocation
from computeai_hpc.runtime.supervisor.allocations.slurm import SlurmAllocation


def make_allocation(assignment: Assignment, sbatch_call: SbatchCall) -> Allocation:
    """Return the allocation in which this supervisor runs."""
    if assignment.plan.scheduler != "slurm":
        return LocalAllocation(assignment)
    if assignment.task is not None:
        from computeai_hpc.runtime.supervisor.allocations.shared import SharedAllocation

        return SharedAllocation(assignment, sbatch_call, assignment.task)
    return SlurmAllocation(assignment, sbatch_call)
