"""Where one task stands: by its own records where they settle it, and else by the scheduler."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers import local
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState, translate
from computeai_hpc.common import files
from computeai_hpc.runtime.supervisor import causes
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Limit, Outcome, Receipt, Stopping

SUBMIT_TAKES = 300  # at most, with sbatch and a look at the queue both timing out
_OUTCOMES = {Outcome.DONE: JobState.COMPLETED, Outcome.FAILED: JobState.FAILED, Outcome.CANCELLED: JobState.CANCELLED}


class TaskState(NamedTuple):
    state: JobState
    cause: Cause | None = None
    limit: Limit | None = None
    entry: QueueEntry | None = None
    settled: bool = False  # no later query can change it
    slurm_state: str | None = None  # an ending that only Slurm knows, and will forget
    tasks: int = 1  # that stand so, where one speaks for those that wait with it


def needs_slurm(history: TaskRecords) -> bool:
    return make_scheduler(history.plan.scheduler).has_queue and not history.recorded_ending


def is_being_submitted(records: JobRecords, request: int) -> bool:
    submission = records.submissions[request]
    over = time.time() - submission.time > SUBMIT_TAKES or records.receipt(request).given_up
    if over or submission.submitter == local.this_process():
        return False
    if submission.submitter.host == os.uname().nodename:
        try:
            os.kill(submission.submitter.pid, 0)
        except OSError:
            return False
    return True


def unconfirmed(records: JobRecords) -> list[int]:
    """Submissions that stopped before all their parts had an id."""
    return [
        number
        for number, submission in records.submissions.items()
        if make_scheduler(submission.plan.scheduler).has_queue
        and len(records.receipt(number).slurm_ids) < (submission.plan.array.parts if submission.plan.array else 1)
        and not is_being_submitted(records, number)
    ]


def confirm(records: JobRecords, queue: Queue) -> None:
    """Slurm may have taken the part at which a submit stopped. It is known by its sbatch file."""
    for number in unconfirmed(records):
        known = records.slurm_ids
        strangers = [
            i for i in queue.by_script.get(str(records.folder.request(number, "sbatch")), []) if i not in known
        ]
        if strangers:
            receipt = Receipt(slurm_ids=[*records.receipt(number).slurm_ids, strangers[0]], given_up=True)
            with suppress(OSError):
                files.replace(records.folder.request(number, "receipt.json"), receipt)


def waiting_together(records: JobRecords, queue: Queue) -> list[tuple[set[int], QueueEntry]]:
    """Tasks that never began, and that Slurm holds as one record. They stand alike, so one look does for all."""
    groups, begun = [], {int(name) for name in records.begun if name.isdecimal()}
    moved = {slurm_id.partition("_")[0] for slurm_id in records.handovers}
    for number, submission in records.submissions.items():
        later = [records.covered[other] for other in records.requests if other > number]
        if not submission.plan.array or None in later:
            continue
        apart = begun.union(records.epitaphs(number), *filter(None, later))
        for part, slurm_id in enumerate(records.receipt(number).slurm_ids):
            entry = queue.by_id.get(f"{slurm_id}_*")
            if entry and entry.elements and entry.state == "PENDING" and slurm_id not in moved:
                groups.append((submission.plan.array.tasks_in(part, entry.elements) - apart, entry))
    return [group for group in groups if group[0]]


def read_task_state(history: TaskRecords, queue: Queue) -> TaskState:
    last = history.last
    if ending := history.ending:
        return TaskState(_OUTCOMES[ending.outcome], ending.cause, ending.limit, settled=True)
    if history.cancelled:
        return TaskState(JobState.CANCELLED, Cause.CANCELLED, settled=True)
    if dead_end := history.dead_end:
        if dead_end.barred:
            return TaskState(JobState.CANCELLED, Cause.DEPENDENCY, settled=True)
        cause = last.ended.cause if last and last.ended else Cause.NOT_STARTED
        return TaskState(JobState.FAILED, cause, Limit.NO_WAY_BACK, settled=True)
    if epitaph := history.epitaph:
        return _after_the_end(history, epitaph.slurm_state)
    by_records = TaskState(JobState.RUNNING if last and not last.ended else JobState.PENDING)
    ask = _locally if not make_scheduler(history.plan.scheduler).has_queue else _in_slurm
    now = ask(history, queue.of(history.records.cluster), by_records)
    # These causes are concluded from what is absent, and a damaged record may hold it.
    if history.records.damaged and (
        now.cause in (Cause.NOT_SUBMITTED, Cause.NOT_STARTED) or now.limit is Limit.NO_WAY_BACK
    ):
        return TaskState(JobState.UNKNOWN)
    return now


def _unrecorded_successor(history: TaskRecords, queue: Queue) -> QueueEntry | None:
    """Find a job that the supervisor submitted in its own place, where the record of that is lost."""
    script = str(history.folder.request(history.number, "sbatch"))
    ids = queue.by_script.get(script, [])
    element = "".join(history.slurm_ids_of(history.number)[-1].partition("_")[1:])
    strangers = (queue.entry(slurm_id + element) for slurm_id in ids if slurm_id not in history.records.slurm_ids)
    return next((entry for entry in strangers if entry and translate(entry.state)[1] is None), None)


def _locally(history: TaskRecords, queue: Queue, by_records: TaskState) -> TaskState:
    part = history.part(history.number)
    if local.is_alive(history.folder, history.number, part):
        return TaskState(JobState.RUNNING) if history.last else by_records
    if history.last or part < len(history.records.receipt(history.number).processes):
        again = history.again()  # it may have ended since we read
        return read_task_state(again, queue) if again.recorded_ending else _after_the_end(history, "")
    return (
        by_records
        if is_being_submitted(history.records, history.number)
        else TaskState(JobState.FAILED, Cause.NOT_SUBMITTED)
    )


def _in_slurm(history: TaskRecords, queue: Queue, by_records: TaskState) -> TaskState:
    view, last, ids = queue.view, history.last, history.slurm_ids_of(history.number)
    if not ids:
        # With no marker, the submit stopped short of sbatch.
        script, marker = history.folder.request(history.number, "sbatch"), history.folder.marker(history.number)
        if (
            is_being_submitted(history.records, history.number)
            or view.error
            or (str(script) not in view.asked and files.exists(marker))
        ):
            return by_records
        return TaskState(
            JobState.FAILED, Cause.NOT_SUBMITTED, settled=time.time() - history.submission.time > SUBMIT_TAKES
        )
    entry, (array, _, element) = queue.entry(ids[-1]), ids[-1].partition("_")
    if history.plan.kind.is_service and last and not last.ended and not (entry and translate(entry.state)[1] is None):
        own = queue.entry(last.started.slurm_id or "")  # it is only the successor that has gone
        entry = own if own and translate(own.state)[1] is None else entry
    if entry is None and (array not in view.asked or view.error):
        return by_records
    slurm_state = entry.state if entry else queue.accounted.get(ids[-1], "")
    state, cause = translate(slurm_state)
    if entry and cause is None:
        is_another = last and (ids[-1] if entry.elements else entry.id) != last.started.slurm_id
        # A record of many elements counts no restarts, so there it is enough that the query is the later.
        is_later = last and (
            view.file_time > last.started.file_time if entry.elements else entry.restarts > last.started.restarts
        )
        restarted, has_successor = is_another or is_later, is_another and history.plan.kind.is_service
        waits = by_records.state is JobState.PENDING or (restarted and state is JobState.PENDING and not has_successor)
        return TaskState(JobState.PENDING if waits else JobState.RUNNING, entry=entry)
    if last and (successor := _unrecorded_successor(history, queue)):
        return TaskState(JobState.PENDING, entry=successor)
    # An element that is cancelled while it waits leaves no trace in squeue, in sacct, or as a log.
    never_ran = element and cause is None and not last and not history.plan.kind.runs_user_script
    if never_ran and array in queue.known_arrays and not files.exists(history.folder.scheduler_log(ids[-1])):
        slurm_state, cause = "CANCELLED", Cause.CANCELLED
    return _after_the_end(history, slurm_state)._replace(slurm_state=slurm_state if cause else None)


def _after_the_end(history: TaskRecords, slurm_state: str) -> TaskState:
    """For a task that has left the scheduler with no final word from its supervisor."""
    last, (state, cause) = history.last, translate(slurm_state)
    settled = cause is not None
    if last and last.ended:
        if (
            cause is None and make_scheduler(history.plan.scheduler).has_queue
        ):  # it may have been cancelled while it waited
            return TaskState(JobState.UNKNOWN)
        is_slurms_to_say = state is JobState.COMPLETED and last.ended.limit  # a wrapped script that ended in grace time
        if state is not JobState.CANCELLED and not is_slurms_to_say:
            return TaskState(JobState.FAILED, last.ended.cause, last.ended.limit or Limit.NO_WAY_BACK, settled=True)
    elif last and state is not JobState.COMPLETED:
        stopping, logged = last.last(Stopping), causes.in_slurm_log(history.scheduler_log(last))
        known = cause if cause is not Cause.LOST and logged is not Cause.OUT_OF_MEMORY else None
        cause = known or logged or (stopping and stopping.cause) or cause
        state = JobState.CANCELLED if cause is Cause.CANCELLED else JobState.FAILED
    elif cause is Cause.LOST:
        cause = Cause.NOT_STARTED
    return TaskState(state if cause else JobState.UNKNOWN, cause, settled=settled)
