"""Report a deployment's state, from the records of its jobs and of its servers."""

from collections import Counter
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.status import advice
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.serving.deployments import service_jobs
from computeai_hpc.serving.deployments.service_jobs import CurrentJob
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import (
    BUCKETS_PER_DOUBLING,
    Kind,
    RequestCounts,
    Revision,
    Server,
)
from computeai_hpc.storage.workspace.records import Limit

State = Literal["PENDING", "STARTING", "READY", "FAILED", "STOPPED"]
_ANSWERS = "It answers requests."
_WITHOUT_ROOM = "If there is no room for both jobs, use `deployments stop` and then `start`."


class ServerStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One server of a deployment that is still alive."""

    replica: int
    state: str
    url: str
    model: str | None
    slurm_id: str | None


class DeploymentStatus(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that `deployments show` knows of a deployment. Its fields are those of --json."""

    name: str
    id: str
    kind: Kind
    engine: str
    state: State
    summary: str
    url: str | None
    model: str  # the one that answers, else the one that will
    updating_to: str | None
    problem: str | None  # why the newest revision does not load
    job: str
    slurm_ids: list[str]
    replicas: int
    ready: int
    failed_replicas: int
    is_stuck: bool  # A replica of its new job has ended, so the earlier job will not leave.
    servers: list[ServerStatus]
    inputs: list[Tensor]
    outputs: list[Tensor]
    max_batch_size: int | None
    example_route: str  # A request to this, with `example_body` if there is one, succeeds.
    example_body: str | None
    requests: int
    errors: int
    unauthorised: int
    latency_ms: dict[str, float]  # p50, p90 and p99, within 5%
    mean_batch_size: float | None
    keys: int
    ca_certificate: str | None
    idle_timeout: int | None
    total_time: int | None
    created: float
    warnings: list[str]
    shared_as: str | None = None  # The members of its project call it by this name.
    notes: list[str] = []  # These are about a job that has just been submitted.

    @property
    def can_chat(self) -> bool:
        """Return whether this is a language model, which `chat` can talk to by the deployment's name."""
        return get_kind(self.kind).can_chat

    @property
    def takes_tensors(self) -> bool:
        """Return whether `predict` can call the deployment."""
        return get_kind(self.kind).uses_triton

    @property
    def use_command(self) -> str:
        """Return the command that is the easiest way to call the deployment: predict, chat or connect."""
        return get_kind(self.kind).use_command

    @property
    def news(self) -> str:
        """Return what to tell somebody who waits for the deployment."""
        if self.updating_to and self.summary == _ANSWERS:
            return f"Loading {self.updating_to}."
        return self.summary

    @property
    def is_settled(self) -> bool:
        """Return whether there is nothing more to wait for."""
        return self.is_over or (self.state == "READY" and (not self.updating_to or self.is_stuck))

    @property
    def is_over(self) -> bool:
        return self.state in ("FAILED", "STOPPED")


def _find_percentiles(buckets: dict[int, int]) -> dict[str, float]:
    """Return p50, p90 and p99 in milliseconds, from the number of requests in each bucket of latency."""
    total = sum(buckets.values())
    percentiles: dict[str, float] = {}
    seen = 0
    for bucket, count in sorted(buckets.items()):
        seen += count
        milliseconds = 2 ** ((bucket + 0.5) / BUCKETS_PER_DOUBLING) / 1000
        for percent in (50, 90, 99):
            if 100 * seen >= percent * total:
                percentiles.setdefault(f"p{percent}", float(f"{milliseconds:.3g}"))
    return percentiles


def _find_state(
    folder: DeploymentFolder, current: CurrentJob, alive: list[Server], problem: str | None
) -> tuple[State, str]:
    """Return the deployment's state, and a sentence that explains it."""
    job = current.status
    deployment = folder.read()
    kind = get_kind(deployment.kind)
    if any(server.is_ready for server in alive):
        obstacle = _describe_obstacle(job, alive)
        return "READY", f"{_ANSWERS} {obstacle} {_WITHOUT_ROOM}" if obstacle else _ANSWERS
    if deployment.in_foreground:
        return "STOPPED", "It runs only in the foreground."
    if job is None:
        return "STOPPED", "Its job has been removed."
    if problem and not current.is_usable:
        return "FAILED", kind.load_failure_text
    if job.state == "RUNNING":
        return "STARTING", kind.starting_text
    if job.is_over:
        return _explain_end(folder, job)
    return "PENDING", _describe_wait(job)


