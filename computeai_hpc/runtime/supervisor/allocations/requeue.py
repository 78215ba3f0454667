"""Ask Slurm to requeue the job, when the controller may be slow, down, or limiting each user's requests."""

import os
import time

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.layout import JobFolder

_TIMEOUT = 60  # Under a rate limit, scontrol itself waits and tries again.
_PAUSES = (2, 5, 15, 30, 60, 60, 120)
_WAIT_FOR_SIBLINGS = 1
_SAME_MOMENT = 5  # Elements that were preempted within so many seconds cannot be running again yet.


def requeue_alone(slurm_id: str) -> None:
    """Requeue one job, or raise SlurmRefusal. A controller that is down usually returns, so it is waited for."""
    for pause in _PAUSES:
        try:
            _send_request(slurm_id)
            return
        except commands.SlurmRefusal:
            raise
        except ComputeAIError as error:
            log.warning("Slurm did not take the requeue, which is tried again in %d s.", pause, error=error)
            time.sleep(pause)
    _send_request(slurm_id)


def requeue_with_siblings(job: JobFolder, slurm_id: str) -> None:
    """Requeue all of an array's preempted elements in one request.

    A rate limit lets few requests through before Slurm kills their supervisors, and any one of these is enough.
    """
    array = slurm_id.partition("_")[0]
    with log.on_error("The array's preempted elements could not be requeued together.", OSError, ComputeAIError):
        _mark_as_preempted(job, slurm_id)
        time.sleep(_WAIT_FOR_SIBLINGS)
        indexes = _list_preempted_together(job, slurm_id)
        if len(indexes) > 1:
            _send_request(f"{array}_[{','.join(indexes)}]")
            return
    requeue_alone(slurm_id)


def _send_request(slurm_ids: str) -> None:
    try:
        commands.run(["scontrol", "requeue", slurm_ids], os.environ, _TIMEOUT)
    except commands.SlurmRefusal as refusal:
        # A job that is pending has been requeued already.
        reasons = refusal.detail.splitlines()
        if not reasons or any("pending" not in reason for reason in reasons):
            raise


def _mark_as_preempted(job: JobFolder, slurm_id: str) -> None:
    job.preempted.mkdir(exist_ok=True)
    (job.preempted / slurm_id).touch()


def _list_preempted_together(job: JobFolder, slurm_id: str) -> list[str]:
    """Return the indexes of this element and of the others that were marked as preempted at the same moment."""
    own_time = files.stat_afresh(job.preempted / slurm_id).st_mtime
    own_array = slurm_id.partition("_")[0]
    indexes = []
    for name in files.names_in(job.preempted):
        array, _, index = name.partition("_")
        if array == own_array and abs(files.stat_afresh(job.preempted / name).st_mtime - own_time) < _SAME_MOMENT:
            indexes.append(index)
    return indexes
