"""How a deployment stands."""

from collections import Counter
from typing import Literal

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.status import advice
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.serving.deployments import service_jobs
from computeai_hpc.serving.deployments.service_jobs import Current
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.serving.gateway.triton import repository
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import (
    BUCKETS_PER_DOUBLING,
    Deployment,
    Kind,
    RequestCounts,
    Revision,
    Server,
)
from computeai_hpc.storage.workspace.records import Limit

State = Literal["PENDING", "STARTING", "READY", "FAILED", "STOPPED"]
_ANSWERS = "It answers requests."
_WITHOUT_ROOM = "If there is no room for both jobs, use `deployments stop` and then `start`."
_NOT_LOADED = ("Its model cannot be loaded.", "Its command does not come up.")


class ServerStatus(msgspec.Struct, frozen=True, kw_only=True):
    replica: int
    state: str
    url: str
    model: str | None
    slurm_id: str | None


class DeploymentStatus(msgspec.Struct, frozen=True, kw_only=True):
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
        """Return what somebody who waits for it should hear."""
        if self.updating_to and self.summary == _ANSWERS:
            return f"Loading {self.updating_to}."
        return self.summary

    @property
    def is_settled(self) -> bool:
        """Say whether there is nothing more to wait for."""
        return self.is_over or (self.state == "READY" and (not self.updating_to or self.is_stuck))

    @property
    def is_over(self) -> bool:
        return self.state in ("FAILED", "STOPPED")


def percentiles(buckets: Counter[int]) -> dict[str, float]:
    found = dict[str, float]()
    seen = 0
    for bucket, count in sorted(buckets.items()):
        seen += count
        for share in (share for share in (50, 90, 99) if 100 * seen >= share * buckets.total()):
            found.setdefault(f"p{share}", float(f"{2 ** ((bucket + 0.5) / BUCKETS_PER_DOUBLING) / 1000:.3g}"))
    return found


def _state(folder: DeploymentFolder, now: Current, alive: list[Server], problem: str | None) -> tuple[State, str]:
    job = now.status
    deployment = folder.read()
    if any(server.is_ready for server in alive):
        return "READY", _ANSWERS + _next_job(job, alive)
    if deployment.in_foreground:
        return "STOPPED", "It runs only in the foreground."
    if job is None:
        return "STOPPED", "Its job has been removed."
    if problem and not now.is_usable:
        return "FAILED", _NOT_LOADED[deployment.kind == "http"]
    if job.state == "RUNNING":
        return "STARTING", "Triton is loading the model." if deployment.kind == "triton" else "Its server is starting."
    if not job.is_over:
        return "PENDING", f"It waits: {advice.waiting_for(job.reason)}." if job.reason else "Its job is about to start."
    return _ended(folder, job)


def _ended(folder: DeploymentFolder, job: JobStatus) -> tuple[State, str]:
    if folder.is_idle(job.id):
        return "STOPPED", "No request came within its idle timeout."
    if job.state == "COMPLETED" or job.limit is Limit.TOTAL_TIME:
        return "STOPPED", "It has used its total time."
    if job.state == "CANCELLED":
        return "STOPPED", "Its job was cancelled, as `deployments stop` does."
    return "FAILED", job.summary


def _next_job(job: JobStatus | None, alive: list[Server]) -> str:
    """Return a sentence on a job that must start before an update can end, if there is one."""
    if job and job.state == "PENDING" and job.reason:
        return f" Its next job waits: {advice.waiting_for(job.reason)}. {_WITHOUT_ROOM}"
    if job and len({server.job for server in alive}) > 1 and any(task.state == "PENDING" for task in job.tasks):
        return f" Its earlier job serves until all new replicas do, and some still wait. {_WITHOUT_ROOM}"
    if any(server.is_ready and server.awaits_successor for server in alive):
        return f" The new model does not fit beside the old one, so it gets a job of its own. {_WITHOUT_ROOM}"
    return ""


def _alive(folder: DeploymentFolder, now: Current, servers: list[Server]) -> list[Server]:
    if folder.read().in_foreground:
        return [server for server in servers if server.is_alive]
    running = {job_id: job for job_id, job in now.statuses.items() if not job.is_over}
    # Only the last attempt is known to run, or else the one whose successor it is.
    ended = {
        (job_id, replica, attempt.number)
        for job_id, job in running.items()
        for replica, attempts in ({task.task: task.attempts for task in job.tasks} or {0: job.attempts}).items()
        for attempt in attempts
        if attempt.cause not in (None, "lost")
    }
    places = ((server, server.job or folder.id) for server in servers if server.is_alive)
    return [one for one, job_id in places if job_id in running and (job_id, one.replica, one.attempt) not in ended]


def _problem(folder: DeploymentFolder, now: Current, newest: int) -> str | None:
    """Return why the newest revision does not serve, if it has been given up."""
    if (verdict := folder.verdict(newest)) and verdict.problem:
        return verdict.problem
    job = now.statuses.get(folder.job_of(folder.revision(newest)).id)
    if job and job.is_over and not now.is_over and newest > now.number:
        return f"its job {job.name} is {job.state}. {job.summary}"
    return None


