"""What follows from a node's fault: counting its like in the job's history, and having the node avoided."""

import time
from contextlib import suppress
from itertools import pairwise

from computeai_hpc.runtime.supervisor import node_faults
from computeai_hpc.runtime.supervisor.allocations import Allocation
from computeai_hpc.runtime.supervisor.node_faults import EndedAttempt
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace import bad_nodes
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import BadNode, Fault, NodeFault, ResumePoint


def count_in_a_row(history: TaskRecords, attempt: int, point: ResumePoint | None, own: EndedAttempt) -> int:
    """Count the faults like that of the attempt which has just run from `point`, with its own."""
    earlier = [one for one in history.attempts_of(history.number) if one.number < attempt]
    points = pairwise([*(one.offered for one in earlier), point])
    runs = [
        EndedAttempt(one.ended.fault if one.ended else None, one.seconds, progressed=before != after)
        for one, (before, after) in zip(earlier, points, strict=True)
    ]
    return node_faults.in_a_row([*runs, own], is_service=bool(history.plan.recovery.service))


def _of_the_job(job: JobFolder) -> list[BadNode]:
    return [one for one in bad_nodes.current(job.workspace) if one.job_id == job.id]


def avoid(history: TaskRecords, host: Allocation, attempt: int, fault: NodeFault) -> None:
    """Have this job and the user's later ones avoid the fault's nodes."""
    nodes = list(fault.nodes)
    with suppress(OSError):
        for node in fault.nodes:
            report = BadNode(
                node=node,
                cluster=history.plan.cluster,
                fault=fault.kind,
                evidence=fault.evidence,
                time=time.time(),
                job=history.name,
                job_id=history.folder.id,
                slurm_id=host.slurm_id or "",
                task=history.index,
                attempt=attempt,
            )
            bad_nodes.add(history.folder.workspace, report)
        # Those of the job's other tasks are added, since one list replaces another.
        nodes += [one.node for one in _of_the_job(history.folder)]
    # A step on a dead node never ends for Slurm 22.05, which then keeps its GPUs from the requeued job.
    host.needs_new_job = fault.kind in (Fault.SILENT, Fault.START)
    host.avoid(list(dict.fromkeys(nodes)), for_all_tasks=fault.kind is Fault.GPU)


def _withdraw(job: JobFolder, reports: list[BadNode], last_nodes: list[str]) -> list[str]:
    """Delete the reports of a fault that has followed a job from node to node, and return their nodes."""
    nodes = {one.node for one in reports}
    # A job that could have no other node has shown nothing in that node's favour.
    if nodes == set(last_nodes):
        return []
    bad_nodes.remove(job.workspace, reports)
    return sorted(nodes)


def withdraw(history: TaskRecords, host: Allocation, fault: NodeFault) -> None:
    """Clear the nodes that were blamed for a fault which has followed the task from one to the next."""
    with suppress(OSError):
        reports = [one for one in _of_the_job(history.folder) if (one.task, one.fault) == (history.index, fault.kind)]
        host.readmit(_withdraw(history.folder, reports, fault.nodes))


def report_unreadable_records(job: JobFolder, plan: Plan, host: Allocation, node: str, evidence: str) -> bool:
    """Report a node that cannot reach the job's records. Return whether another node is worth a try.

    Where only those records are broken, each node's report can be written, and so they can be counted.
    """
    report = BadNode(
        node=node,
        cluster=plan.cluster,
        fault=Fault.FILES,
        evidence=evidence,
        time=time.time(),
        job=plan.name,
        job_id=job.id,
        slurm_id=host.slurm_id or "",
        task=host.element,
        attempt=host.restarts + 1,
    )
    with suppress(OSError):
        bad_nodes.add(job.workspace, report)
        reports = [one for one in _of_the_job(job) if (one.slurm_id, one.fault) == (host.slurm_id, Fault.FILES)]
        if len(reports) >= node_faults.MOST_IN_A_ROW:
            _withdraw(job, reports, [node])
            return False
    return True
