"""run and resume."""

import os
import shlex
import time
from pathlib import Path
from typing import Any

import click
import msgspec

from computeai_hpc.cli.common import (
    connect,
    current_folder,
    job_argument,
    json_option,
    say,
    say_fields,
    say_json,
    tell,
)
from computeai_hpc.client import Client
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.jobs.naming import new_id
from computeai_hpc.jobs.submit import Submitted
from computeai_hpc.spec.command_line import F, InSections, job_options, spec_from
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.plan import Array, Cost
from computeai_hpc.spec.toml import read_job_file, save_job_file
from computeai_hpc.spec.units import format_duration, format_size, money, plural


def ways_to_submit(function: F) -> F:
    for option in (
        json_option,
        click.option("--follow", "-f", is_flag=True, help="Print the output until the job ends. Ctrl-C detaches."),
        click.option("--wait", "-W", is_flag=True, help="Wait for the job to end. Ctrl-C detaches."),
        click.option("--dry-run", is_flag=True, help="Print the sbatch file, and change nothing."),
    ):
        function = option(function)
    return function


def _from_file(path: Path, arguments: list[str]) -> JobSpec:
    spec = read_job_file(path)

    def beside_it(words: list[str]) -> list[str]:
        """Files named in it are looked for there first."""
        moved = (
            path.parent != Path() and at < 2 and word.endswith((".py", ".sh")) and os.path.isfile(path.parent / word)
            for at, word in enumerate(words)
        )
        return [str(path.parent / word) if is_moved else word for word, is_moved in zip(words, moved, strict=True)]

    roles = [msgspec.structs.replace(role, command=beside_it(role.command)) for role in spec.roles or []]
    rows = spec.sweep_file and (str(beside) if (beside := path.parent / spec.sweep_file).is_file() else spec.sweep_file)
    return msgspec.structs.replace(
        spec, command=beside_it(spec.command or []) + arguments or None, sweep_file=rows, roles=roles or None
    )


@click.command(cls=InSections, context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@job_options()
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="JOB.toml",
    help="Write it as a job file, and submit nothing.",
)
@ways_to_submit
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT|COMMAND|JOB_FILE [ARGS]...")
def run(
    command: tuple[str, ...], save: Path | None, dry_run: bool, wait: bool, follow: bool, as_json: bool, **values: Any
) -> None:
    """Run a script, a command, a job.toml or an OpenPAI job file, and bring it back after every interruption.

    What follows the script belongs to the script.
    """
    spec = spec_from(values, command)
    if command[0].lower().endswith(".toml"):
        spec = overlay(_from_file(Path(command[0]), list(command[1:])), spec_from(values))
    credentials: dict[str, tuple[str, str]] = {}
    if command[0].lower().endswith((".json", ".yaml", ".yml")):
        from computeai_hpc.spec.openpai import files

        converted, notes, credentials = files.read(Path(command[0]))
        spec = overlay(converted, spec_from(values, command[1:]))
        for note in notes:
            tell(f"note: {note}")
    if save:
        return _save(spec, save, bool(credentials))
    client = connect()
    for image, login in credentials.items() if not dry_run else ():
        client.images.pull(image, login)
    if not dry_run and (spec.image or any(role.image for role in spec.roles or [])):
        tell("Looking for its image, which is pulled if this is the first time.")
    return report(client, _submit(client, spec, dry_run), dry_run, wait, follow, as_json)


def _submit(client: Client, spec: JobSpec, dry_run: bool) -> Submitted:
    """OpenPAI's retryCount covers the submit too. Its id stays the same, so it cannot be doubled."""
    job_id, tries = new_id(), (spec.retries or 0) * bool(spec.pai_variables and not dry_run)
    for number in range(tries):
        try:
            return client.jobs.submit(spec, current_folder(), job_id, dry_run)
        except UnreachableError as error:
            tell(f"warning: {error.title}; trying again in {(pause := min(60, 2 ** min(number + 1, 6)))} s")
            time.sleep(pause)
    return client.jobs.submit(spec, current_folder(), job_id, dry_run)


def _save(spec: JobSpec, path: Path, has_login: bool) -> None:
    if not save_job_file(spec, path):
        raise InputError(f"{path} exists", fix="another name, or delete it")
    say(f"Saved {path}" + ". The registry's login is not in it: give --registry-auth" * has_login)


@click.command(cls=InSections)
@job_argument()
@click.option("--fresh-code", is_flag=True, help="Freeze the project again, as it is now.")
@click.option("--failed", "only_failed", is_flag=True, help="Of a sweep, only the tasks that failed.")
@job_options(without=["name", "sweep", "sweep_file", "array"])
@ways_to_submit
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS...]")
def resume(
    job: str,
    arguments: tuple[str, ...],
    fresh_code: bool,
    only_failed: bool,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Continue an ended job from its checkpoint, with its retries and total time counted afresh.

    Of a sweep, the tasks that have ended without completing go on. Options replace the job's own.
    Arguments after -- are added to its command.
    """
    client = connect()
    submitted = client.jobs.resume(job, spec_from(values, arguments), fresh_code, only_failed, dry_run)
    if submitted.plan.code.snapshot and not fresh_code:
        tell("It runs the code as it was frozen. --fresh-code takes your changes since.")
    report(client, submitted, dry_run, wait, follow, as_json)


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
        ("tasks", plan.array and _tasks(plan.array, plan.scheduler == "slurm")),
        ("appends", plan.sweep and " ".join(f"--{name}={{{name}}}" for name in plan.sweep.appended)),
        ("each has" if plan.array else "asks for", not plan.wrapped and plan.allocation.describe()),
        (
            "roles",
            ", ".join(f"{role.name} ({role.ranks})" for role in plan.roles)
            + ", as a heterogeneous job" * (len(plan.components) > 1),
        ),
        ("project", (plan.components or [plan.allocation])[0].account),
        ("costs", plan.cost and _cost(plan.cost)),
        ("code", f"{code.project}: {frozen}{commit}"),
        ("data", ", ".join(map(str, plan.inputs.datasets))),
        ("model", ", ".join(map(str, plan.inputs.models))),
        ("linked", _some(code.linked)),
        ("left out", _some(code.left_out) and f"{_some(code.left_out)} (--link PATH brings one in)"),
    ]
    say_fields(fields, tell)
    for note in [*plan.notes, *submitted.said.splitlines()]:
        tell(f"note: {note}")


def report(client: Client, submitted: Submitted, dry_run: bool, wait: bool, follow: bool, as_json: bool) -> None:
    name, on_slurm = submitted.name, submitted.plan.scheduler == "slurm"
    array = submitted.plan.array
    stays = (wait or follow) and not dry_run
    show = tell if as_json or stays else say
    if dry_run:
        tell(f"{name} would {'be submitted' if on_slurm else 'run as local processes, without Slurm'}")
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
        say((submitted.script or each or shlex.join(submitted.plan.program.argv)).rstrip("\n"))
    else:
        say_fields([("follow  ", f"computeai {'status' if array else 'logs -f'} {name}")], tell)
