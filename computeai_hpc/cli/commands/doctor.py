"""Show what was found about this cluster, and test it.

computeai doctor --test
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click
import msgspec

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.following import wait_for
from computeai_hpc.cli.options import json_option
from computeai_hpc.cli.output import print_fields, print_json, print_result, print_status, print_table
from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.client.doctor import Examination
from computeai_hpc.common.units import format_duration, slurm_size
from computeai_hpc.spec.command_line import job_options, make_spec
from computeai_hpc.spec.job import JobSpec

if TYPE_CHECKING:
    from computeai_hpc.client.types import ClusterFacts

_TEST_JOB_OPTIONS = (
    "project", "flavor", "nodes", "gpus", "gpus_per_node", "clusters", "partition", "account", "qos", "constraint",
    "python", "module", "conda",
)  # fmt: skip


class _TestJobResult(msgspec.Struct, frozen=True):
    passed: bool
    detail: str


@click.command()
@click.option("--test", is_flag=True, help="Also run a tiny test job, with the resources given below.")
@job_options(only=_TEST_JOB_OPTIONS)
@json_option
def doctor(test: bool, as_json: bool, **job_values: Any) -> None:
    """Show what was found about this cluster and your settings, and where each value came from."""
    client = get_client()
    examination = client.cluster.examine(current_folder())
    if not as_json:
        _print_examination(examination)
    result = _run_test_job(client, make_spec(job_values)) if test else None
    if as_json:
        print_json(msgspec.structs.asdict(examination) | {"test": result})
    elif result:
        verdict = "passed" if result.passed else "failed"
        print_result(f"The test job {verdict}: {result.detail}")
    if result and not result.passed:
        sys.exit(1)


def _print_examination(examination: Examination) -> None:
    print_result(f"computeai {examination.version}")
    queries = examination.queries
    site = examination.settings["site"]
    print_fields(
        [
            ("scheduler", _format_scheduler(examination.cluster)),
            ("queries", queries and f"by {queries.value} ({queries.source})"),
            ("site", f"{site.value} ({site.source})"),
            ("workspace", f"{examination.workspace.value} ({examination.workspace.source})"),
            ("durable", examination.durable),
            ("settings", _format_changed_settings(examination)),
            ("policy", "\n".join(examination.policy)),
        ]
    )
    if examination.cluster:
        print_result()
        _print_partitions(examination.cluster)
    for warning in examination.warnings:
        print_result(f"warning: {warning}")


def _format_scheduler(cluster: ClusterFacts | None) -> str:
    if cluster is None:
        return "none: jobs run as local processes, without Slurm"
    accounting = "with accounting" if cluster.accounting else "without accounting"
    return f"Slurm {cluster.version} on {cluster.name}, {accounting}"


def _format_changed_settings(examination: Examination) -> str:
    changed = {
        key: setting for key, setting in examination.settings.items() if setting.source != "built-in" and key != "site"
    }
    changed |= examination.defaults
    return "\n".join(f"{key} = {setting.value} ({setting.source})" for key, setting in changed.items())


def _print_partitions(cluster: ClusterFacts) -> None:
    rows = []
    for partition in cluster.partitions:
        name = f"{partition.name}*" if partition.default else partition.name
        time_limit = format_duration(partition.max_seconds) if partition.max_seconds else None
        preemption = partition.preempt_mode.lower()
        if partition.grace_seconds:
            preemption += f", {partition.grace_seconds}s grace"
        for nodes in cluster.nodes_in([partition]):
            gpus = ", ".join(f"{gpu_type or 'gpu'}:{count}" for gpu_type, count in nodes.gpus)
            memory = slurm_size(nodes.memory_mb)
            rows.append((name, time_limit, preemption, nodes.count, nodes.cpus, memory, gpus or None))
    print_table(("PARTITION", "TIME LIMIT", "PREEMPTION", "NODES", "CPUS", "MEMORY", "GPUS"), rows)


def _run_test_job(client: Client, resources: JobSpec) -> _TestJobResult:
    """Run the test job, and delete it if it passes."""
    job_id = new_job_id()
    submitted = client.cluster.submit_proof(msgspec.structs.replace(resources, name=f"doctor-{job_id[-7:]}"), job_id)
    print_status(f"Waiting for {submitted.name}: {submitted.plan.allocation.describe()}")
    status = wait_for(client, job_id, submitted.name)
    if status.state != "COMPLETED":
        return _TestJobResult(passed=False, detail=f"{status.summary} Try: computeai why {status.name}")
    output = client.jobs.log(job_id, attempt=1).data.decode(errors="replace").strip()
    client.jobs.remove(job_id)
    return _TestJobResult(passed=True, detail=output)
