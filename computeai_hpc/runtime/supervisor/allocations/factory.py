"""Make the allocation of the scheduler that a job's plan names."""

from computeai_hpc.runtime.supervisor.allocations.base import Allocation, Assignment, SbatchCall
from computeai_hpc.runtime.supervisor.allocations.local import LocalAllocation
from computeai_hpc.runtime.supervisor.allocations.slurm import SlurmAllocation


def make_allocation(assignment: Assignment, sbatch_call: SbatchCall) -> Allocation:
    """Return the allocation in which this supervisor runs."""
    if assignment.plan.scheduler == "slurm":
        return SlurmAllocation(assignment, sbatch_call)
    return LocalAllocation(assignment)
