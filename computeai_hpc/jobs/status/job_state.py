"""The states of all the tasks of a job, with one look at the queue."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.base import MAX_SUBMIT_SECONDS
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.jobs.status import task_state
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Receipt, SlurmFinalState

# A sweep is in the first of these states that any of its tasks is in.
_PRECEDENCE = (
    JobState.RUNNING,
    JobState.PENDING,
    JobState.FAILED,
    JobState.UNKNOWN,
    JobState.CANCELLED,
    JobState.COMPLETED,
    JobState.STOPPED,
)
# Even a brief report lists every task of a sweep that has no more than this many.
_ALWAYS_LISTED = 100


def count_states(found: Iterable[TaskState]) -> dict[JobState, int]:
    """Count the tasks in each state. The first key is the state of the whole job."""
    counts = Counter[JobState]()
    for now in found:
        counts[now.state] += now.tasks
    return {state: counts[state] for state in _PRECEDENCE if counts[state]}


def read_task_states(ref: JobRef, queue: Queue, brief: bool = False) -> list[tuple[TaskRecords, TaskState]]:
    """Return each task's records with its state, and record whatever only Slurm knew.

    If `brief`, the tasks of a large sweep that wait together are given as one.
    """
    records = JobRecords(ref.job)
    queue = queue.for_cluster(records.cluster)
    if not queue.is_loaded and any(map(task_state.needs_slurm, ref.task_records(records))):
        if _has_recent_unconfirmed(records):
            # That is worth a query out of turn, because the user is deciding whether to submit again.
            queue.fresh = True
        queue.load()
        records = JobRecords(ref.job)
    if queue.is_loaded:
        _complete_receipts(records, queue)
    # The records are read after the query. Records older than the queue would make a finished job look lost.
    if brief and queue.is_loaded and ref.task is None:
        found = _read_in_brief(JobRecords(ref.job), queue)
    else:
        found = [(task, task_state.read_task_state(task, queue)) for task in ref.task_records()]
    with log.on_error(f"cannot record the state of the job {ref.id}", OSError):
        _record_endings(found, is_whole_job=ref.task is None)
    return found


def was_never_submitted(ref: JobRef, queue: Queue) -> bool:
    """Return whether none of the job's tasks has reached the scheduler, and no process is still submitting them."""
    return all(now.cause is Cause.NOT_SUBMITTED for _, now in read_task_states(ref, queue))


def mark_finished(records: JobRecords) -> None:
    """Take the job off the workspace's list of unfinished jobs."""
    for number in records.submissions:
        records.folder.marker(number).unlink(missing_ok=True)


def list_live_tasks(site: Site) -> Iterator[TaskRecords]:
    """Yield one task for each submission in the workspace that waits or runs."""
    queue = Queue(site, fresh=True)
    for job in site.workspace.unfinished_jobs():
        with log.on_error(f"the damaged job {job.id} is taken to have ended", DamagedJobError):
            found = read_task_states(JobRef(job), queue, brief=True)
            # The ranks of a cancelled task may still be saving, but they read nothing new.
            by_submission = {task.number: task for task, now in found if now.is_live}
            yield from by_submission.values()


def _list_unconfirmed(records: JobRecords) -> list[int]:
    """Return the numbers of the submissions that stopped before all their parts had an id."""
    return [
        number
        for number, submission in records.submissions.items()
        if make_scheduler(submission.plan.scheduler).is_unconfirmed(records, number)
    ]


def _has_recent_unconfirmed(records: JobRecords) -> bool:
    ages = (time.time() - records.submissions[number].time for number in _list_unconfirmed(records))
    return any(age < MAX_SUBMIT_SECONDS for age in ages)


def _complete_receipts(records: JobRecords, queue: Queue) -> None:
    """Record the id of the part at which a submit stopped, if the queue shows that the part was taken."""
    job = records.folder
    for number in _list_unconfirmed(records):
        in_queue = queue.list_ids_of_request(job, number)
        unrecorded = [slurm_id for slurm_id in in_queue if slurm_id not in records.slurm_ids]
        if unrecorded:
            receipt = Receipt(slurm_ids=[*records.receipt(number).slurm_ids, unrecorded[0]], given_up=True)
            with log.on_error(f"cannot record the Slurm id of the job {job.id}", OSError):
                files.replace(job.request(number, "receipt.json"), receipt)


def _read_in_brief(records: JobRecords, queue: Queue) -> list[tuple[TaskRecords, TaskState]]:
    """Return the state of each task, where the first of those that wait together stands for all of them."""
    groups = _group_waiting(records, queue) if len(records.tasks) > _ALWAYS_LISTED else []
    listed = set(records.tasks)
    group_states = {}
    for indexes, entry in groups:
        listed -= indexes
        group_states[min(indexes)] = TaskState(JobState.PENDING, entry=entry, tasks=len(indexes))
    tasks = (TaskRecords(records, index) for index in sorted(listed | group_states.keys()))
    return [(task, group_states.get(task.index) or task_state.read_task_state(task, queue)) for task in tasks]


def _group_waiting(records: JobRecords, queue: Queue) -> list[tuple[set[int], QueueEntry]]:
    """Return the groups of tasks that have never begun and that share one entry of the queue, each with its entry."""
    begun = {int(name) for name in records.begun if name.isdecimal()}
    groups = []
    for number, submission in records.submissions.items():
        array = submission.plan.array
        # A later request, which resumes or cancels, covers certain tasks. None stands for all of them.
        covered_later = [records.covered[later] for later in records.requests if later > number]
        if not array or None in covered_later:
            continue
        with_own_state = begun.union(records.final_states(number), *filter(None, covered_later))
        for part, entry in _find_waiting_parts(records, number, queue):
            indexes = array.tasks_in(part, entry.elements or []) - with_own_state
            if indexes:
                groups.append((indexes, entry))
    return groups


def _find_waiting_parts(records: JobRecords, request: int, queue: Queue) -> Iterator[tuple[int, QueueEntry]]:
    """Yield each part of a submission whose waiting elements share one entry, and that has no successors."""
    handed_over = {slurm_id.partition("_")[0] for slurm_id in records.handovers}
    for part, slurm_id in enumerate(records.receipt(request).slurm_ids):
        entry = queue.by_id.get(f"{slurm_id}_*")
        if entry and entry.elements and entry.state == "PENDING" and slurm_id not in handed_over:
            yield part, entry


def _record_endings(found: list[tuple[TaskRecords, TaskState]], is_whole_job: bool) -> None:
    """Store the final states that Slurm will forget, and mark the job as finished once no state can change."""
    records = found[0][0].records
    by_submission = defaultdict[int, dict[int, SlurmFinalState]](dict)
    for task, now in found:
        if now.slurm_state:
            final_state = SlurmFinalState(slurm_state=now.slurm_state, attempts=len(task.attempts))
            by_submission[task.number][task.index] = final_state
    for number, final_states in by_submission.items():
        files.replace(records.folder.request(number, "epitaph.json"), records.final_states(number) | final_states)
    if is_whole_job and all(now.settled for _, now in found):
        mark_finished(records)
