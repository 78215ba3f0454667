"""Where the hours went, from Slurm's own accounting."""

from collections import Counter, defaultdict
from typing import Literal

import msgspec

from computeai_hpc.cluster import costs, quota
from computeai_hpc.cluster.schedulers.slurm import accounting, tres
from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.cluster.teams.gpu_types import GpuTypes
from computeai_hpc.cluster.teams.idle_hours import IdleHours
from computeai_hpc.cluster.teams.kept_work import KeptWork
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.cluster.teams.projects import accounts_under
from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError

By = Literal["project", "user", "job", "month"]
_INTERRUPTED = ("REQUEUED", "PREEMPTED", "NODE_FAIL")
_MOST_IDLE_USERS = 10


class UsageRow(msgspec.Struct, kw_only=True):
    """The totals of one project, user, job or month. The lost, idle and unmeasured hours are part of the hours."""

    key: str
    name: str = ""  # Only a job has a name.
    jobs: int = 0
    attempts: int = 0
    gpu_hours: float = 0
    cpu_hours: float = 0
    lost_gpu_hours: float = 0
    lost_cpu_hours: float = 0
    cost: float | None = None
    idle_gpu_hours: float | None = None  # It is None if none of the hours were measured.
    unmeasured_gpu_hours: float = 0


class UsageReport(msgspec.Struct, frozen=True, kw_only=True):
    """The usage during a period, with notes on what could not be counted."""

    since: float
    until: float
    currency: str
    lines: list[UsageRow]
    notes: list[str]


def report(
    site: Site, by: By, since: str | None, until: str | None, project: str | None, user: str | None, everyones: bool
) -> UsageReport:
    """Add up the hours and costs of a period. By default they are those of the user's projects."""
    quota.require_accounting(site, "records of usage")
    period = Period.parse(since, until)
    cluster = site.cluster(FACTS_LIFETIME)
    if user is not None and not projects.NAME.fullmatch(user):
        raise InputError(f"{user!r} cannot be a user's name", fix=f"--user {site.user}")
    site.create_workspace()
    users, accounts = _choose_whose(site, project, user, everyones)
    totals = _UsageTotals(site, cluster, by, period)
    for run in accounting.query_runs(period.since, period.until, users, accounts, site.environ):
        totals.add_run(run)
    notes = []
    if "gpu" not in cluster.counted:
        notes.append("Slurm does not record gres/gpu here (AccountingStorageTRES), so only your own jobs' GPUs count.")
    doubtful = totals.gpu_types.doubtful
    if doubtful:
        notes.append(f"{plural(doubtful, 'run')} had GPUs of an unknown type, and got the dearest price.")
    if project and by != "user":
        notes += totals.name_idle_users()
    return UsageReport(
        since=period.since, until=period.until, currency=site.profile.currency, lines=totals.list_rows(), notes=notes
    )


def _choose_whose(site: Site, project: str | None, user: str | None, everyones: bool) -> tuple[list[str], list[str]]:
    """Return the users and the accounts to report on. An empty list stands for all."""
    users = [user] if user else []
    if project:
        return users, accounts_under(site, project)
    if user or everyones:
        return users, []
    own_accounts = quota.list_own_accounts(quota.read_associations(site))
    if own_accounts:
        return [], own_accounts
    return [site.user], []


