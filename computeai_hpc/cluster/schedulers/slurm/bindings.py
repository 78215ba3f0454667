"""The program that asks pyslurm, and prints the same values as Slurm's commands give."""

import os
import sys
from typing import Any

import msgspec
import pyslurm

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind, count_threads, parse_gres
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry, strip_arguments
from computeai_hpc.spec.tasks import Runs, TaskSet


def _read_id(job: Any) -> tuple[str, Runs | None]:
    """Return the job's id as a QueueEntry has it, and the elements that wait under that id."""
    if not job.array_id:
        return str(job.id), None
    waiting = job.array_tasks_waiting
    if not waiting:
        return f"{job.array_id}_{job.array_task_id or 0}", None  # pyslurm gives None for element 0.
    if waiting.startswith("0x"):  # Accounting gives the elements as a bit mask.
        bits = reversed(f"{int(waiting, 16):b}")
        elements = TaskSet.from_numbers(element for element, bit in enumerate(bits) if bit == "1")
    else:
        elements = TaskSet.parse(waiting)
    return f"{job.array_id}_*", elements.runs


def _is_first_component(job: Any) -> bool:
    """Return whether this is a plain job, or the component by which a heterogeneous job goes."""
    return job.heterogeneous_id in (None, job.id)


def _make_entry(job: Any) -> QueueEntry:
    slurm_id, elements = _read_id(job)
    seconds_used = job.run_time or 0
    limit = job.time_limit and job.time_limit * 60
    gpus = {name: gpu.count for name, gpu in job.gpus.items()}
    output = job.standard_output if job.batch_host else ""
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
        seconds_used=seconds_used,
        seconds_left=limit and max(0, limit - seconds_used),
        limit=limit,
        gpus=gpus.get("gpu", sum(gpus.values())),
        batch_host=job.batch_host or "",
        reason="" if job.state_reason == "None" else job.state_reason,
        script=strip_arguments(job.command or ""),
        output=output or "",
    )


def _query_queue() -> list[QueueEntry]:
    jobs = pyslurm.Jobs.load().values()
    return [_make_entry(job) for job in jobs if job.user_id == os.getuid() and _is_first_component(job)]


def _query_states(slurm_ids: list[str]) -> dict[str, str]:
    if not slurm_ids:
        return {}
    jobs = pyslurm.db.Jobs.load(pyslurm.db.JobFilter(ids=list(map(int, slurm_ids))))
    states: dict[str, str] = {}
    for job in filter(_is_first_component, jobs.values()):
        slurm_id, elements = _read_id(job)
        states |= dict.fromkeys(QueueEntry(id=slurm_id, elements=elements, state=job.state).ids, job.state)
    return states


def _make_node_kind(node: Any) -> NodeKind:
    gres = ",".join(f"{name}:{count}" for name, count in node.configured_gres.items())
    return NodeKind(
        cpus=node.effective_cpus or node.total_cpus,
        threads=count_threads(node.total_cpus, node.sockets * node.cores_per_socket, node.threads_per_core),
        architecture=node.architecture or "",
        memory_mb=(node.real_memory or 1) - (node.memory_reserved_for_system or 0),
        gpus=tuple(parse_gres(gres, "gpu")),
        shards=sum(count for _, count in parse_gres(gres, "shard")),
        features=tuple(node.available_features),
        partitions=tuple(node.partitions),
    )


def _answer(question: str, slurm_ids: list[str]) -> object:
    if question == "queue":
        return _query_queue()
    if question == "states":
        return _query_states(slurm_ids)
    return [_make_node_kind(node) for node in pyslurm.Nodes.load().values()]


def main() -> None:
    """Print the answer to the question on the command line as JSON: queue, states ID..., or nodes."""
    question, *slurm_ids = sys.argv[1:]
    sys.stdout.buffer.write(msgspec.json.encode(_answer(question, slurm_ids)))
