"""Find out how long a run's GPUs were idle, from the summaries that jobs leave in their projects' folders."""

import math
import pwd
import time
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.common import log
from computeai_hpc.storage import gpu_hours
from computeai_hpc.storage.gpu_hours import GpuSummary

_CLOCKS_DIFFER = 5  # A node's clock may be so many seconds from the controller's.
_WRITTEN_WITHIN = 86400  # A summary is filed under its end, which may lie after the period.


class MeasuredHours(NamedTuple):
    """GPU hours. The idle ones are part of the measured ones."""

    measured: float
    idle: float


class IdleHours:
    """Reads each user's summaries in each project once."""

    def __init__(self, site: Site, period: Period) -> None:
        self._site = site
        self._first_month = gpu_hours.name_month(period.since)
        self._last_month = gpu_hours.name_month(min(period.until, time.time()) + _WRITTEN_WITHIN)
        self._summaries = cache(self._read_summaries)

    def count(self, run: AccountingRun, gpus: float, hours: float, period: Period) -> MeasuredHours:
        """Return what is known of the `hours` for which a run held so many GPUs during a period."""
        summaries = self._summaries(run.account, run.user).get(run.job.partition("+")[0], [])
        return add_up(summaries, run, gpus, hours, period)

    def _read_summaries(self, account: str, user: str) -> dict[str, list[GpuSummary]]:
        """Return a user's summaries by Slurm id."""
        by_slurm_id = defaultdict[str, list[GpuSummary]](list)
        folder = projects.locate_group_folder(self._site, account)
        if folder is None:
            return by_slurm_id
        try:
            uid = pwd.getpwnam(user).pw_uid
        except KeyError:
            log.debug("the user %s no longer exists, so no summary can be trusted to be theirs", user)
            return by_slurm_id
        for summary in gpu_hours.read(folder, user, uid, self._first_month, self._last_month):
            by_slurm_id[summary.slurm_id].append(summary)
        return by_slurm_id


def add_up(summaries: list[GpuSummary], run: AccountingRun, gpus: float, hours: float, period: Period) -> MeasuredHours:
    """Add up those summaries of a Slurm job that belong to one of its runs. Slurm's own hours are the most."""
    measured = 0.0
    idle = 0.0
    counted_until = period.since
    for summary in sorted(summaries, key=lambda summary: summary.since):
        if not run.start - _CLOCKS_DIFFER <= summary.since <= (run.end or math.inf):
            continue
        # Tasks that run side by side each tell of the same GPU, so no stretch of time counts twice.
        inside = min(summary.until, period.until) - max(summary.since, counted_until)
        if inside <= 0:
            continue
        counted_until = summary.until
        share_of_time = inside / (summary.until - summary.since)
        # Each component of a heterogeneous job is a run of its own, with some of the job's GPUs.
        share = share_of_time * min(1, gpus / summary.gpus) / 3600
        measured += share * summary.measured
        idle += share * min(summary.idle, summary.measured)
    held = gpus * hours
    if measured > held:
        return MeasuredHours(held, idle * held / measured)
    return MeasuredHours(measured, idle)
