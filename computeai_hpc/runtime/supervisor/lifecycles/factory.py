"""Choose a job's lifecycle. The supervisor compares kinds of job nowhere else."""

from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor.allocations.base import Assignment
from computeai_hpc.runtime.supervisor.lifecycles.base import Lifecycle
from computeai_hpc.runtime.supervisor.lifecycles.training import TrainingLifecycle


def make_lifecycle(assignment: Assignment, signals: Signals) -> Lifecycle:
    """Return the lifecycle of this job's kind. The rarer kinds are imported late, to start training sooner."""
    kind = assignment.plan.kind
    if kind.runs_user_script:
        from computeai_hpc.runtime.supervisor.lifecycles.user_script import UserScriptLifecycle

        return UserScriptLifecycle(assignment, signals)
    if kind.is_service:
        from computeai_hpc.runtime.supervisor.lifecycles.service import DeploymentLifecycle, ServiceLifecycle

        if kind.has_deployment:
            return DeploymentLifecycle(assignment, signals)
        return ServiceLifecycle(assignment, signals)
    if assignment.plan.tasks_per_gpu > 1:
        from computeai_hpc.runtime.supervisor.lifecycles.side_by_side import OneTaskLifecycle, SideBySideLifecycle

        if assignment.task is None:
            return SideBySideLifecycle(assignment, signals)
        return OneTaskLifecycle(assignment, signals, assignment.task)
    return TrainingLifecycle(assignment, signals)
