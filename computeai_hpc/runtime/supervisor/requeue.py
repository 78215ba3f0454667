"""Ask Slurm to requeue the job, when the controller may be slow, down, or limiting each user's requests."""

import os
import time
from contextlib import suppress

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.layout import JobFolder

_TIMEOUT = 60  # Under a rate limit, scontrol itself waits and tries again.
_PAUSES = (2, 5, 15, 30, 60, 60, 120)
_GATHERING = 1
_AT_ONCE = 5  # Elements that were preempted within so many seconds cannot be running again yet.


def _ask(slurm_ids: str) -> None:
    try:
        commands.run(["scontrol", "requeue", slurm_ids], os.environ, _TIMEOUT)
    except commands.SlurmRefusal as refusal:
        # One that is pending has been requeued already.
        if not all("pending" in line for line in refusal.detail.splitlines() or [""]):
            raise


def alone(slurm_id: str) -> None:
    """Raise SlurmRefusal if Slurm will not. A controller that is down usually returns, so it is waited for."""
    for pause in _PAUSES:
        try:
            return _ask(slurm_id)
        except commands.SlurmRefusal:
            raise
        except ComputeAIError:
            time.sleep(pause)
    return _ask(slurm_id)


def _preempted_with(job: JobFolder, slurm_id: str) -> list[str]:
    """Mark this element as preempted, and return the indexes of those that were at the same moment."""
    job.preempted.mkdir(exist_ok=True)
    (job.preempted / slurm_id).touch()
    time.sleep(_GATHERING)
    own_time = files.status_of(job.preempted / slurm_id).st_mtime
    array = slurm_id.partition("_")[0]
    names = (name for name in files.names_in(job.preempted) if name.startswith(f"{array}_"))
    at_once = (name for name in names if abs(files.status_of(job.preempted / name).st_mtime - own_time) < _AT_ONCE)
    return [name.partition("_")[2] for name in at_once]


def with_its_siblings(job: JobFolder, slurm_id: str) -> None:
    """Requeue all of an array's preempted elements in one request.

    A rate limit lets few requests through before Slurm kills their supervisors, and any one of these is enough.
    """
    with suppress(OSError, ComputeAIError):
        indexes = _preempted_with(job, slurm_id)
        if len(indexes) > 1:
            return _ask(f"{slurm_id.partition('_')[0]}_[{','.join(indexes)}]")
    return alone(slurm_id)
