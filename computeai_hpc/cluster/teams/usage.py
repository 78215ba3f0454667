"""Where the hours went, from Slurm's own accounting."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Literal

import msgspec

from computeai_hpc.cluster import costs, quota
from computeai_hpc.cluster.schedulers.slurm import accounting
from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.cluster.teams.gpu_types import GpuTypes
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.cluster.teams.projects import accounts_under
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.workspace.history import AttemptRecords, JobRecords, read_attempts

By = Literal["project", "user", "job", "month"]
_INTERRUPTED = ("REQUEUED", "PREEMPTED", "NODE_FAIL")


class UsageRow(msgspec.Struct, kw_only=True):
    key: str
    name: str = ""  # of a job
    jobs: int = 0
    attempts: int = 0
    gpu_hours: float = 0
    cpu_hours: float = 0
    lost_gpu_hours: float = 0
    lost_cpu_hours: float = 0
    cost: float | None = None


class UsageReport(msgspec.Struct, frozen=True, kw_only=True):
    since: float
    until: float
    currency: str
    lines: list[UsageRow]
    notes: list[str]


def _progress(site: Site) -> Callable[[AccountingRun], float]:
    """The seconds of an interrupted run that the next attempt built on. Known only for the user's own jobs."""
    jobs = str(site.workspace.jobs)

    @cache
    def of_job(job_id: str) -> dict[str, list[tuple[AttemptRecords, float]]]:
        found, job = defaultdict(list), site.workspace.job(job_id)
        with suppress(ComputeAIError, OSError):
            records = JobRecords(job)
            is_service = records.submissions[min(records.submissions)].plan.kind.is_service
            for index in filter(str.isdecimal, records.begun):
                attempts = read_attempts(job.task(int(index)), records.damaged)
                for attempt, later in zip(attempts, [*attempts[1:], None], strict=False):
                    saved = max(0, later.went_on_from - attempt.started.file_time) if later else 0
                    is_whole = is_service or (attempt.ended and attempt.ended.outcome == "done")
                    found[attempt.started.slurm_id or ""].append((attempt, float("inf") if is_whole else saved))
        return found

    def kept(run: AccountingRun) -> float:
        top, job_id = os.path.split(run.folder)
        own = of_job(job_id).get(run.job.partition("+")[0], []) if top == jobs else []
        within = [pair for pair in own if run.start - 1 <= pair[0].started.time <= (run.end or run.start)]
        # Packed tasks run in turn, and all before the last have ended.
        last = max(within, key=lambda pair: pair[0].started.time, default=None)
        return last[0].started.time - run.start + last[1] if last and (last[1] or len(within) > 1) else 0

    return kept


def _overlap(run: AccountingRun, period: Period, after: float = 0) -> float:
    """Seconds, of those from `after` on. Time spent suspended is in no run's seconds."""
    end = run.end or run.start + run.seconds
    if not after and period.since <= run.start and end <= period.until:
        return run.seconds
    inside = min(end, period.until) - max(run.start + after, period.since)
    return max(0, inside) * run.seconds / max(1, end - run.start)


def report(
    site: Site, by: By, since: str | None, until: str | None, project: str | None, user: str | None, everyones: bool
) -> UsageReport:
    quota.require_accounting(site, "records of usage")
    period, cluster, prices = Period.parse(since, until), site.cluster(FACTS_LIFETIME), site.profile.prices
    if user is not None and not projects.NAME.fullmatch(user):
        raise InputError(f"{user!r} cannot be a user's name", fix=f"--user {site.user}")
    site.create_workspace()
    accounts = accounts_under(site, project) if project else [] if everyones or user else quota.mine(quota.known(site))
    users = [user] if user else [] if accounts or everyones else [site.user]
    shards = max((kind.shards / kind.gpus_of(None) for kind in cluster.nodes if kind.shards and kind.gpus), default=1)
    parts = list(period.months()) if by == "month" else [("", period)]
    lines: dict[str, UsageRow] = {}
    jobs, kept = defaultdict[str, set[str]](set), _progress(site)
    gpu_types = GpuTypes(site)
    for run in accounting.runs(*period, users, accounts, site.environ):
        has, job = gpu_types.resources_of(run), run.job.partition("+")[0]
        gpus = has.get("gpu") or has.get("shard", 0) / shards + has.get("mps", 0) / 100
        for month, part in parts:
            if not (hours := _overlap(run, part) / 3600) and not part.since <= run.start < part.until:
                continue
            key = {"project": run.account, "user": run.user, "job": job.partition("_")[0], "month": month}[by]
            line = lines.get(key) or lines.setdefault(key, UsageRow(key=key, name=run.name if by == "job" else ""))
            jobs[key].add(job)
            line.attempts += run.job == job or run.job.endswith("+0")
            line.gpu_hours += gpus * hours
            line.cpu_hours += has.get("cpu", 0) * hours
            if prices:
                line.cost = (line.cost or 0) + costs.hourly(has, prices) * hours
            if run.state.startswith(_INTERRUPTED):
                lost = _overlap(run, part, kept(run)) / 3600
                line.lost_gpu_hours += gpus * lost
                line.lost_cpu_hours += has.get("cpu", 0) * lost
    for key, line in lines.items():
        line.jobs = len(jobs[key])
    notes = []
    if "gpu" not in cluster.counted:
        notes.append("Slurm does not record gres/gpu here (AccountingStorageTRES), so only your own jobs' GPUs count.")
    if gpu_types.doubtful:
        notes.append(f"{plural(gpu_types.doubtful, 'run')} had GPUs of an unknown type, and got the dearest price.")
    return UsageReport(
        since=period.since,
        until=period.until,
        currency=site.profile.currency,
        lines=sorted(lines.values(), key=lambda one: one.key if by == "month" else (-one.gpu_hours, -one.cpu_hours)),
        notes=notes,
    )
