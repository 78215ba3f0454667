"""The sbatch file for a plan, and its directives."""

import re
import shlex
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers.slurm.directives import directive, find_value, parse_user_flag, render_lines
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import Gpus, round_up_to_minutes, slurm_size, slurm_time
from computeai_hpc.errors import printable
from computeai_hpc.jobs.planning import sweeps, template
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Plan, Resources, order_by_need
from computeai_hpc.storage.workspace.layout import JobFolder

Flags = dict[str, object]  # These are sbatch's flags by their long names.
# Each part of a heterogeneous job needs its own copy of these.
_FOR_EVERY_PART = r"--(job-name|(no-)?requeue|reservation|exclude|exclusive)\b"


def resource_flags(asked: Resources, profile: Profile) -> Flags:
    """Return the flags that ask for these resources, in the way that the site wants."""
    flags: Flags = {
        "partition": asked.partition,
        "account": asked.account,
        "qos": asked.qos,
        "constraint": asked.constraint,
        "nodes": asked.nodes,
    }
    if asked.ranks_per_node:
        flags["ntasks-per-node"] = asked.ranks_per_node
    else:
        flags["ntasks"] = asked.ranks
    flags |= _make_gpu_flags(asked, profile)
    flags["gres"] = _make_gres(asked, profile)
    flags["cpus-per-task"] = asked.cpus_per_task
    if asked.memory_mb is not None:
        name = "mem" if asked.memory_per == "node" else f"mem-per-{asked.memory_per}"
        flags[name] = slurm_size(asked.memory_mb)
    if asked.seconds:
        flags["time"] = slurm_time(round_up_to_minutes(asked.seconds))
    if asked.min_seconds:
        flags["time-min"] = slurm_time(round_up_to_minutes(asked.min_seconds))
    flags["exclude"] = asked.excluded_nodes
    given = {name: value for name, value in flags.items() if value is not None}
    if asked.whole_nodes:
        given["exclusive"] = None
    return given


def _make_gpu_flags(asked: Resources, profile: Profile) -> Flags:
    """Return the flags for GPUs that are not asked for with --gres."""
    if asked.gpus and not asked.gpus_per_node:
        # With --gpus, Slurm may put five tasks on a node with four of the GPUs.
        return {"gpus-per-task": Gpus(asked.gpus // asked.ranks, asked.gpu_type)}
    if not asked.gpus_per_node or profile.gpu_request not in ("gpus", "gpus-per-node"):
        return {}
    per_node: Flags = {"gpus-per-node": Gpus(asked.gpus_per_node, asked.gpu_type)}
    if profile.gpu_request == "gpus-per-node":
        return per_node
    total: Flags = {"gpus": Gpus(asked.gpus, asked.gpu_type)}
    if asked.nodes == 1:
        return total
    # With only a total, Slurm may give 3 and 1 GPUs to 2 and 2 ranks.
    return total | per_node


def _make_gres(asked: Resources, profile: Profile) -> str | None:
    items = list(asked.other_gres)
    if asked.gpus_per_node and profile.gpu_request == "gres":
        items.insert(0, f"gpu:{Gpus(asked.gpus_per_node, asked.gpu_type)}")
    return ",".join(items) or None


def resource_options(asked: Resources, profile: Profile) -> list[str]:
    """Return the flags for these resources as words of sbatch's command line."""
    flags = resource_flags(asked, profile)
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in flags.items()]


def make_directives(
    spec: JobSpec, parts: list[Resources], profile: Profile, job: JobFolder, array: Array | None, conditions: list[str]
) -> list[str]:
    """Return a job's directives. Several `parts` make it heterogeneous, and `conditions` go to --dependency."""
    excluded = [part.excluded_nodes for part in parts if part.excluded_nodes]
    parts = [msgspec.structs.replace(part, excluded_nodes=None) for part in parts]
    first, *others = (parts[position] for position in order_by_need(parts))
    flags = _make_job_flags(spec, first, profile, job, array)
    directives = _format_flags(flags) + _pass_through(spec.sbatch or [], conditions)
    if excluded:
        directives = _exclude_too(directives, excluded)
    shared = [line for line in directives if re.match(_FOR_EVERY_PART, line)]
    for part in others:
        directives += ["hetjob", *shared, *_format_flags(resource_flags(part, profile))]
    return directives


def _exclude_too(directives: list[str], lists: list[str]) -> list[str]:
    """Add nodes to those that the user excludes. sbatch keeps only the last --exclude."""
    nodes = dict.fromkeys(filter(None, [find_value(directives, "exclude"), *lists]))
    others = [line for line in directives if not line.startswith("--exclude=")]
    return [*others, directive("exclude", ",".join(nodes))]


def _format_flags(flags: Flags) -> list[str]:
    return [directive(name, value) for name, value in flags.items()]


def _make_job_flags(spec: JobSpec, asked: Resources, profile: Profile, job: JobFolder, array: Array | None) -> Flags:
    flags: Flags = {"job-name": spec.name or job.id}
    if array:
        flags |= resource_flags(msgspec.structs.replace(asked, seconds=array.seconds), profile)
        flags |= sweeps.flags_of_part(array, 0, [])
    else:
        flags |= resource_flags(asked, profile)
    log_folder = str(job.path).replace("%", "%%")
    log_name = "slurm-%A_%a.log" if array else "slurm-%j.log"
    requeue = "no-requeue" if spec.requeue is False else "requeue"
    return flags | {"output": f"{log_folder}/{log_name}", "open-mode": "append", "chdir": job.path, requeue: None}


def _pass_through(typed: list[str], conditions: list[str]) -> list[str]:
    """Return the directives for the user's --sbatch flags, and a --dependency for our own conditions."""
    flags = [parse_user_flag(text) for text in typed]
    if conditions:
        flags.append(("dependency", join_conditions(typed, conditions)))
    return [directive(name, value) for name, value in flags]


def join_conditions(typed: list[str], conditions: list[str]) -> str:
    """Return the job's whole --dependency: the last one among the user's --sbatch flags, and our own conditions.

    sbatch keeps only the last --dependency, so each later one must repeat this.
    """
    users = [value for name, value in map(parse_user_flag, typed) if value and _abbreviates_dependency(name)]
    return ",".join([*users[-1:], *conditions])


def _abbreviates_dependency(name: str) -> bool:
    return len(name) > 2 and "dependency".startswith(name)


def with_cluster(directives: list[str], cluster_name: str | None) -> list[str]:
    """Return the directives with --clusters before them, unless the job is for the login node's own cluster."""
    if not cluster_name:
        return directives
    return [directive("clusters", cluster_name), *directives]


def one_line(words: list[str], most: int = 200) -> str:
    """Return a command as one printable line of at most `most` characters."""
    text = printable(shlex.join(words)).replace("\n", "\\n").replace("\t", "\\t")
    if len(text) <= most:
        return text
    return text[: most - 3] + "..."


def render(plan: Plan, supervisor: list[str], own_template: Path | None) -> str:
    """Return the text of the sbatch file, from the site's own template or else from the shipped one."""
    start = shlex.join(supervisor)
    if plan.array and plan.array.parts > 1:
        start += ' "$@"'  # Each sbatch passes the number of its part.
    # Sites' own templates use these names, so none may be removed.
    variables = {
        "sbatch_lines": render_lines(plan.directives).removesuffix("\n"),
        "directives": plan.directives,
        "summary": f"{plan.name}: {plan.allocation.describe()}",
        "command": one_line(plan.program.argv),
        "supervisor": start,
    }
    if own_template is None:
        return template.fill_shipped(variables)
    return template.fill_with_jinja(own_template, variables)
