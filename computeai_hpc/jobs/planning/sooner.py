"""Ask Slurm when a job would start, and which other requests would start sooner. `--dry-run` and `why` show both."""

import math
import shlex
import time
from collections.abc import Iterator

from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm import commands, exclusion
from computeai_hpc.cluster.schedulers.slurm.directives import find_value
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, Partition
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import log
from computeai_hpc.common.units import money
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.jobs.planning import alternatives, earlier_runs, revision
from computeai_hpc.jobs.planning.alternatives import Alternative
from computeai_hpc.jobs.planning.plan import Forecast, JobRequest, Sooner, read_settings
from computeai_hpc.spec.command_line import spell
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Plan, Resources

MOST_ESTIMATES = 7  # Each is work for the controller. docs/admin.md publishes this number.
_MOST_PARTITIONS = 3
_MOST_SUGGESTIONS = 3
_FEWEST_SECONDS_SAVED = 60
_OF_THE_WHOLE_JOB = ("--array=", "--dependency=")


def forecast(site: Site, request: JobRequest, plan: Plan, is_queued: bool, expected_start: int | None) -> Forecast:
    """Return when the job would start, and up to three changes with which it would start sooner.

    `expected_start` is what Slurm says of a job that `is_queued`. If Slurm does not answer, the result says so.
    """
    site = site.on(plan.cluster)
    source = read_settings(site, request.folder, request.environ).policy.disabled.get("estimates")
    if source:
        return Forecast(expected_start, note=f"Estimates are turned off by {source}.")
    estimator = _Estimator(site, request, plan, is_queued)
    try:
        estimate = estimator.estimate_own_start()
    except UnreachableError as error:
        return Forecast(expected_start, note=f"There is no estimate, since {error.title}.")
    except commands.SlurmRefusal as refusal:
        return Forecast(expected_start, note=f"Slurm would not take this request now: {find_reason(refusal)}")
    if estimate is None:
        return Forecast(expected_start, note="Slurm has no estimate.")
    # The test and the scheduler estimate in different ways, so a change must beat both.
    to_beat = min(estimate.start, expected_start or estimate.start) - _FEWEST_SECONDS_SAVED
    start = expected_start or estimate.start
    tried: list[Sooner] = []
    if start - _FEWEST_SECONDS_SAVED > time.time():
        with log.on_error("Slurm stopped answering, so other requests were not tried", UnreachableError):
            tried.extend(estimator.try_alternatives())
    sooner = [option for option in tried if option.start < to_beat]
    # Starts within the same minute keep the order of the proposals.
    sooner.sort(key=lambda option: max(0, option.start - time.time()) // _FEWEST_SECONDS_SAVED)
    in_gaps = [option for option in tried if option.options.startswith("--time-min") and option not in sooner]
    untimed = replace(in_gaps[0], start=start) if in_gaps and len(sooner) < _MOST_SUGGESTIONS else None
    note = "It would preempt other jobs." if estimate.preempts else ""
    if plan.allocation.min_seconds and not expected_start and start - _FEWEST_SECONDS_SAVED > time.time():
        note = f"{note} A slice may start sooner, in a gap that this estimate does not count.".strip()
    return Forecast(start, sooner[:_MOST_SUGGESTIONS], untimed, note)


def forecast_dry_run(site: Site, request: JobRequest, plan: Plan) -> Forecast:
    """Return the forecast of a job that has not been submitted. A screen that plans as the user types gets none."""
    if request.service or site.is_watching or not site.scheduler.has_queue:
        return Forecast()
    if find_value(plan.directives, "dependency") or "--hold" in plan.directives:
        return Forecast(note="There is no estimate for a job that is held or waits for another.")
    return forecast(site, request, plan, is_queued=False, expected_start=None)


def make_test_script(plan: Plan) -> str:
    """Return an sbatch file that asks for what one task of the plan does, and waits for no other job."""
    return exclusion.make_test_script([line for line in plan.directives if not line.startswith(_OF_THE_WHOLE_JOB)])


def count_own_delay(asked: Resources, partition: Partition, cluster: ClusterFacts) -> int:
    """Return the seconds that Slurm's test adds for a job that waits in this partition.

    The test takes a changed request for a second job behind the first. It spreads each waiting job's CPU time over
    all of the partition's CPUs, and counts whole nodes and whole minutes.
    """
    kinds = cluster.nodes_in([partition])
    all_cpus = sum(kind.count * kind.cpus for kind in kinds)
    if not all_cpus:
        return 0
    node_cpus = all_cpus // sum(kind.count for kind in kinds)
    cpus = max(asked.ranks * (asked.cpus_per_task or 1), (asked.nodes or 1) * node_cpus)
    return cpus * math.ceil((asked.seconds or 0) / 60) // all_cpus * 60


def find_reason(refusal: commands.SlurmRefusal) -> str:
    """Return why sbatch has refused a request, without its prefixes."""
    lines = (line.removeprefix("sbatch: ").removeprefix("error: ") for line in refusal.detail.splitlines())
    return " ".join(lines).replace("allocation failure: ", "")


class _Estimator:
    """Tries requests with `sbatch --test-only`, and counts them."""

    def __init__(self, site: Site, request: JobRequest, plan: Plan, is_queued: bool) -> None:
        self._site = site
        self._request = request
        self._plan = plan
        self._is_queued = is_queued
        self._tests_left = MOST_ESTIMATES

    def _test(self, plan: Plan, partition: str | None = None) -> commands.Estimate | None:
        """Ask about a plan, or about one of its partitions. The test ignores --time-min, so that is its --time."""
        self._tests_left -= 1
        flags = [f"--partition={partition}"] if partition else []
        if plan.allocation.min_seconds:
            flags.append(f"--time={math.ceil(plan.allocation.min_seconds / 60)}")
        estimate = commands.estimate(make_test_script(plan), flags, self._site.environ)
        if estimate is None or not self._is_queued:
            return estimate
        cluster = self._site.cluster()
        own = cluster.partitions_for(self._plan.allocation.partition)[:1]
        if not own or own != cluster.partitions_for(partition or plan.allocation.partition)[:1]:
            return estimate
        start = estimate.start - count_own_delay(self._plan.allocation, own[0], cluster)
        return estimate._replace(start=max(start, int(time.time())))

    def estimate_own_start(self) -> commands.Estimate | None:
        """Return the earliest start among the job's partitions, since Slurm's test stops at the first that fits."""
        asked = self._plan.allocation
        partitions = self._site.cluster().partitions_for(asked.partition) if asked.partition else []
        names = [each.name for each in partitions if (asked.seconds or 0) <= (each.max_seconds or float("inf"))]
        if len(partitions) < 2 or not names:
            return self._test(self._plan)
        estimates = []
        refusals = []
        for name in names[:_MOST_PARTITIONS]:
            try:
                estimates.append(self._test(self._plan, name))
            except commands.SlurmRefusal as refusal:
                refusals.append(refusal)
        if not estimates:
            raise refusals[0]
        return min(filter(None, estimates), default=None)

    def try_alternatives(self) -> Iterator[Sooner]:
        """Yield each other request that passes the checks of a submit, with its start, while tests are left."""
        proposed = alternatives.propose(self._request.spec, self._plan, self._site.cluster())
        for alternative in proposed[: self._tests_left]:
            with log.on_error("another request was refused", InputError, commands.SlurmRefusal):
                if found := self._try(alternative):
                    yield found

    def _revise(self, change: JobSpec) -> Plan:
        return revision.Reviser(self._site, self._request, self._plan, change).revise()

    def _try(self, alternative: Alternative) -> Sooner | None:
        changed = self._revise(alternative.change)
        if alternative.change.time_min and earlier_runs.warn_of_starting_over(self._site.workspace, changed):
            return None
        estimate = self._test(self._revise(alternative.added) if alternative.added else changed)
        if estimate is None or estimate.preempts:  # Nobody is advised to end other people's work.
            return None
        trade = " ".join([alternative.trade, *_describe_added_cost(self._plan, changed)])
        in_place = revision.find_fixed_flag(self._plan, changed) is None
        return Sooner(shlex.join(spell(alternative.change)), estimate.start, trade, in_place)


def _describe_added_cost(before: Plan, after: Plan) -> list[str]:
    if not before.cost or not after.cost or after.cost.hourly <= before.cost.hourly:
        return []
    hourly = money(after.cost.hourly, after.cost.currency)
    return [f"An hour costs up to {hourly}, in place of {money(before.cost.hourly, before.cost.currency)}."]
