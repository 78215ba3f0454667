"""doctor."""

import sys
from typing import Any

import click
import msgspec

from computeai_hpc.cli.common import (
    connect,
    current_folder,
    json_option,
    print_result,
    print_status,
    say_fields,
    say_json,
    say_table,
)
from computeai_hpc.cli.follow import wait_for
from computeai_hpc.client import Client
from computeai_hpc.client.doctor import Examination
from computeai_hpc.common.units import format_duration, slurm_size
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.spec.command_line import job_options, spec_from
from computeai_hpc.spec.job import JobSpec

_TEST_OPTIONS = (
    "project",
    "flavor",
    "nodes",
    "gpus",
    "gpus_per_node",
    "clusters",
    "partition",
    "account",
    "qos",
    "constraint",
    "python",
    "module",
    "conda",
)


def _show(found: Examination) -> None:
    print_result(f"computeai {found.version}")
    cluster, site = found.cluster, found.settings["site"]
    slurm = (
        cluster and f"Slurm {cluster.version} on {cluster.name}, with{'' if cluster.accounting else 'out'} accounting"
    )
    changed = {
        **{k: v for k, v in found.settings.items() if v.source != "built-in" and k != "site"},
        **found.defaults,
    }
    say_fields(
        [
            ("scheduler", slurm or "none: jobs run as local processes, without Slurm"),
            ("queries", found.queries and f"by {found.queries.value} ({found.queries.source})"),
            ("site", f"{site.value} ({site.source})"),
            ("workspace", f"{found.workspace.value} ({found.workspace.source})"),
            ("durable", found.durable),
            (
                "settings",
                "\n".join(f"{key} = {setting.value} ({setting.source})" for key, setting in changed.items()),
            ),
            ("policy", "\n".join(found.policy)),
        ]
    )
    if cluster:
        rows = [
            (
                partition.name + "*" * partition.default,
                format_duration(partition.max_seconds) if partition.max_seconds else None,
                partition.preempt_mode.lower()
                + (f", {partition.grace_seconds}s grace" if partition.grace_seconds else ""),
                kind.count,
                kind.cpus,
                slurm_size(kind.memory_mb),
                ", ".join(f"{name or 'gpu'}:{count}" for name, count in kind.gpus) or None,
            )
            for partition in cluster.partitions
            for kind in cluster.nodes_in([partition])
        ]
        print_result()
        say_table(("PARTITION", "TIME LIMIT", "PREEMPTION", "NODES", "CPUS", "MEMORY", "GPUS"), rows)
    for warning in found.warnings:
        print_result(f"warning: {warning}")


def _test(client: Client, changes: JobSpec) -> dict[str, Any]:
    job_id = new_id()
    submitted = client.cluster.submit_proof(msgspec.structs.replace(changes, name=f"doctor-{job_id[-7:]}"), job_id)
    print_status(f"Waiting for {submitted.name}: {submitted.plan.allocation.describe()}")
    now = wait_for(client, job_id, submitted.name)
    if now.state != "COMPLETED":
        return {"passed": False, "detail": f"{now.summary} Try: computeai why {now.name}"}
    detail = client.jobs.log(job_id, attempt=1).data.decode(errors="replace").strip()
    client.jobs.remove(job_id)
    return {"passed": True, "detail": detail}


@click.command()
@click.option("--test", is_flag=True, help="Prove it with a tiny job, of the resources given below.")
@job_options(only=_TEST_OPTIONS)
@json_option
def doctor(test: bool, as_json: bool, **values: Any) -> None:
    """Show what was found about this cluster and your settings, and from where."""
    client = connect()
    found = client.cluster.examine(current_folder())
    if not as_json:
        _show(found)
    result = _test(client, spec_from(values)) if test else None
    if as_json:
        say_json(msgspec.structs.asdict(found) | {"test": result})
    elif result:
        print_result(f"The test job {'passed' if result['passed'] else 'failed'}: {result['detail']}")
    sys.exit(bool(result and not result["passed"]))
