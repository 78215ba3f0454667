"""Read from a task's records what the split of its time needs."""

import math
from itertools import pairwise

import msgspec

from computeai_hpc.jobs.report.slow_ranks import SlowRank, find_slow_ranks
from computeai_hpc.jobs.report.time_split import AttemptTimes, TimeReport, split_time
from computeai_hpc.jobs.report.training import TimedTraining
from computeai_hpc.runtime.probe_events.events import EventReader, Step
from computeai_hpc.runtime.probe_events.timings import TimedProcess, read_timelines
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Continued, Ended, Outcome

_OLDEST_HEARTBEAT = 65  # A supervisor that lives has written one within so many seconds.


def report_time(task: TaskRecords, now: float | None = None) -> TimeReport:
    """Say where a task's time went. `now` is the present time if the task waits or runs, and otherwise None."""
    attempts = [attempt for attempt in task.attempts if not attempt.is_spare]
    timelines = _read_all_timelines(attempts)
    times = {
        attempt.number: _read_attempt(task, attempt, timelines[attempt.number], now if attempt is task.last else None)
        for attempt in attempts
    }
    for attempt, later in pairwise(attempts):
        if _share_allocation(attempt, later):
            # The pause between the two is part of the later one's start.
            second = times[later.number]
            pause = max(second.started - _find_end(attempt, times[attempt.number]), 0.0)
            times[later.number] = second._replace(
                seconds=second.seconds + pause, started=second.started - pause, file_time=second.file_time - pause
            )
    is_cut_short = now is None and not task.has_completed
    report = split_time(_sum_queue(task, times, now), list(times.values()), is_cut_short)
    return msgspec.structs.replace(
        report, slow_ranks=_list_slow_ranks(timelines), unknown=_explain_unknown(task, report, is_live=now is not None)
    )


def _read_all_timelines(attempts: list[AttemptRecords]) -> dict[int, list[TimedProcess]]:
    """Read each attempt's timelines. Processes that only read batches count only in a task that never steps."""
    found = {attempt.number: read_timelines(attempt.folder) for attempt in attempts}
    stepping = {number: [one for one in timelines if one.total.steps] for number, timelines in found.items()}
    return stepping if any(stepping.values()) else found


def _read_attempt(
    task: TaskRecords, attempt: AttemptRecords, timelines: list[TimedProcess], now: float | None
) -> AttemptTimes:
    training = TimedTraining(timelines) if timelines else None
    started = attempt.started
    seconds = attempt.seconds
    if not attempt.last(Ended):
        # Its heartbeat may be older than the probe's last lap.
        latest = now if now and not attempt.ended else None
        seen_until = latest or (training.ended if training else 0.0)
        seconds = min(max(seen_until - started.time, seconds), seconds + _OLDEST_HEARTBEAT)
        seconds = max(seconds, training.seconds if training else 0.0)
    has_probe = task.submissions[started.request].plan.checkpoints.probe
    is_watched = training is not None or (has_probe and not _has_stepped(attempt))
    went_on_from = _find_origin(attempt, training) if is_watched or attempt.verdict else None
    return AttemptTimes(seconds, started.time, started.file_time, training, is_watched, went_on_from)


def _has_stepped(attempt: AttemptRecords) -> bool:
    """Return whether the probe saw a step. That of an earlier release saw steps, and did not time them."""
    return any(isinstance(event, Step) for _, event in EventReader(attempt.folder.probe, attempt.number).read_new())


def _find_origin(attempt: AttemptRecords, training: TimedTraining | None) -> float | None:
    """Return the value of AttemptTimes.went_on_from."""
    verdict = attempt.verdict
    if verdict is None and training is None:
        return math.inf
    if verdict is None and training and not training.steps:
        return None  # A script that only reads batches may skip those whose results it finds.
    if isinstance(verdict, Continued):
        return attempt.went_on_from or None
    return attempt.went_on_from


def _share_allocation(attempt: AttemptRecords, later: AttemptRecords) -> bool:
    first = attempt.started
    second = later.started
    return (first.request, first.slurm_id, first.restarts) == (second.request, second.slurm_id, second.restarts)


def _find_end(attempt: AttemptRecords, times: AttemptTimes) -> float:
    ended = attempt.last(Ended)
    return ended.time if ended else times.started + times.seconds


def _sum_queue(task: TaskRecords, times: dict[int, AttemptTimes], now: float | None) -> float | None:
    """Return the seconds without an allocation, from each `run` or `resume` to its end, but not between them."""
    waits = []
    for number, submission in task.submissions.items():
        attempts = [attempt for attempt in task.list_attempts(number) if attempt.number in times]
        ends = [_find_end(attempt, times[attempt.number]) for attempt in attempts[-1:]]
        ended = attempts[-1].ended if attempts else None
        is_waiting = not attempts or (ended is not None and ended.outcome is Outcome.AGAIN)
        if is_waiting and (until := _find_end_of_wait(task, number, now)):
            ends.append(until)
        if ends:
            allocated = sum(times[attempt.number].seconds for attempt in attempts)
            waits.append(max(max(ends) - submission.time - allocated, 0.0))
    return sum(waits) if waits else None


def _find_end_of_wait(task: TaskRecords, submission: int, now: float | None) -> float | None:
    """Return until when a submission waited for an attempt that has not come, if that is known."""
    later = [number for number in task.records.requests_for(task.index) if number > submission]
    if not later:
        return now
    is_cancel = later[0] not in task.submissions
    return task.records.requests[later[0]].time if is_cancel else None


def _list_slow_ranks(timelines: dict[int, list[TimedProcess]]) -> list[SlowRank] | None:
    """Return the slow ranks of the longest attempt whose ranks can be compared."""

    def length(number: int) -> float:
        return max((timeline.total.seconds for timeline in timelines[number]), default=0.0)

    for number in sorted(timelines, key=length, reverse=True):
        found = find_slow_ranks(timelines[number], number)
        if found is not None:
            return found
    return None


def _explain_unknown(task: TaskRecords, report: TimeReport, is_live: bool) -> list[str]:
    time = report.time
    reasons = []
    if time.queue is None:
        reasons.append("The job never started, and no record says how long it waited.")
    if time.compute is None:
        return [*reasons, _explain_no_timings(task, is_live)]
    if report.unsplit:
        reasons.append("The probe did not time every attempt, so some of the time is not split.")
    if time.data is None:
        reasons.append("The steps took no batches from a PyTorch DataLoader, so compute includes data waits.")
    if time.repeated is None:
        reasons.append("What a restart went on from was not seen, so compute includes any repeated work.")
    if report.allocated and report.steps is None:
        reasons.append("The probe saw batches and no optimizer step, so there is no goodput.")
    return reasons


def _explain_no_timings(task: TaskRecords, is_live: bool) -> str:
    if task.plan.kind.is_service:
        return "A service has no training steps, so its time is not split."
    if not task.plan.checkpoints.probe:
        return "The probe was off, so the time after the queue is not split."
    if any(_has_stepped(attempt) for attempt in task.attempts):
        return "The job's steps were not timed, so the time after the queue is not split."
    seen = "has not yet seen a" if is_live else "saw no"
    return f"The probe {seen} step of a PyTorch optimizer or of Keras, so the time after the queue is not split."