def _describe_wait(job: JobStatus) -> str:
    return f"It waits: {advice.waiting_for(job.reason)}." if job.reason else "Its job is about to start."


def _explain_end(folder: DeploymentFolder, job: JobStatus) -> tuple[State, str]:
    if folder.is_idle(job.id):
        return "STOPPED", "No request came within its idle timeout."
    if job.state == "COMPLETED" or job.limit is Limit.TOTAL_TIME:
        return "STOPPED", "It has used its total time."
    if job.state == "CANCELLED":
        return "STOPPED", "Its job was cancelled, as `deployments stop` does."
    return "FAILED", job.summary


def _describe_obstacle(job: JobStatus | None, alive: list[Server]) -> str | None:
    """Return a sentence on a job that must start before an update can end, if there is such a job."""
    if job and job.state == "PENDING" and job.reason:
        return f"Its next job waits: {advice.waiting_for(job.reason)}."
    if job and _is_partly_replaced(job, alive):
        return "Its earlier job serves until all new replicas do, and some still wait."
    if any(server.is_ready and server.awaits_successor for server in alive):
        return "The new model does not fit beside the old one, so it gets a job of its own."
    return None


def _is_partly_replaced(job: JobStatus, alive: list[Server]) -> bool:
    has_two_jobs = len({server.job for server in alive}) > 1
    return has_two_jobs and any(task.state == "PENDING" for task in job.tasks)


def _may_be_running(server: Server, job: JobStatus | None) -> bool:
    """Return whether the records of a server's job leave room for that server to be running."""
    if job is None or job.is_over:
        return False
    by_replica = {task.task: task.attempts for task in job.tasks} or {0: job.attempts}
    # An attempt that has a successor looks "lost", though it serves until that successor is ready.
    attempts = by_replica.get(server.replica, [])
    return all(attempt.cause in (None, "lost") for attempt in attempts if attempt.number == server.attempt)


def _list_alive(folder: DeploymentFolder, current: CurrentJob, servers: list[Server]) -> list[Server]:
    reporting = [server for server in servers if server.is_alive]
    if folder.read().in_foreground:
        return reporting
    return [server for server in reporting if _may_be_running(server, current.statuses.get(server.job or folder.id))]


def _find_problem(folder: DeploymentFolder, current: CurrentJob, newest: int) -> str | None:
    """Return why the newest revision does not serve, if it has been given up."""
    verdict = folder.verdict(newest)
    if verdict and verdict.problem:
        return verdict.problem
    job = current.statuses.get(folder.get_job(folder.revision(newest)).id)
    if job and job.is_over and not current.is_over and newest > current.number:
        return f"its job {job.name} is {job.state}. {job.summary}"
    return None


def _describe_rejection(folder: DeploymentFolder, current: CurrentJob, newest: int, problem: str) -> str:
    revision = folder.revision(newest)
    text = f"{revision.model} cannot be served: {problem}"
    job = current.statuses.get(folder.get_job(revision).id)
    if job and job is not current.status:
        text += f"\nThat was its job {job.name}, which `computeai logs` takes."
    return text


def _list_warnings(job: JobStatus | None, ready: list[Server]) -> list[str]:
    tasks = job.tasks if job else []
    found = [f"Replica {task.task} has failed: computeai why {task.name}" for task in tasks if task.state == "FAILED"]
    if job and job.query_error:
        found.append(f"Slurm cannot be reached: {job.query_error}")
    return [*found, *dict.fromkeys(warning for server in ready for warning in server.warnings)]


def _read_total_time(site: Site, job: JobStatus | None) -> int | None:
    if job is None or not job.scheduler:
        return None
    return next(JobRef(site.workspace.job(job.id)).task_records()).plan.recovery.total_seconds


def _sort_ready(alive: list[Server]) -> list[Server]:
    """Return the servers that answer, with the one to call first at the front."""
    ready = (server for server in alive if server.is_ready)
    return sorted(ready, key=lambda server: (-server.revision, server.replica, -server.attempt))


class _Condition(NamedTuple):
    state: State
    summary: str
    problem: str | None
    warnings: list[str]


