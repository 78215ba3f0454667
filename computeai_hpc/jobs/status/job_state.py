"""Where all the tasks of a job stand, with one look at the queue."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.jobs.status import task_state
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.records import SlurmFinalState

# A sweep is in the first of these that any of its tasks is in.
_PRECEDENCE = (
    JobState.RUNNING,
    JobState.PENDING,
    JobState.FAILED,
    JobState.UNKNOWN,
    JobState.CANCELLED,
    JobState.COMPLETED,
)
_ALWAYS_LISTED = 100  # tasks


def count_states(found: Iterable[TaskState]) -> dict[JobState, int]:
    """The first is the state of the whole."""
    tally = Counter[JobState]()
    for now in found:
        tally[now.state] += now.tasks
    return {state: tally[state] for state in _PRECEDENCE if tally[state]}


def standings(address: JobRef, queue: Queue, brief: bool = False) -> list[tuple[TaskRecords, TaskState]]:
    records = JobRecords(address.job)
    queue = queue.of(records.cluster)
    if not queue.is_loaded and any(map(task_state.needs_slurm, address.histories(records))):
        # Worth a query out of turn, for a short while: the user is deciding whether to submit again.
        recent = (
            time.time() - records.submissions[n].time < task_state.SUBMIT_TAKES for n in task_state.unconfirmed(records)
        )
        queue.fresh |= any(recent)
        _ = queue.view
        records = JobRecords(address.job)
    if queue.is_loaded:
        task_state.confirm(records, queue)
    # Read after the query: records that are older than the queue would make a finished job look lost.
    if brief and queue.is_loaded and address.task is None:
        found = _in_brief(JobRecords(address.job), queue)
    else:
        found = [(history, task_state.read_task_state(history, queue)) for history in address.histories()]
    with suppress(OSError):
        _remember(found, whole=address.task is None)
    return found


def _in_brief(records: JobRecords, queue: Queue) -> list[tuple[TaskRecords, TaskState]]:
    groups = task_state.waiting_together(records, queue) if len(records.tasks) > _ALWAYS_LISTED else []
    known = {min(tasks): TaskState(JobState.PENDING, entry=entry, tasks=len(tasks)) for tasks, entry in groups}
    others = set(records.tasks).difference(*(tasks for tasks, _ in groups))
    histories = (TaskRecords(records, index) for index in sorted(others | known.keys()))
    return [(history, known.get(history.index) or task_state.read_task_state(history, queue)) for history in histories]


def _remember(found: list[tuple[TaskRecords, TaskState]], whole: bool) -> None:
    records, learnt = found[0][0].records, defaultdict[int, dict[int, SlurmFinalState]](dict)
    for history, now in found:
        if now.slurm_state:
            learnt[history.number][history.index] = SlurmFinalState(
                slurm_state=now.slurm_state, attempts=len(history.attempts)
            )
    for number, epitaphs in learnt.items():
        files.replace(records.folder.request(number, "epitaph.json"), records.epitaphs(number) | epitaphs)
    if whole and all(now.settled for _, now in found):
        mark_finished(records)


def mark_finished(records: JobRecords) -> None:
    for number in records.submissions:
        records.folder.marker(number).unlink(missing_ok=True)


def live_tasks(site: Site) -> Iterator[TaskRecords]:
    """One for each submission that waits or runs."""
    queue = Queue(site, fresh=True)
    for job in site.workspace.unfinished_jobs():
        with suppress(DamagedJobError):
            found = standings(JobRef(job), queue, brief=True)
            # The ranks of a cancelled task may still be saving, but read nothing new.
            yield from {h.number: h for h, now in found if now.state in (JobState.PENDING, JobState.RUNNING)}.values()