class _UsageTotals:
    """The rows of a report, to which one run after another is added."""

    def __init__(self, site: Site, cluster: ClusterFacts, by: By, period: Period) -> None:
        self.gpu_types = GpuTypes(site)
        self._kept_work = KeptWork(site.workspace)
        self._idle_hours = IdleHours(site, period)
        self._idle_by_user = defaultdict[str, float](float)
        self._prices = site.profile.prices
        self._by = by
        self._periods = list(period.months()) if by == "month" else [("", period)]
        shared_kinds = [kind for kind in cluster.nodes if kind.shards and kind.gpus]
        self._shards_per_gpu = max((kind.shards / kind.count_gpus(None) for kind in shared_kinds), default=1)
        self._rows: dict[str, UsageRow] = {}
        self._job_ids = defaultdict[str, set[str]](set)

    def add_run(self, run: AccountingRun) -> None:
        """Add a run to its row. In a report by month, it is divided among the months that it spans."""
        resources = self.gpu_types.complete_resources(run)
        for month, period in self._periods:
            hours = _count_overlap(run, period) / 3600
            if hours or period.since <= run.start < period.until:
                self._add_to_row(self._find_row(run, month), run, resources, period, hours)

    def list_rows(self) -> list[UsageRow]:
        """Return months in their order, and other rows with the most hours first."""
        for key, row in self._rows.items():
            row.jobs = len(self._job_ids[key])
        if self._by == "month":
            return sorted(self._rows.values(), key=lambda row: row.key)
        return sorted(self._rows.values(), key=lambda row: (-row.gpu_hours, -row.cpu_hours))

    def name_idle_users(self) -> list[str]:
        """Return a note on whose GPU hours were idle, if any were."""
        most = Counter(self._idle_by_user).most_common(_MOST_IDLE_USERS)
        users = [f"{user} {hours:,.2f}" for user, hours in most if hours]
        if not users:
            return []
        return [f"Idle GPU hours: {', '.join(users)}. For more, add --by user, or --by job --user NAME."]

    def _find_row(self, run: AccountingRun, month: str) -> UsageRow:
        array_id = run.job.partition("+")[0].partition("_")[0]
        key = {"project": run.account, "user": run.user, "job": array_id, "month": month}[self._by]
        if key not in self._rows:
            self._rows[key] = UsageRow(key=key, name=run.name if self._by == "job" else "")
        return self._rows[key]

    def _add_to_row(
        self, row: UsageRow, run: AccountingRun, resources: tres.Amounts, period: Period, hours: float
    ) -> None:
        # Each component of a heterogeneous job is a run of its own, and the first one counts as the attempt.
        job_id, _, component = run.job.partition("+")
        self._job_ids[row.key].add(job_id)
        if component in ("", "0"):
            row.attempts += 1
        gpus = resources.get("gpu") or resources.get("shard", 0) / self._shards_per_gpu + resources.get("mps", 0) / 100
        cpus = resources.get("cpu", 0)
        row.gpu_hours += gpus * hours
        row.cpu_hours += cpus * hours
        if gpus:
            self._add_idle_hours(row, run, gpus, hours, period)
        if self._prices:
            row.cost = (row.cost or 0) + costs.price_hour(resources, self._prices) * hours
        if run.state.startswith(_INTERRUPTED):
            lost_hours = _count_overlap(run, period, skipped=self._kept_work.count_seconds(run)) / 3600
            row.lost_gpu_hours += gpus * lost_hours
            row.lost_cpu_hours += cpus * lost_hours

    def _add_idle_hours(self, row: UsageRow, run: AccountingRun, gpus: float, hours: float, period: Period) -> None:
        measured, idle = self._idle_hours.count(run, gpus, hours, period)
        row.unmeasured_gpu_hours += gpus * hours - measured
        if measured:
            row.idle_gpu_hours = (row.idle_gpu_hours or 0) + idle
            self._idle_by_user[run.user] += idle


def _count_overlap(run: AccountingRun, period: Period, skipped: float = 0) -> float:
    """Return the seconds of a run that fall within a period, leaving out its first `skipped` seconds."""
    end = run.end or run.start + run.seconds
    if not skipped and period.since <= run.start and end <= period.until:
        return run.seconds
    inside = min(end, period.until) - max(run.start + skipped, period.since)
    # A run's seconds leave out any time for which it was suspended, so they are spread evenly from start to end.
    return max(0, inside) * run.seconds / max(1, end - run.start)
