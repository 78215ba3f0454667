"""What every command that submits a job offers, and says afterwards."""

import os
import shlex

import click
import msgspec

from computeai_hpc.cli.common import json_option, print_result, print_status, say_fields, say_json
from computeai_hpc.client import Client
from computeai_hpc.common.units import format_duration, format_size, money, plural
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.command_line import F
from computeai_hpc.spec.plan import Cost


def ways_to_submit(function: F) -> F:
    for option in (
        json_option,
        click.option("--follow", "-f", is_flag=True, help="Print the output until the job ends. Ctrl-C detaches."),
        click.option("--wait", "-W", is_flag=True, help="Wait for the job to end. Ctrl-C detaches."),
        click.option("--dry-run", is_flag=True, help="Print the sbatch file, and change nothing."),
    ):
        function = option(function)
    return function


def _some(paths: list[str], most: int = 12) -> str:
    return ", ".join(paths[:most]) + (f" and {len(paths) - most} more" if len(paths) > most else "")


def _tasks(array: Array, on_slurm: bool) -> str:
    parts = [f"{len(array.tasks):,}"]
    parts += [f"{array.pack} in turn in each Slurm job"] if array.pack > 1 and on_slurm else []
    parts += [f"in {array.parts} arrays (MaxArraySize)"] if array.parts > 1 and on_slurm else []
    return ", ".join(parts + ([f"at most {array.max_parallel} at once"] if array.max_parallel else []))


def _cost(cost: Cost) -> str:
    most, hourly = money(cost.most, cost.currency), money(cost.hourly, cost.currency)
    return f"at most {most}: {hourly} an hour, for up to {format_duration(cost.hours * 3600)} in all"


def _describe(submitted: Submitted) -> None:
    plan, code = submitted.plan, submitted.plan.code
    frozen = f"{plural(code.files, 'file')} ({format_size(code.size)}) frozen" if code.snapshot else "runs in place"
    commit = f", at commit {code.commit[:8]}{' with changes' * code.dirty}" if code.commit else ""
    fields = [
        ("tasks", plan.array and _tasks(plan.array, submitted.has_queue)),
        ("appends", plan.sweep and " ".join(f"--{name}={{{name}}}" for name in plan.sweep.appended)),
        ("each has" if plan.array else "asks for", not plan.kind.runs_user_script and plan.allocation.describe()),
        (
            "roles",
            ", ".join(f"{role.name} ({role.ranks})" for role in plan.roles)
            + ", as a heterogeneous job" * (len(plan.components) > 1),
        ),
        ("cluster", plan.cluster),
        ("project", (plan.components or [plan.allocation])[0].account),
        ("costs", plan.cost and _cost(plan.cost)),
        ("code", f"{code.project}: {frozen}{commit}"),
        ("data", ", ".join(map(str, plan.inputs.datasets))),
        ("model", ", ".join(map(str, plan.inputs.models))),
        ("linked", _some(code.linked)),
        ("left out", _some(code.left_out) and f"{_some(code.left_out)} (--link PATH brings one in)"),
    ]
    say_fields(fields, print_status)
    for note in [*plan.notes, *submitted.said.splitlines()]:
        print_status(f"note: {note}")


def report(client: Client, submitted: Submitted, dry_run: bool, wait: bool, follow: bool, as_json: bool) -> None:
    name, on_slurm = submitted.name, submitted.has_queue
    array = submitted.plan.array
    stays = (wait or follow) and not dry_run
    show = print_status if as_json or stays else print_result
    if dry_run:
        print_status(f"{name} would {'be submitted' if on_slurm else 'run as local processes, without Slurm'}")
    elif on_slurm:
        show(f"Submitted {name} as Slurm job {', '.join(submitted.slurm_ids[-(array.parts if array else 1) :])}")
    else:
        show(f"Started {name} as local processes, without Slurm")
    _describe(submitted)
    if stays:
        from computeai_hpc.cli.follow import see_through

        see_through(client, submitted.id, name, len(submitted.attempts) + 1 if follow else None, as_json)
    elif as_json:
        plan = msgspec.to_builtins(submitted.plan)
        plan["program"]["command"] = [word.decode(errors="replace") for word in submitted.plan.program.command]
        for shown, role in zip(plan.get("roles", ()), submitted.plan.roles, strict=True):
            shown["command"] = [word.decode(errors="replace") for word in role.command]
        plan["program"]["variables"] = sorted(plan["program"]["variables"])  # values may be secrets
        say_json(msgspec.structs.asdict(submitted) | {"plan": plan})
    elif dry_run:
        each = "\n".join(f"{role.name}: {shlex.join(map(os.fsdecode, role.command))}" for role in submitted.plan.roles)
        print_result((submitted.script or each or shlex.join(submitted.plan.program.argv)).rstrip("\n"))
    else:
        say_fields([("follow  ", f"computeai {'status' if array else 'logs -f'} {name}")], print_status)
