"""Work out why an attempt has ended, from what its ranks, its launchers and Slurm have reported."""

import re
import socket
from collections import Counter
from typing import NamedTuple

from computeai_hpc.common import log
from computeai_hpc.runtime.supervisor import causes, completion, node_faults, working_folder
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.completion import Completion
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS, STOPS
from computeai_hpc.runtime.supervisor.rank_monitor import RankMonitor
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.records import Cause, Fault, NodeFault, RankExit


class Diagnosis(NamedTuple):
    cause: Cause
    failure: RankExit | None = None  # This rank is to blame.
    fault: NodeFault | None = None


def diagnose(attempt: Attempt, ranks: RankMonitor) -> Diagnosis:
    """Return the first explanation that fits the attempt's end."""
    # Slurm is asked again, since an scancel may have followed the preemption.
    attempt.allocation.refresh()
    by_slurm = attempt.allocation.interruption
    return (
        _diagnose_success(attempt, ranks, by_slurm)
        or _diagnose_start(attempt, ranks)
        or _diagnose_cancellation(attempt, ranks, by_slurm)
        or _diagnose_dead_nodes(ranks)
        or _diagnose_stop(ranks, by_slurm)
        or _diagnose_failure(attempt, ranks, by_slurm)
    )


def _diagnose_success(attempt: Attempt, ranks: RankMonitor, by_slurm: Cause | None) -> Diagnosis | None:
    if completion.judge(attempt.plan, ranks.exits) is not Completion.SUCCEEDED:
        return None
    if by_slurm not in (None, Cause.OUT_OF_MEMORY):
        return None
    if attempt.lifecycle.has_handed_over(attempt.history, attempt.folder.number):
        return Diagnosis(Cause.HANDED_OVER)
    return Diagnosis(Cause.COMPLETED)


def _diagnose_start(attempt: Attempt, ranks: RankMonitor) -> Diagnosis | None:
    """Return why some launchers have not started, if that is what ended the attempt."""
    allocation = attempt.allocation
    if attempt.signals.terminated:
        return None
    if ranks.stop_cause is Cause.BAD_NODE:
        fault = NodeFault(kind=Fault.START, nodes=_list_late_nodes(attempt, ranks), evidence="No launcher started.")
        return Diagnosis(Cause.BAD_NODE, fault=fault)
    if ranks.have_all_started:
        return None
    if allocation.slurm_id:
        launch_fault = node_faults.find_in_srun_output(ranks.srun_output, allocation.list_nodes())
        if launch_fault:
            return Diagnosis(Cause.BAD_NODE, fault=launch_fault)
    # The job was requeued while one of its nodes was dead, and Slurm still holds its GPUs for the step of that time.
    if allocation.restarts and allocation.may_submit and "Invalid generic resource" in ranks.srun_output:
        allocation.needs_new_job = True
        return Diagnosis(Cause.NODE_FAILURE)
    # After a failed launch, srun cancels the ranks that did start, which is no cancellation of the job.
    if "launch failed" in ranks.srun_output:
        return Diagnosis(Cause.NOT_STARTED)
    return None


def _list_late_nodes(attempt: Attempt, ranks: RankMonitor) -> list[str]:
    started = Counter(hello.node_name for hello in ranks.started_in_time)
    nodes = attempt.allocation.list_nodes()
    # If no launcher has started on any of several nodes, none of them is to blame.
    if not started and len(nodes) != 1:
        return []
    expected = attempt.plan.allocation.ranks_per_node or 1
    return [node for node in nodes if started[node] < expected]


def _diagnose_cancellation(attempt: Attempt, ranks: RankMonitor, by_slurm: Cause | None) -> Diagnosis | None:
    # When the supervisor gives up on silent nodes, it ends the step itself, which Slurm logs as a cancellation.
    has_ended_own_step = bool(ranks.silent_nodes) and not attempt.signals.terminated
    was_cancelled_in_slurm = by_slurm is Cause.CANCELLED and not has_ended_own_step
    # A SIGTERM that looked like a cancellation may have been srun's, for a launcher that was killed.
    was_signalled = ranks.stop_cause is Cause.CANCELLED and by_slurm is not Cause.LOST
    if was_cancelled_in_slurm or was_signalled or attempt.is_cancelled():
        return Diagnosis(Cause.CANCELLED)
    return None


