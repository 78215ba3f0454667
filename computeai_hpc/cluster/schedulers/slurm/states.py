"""The one table from Slurm's job states to ours."""

from enum import StrEnum

from computeai_hpc.storage.workspace.records import Cause


class JobState(StrEnum):
    """The states that we show for a job, whichever scheduler runs it."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    STOPPED = "STOPPED"  # A search has ended the task on purpose. Slurm's state of this name is a pause.
    UNKNOWN = "UNKNOWN"


_TABLE: dict[str, tuple[JobState, Cause | None]] = {
    "PENDING": (JobState.PENDING, None),
    "CONFIGURING": (JobState.PENDING, None),
    "EXPEDITING": (JobState.PENDING, None),
    "REQUEUED": (JobState.PENDING, None),
    "REQUEUE_FED": (JobState.PENDING, None),
    "REQUEUE_HOLD": (JobState.PENDING, None),
    "RESV_DEL_HOLD": (JobState.PENDING, None),
    "SPECIAL_EXIT": (JobState.PENDING, None),
    "RUNNING": (JobState.RUNNING, None),
    "COMPLETING": (JobState.RUNNING, None),
    "RESIZING": (JobState.RUNNING, None),
    "REVOKED": (JobState.RUNNING, None),  # Another cluster of the federation has the job.
    "SIGNALING": (JobState.RUNNING, None),
    "STAGE_OUT": (JobState.RUNNING, None),
    "STOPPED": (JobState.RUNNING, None),
    "SUSPENDED": (JobState.RUNNING, None),
    "COMPLETED": (JobState.COMPLETED, Cause.COMPLETED),
    "CANCELLED": (JobState.CANCELLED, Cause.CANCELLED),
    "BOOT_FAIL": (JobState.FAILED, Cause.NODE_FAILURE),
    "NODE_FAIL": (JobState.FAILED, Cause.NODE_FAILURE),
    "DEADLINE": (JobState.FAILED, Cause.TIME_LIMIT),
    "TIMEOUT": (JobState.FAILED, Cause.TIME_LIMIT),
    "OUT_OF_MEMORY": (JobState.FAILED, Cause.OUT_OF_MEMORY),
    "PREEMPTED": (JobState.FAILED, Cause.PREEMPTED),
    "LAUNCH_FAILED": (JobState.FAILED, Cause.NOT_STARTED),
    "FAILED": (JobState.FAILED, Cause.LOST),
}


def translate(slurm_state: str) -> tuple[JobState, Cause | None]:
    """Return our state and, for a job that has ended, the cause that Slurm's state implies."""
    # sacct says "CANCELLED by 1000".
    return _TABLE.get(slurm_state.partition(" ")[0].rstrip("+"), (JobState.UNKNOWN, None))


def has_ended(slurm_state: str) -> bool:
    """Return whether Slurm's state is final. A state that is not in the table is taken not to be."""
    return translate(slurm_state)[1] is not None
