"""Work out why an attempt has ended, from what its ranks, its launchers and Slurm have said."""

import re
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from computeai_hpc.runtime.supervisor import causes, completion, node_faults, working_folder
from computeai_hpc.runtime.supervisor.allocations import Allocation
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS
from computeai_hpc.runtime.supervisor.rank_monitor import RankMonitor
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Cause, Fault, NodeFault, RankExit


class Diagnosis(NamedTuple):
    cause: Cause
    failure: RankExit | None = None
    fault: NodeFault | None = None


def diagnose(
    history: TaskRecords, attempt: AttemptFolder, host: Allocation, watch: RankMonitor, is_cancelled: Callable[[], bool]
) -> Diagnosis:
    # Slurm is asked again, since an scancel may have followed the preemption.
    by_slurm = host.interruption()
    if completion.verdict(history.plan, watch.exits) and by_slurm in (None, Cause.OUT_OF_MEMORY):
        return Diagnosis(Cause.HANDED_OVER if _is_relieved(history, attempt, host) else Cause.COMPLETED)
    has_started = watch.launched and watch.cause is not Cause.BAD_NODE
    if not has_started and not watch.is_terminated and (found := _of_the_start(history.plan, host, watch)):
        return found
    # The SIGTERM that looked like a cancellation may have been srun's, for a launcher that was killed.
    was_signalled = watch.cause is Cause.CANCELLED and by_slurm is not Cause.LOST
    has_ended_its_step = bool(watch.silent_nodes) and not watch.is_terminated
    if (by_slurm is Cause.CANCELLED and not has_ended_its_step) or was_signalled or is_cancelled():
        return Diagnosis(Cause.CANCELLED)
    if watch.silent_nodes and watch.cause is not Cause.TIME_LIMIT:
        evidence = "Its launchers stopped answering, while Slurm took the node to be up."
        return Diagnosis(
            Cause.NODE_FAILURE, fault=NodeFault(kind=Fault.SILENT, nodes=watch.silent_nodes, evidence=evidence)
        )
    return _of_the_stop(watch, by_slurm) or _of_the_ranks(history, host, watch, by_slurm)


def _is_relieved(history: TaskRecords, attempt: AttemptFolder, host: Allocation) -> bool:
    last = history.again().last if host.successor else None
    return last is not None and last.number > attempt.number


def _of_the_start(plan: Plan, host: Allocation, watch: RankMonitor) -> Diagnosis | None:
    if watch.cause is Cause.BAD_NODE:
        started = Counter(hello.node_name for hello in watch.started_in_time)
        nodes = host.node_names()
        late = [node for node in nodes if started[node] < (plan.allocation.ranks_per_node or 1)]
        # If no launcher has started on any of several nodes, none of them is to blame.
        blamed = late if started or len(nodes) == 1 else []
        return Diagnosis(
            Cause.BAD_NODE, fault=NodeFault(kind=Fault.START, nodes=blamed, evidence="No launcher started.")
        )
    if host.slurm_id and (fault := node_faults.in_launch(watch.said, host.node_names())):
        return Diagnosis(Cause.BAD_NODE, fault=fault)
    # The job was requeued while one of its nodes was dead, and Slurm still holds its GPUs for the step of that time.
    if host.restarts and plan.recovery.may_resubmit and "Invalid generic resource" in watch.said:
        host.needs_new_job = True
        return Diagnosis(Cause.NODE_FAILURE)
    # srun then cancels the ranks that began, which is no cancellation of the job.
    return Diagnosis(Cause.NOT_STARTED) if "launch failed" in watch.said else None


def _of_the_stop(watch: RankMonitor, by_slurm: Cause | None) -> Diagnosis | None:
    """Return the cause for which the ranks were stopped, unless that was a failure of one of them."""
    if watch.cause in (Cause.REQUEUED, Cause.DRILL):
        return Diagnosis(by_slurm or watch.cause)
    # A parent often hangs once the kernel has killed its worker.
    if watch.cause is Cause.STALLED and by_slurm is Cause.OUT_OF_MEMORY:
        return Diagnosis(Cause.OUT_OF_MEMORY)
    if watch.cause in (Cause.STALLED, Cause.TIME_LIMIT) and watch.memory_kill_on:
        return Diagnosis(Cause.OUT_OF_MEMORY)
    if watch.cause and watch.cause in (*INTERRUPTIONS, Cause.TIME_LIMIT, Cause.STALLED):
        return Diagnosis(watch.cause)
    return None


def _of_the_ranks(history: TaskRecords, host: Allocation, watch: RankMonitor, by_slurm: Cause | None) -> Diagnosis:
    failure = causes.first_failure(watch.exits)
    if by_slurm:
        return Diagnosis(by_slurm, failure if by_slurm is Cause.OUT_OF_MEMORY else None)
    if failure is None:
        return Diagnosis(Cause.LOST if watch.launched else Cause.NOT_STARTED)
    if host.slurm_id and (found := _of_a_bad_node(history.plan, watch, failure)):
        return found
    return Diagnosis(causes.classify_failure(failure, working_folder.is_full(history)), failure)


def _of_a_bad_node(plan: Plan, watch: RankMonitor, failure: RankExit) -> Diagnosis | None:
    # A rank whose GPU has failed may be slower to exit than those that it takes down.
    for end in (failure, *(other for other in watch.exits if other.code)):
        fault = node_faults.in_output(end, _node_of(end, plan, watch), plan.allocation.has_gpu)
        if fault and (end is failure or fault.kind is Fault.GPU):
            return Diagnosis(Cause.BAD_NODE, end, fault)
    return None


def _node_of(end: RankExit, plan: Plan, watch: RankMonitor) -> str:
    """Return the node of a rank's error. Ray raises an actor's error in the driver, and names the actor's address."""
    addresses = re.findall(r"\bip=([\d.]+)", causes.excerpt(end.tail)) if plan.program.launcher == "ray" else []
    for rank, peer in enumerate(watch.peers if addresses else ()):
        with suppress(OSError):
            if socket.gethostbyname(peer.host) == addresses[-1]:
                return watch.hellos[rank].node_name
    return watch.hellos[end.rank].node_name
