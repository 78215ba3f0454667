"""Say so if the script of a fork has not started from the checkpoint that --from named."""

from collections.abc import Iterator

from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Added, Cause, StartedOver

_FIX = "--resume-args '--resume {checkpoint}', with the script's own option"


def warn_of_unused_start(task: TaskRecords) -> Iterator[str]:
    """Yield a warning if the last attempt that was given the checkpoint was not seen to load it."""
    fork = task.records.first_plan.ancestry.fork
    attempt = next((attempt for attempt in reversed(task.attempts) if attempt.starts_from_fork), None)
    if fork is None or attempt is None:
        return
    if isinstance(attempt.verdict, StartedOver):
        added = attempt.last(Added)
        given = f", although it was given {added.words[0]}" if added else ""
        yield (
            f"The script did not load {fork.describe()}{given}, so its weights do not come from there. "
            f"Rerun it with {_FIX}, or let it load $COMPUTEAI_RESUME_CHECKPOINT."
        )
    elif attempt.verdict is None and attempt.offered and attempt.ended and attempt.ended.cause is Cause.CRASHED:
        yield (
            f"The script crashed before it was seen to load {fork.describe()}, which is at {attempt.offered.path}. "
            f"If it looked elsewhere, rerun it with {_FIX}."
        )
    elif attempt.verdict is None and task.has_completed:
        yield f"The script was not seen to load {fork.describe()}. Look in its log for whether it started from there."