def _diagnose_dead_nodes(ranks: RankMonitor) -> Diagnosis | None:
    if not ranks.silent_nodes or ranks.stop_cause is Cause.TIME_LIMIT:
        return None
    evidence = "Its launchers stopped answering, while Slurm took the node to be up."
    fault = NodeFault(kind=Fault.SILENT, nodes=ranks.silent_nodes, evidence=evidence)
    return Diagnosis(Cause.NODE_FAILURE, fault=fault)


def _diagnose_stop(ranks: RankMonitor, by_slurm: Cause | None) -> Diagnosis | None:
    """Return the cause for which the ranks were stopped, unless that was a failure of one of them."""
    cause = ranks.stop_cause
    if cause is None:
        return None
    if cause in (Cause.REQUEUED, Cause.DRILL):
        return Diagnosis(by_slurm or cause)
    # A parent often hangs once the kernel has killed its worker.
    if cause is Cause.STALLED and by_slurm is Cause.OUT_OF_MEMORY:
        return Diagnosis(Cause.OUT_OF_MEMORY)
    if cause in (Cause.STALLED, Cause.TIME_LIMIT) and ranks.memory_kill_on:
        return Diagnosis(Cause.OUT_OF_MEMORY)
    if cause in (*INTERRUPTIONS, *STOPS, Cause.TIME_LIMIT, Cause.STALLED, Cause.IDLE_GPUS):
        return Diagnosis(cause)
    return None


def _diagnose_failure(attempt: Attempt, ranks: RankMonitor, by_slurm: Cause | None) -> Diagnosis:
    failure = causes.first_failure(ranks.exits)
    if by_slurm is Cause.OUT_OF_MEMORY:
        return Diagnosis(by_slurm, failure)
    if by_slurm:
        return Diagnosis(by_slurm)
    if failure is None:
        return Diagnosis(Cause.LOST if ranks.have_all_started else Cause.NOT_STARTED)
    if attempt.allocation.slurm_id:
        bad_node = _diagnose_bad_node(attempt.plan, ranks, failure)
        if bad_node:
            return bad_node
    return Diagnosis(causes.classify_failure(failure, working_folder.is_full(attempt.history)), failure)


def _diagnose_bad_node(plan: Plan, ranks: RankMonitor, failure: RankExit) -> Diagnosis | None:
    # A rank whose GPU has failed may be slower to exit than the ranks that it takes down.
    failed = [rank_exit for rank_exit in ranks.exits if rank_exit.code]
    for rank_exit in (failure, *failed):
        node = _locate_error(rank_exit, plan, ranks)
        fault = node_faults.find_in_output(rank_exit, node, plan.allocation.has_gpu)
        if fault and (rank_exit is failure or fault.kind is Fault.GPU):
            return Diagnosis(Cause.BAD_NODE, rank_exit, fault)
    return None


def _locate_error(rank_exit: RankExit, plan: Plan, ranks: RankMonitor) -> str:
    """Return the node of a rank's error. Ray raises an actor's error in the driver, and names the actor's address."""
    own_node = ranks.hellos[rank_exit.rank].node_name
    if plan.program.launcher != "ray":
        return own_node
    addresses = re.findall(r"\bip=([\d.]+)", causes.excerpt(rank_exit.tail))
    if not addresses:
        return own_node
    for rank, peer in enumerate(ranks.peers):
        with log.on_error(f"The address of {peer.host} could not be resolved.", OSError):
            if socket.gethostbyname(peer.host) == addresses[-1]:
                return ranks.hellos[rank].node_name
    return own_node
