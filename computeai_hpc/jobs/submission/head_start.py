"""Let a job with --time-min start with its whole time, if the cluster has room for that now.

Before 25.11, Slurm's backfill gives a job no more than its --time-min, even on an idle cluster. So such a job is
submitted with its whole time as its minimum, which is lowered only if the job does not start after all.
"""

import time

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.directives import find_value
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.planning.plan import Planned
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.layout import JobFolder

_FILLS_THE_GAP_FROM = (25, 11)
_START_TAKES = 5  # By default, Slurm's main scheduler looks at a new job within three seconds.


def choose_flags(site: Site, planned: Planned) -> dict[str, str]:
    """Return the flags of sbatch that hold back --time-min, or none if the job would have to wait without it."""
    plan = planned.plan
    # Slurm's estimate is for one job that is free to start.
    if plan.array or planned.dependency or site.cluster().release >= _FILLS_THE_GAP_FROM:
        return {}
    whole = find_value(plan.directives, "time")
    with log.on_error("cannot tell whether the job can start with its whole time", ComputeAIError):
        estimate = commands.estimate(planned.script or "", [f"--time-min={whole}"], site.environ)
        if estimate and not estimate.preempts and estimate.start <= time.time() + _START_TAKES:
            return {"time-min": whole}
    return {}


def end(site: Site, job: JobFolder, plan: Plan, slurm_id: str) -> str:
    """Wait a moment for the job's log, and give the job its --time-min if there is none. Return a note or nothing."""
    has_started = False
    deadline = time.monotonic() + _START_TAKES
    try:
        while not has_started and time.monotonic() < deadline:
            time.sleep(0.1)
            has_started = files.exists(job.scheduler_log(slurm_id))
    finally:
        # A user who interrupts the wait still means the job to have its minimum.
        note = "" if has_started else _lower_minimum(site, plan, slurm_id)
    return note


def _lower_minimum(site: Site, plan: Plan, slurm_id: str) -> str:
    command = ["scontrol", "update", f"JobId={slurm_id}", f"TimeMin={find_value(plan.directives, 'time-min')}"]
    try:
        commands.run(command, site.environ)
    except ComputeAIError as error:
        reason = error.detail or error.title
        return f"Slurm did not take --time-min ({reason}). If the job still waits, try: {' '.join(command)}"
    return ""