def _rejection(folder: DeploymentFolder, now: Current, newest: int, problem: str) -> str:
    revision = folder.revision(newest)
    text = f"{revision.model} cannot be served: {problem}"
    if (job := now.statuses.get(folder.job_of(revision).id)) and job is not now.status:
        text += f"\nThat was its job {job.name}, which `computeai logs` takes."
    return text


def _warnings(job: JobStatus | None, ready: list[Server]) -> list[str]:
    tasks = job.tasks if job else []
    found = [f"Replica {task.task} has failed: computeai why {task.name}" for task in tasks if task.state == "FAILED"]
    if job and job.query_error:
        found.append(f"Slurm cannot be reached: {job.query_error}")
    return [*found, *dict.fromkeys(warning for server in ready for warning in server.warnings)]


def _example(deployment: Deployment, revision: Revision, ready: list[Server]) -> tuple[str, str | None]:
    if deployment.kind == "http" and revision.command:
        return revision.command.health, None
    if deployment.kind != "triton":
        return "/v1/models", None
    if ready and ready[0].typed_request:
        return f"/v2/models/{deployment.name}/infer", ready[0].typed_request
    return "/v2/health/ready" if revision.format == "repository" else f"/v2/models/{deployment.name}", None


def _max_batch_size(deployment: Deployment, revision: Revision, ready: list[Server]) -> int | None:
    if revision.format == "repository" or deployment.kind != "triton":
        return None
    if ready and ready[0].max_batch_size is not None:
        return ready[0].max_batch_size
    return revision.batching.max_batch_size if repository.may_batch(revision) else 0


def _total_time(site: Site, job: JobStatus | None) -> int | None:
    if job is None or not job.scheduler:
        return None
    return next(JobRef(site.workspace.job(job.id)).histories()).plan.recovery.total_seconds


def _ready(alive: list[Server]) -> list[Server]:
    """Return those that answer, with the one to call first at the front."""
    ready = (server for server in alive if server.is_ready)
    return sorted(ready, key=lambda server: (-server.revision, server.replica, -server.attempt))


def _last_problem(servers: list[Server]) -> str | None:
    return max(servers, key=lambda server: server.time).problem if servers else None


def _ended_replicas(job: JobStatus | None) -> int:
    return sum(task.state not in ("PENDING", "RUNNING") for task in job.tasks) if job else 0


def _of_server(folder: DeploymentFolder, server: Server) -> ServerStatus:
    model = folder.revision(server.revision).model if server.revision else None
    return ServerStatus(
        replica=server.replica, state=server.state, url=server.url, model=model, slurm_id=server.slurm_id
    )


def _total(servers: list[Server]) -> RequestCounts:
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
    now = service_jobs.current(site, folder, fresh)
    job = now.status
    servers = folder.read_servers(recent=False)
    alive = _alive(folder, now, servers)
    ready = _ready(alive)
    in_service = next((server.revision for server in ready if server.revision != now.number), now.number)
    revision = folder.revision(in_service)
    # The address that is shown decides which authority a caller needs.
    deployment = folder.settings_of(folder.job_of(folder.revision(ready[0].revision)) if ready else now.job)
    newest = folder.revision_numbers()[0]
    problem = _problem(folder, now, newest)
    state, summary = _state(folder, now, alive, problem)
    if state == "FAILED" and (last_words := _last_problem(servers)):
        problem = last_words
        summary = _NOT_LOADED[deployment.kind == "http"]
    warnings = _warnings(job, ready)
    if problem and state != "FAILED":
        warnings.insert(0, _rejection(folder, now, newest, problem))
    traffic = _total(servers)
    example_route, example_body = _example(deployment, revision, ready)
    return DeploymentStatus(
        name=deployment.name,
        id=deployment.id,
        kind=deployment.kind,
        engine=revision.command.engine if revision.command else "triton" * (deployment.kind == "triton"),
        state=state,
        summary=summary,
        url=ready[0].url if ready else None,
        model=revision.model,
        updating_to=folder.revision(now.number).model if now.number != in_service else None,
        problem=problem,
        job=job.name if job else "",
        slurm_ids=job.slurm_ids if job else [],
        replicas=now.job.replicas,
        ready=len({server.replica for server in ready}),
        failed_replicas=_ended_replicas(job),
        is_stuck=bool(_ended_replicas(job)) and not problem and folder.job_of(revision).id != now.job.id,
        servers=[_of_server(folder, server) for server in alive],
        inputs=revision.usage.inputs,
        outputs=revision.usage.outputs,
        max_batch_size=_max_batch_size(deployment, revision, ready),
        example_route=example_route,
        example_body=example_body,
        requests=traffic.requests,
        errors=traffic.errors,
        unauthorised=traffic.refused,
        latency_ms=percentiles(Counter(traffic.latencies)),
        mean_batch_size=round(traffic.inferences / traffic.batches, 2) if traffic.batches else None,
        keys=len(folder.read_keys()),
        ca_certificate=str(folder.authority) if deployment.tls == "own" else None,
        idle_timeout=deployment.idle_seconds,
        total_time=_total_time(site, job),
        created=deployment.time,
        warnings=warnings,
    )
