"""Split a task's wall time by what it went to. Durations are added up, so the nodes' clocks need not agree."""

import math
from typing import NamedTuple

import msgspec

from computeai_hpc.jobs.report.slow_ranks import SlowRank
from computeai_hpc.jobs.report.training import TimedTraining


class TimeSplit(msgspec.Struct, frozen=True, kw_only=True):
    """Seconds by what they went to. None stands for unknown."""

    queue: float | None = None
    startup: float | None = None
    data: float | None = None  # Where only this is unknown, `compute` includes it.
    compute: float | None = None
    checkpoint: float | None = None
    repeated: float | None = None  # Where only this is unknown, `data` and `compute` include it.


class TimeReport(msgspec.Struct, frozen=True, kw_only=True):
    """Where a task's time went. The known parts of `time` and `unsplit` add up to `wall`."""

    time: TimeSplit
    wall: float
    allocated: float
    unsplit: float = 0.0  # The probe timed nothing in these allocated seconds.
    goodput: float | None = None
    steps: int | None = None  # This includes the steps that were repeated.
    shutdown: float | None = None  # This part of `startup` came after an attempt's last step, batch or save.
    unsaved: float = 0.0  # This part of `data` and `compute` came after the last save of a task that did not complete.
    loader_workers: int | None = None  # This is num_workers of the DataLoader that was waited for longest.
    slow_ranks: list[SlowRank] | None = None  # It is None if no two ranks could be compared.
    unknown: list[str] = []  # These sentences say what is not known, and why.


class AttemptTimes(NamedTuple):
    """What is known of one attempt's time."""

    seconds: float
    started: float  # This is by the node's clock.
    file_time: float  # This is the same moment by the file server's clock.
    training: TimedTraining | None = None
    is_watched: bool = True  # The probe would have timed a step.
    # This is the file time of the checkpoint that it went on from. It is 0 if it started over, None if that is
    # unknown, and infinite if it did not get so far.
    went_on_from: float | None = math.inf


class _Parts(NamedTuple):
    """The seconds of one attempt that has trained."""

    data: float
    compute: float
    checkpoint: float
    repeated: float
    shutdown: float


def split_time(queue: float | None, attempts: list[AttemptTimes], is_cut_short: bool = False) -> TimeReport:
    """Split the time of a task's attempts. `is_cut_short` says that the task has ended without completing."""
    allocated = sum(attempt.seconds for attempt in attempts)
    wall = allocated + (queue or 0.0)
    if not attempts:
        nothing = TimeSplit(queue=queue, startup=0.0, data=0.0, compute=0.0, checkpoint=0.0, repeated=0.0)
        return TimeReport(time=nothing, wall=wall, allocated=0.0)
    trainings = [attempt.training for attempt in attempts if attempt.training]
    if not trainings:
        known = TimeSplit(queue=queue, repeated=0.0 if len(attempts) == 1 else None)
        return TimeReport(time=known, wall=wall, allocated=allocated, unsplit=allocated)
    return _split_training(queue, attempts, trainings, is_cut_short)


def _split_training(
    queue: float | None, attempts: list[AttemptTimes], trainings: list[TimedTraining], is_cut_short: bool
) -> TimeReport:
    allocated = sum(attempt.seconds for attempt in attempts)
    unsplit = math.fsum(attempt.seconds for attempt in attempts if not attempt.is_watched)
    lost = _find_lost_shares(attempts)
    parts = _split_attempts(attempts, lost)
    total = _Parts(*map(sum, zip(*parts, strict=True)))
    time = TimeSplit(
        queue=queue,
        startup=max(allocated - unsplit - total.data - total.compute - total.checkpoint - total.repeated, 0.0),
        data=total.data if _sees_data(attempts) else None,
        compute=total.compute,
        checkpoint=total.checkpoint,
        repeated=total.repeated if lost else None,
    )
    steps = sum(training.steps for training in trainings)
    unsaved = _find_unsaved_share(trainings[-1]) if is_cut_short and steps else 0.0
    has_goodput = lost and steps and allocated and not unsplit
    return TimeReport(
        time=time,
        wall=allocated + (queue or 0.0),
        allocated=allocated,
        unsplit=unsplit,
        goodput=(total.compute - unsaved * parts[-1].compute) / allocated if has_goodput else None,
        steps=steps or None,
        shutdown=total.shutdown,
        unsaved=unsaved * (parts[-1].data + parts[-1].compute),
        loader_workers=max(trainings, key=lambda training: training.data).workers if time.data else None,
    )


def _sees_data(attempts: list[AttemptTimes]) -> bool:
    return all(attempt.training.sees_data for attempt in attempts if attempt.training)


def _split_attempts(attempts: list[AttemptTimes], lost: list[float] | None) -> list[_Parts]:
    parts = []
    for position, attempt in enumerate(attempts):
        if attempt.training:
            parts.append(_split_attempt(attempt, attempt.training, lost[position] if lost else 0.0))
    if _sees_data(attempts):
        return parts
    return [part._replace(data=0.0, compute=part.compute + part.data) for part in parts]


def _find_lost_shares(attempts: list[AttemptTimes]) -> list[float] | None:
    """Return the share of each attempt's work that a later one did again, or None if that is unknown."""
    shares = []
    horizon: float | None = math.inf  # The later attempts built on the checkpoint of this file time.
    for attempt in reversed(attempts):
        if horizon is None and attempt.training:
            return None
        shares.append(_share_after(attempt, horizon or 0.0))
        # What an attempt went on from does not matter if all of its work was lost.
        if horizon is not None and horizon >= attempt.file_time:
            horizon = None if attempt.went_on_from is None else min(horizon, attempt.went_on_from)
    return shares[::-1]


def _share_after(attempt: AttemptTimes, modified: float) -> float:
    """Return the share of an attempt's work that the checkpoint of this file time lacks."""
    training = attempt.training
    if training is None or modified == math.inf:
        return 0.0
    if modified < attempt.file_time:
        return 1.0
    moment = training.find_save(modified)
    if moment is None:
        moment = attempt.started + modified - attempt.file_time
    return training.share_after(moment)


def _find_unsaved_share(training: TimedTraining) -> float:
    last_save = training.last_save
    return 1.0 if last_save is None else training.share_after(last_save)


def _split_attempt(attempt: AttemptTimes, training: TimedTraining, lost: float) -> _Parts:
    checkpoint = min(training.saving, attempt.seconds)
    # A job that Slurm suspends has steps that seem longer than its attempt.
    timed = min(training.working, attempt.seconds - checkpoint)
    outside = attempt.seconds - checkpoint - timed
    before = min(max(training.began - attempt.started, 0.0), outside)
    # The first step also compiles and warms up, so only the length of the shortest step counts as work.
    first_step = min(training.first_steps, outside)
    repeated = timed + first_step if lost == 1 else timed * lost
    kept = timed + first_step - repeated
    data = kept * training.data / training.working if training.working else 0.0
    return _Parts(data, kept - data, checkpoint, repeated, shutdown=outside - max(before, first_step))
