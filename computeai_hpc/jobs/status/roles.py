"""What the ranks of a job with roles are doing."""

import os

from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.common import files
from computeai_hpc.jobs.planning.batch_file import one_line
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import RankExit


def read_rank_states(task: TaskRecords, state: JobState) -> list[str]:
    """Return the state of each rank in the last attempt: waiting, running, succeeded, failed or stopped."""
    rank_count = sum(role.ranks for role in task.plan.roles)
    attempt = task.last
    if state is JobState.PENDING:
        return ["waiting"] * rank_count
    if attempt is None:
        return ["stopped"] * rank_count
    # One listing spares a look for each rank that has not exited.
    written = set(files.names_in(attempt.folder.path))
    states = []
    for rank in range(rank_count):
        path = attempt.folder.exit(rank)
        rank_exit = files.read_if_whole(path, RankExit) if path.name in written else None
        states.append(_name_rank_state(rank_exit, state))
    return states


def _name_rank_state(rank_exit: RankExit | None, state: JobState) -> str:
    if rank_exit is None:
        return "running" if state is JobState.RUNNING else "stopped"
    if rank_exit.stopped:
        return "stopped"
    return "failed" if rank_exit.code else "succeeded"


def format_command(command: list[bytes]) -> str:
    """Return a role's command on one line, without the shell that the planner has put around it."""
    words = list(map(os.fsdecode, command))
    is_in_shell = len(words) > 1 and "command -v bash" in words[-2]
    return one_line(words[-1:] if is_in_shell else words)
