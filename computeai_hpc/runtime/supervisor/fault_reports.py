"""What follows from a node's fault: the node is reported and avoided, unless the fault follows the job around."""

import time
from itertools import pairwise

from computeai_hpc.common import files, log
from computeai_hpc.runtime.supervisor.allocations.base import Allocation
from computeai_hpc.runtime.supervisor.node_faults import MOST_IN_A_ROW, EndedAttempt
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace import bad_nodes
from computeai_hpc.storage.workspace.bad_nodes import BadNode
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Fault, NodeFault, ResumePoint


def is_broken_mount(error: Exception, allocation: Allocation) -> bool:
    """Return whether this error shows a broken mount, which the job could escape on another node."""
    return isinstance(error, OSError) and error.errno in files.BROKEN_MOUNT and bool(allocation.slurm_id)


def list_earlier_attempts(history: TaskRecords, attempt_number: int, point: ResumePoint | None) -> list[EndedAttempt]:
    """Return the submission's attempts before this one, which has started from `point`."""
    earlier = [attempt for attempt in history.list_attempts(history.number) if attempt.number < attempt_number]
    # An attempt has progressed if the next one was offered another checkpoint.
    points = [*(attempt.offered for attempt in earlier), point]
    found = []
    for attempt, (own_point, next_point) in zip(earlier, pairwise(points), strict=True):
        fault = attempt.ended.fault if attempt.ended else None
        found.append(EndedAttempt(fault, attempt.seconds, progressed=own_point != next_point))
    return found


def avoid_nodes(history: TaskRecords, allocation: Allocation, attempt_number: int, fault: NodeFault) -> None:
    """Have this job and the user's later jobs avoid the fault's nodes."""
    nodes = list(fault.nodes)
    with log.on_error("The bad nodes could not be reported.", OSError):
        for node in fault.nodes:
            report = BadNode(
                node=node,
                cluster=history.plan.cluster,
                fault=fault.kind,
                evidence=fault.evidence,
                time=time.time(),
                job=history.name,
                job_id=history.folder.id,
                slurm_id=allocation.slurm_id or "",
                task=history.index,
                attempt=attempt_number,
            )
            bad_nodes.add(history.folder.workspace, report)
        # The nodes of the job's other tasks are added, since one list of excluded nodes replaces another.
        nodes += [report.node for report in _read_reports(history.folder)]
    # A step on a dead node never ends for Slurm 22.05, which then keeps its GPUs from the requeued job.
    allocation.needs_new_job = fault.kind in (Fault.SILENT, Fault.START)
    allocation.avoid(list(dict.fromkeys(nodes)), for_all_tasks=fault.kind is Fault.GPU)


def clear_nodes(history: TaskRecords, allocation: Allocation, fault: NodeFault) -> None:
    """Clear the nodes that were blamed for a fault which has followed the task from one node to the next."""
    with log.on_error("The reports of bad nodes could not be withdrawn.", OSError):
        reports = _read_reports(history.folder)
        alike = [report for report in reports if report.task == history.index and report.fault is fault.kind]
        cleared = _withdraw(history.folder, alike, fault.nodes)
        allocation.readmit(cleared)


def report_unreadable_records(job: JobFolder, plan: Plan, allocation: Allocation, node: str, evidence: str) -> bool:
    """Report a node that cannot reach the job's records. Return whether another node is worth a try.

    Where only those records are broken, each node's report can be written, and so the reports can be counted.
    """
    own_report = BadNode(
        node=node,
        cluster=plan.cluster,
        fault=Fault.FILES,
        evidence=evidence,
        time=time.time(),
        job=plan.name,
        job_id=job.id,
        slurm_id=allocation.slurm_id or "",
        task=allocation.element,
        attempt=allocation.restarts + 1,
    )
    with log.on_error("The bad node could not be reported.", OSError):
        bad_nodes.add(job.workspace, own_report)
        reports = _read_reports(job)
        alike = [report for report in reports if report.slurm_id == allocation.slurm_id and report.fault is Fault.FILES]
        if len(alike) >= MOST_IN_A_ROW:
            _withdraw(job, alike, [node])
            return False
    return True


def _read_reports(job: JobFolder) -> list[BadNode]:
    return [report for report in bad_nodes.current(job.workspace) if report.job_id == job.id]


def _withdraw(job: JobFolder, reports: list[BadNode], last_nodes: list[str]) -> list[str]:
    """Delete the reports of a fault that has followed a job from node to node, and return their nodes."""
    nodes = {report.node for report in reports}
    # A job that could have no other node has shown nothing in that node's favour.
    if nodes == set(last_nodes):
        return []
    bad_nodes.remove(job.workspace, reports)
    return sorted(nodes)
