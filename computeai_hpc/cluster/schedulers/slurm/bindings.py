"""The program that asks pyslurm, and prints the same values as Slurm's commands give."""

import os
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import pyslurm

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind, gres_of, threads_of
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry, script_of
from computeai_hpc.spec.tasks import Runs, TaskSet


def _identity(job: Any) -> tuple[str, Runs | None]:
    if not job.array_id:
        return str(job.id), None
    if not (waiting := job.array_tasks_waiting):
        return f"{job.array_id}_{job.array_task_id or 0}", None  # pyslurm gives None for 0
    if waiting.startswith("0x"):  # from accounting
        bits = enumerate(reversed(f"{int(waiting, 16):b}"))
        return f"{job.array_id}_*", TaskSet.from_numbers(at for at, bit in bits if bit == "1").runs
    return f"{job.array_id}_*", TaskSet.parse(waiting).runs


def _leads(job: Any) -> bool:
    """A heterogeneous job goes by its first part."""
    return job.heterogeneous_id in (None, job.id)


def _entry(job: Any) -> QueueEntry:
    (slurm_id, elements), limit = _identity(job), job.time_limit and job.time_limit * 60
    gpus = {name: gpu.count for name, gpu in job.gpus.items()}
    return QueueEntry(
        id=slurm_id,
        elements=elements,
        own_id=str(job.id),
        name=job.name or "",
        state=job.state,
        restarts=job.requeue_count,
        submit_time=job.submit_time,
        start_time=job.start_time,
        end_time=job.end_time,
        preempt_time=job.preempt_time,
        seconds_used=job.run_time or 0,
        seconds_left=limit and max(0, limit - (job.run_time or 0)),
        limit=limit,
        gpus=gpus.get("gpu", sum(gpus.values())),
        batch_host=job.batch_host or "",
        reason="" if job.state_reason == "None" else job.state_reason,
        script=script_of(job.command or ""),
        output=job.standard_output or "" if job.batch_host else "",
    )


def _queue() -> list[QueueEntry]:
    jobs = pyslurm.Jobs.load().values()
    return [_entry(job) for job in jobs if job.user_id == os.getuid() and _leads(job)]


def _states(slurm_ids: list[str]) -> dict[str, str]:
    states: dict[str, str] = {}
    jobs = pyslurm.db.Jobs.load(pyslurm.db.JobFilter(ids=list(map(int, slurm_ids)))).values() if slurm_ids else []
    for job in (job for job in jobs if _leads(job)):
        slurm_id, elements = _identity(job)
        states |= dict.fromkeys(QueueEntry(id=slurm_id, elements=elements, state=job.state).ids, job.state)
    return states


def _kind(node: Any) -> NodeKind:
    gres = ",".join(f"{name}:{count}" for name, count in node.configured_gres.items())
    return NodeKind(
        cpus=node.effective_cpus or node.total_cpus,
        threads=threads_of(node.total_cpus, node.sockets * node.cores_per_socket, node.threads_per_core),
        architecture=node.architecture or "",
        memory_mb=(node.real_memory or 1) - (node.memory_reserved_for_system or 0),
        gpus=tuple(gres_of(gres, "gpu")),
        shards=sum(count for _, count in gres_of(gres, "shard")),
        features=tuple(node.available_features),
        partitions=tuple(node.partitions),
    )


def main() -> None:
    question, *slurm_ids = sys.argv[1:]
    answers: dict[str, Callable[[], object]] = {
        "queue": _queue,
        "states": lambda: _states(slurm_ids),
        "nodes": lambda: list(map(_kind, pyslurm.Nodes.load().values())),
    }
    sys.stdout.buffer.write(msgspec.json.encode(answers[question]()))
