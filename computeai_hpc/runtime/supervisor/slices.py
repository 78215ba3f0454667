"""What a job with --time-min asks Slurm for after each slice."""

from typing import NamedTuple

from computeai_hpc.common import files
from computeai_hpc.common.units import round_up_to_minutes, slurm_time
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Continued, Ended, Outlook, StartedOver, Way

_NEARLY_WHOLE = 0.9  # A slice with this share of --time is as good as any that Slurm could give.


class NextSlice(NamedTuple):
    """The longest and the shortest time that the next slice may get, in seconds of whole minutes."""

    seconds: int
    min_seconds: int

    @property
    def flags(self) -> list[str]:
        """Return the flags with which sbatch asks for the slice."""
        return [f"--time={slurm_time(self.seconds)}", f"--time-min={slurm_time(self.min_seconds)}"]


def was_short(plan: Plan, seconds: float) -> bool:
    """Return whether an attempt that met its time limit after so many seconds had only a part of --time."""
    asked = plan.allocation
    if not asked.min_seconds or not asked.seconds:
        return False
    return seconds + plan.recovery.save_seconds < asked.seconds * _NEARLY_WHOLE


def _choose_longer(plan: Plan, seconds: float) -> int:
    """Return the minimum to ask for after a slice whose attempt left no checkpoint in so many seconds."""
    minutes = max(1, round((seconds + plan.recovery.save_seconds) / 60))
    return 2 * minutes * 60


def choose_next(plan: Plan, endings: list[Ended], starts_over: bool) -> NextSlice:
    """Return what to ask for after attempts that have ended so. This is pure."""
    recovery = plan.recovery
    limit = plan.allocation.seconds or 0
    left = (recovery.total_seconds or limit) - sum(ended.seconds for ended in endings)
    seconds = round_up_to_minutes(max(1, min(limit, left)))
    if starts_over or len(endings) + 1 >= recovery.max_attempts:
        # No later slice could build on the next one, so that must be long enough for all of the work.
        minimum = seconds
    else:
        longer = [_choose_longer(plan, ended.seconds) for ended in endings if ended.in_vain]
        minimum = max([round_up_to_minutes(plan.allocation.min_seconds or limit), *longer])
    if plan.array and plan.array.pack > 1:
        # The pack's other tasks need their time too.
        return NextSlice(round_up_to_minutes(plan.array.seconds or limit), min(minimum, seconds))
    return NextSlice(seconds, min(minimum, seconds))


def read_next(history: TaskRecords) -> NextSlice:
    """Return what a task asks for next, going by its records."""
    attempts = history.list_attempts(history.number)
    endings = [attempt.ended for attempt in attempts if attempt.ended]
    return choose_next(history.plan, endings, starts_over=bool(attempts) and is_seen_to_start_over(attempts[-1]))


def is_seen_to_start_over(attempt: AttemptRecords) -> bool:
    """Return whether the attempt has shown that its script does not go on from its checkpoints."""
    if isinstance(attempt.verdict, Continued):
        return False
    outlook = files.read_if_whole(attempt.folder.outlook, Outlook)
    if outlook and outlook.way.starts_over:
        return True
    # A script that has only now come to its first save had nothing to go on from.
    has_first_save = not attempt.offered and outlook is not None and outlook.way is not Way.NO_SAVE
    return isinstance(attempt.verdict, StartedOver) and not has_first_save