def _assess(folder: DeploymentFolder, current: CurrentJob, servers: list[Server], alive: list[Server]) -> _Condition:
    """Return the deployment's state, with whatever is wrong."""
    newest = folder.revision_numbers()[0]
    problem = _find_problem(folder, current, newest)
    state, summary = _find_state(folder, current, alive, problem)
    warnings = _list_warnings(current.status, _sort_ready(alive))
    if state == "FAILED" and servers:
        last_server = max(servers, key=lambda server: server.time)
        if last_server.problem:
            problem = last_server.problem
            summary = get_kind(folder.read().kind).load_failure_text
    if problem and state != "FAILED":
        warnings.insert(0, _describe_rejection(folder, current, newest, problem))
    return _Condition(state, summary, problem, warnings)


def _find_revision_in_service(current: CurrentJob, ready: list[Server]) -> int:
    """Return the revision that still answers during an update, or else the current one."""
    return next((server.revision for server in ready if server.revision != current.number), current.number)


def _is_stuck(folder: DeploymentFolder, current: CurrentJob, in_service: Revision, problem: str | None) -> bool:
    if problem or not _count_ended_replicas(current.status):
        return False
    return folder.get_job(in_service).id != current.job.id


def _find_mean_batch_size(counts: RequestCounts) -> float | None:
    return round(counts.inferences / counts.batches, 2) if counts.batches else None


def _count_ended_replicas(job: JobStatus | None) -> int:
    return sum(task.state not in ("PENDING", "RUNNING") for task in job.tasks) if job else 0


def _report_server(folder: DeploymentFolder, server: Server) -> ServerStatus:
    model = folder.revision(server.revision).model if server.revision else None
    return ServerStatus(
        replica=server.replica, state=server.state, url=server.url, model=model, slurm_id=server.slurm_id
    )


def _sum_counts(servers: list[Server]) -> RequestCounts:
    total = RequestCounts()
    latencies = Counter[int]()
    for server in servers:
        total.requests += server.tally.requests
        total.errors += server.tally.errors
        total.refused += server.tally.refused
        total.inferences += server.tally.inferences
        total.batches += server.tally.batches
        latencies.update(server.tally.latencies)
    total.latencies = latencies
    return total


def report_deployment(site: Site, folder: DeploymentFolder, fresh: bool = False) -> DeploymentStatus:
    """Return a deployment's status. With `fresh`, no cached answer of Slurm's is used."""
    current = service_jobs.find_current(site, folder, fresh)
    job = current.status
    servers = folder.read_servers(recent=False)
    alive = _list_alive(folder, current, servers)
    ready = _sort_ready(alive)
    shown = next(iter(ready), None)
    in_service = _find_revision_in_service(current, ready)
    revision = folder.revision(in_service)
    # The server whose address is shown decides which authority a caller needs.
    shown_job = folder.get_job(folder.revision(shown.revision)) if shown else current.job
    deployment = folder.get_settings(shown_job)
    kind = get_kind(deployment.kind)
    condition = _assess(folder, current, servers, alive)
    counts = _sum_counts(servers)
    example = kind.make_example(deployment.name, revision, shown)
    shared_as = f"{deployment.project}:{deployment.name}@{deployment.owner}"
    return DeploymentStatus(
        name=deployment.name,
        id=deployment.id,
        kind=kind.name,
        engine=kind.find_engine_name(revision),
        state=condition.state,
        summary=condition.summary,
        url=shown.url if shown else None,
        model=revision.model,
        updating_to=folder.revision(current.number).model if current.number != in_service else None,
        problem=condition.problem,
        job=job.name if job else "",
        slurm_ids=job.slurm_ids if job else [],
        replicas=current.job.replicas,
        ready=len({server.replica for server in ready}),
        failed_replicas=_count_ended_replicas(job),
        is_stuck=_is_stuck(folder, current, revision, condition.problem),
        servers=[_report_server(folder, server) for server in alive],
        inputs=revision.usage.inputs,
        outputs=revision.usage.outputs,
        max_batch_size=kind.find_max_batch_size(revision, shown),
        example_route=example.route,
        example_body=example.body,
        requests=counts.requests,
        errors=counts.errors,
        unauthorised=counts.refused,
        latency_ms=_find_percentiles(counts.latencies),
        mean_batch_size=_find_mean_batch_size(counts),
        keys=len(folder.read_keys()),
        ca_certificate=str(folder.authority) if deployment.tls == "own" else None,
        idle_timeout=deployment.idle_seconds,
        total_time=_read_total_time(site, job),
        created=deployment.time,
        warnings=condition.warnings,
        shared_as=shared_as if deployment.project_folder and deployment.tls else None,
    )
