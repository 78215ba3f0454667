"""How a deployment stands."""

from collections import Counter
from typing import Literal

import msgspec

from computeai_hpc.gateway import repository
from computeai_hpc.gateway.records import BUCKETS_PER_DOUBLING, DeploymentFolder, Kind, Server
from computeai_hpc.jobs import advice
from computeai_hpc.jobs import status as job_status
from computeai_hpc.jobs.addresses import Address
from computeai_hpc.jobs.status import JobStatus
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.workspace.records import Limit

State = Literal["PENDING", "STARTING", "READY", "FAILED", "STOPPED"]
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
    servers: list[ServerStatus]
    inputs: list[Tensor]
    outputs: list[Tensor]
    max_batch_size: int | None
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

    @property
    def is_over(self) -> bool:
        return self.state in ("FAILED", "STOPPED")


def percentiles(buckets: Counter[int]) -> dict[str, float]:
    found, seen = dict[str, float](), 0
    for bucket, count in sorted(buckets.items()):
        seen += count
        for share in (share for share in (50, 90, 99) if 100 * seen >= share * buckets.total()):
            found.setdefault(f"p{share}", float(f"{2 ** ((bucket + 0.5) / BUCKETS_PER_DOUBLING) / 1000:.3g}"))
    return found


def _state(
    folder: DeploymentFolder, job: JobStatus | None, alive: list[Server], problem: str | None
) -> tuple[State, str]:
    if folder.read().in_foreground:
        return (
            ("READY", "It answers requests.")
            if any(s.is_ready for s in alive)
            else ("STOPPED", "It runs only in the foreground.")
        )
    if job is None:
        return "STOPPED", "Its job has been removed."
    if not job.is_over and any(server.is_ready for server in alive):
        return "READY", "It answers requests."
    if problem and not folder.usable_revisions():
        return "FAILED", _NOT_LOADED[folder.read().kind == "http"]
    if job.state == "RUNNING":
        return (
            "STARTING",
            "Triton is loading the model." if folder.read().kind == "triton" else "Its server is starting.",
        )
    if not job.is_over:
        return "PENDING", f"It waits: {advice.waiting_for(job.reason)}." if job.reason else "Its job is about to start."
    if folder.idle.exists():
        return "STOPPED", "No request came within its idle timeout."
    if job.state == "COMPLETED" or job.limit is Limit.TOTAL_TIME:
        return "STOPPED", "It has used its total time."
    return (
        ("STOPPED", "Its job was cancelled, as `deployments stop` does.")
        if job.state == "CANCELLED"
        else ("FAILED", job.summary)
    )


def of(site: Site, folder: DeploymentFolder, fresh: bool = False) -> DeploymentStatus:
    deployment, address = folder.read(), Address(site.workspace.job(folder.id))
    job = job_status.of(site, address, fresh) if address.job.path.exists() else None
    servers, numbers = folder.read_servers(recent=False), folder.revision_numbers()
    attempts = ({task.task: task.attempts for task in job.tasks} or {0: job.attempts}) if job else {}
    # Only the last attempt is known to run, or else the one whose successor it is.
    ended = {f"{i}-{a.number}" for i, own in attempts.items() for a in own if a.cause not in (None, "lost")}
    alive = [
        s
        for s in servers
        if s.is_alive and s.id not in ended and (not job.is_over if job else deployment.in_foreground)
    ]
    ready = sorted(
        (server for server in alive if server.is_ready), key=lambda server: (server.replica, -server.attempt)
    )
    verdict, wanted = folder.verdict(numbers[0]), (folder.usable_revisions() or numbers)[0]
    problem, in_service = (
        verdict.problem if verdict else None,
        next((s.revision for s in ready if s.revision != wanted), wanted),
    )
    revision, (state, summary) = folder.revision(in_service), _state(folder, job, alive, problem)
    if state == "FAILED" and servers and (last := max(servers, key=lambda server: server.time)).problem:
        problem, summary = last.problem, _NOT_LOADED[folder.read().kind == "http"]
    tallies = [server.tally for server in servers]
    batches, is_given = (
        sum(tally.batches for tally in tallies),
        revision.format == "repository" or deployment.kind != "triton",
    )
    failed = [f"{problem and folder.revision(numbers[0]).model} cannot be served: {problem}"] * bool(
        problem and state != "FAILED"
    )
    failed += [
        f"Replica {task.task} has failed: computeai why {task.name}"
        for task in (job.tasks if job else [])
        if task.state == "FAILED"
    ]
    stale = [f"Slurm cannot be reached: {job.query_error}"] if job and job.query_error else []
    return DeploymentStatus(
        name=deployment.name,
        id=deployment.id,
        kind=deployment.kind,
        engine=revision.command.engine if revision.command else "triton" * (deployment.kind == "triton"),
        state=state,
        summary=summary,
        url=ready[0].url if ready else None,
        model=revision.model,
        updating_to=folder.revision(wanted).model if wanted != in_service else None,
        problem=problem,
        job=job.name if job else "",
        slurm_ids=job.slurm_ids if job else [],
        replicas=deployment.replicas,
        ready=len({server.replica for server in ready}),
        servers=[
            ServerStatus(
                replica=s.replica,
                state=s.state,
                url=s.url,
                model=folder.revision(s.revision).model if s.revision else None,
                slurm_id=s.slurm_id,
            )
            for s in alive
        ],
        inputs=revision.usage.inputs,
        outputs=revision.usage.outputs,
        max_batch_size=None if is_given else revision.batching.max_batch_size * repository.is_batched(revision),
        requests=sum(tally.requests for tally in tallies),
        errors=sum(tally.errors for tally in tallies),
        unauthorised=sum(tally.refused for tally in tallies),
        latency_ms=percentiles(sum((Counter(tally.latencies) for tally in tallies), Counter[int]())),
        mean_batch_size=round(sum(tally.inferences for tally in tallies) / batches, 2) if batches else None,
        keys=len(folder.read_keys()),
        ca_certificate=str(folder.authority) if deployment.tls == "own" else None,
        idle_timeout=deployment.idle_seconds,
        total_time=next(address.histories()).plan.recovery.total_seconds if job and job.scheduler else None,
        created=deployment.time,
        warnings=[*failed, *stale, *dict.fromkeys(warning for server in ready for warning in server.warnings)],
    )
