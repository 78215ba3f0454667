"""The one table from Slurm's job states to ours."""

from enum import StrEnum

from computeai_hpc.workspace.records import Cause


class State(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    UNKNOWN = "UNKNOWN"


_TABLE: dict[str, tuple[State, Cause | None]] = {
    "PENDING": (State.PENDING, None),
    "CONFIGURING": (State.PENDING, None),
    "EXPEDITING": (State.PENDING, None),
    "REQUEUED": (State.PENDING, None),
    "REQUEUE_FED": (State.PENDING, None),
    "REQUEUE_HOLD": (State.PENDING, None),
    "RESV_DEL_HOLD": (State.PENDING, None),
    "SPECIAL_EXIT": (State.PENDING, None),
    "RUNNING": (State.RUNNING, None),
    "COMPLETING": (State.RUNNING, None),
    "RESIZING": (State.RUNNING, None),
    "REVOKED": (State.RUNNING, None),  # another cluster of the federation has it
    "SIGNALING": (State.RUNNING, None),
    "STAGE_OUT": (State.RUNNING, None),
    "STOPPED": (State.RUNNING, None),
    "SUSPENDED": (State.RUNNING, None),
    "COMPLETED": (State.COMPLETED, Cause.COMPLETED),
    "CANCELLED": (State.CANCELLED, Cause.CANCELLED),
    "BOOT_FAIL": (State.FAILED, Cause.NODE_FAILURE),
    "NODE_FAIL": (State.FAILED, Cause.NODE_FAILURE),
    "DEADLINE": (State.FAILED, Cause.TIME_LIMIT),
    "TIMEOUT": (State.FAILED, Cause.TIME_LIMIT),
    "OUT_OF_MEMORY": (State.FAILED, Cause.OUT_OF_MEMORY),
    "PREEMPTED": (State.FAILED, Cause.PREEMPTED),
    "LAUNCH_FAILED": (State.FAILED, Cause.NOT_STARTED),
    "FAILED": (State.FAILED, Cause.LOST),
}


def translate(slurm_state: str) -> tuple[State, Cause | None]:
    """Our state and, for a job that has ended, the cause that Slurm's word implies."""
    # sacct says "CANCELLED by 1000".
    return _TABLE.get(slurm_state.partition(" ")[0].rstrip("+"), (State.UNKNOWN, None))
