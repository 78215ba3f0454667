"""The sbatch file for a plan."""

import re
import shlex
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers.slurm.directives import directive, passed_through
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.encoding import SAVE_AS_UTF8, text_of
from computeai_hpc.common.units import Gpus, slurm_size, slurm_time
from computeai_hpc.errors import InputError, printable
from computeai_hpc.jobs.planning import sweeps
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Array, Plan, Resources
from computeai_hpc.storage.workspace.layout import JobFolder

Flags = dict[str, object]
_ABOUT = "The supervisor picks the checkpoint, starts the ranks with srun, and goes on after an interruption."


def resource_flags(asked: Resources, profile: Profile) -> Flags:
    gres = list(asked.other_gres)
    flags: Flags = {"partition": asked.partition, "account": asked.account, "qos": asked.qos}
    flags |= {"constraint": asked.constraint, "nodes": asked.nodes}
    flags |= {"ntasks-per-node": asked.ranks_per_node} if asked.ranks_per_node else {"ntasks": asked.ranks}
    if asked.gpus and not asked.gpus_per_node:
        # With --gpus, Slurm may put five tasks on a node with four of the GPUs.
        flags["gpus-per-task"] = Gpus(asked.gpus // asked.ranks, asked.gpu_type)
    elif asked.gpus_per_node and profile.gpu_request == "gres":
        gres.insert(0, f"gpu:{Gpus(asked.gpus_per_node, asked.gpu_type)}")
    elif asked.gpus_per_node and profile.gpu_request in ("gpus", "gpus-per-node"):
        count = asked.gpus if profile.gpu_request == "gpus" else asked.gpus_per_node
        flags[profile.gpu_request] = Gpus(count, asked.gpu_type)
        if asked.nodes != 1:  # With only a total, Slurm may give 3 and 1 GPUs to 2 and 2 ranks.
            flags["gpus-per-node"] = Gpus(asked.gpus_per_node, asked.gpu_type)
    flags |= {"gres": ",".join(gres) or None, "cpus-per-task": asked.cpus_per_task}
    if asked.memory_mb is not None:
        flags["mem" if asked.memory_per == "node" else f"mem-per-{asked.memory_per}"] = slurm_size(asked.memory_mb)
    flags["time"] = asked.seconds and slurm_time(asked.seconds + -asked.seconds % 60)
    return {name: value for name, value in flags.items() if value is not None}


def resource_options(asked: Resources, profile: Profile) -> list[str]:
    """The same request, as words of sbatch's command line."""
    return [f"--{name}={value}" for name, value in resource_flags(asked, profile).items()]


def directives(
    name: str, asked: Resources, spec: JobSpec, profile: Profile, job: JobFolder, array: Array | None, after: list[str]
) -> list[str]:
    flags: Flags = {"job-name": name} | resource_flags(
        msgspec.structs.replace(asked, seconds=array.seconds) if array else asked, profile
    )
    flags |= sweeps.flags_of_part(array, 0, []) if array else {}
    log = "/slurm-%A_%a.log" if array else "/slurm-%j.log"
    flags |= {"output": str(job.path).replace("%", "%%") + log, "open-mode": "append"}
    flags |= {"chdir": job.path, "no-requeue" if spec.requeue is False else "requeue": None}
    passed = list(map(passed_through, spec.sbatch or []))
    conditions = [value for name, value in passed if "dependency".startswith(name) and len(name) > 2 and value]
    if after:  # a second --dependency would replace the first
        passed.append(("dependency", ",".join([*conditions[-1:], *after])))
    return [directive(*pair) for pair in (*flags.items(), *passed)]


def with_cluster(directives: list[str], cluster_name: str | None) -> list[str]:
    return [directive("clusters", cluster_name), *directives] if cluster_name else directives


def render_components(parts: list[Resources], first: list[str], profile: Profile) -> list[str]:
    """Each later part of a heterogeneous job, after the lines of the first."""
    own = [line for line in first if re.match(r"--(job-name|(no-)?requeue|reservation|exclude|exclusive)\b", line)]
    flags = ([directive(*pair) for pair in resource_flags(part, profile).items()] for part in parts[1:])
    return [line for lines in flags for line in ("hetjob", *own, *lines)]


def one_line(words: list[str], most: int = 200) -> str:
    text = printable(shlex.join(words)).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= most else text[: most - 3] + "..."


def render(plan: Plan, supervisor: list[str], template: Path | None) -> str:
    start = shlex.join(supervisor) + ' "$@"' * bool(plan.array and plan.array.parts > 1)  # the number of its part
    summary, command = f"{plan.name}: {plan.allocation.describe()}", one_line(plan.program.argv)
    if template is None:  # as job.sbatch.j2 gives it, without the fifth of a submit's time that importing Jinja takes
        header = "".join(f"#SBATCH {line}\n" for line in plan.directives)
        return f"#!/bin/bash\n{header}\n# {summary}\n#   {command}\n# {_ABOUT}\nexec {start}\n"
    import jinja2

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    try:
        text = environment.from_string(text_of(template.read_bytes(), str(template), fix=SAVE_AS_UTF8)).render(
            directives=plan.directives, summary=summary, command=command, supervisor=start
        )
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise InputError(
            f"the template {template} cannot be used", f"{error}.", "correct it, or unset `template`"
        ) from None
    if f"exec {start}" not in text:
        raise InputError(f"the template {template} does not start the job", fix="end it with: exec {{ supervisor }}")
    return text
