"""Compare what Slurm's queue and accounting say about a task with what the task has recorded."""

import time

from computeai_hpc.cluster.schedulers.base import MAX_SUBMIT_SECONDS, Presence, TaskObservation, is_being_submitted
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState, has_ended, translate
from computeai_hpc.cluster.schedulers.snapshot import QueueSnapshot, QueueView
from computeai_hpc.common import files
from computeai_hpc.storage.workspace.history import TaskRecords


def observe_task(task: TaskRecords, queue: QueueSnapshot) -> TaskObservation:
    """Return what Slurm knows of a task whose records show no ending."""
    view = queue.view
    slurm_ids = task.list_slurm_ids(task.number)
    if not slurm_ids:
        return _observe_without_id(task, view)
    slurm_id = slurm_ids[-1]
    entry = _find_entry(task, slurm_id, queue)
    if entry is None:
        if view.error or slurm_id.partition("_")[0] not in view.asked:
            return TaskObservation(Presence.NO_NEWS)
        return _observe_ended(task, slurm_id, queue.accounted.get(slurm_id, ""), queue)
    if not entry.is_live:
        return _observe_ended(task, slurm_id, entry.state, queue)
    if _is_waiting(task, slurm_id, entry, view):
        return TaskObservation(Presence.WAITING, entry)
    return TaskObservation(Presence.RUNNING, entry)


def _observe_without_id(task: TaskRecords, view: QueueView) -> TaskObservation:
    if is_being_submitted(task.records, task.number) or view.error:
        return TaskObservation(Presence.NO_NEWS)
    predates_submission = str(task.folder.request(task.number, "sbatch")) not in view.asked
    # With no marker, the submit stopped short of sbatch, and so the age of the answer does not matter.
    if predates_submission and files.exists(task.folder.marker(task.number)):
        return TaskObservation(Presence.NO_NEWS)
    is_final = time.time() - task.submission.time > MAX_SUBMIT_SECONDS
    return TaskObservation(Presence.NOT_SUBMITTED, is_final=is_final)


def _find_entry(task: TaskRecords, slurm_id: str, queue: QueueSnapshot) -> QueueEntry | None:
    """Return the entry of the task's latest Slurm job, or that of a service whose successor alone has gone."""
    entry = queue.entry(slurm_id)
    if entry and entry.is_live:
        return entry
    last = task.last
    if task.plan.kind.is_service and last and not last.ended:
        serving = queue.entry(last.started.slurm_id or "")
        if serving and serving.is_live:
            return serving
    return entry


def _is_waiting(task: TaskRecords, slurm_id: str, entry: QueueEntry, view: QueueView) -> bool:
    """Return whether a task with this live entry waits for its next attempt."""
    last = task.last
    if last is None or last.ended:
        return True
    # The records show an attempt that runs. They are wrong only if it was killed, and Slurm waits to start another.
    if translate(entry.state)[0] is not JobState.PENDING:
        return False
    waiting_id = slurm_id if entry.elements else entry.id
    if waiting_id != last.started.slurm_id:
        # A service goes on serving while its successor waits.
        return not task.plan.kind.is_service
    if entry.elements:
        # An entry of many elements counts no restarts, so it is enough that the query came after the start.
        return view.file_time > last.started.file_time
    return entry.restarts > last.started.restarts


def _observe_ended(task: TaskRecords, slurm_id: str, slurm_state: str, queue: QueueSnapshot) -> TaskObservation:
    """Return what became of a task whose latest known Slurm job is no longer live."""
    if task.last:
        successor = _find_unrecorded_successor(task, slurm_id, queue)
        if successor:
            return TaskObservation(Presence.WAITING, successor)
    elif not has_ended(slurm_state) and _was_cancelled_while_waiting(task, slurm_id, queue):
        slurm_state = "CANCELLED"
    return TaskObservation(Presence.GONE, slurm_state=slurm_state)


def _find_unrecorded_successor(task: TaskRecords, slurm_id: str, queue: QueueSnapshot) -> QueueEntry | None:
    """Find a job that the supervisor submitted in its own place, where the record of that is lost."""
    _, underscore, element = slurm_id.partition("_")
    for other_id in queue.list_ids_of_request(task.folder, task.number):
        if other_id in task.records.slurm_ids:
            continue
        entry = queue.entry(f"{other_id}{underscore}{element}")
        if entry and entry.is_live:
            return entry
    return None


def _was_cancelled_while_waiting(task: TaskRecords, slurm_id: str, queue: QueueSnapshot) -> bool:
    """Return whether this is an element of a known array that has left no trace in squeue, in sacct, or as a log."""
    array_id, _, element = slurm_id.partition("_")
    if not element or task.plan.kind.runs_user_script:
        return False
    return array_id in queue.known_arrays and not files.exists(task.folder.scheduler_log(slurm_id))
