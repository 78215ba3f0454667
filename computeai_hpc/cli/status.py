"""jobs, status, why and path."""

import os
import shlex
import time
from collections.abc import Sequence

import click
import msgspec

from computeai_hpc.cli.common import (
    connect,
    job_argument,
    json_option,
    print_result,
    print_status,
    say_fields,
    say_json,
    say_table,
    tell_of_namesake,
)
from computeai_hpc.common.text import indented
from computeai_hpc.common.units import format_day, format_duration, format_moment
from computeai_hpc.errors import ComputeAIError, UnreachableError
from computeai_hpc.jobs.status.reports import AttemptStatus, JobStatus, RoleStatus
from computeai_hpc.spec.tasks import TaskSet

_FEW_TASKS = 20
_NEWEST = 30
_FEW_FILES = 5


def _check_query(found: Sequence[JobStatus]) -> None:
    if error := next((job.query_error for job in found if job.query_error), None):
        raise UnreachableError("the query to Slurm failed, so unfinished jobs are shown as last known", error)


def failure_lines(job: JobStatus) -> list[str]:
    lines = []
    for group in job.failures[:20]:
        tasks = group.tasks[:60] + "..." * (len(group.tasks) > 60)
        lines.append(f"  {group.count:,} {group.cause} (tasks {tasks}){': ' * bool(group.error)}{group.error}")
    return lines


def _note(job: JobStatus) -> str:
    if job.counts and not job.query_error:
        return ", ".join(f"{count:,} {state.lower()}" for state, count in job.counts.items())
    if job.query_error:
        return "last known"
    return job.reason or (job.cause if job.state == "FAILED" else None) or ("see status" if job.warnings else "")


@click.command()
@click.option("--active", is_flag=True, help="Only those that wait or run.")
@click.option("--all", "whole", is_flag=True, help=f"Also ended ones before the newest {_NEWEST}, as --json does.")
@click.option("--all-clusters", is_flag=True, help="Of every cluster, each as soon as it answers.")
@click.option("--project", metavar="NAME", help="Those of all its members that wait or run.")
@click.argument("word", type=click.Choice(["list"]), required=False, expose_value=False, metavar="")
@json_option
def jobs(active: bool, whole: bool, all_clusters: bool, project: str | None, as_json: bool) -> None:
    """List your jobs, newest first."""
    if project is not None:
        return _of_project(project, as_json)
    last = None if whole or as_json else _NEWEST
    if all_clusters:
        return _of_all_clusters(active, last, as_json)
    found = connect().jobs.all(active, last, brief=not as_json)
    if as_json:
        say_json(found)
    else:
        _say_jobs(found, active, last)
    return _check_query(found)


def _of_project(project: str, as_json: bool) -> None:
    found = connect().projects.jobs(project)
    rows = [(j.name, j.user, j.state, j.slurm_ids[0], j.gpus, format_duration(j.seconds), j.reason) for j in found]
    if as_json:
        say_json(found)
    elif found:
        say_table(("NAME", "USER", "STATE", "SLURM ID", "GPUS", "TIME", "NOTE"), rows)
    else:
        print_status(f"No job of {project} waits or runs.")


def _of_all_clusters(active: bool, last: int | None, as_json: bool) -> None:
    from computeai_hpc.client.remote import fan_out

    every, silent = [], []
    for cluster, found in fan_out.ask(os.environ, lambda client: client.jobs.all(active, last, brief=not as_json)):
        if isinstance(found, ComputeAIError) or any(job.query_error for job in found):
            silent.append(cluster)
        if isinstance(found, ComputeAIError):
            print_status(f"warning: {cluster}: {found}")
        elif as_json:
            every += [{"cluster": cluster, **msgspec.structs.asdict(job)} for job in found]
        else:
            print_result(f"{cluster}:")
            _say_jobs(found, active, last)
    if as_json:
        say_json(every)
    if silent:
        raise UnreachableError(f"there is no news from {', '.join(silent)}")


def _slurm_id(job: JobStatus) -> str | None:
    if job.slurm_ids:
        return job.slurm_ids[-1]
    return "local" if job.is_local else None


def _say_jobs(found: list[JobStatus], active: bool, last: int | None) -> None:
    if not found:
        print_status("No jobs wait or run." if active else "No jobs yet. Try: computeai run train.py")
    else:
        rows = [
            (
                job.name,
                job.state,
                _slurm_id(job),
                job.attempts_in_all,
                job.resources and job.resources.gpus,
                format_duration(job.seconds_in_all),
                job.submitted and format_moment(job.submitted),
                _note(job),
            )
            for job in found
        ]
        say_table(("NAME", "STATE", "SLURM ID", "ATTEMPTS", "GPUS", "TIME", "SUBMITTED", "NOTE"), rows)
    if last and not active and len(found) >= last:
        print_status(f"These are the newest {last}, and all that wait or run. For older ones: computeai jobs --all")


def _attempt(attempt: AttemptStatus) -> str:
    lines = [f"{attempt.cause or 'running'}, {format_duration(attempt.seconds)} on {attempt.nodes}, {attempt.origin}"]
    if attempt.added:
        lines.append(f"added {shlex.join(attempt.added)}")
    for what, paths in (("set aside", attempt.set_aside), ("put back", attempt.put_back)):
        lines += [f"{what} {path}" for path in paths[:_FEW_FILES]]
        if len(paths) > _FEW_FILES:
            lines.append(f"{what} {len(paths) - _FEW_FILES:,} more, which --json lists")
    return "\n".join(lines)


def _role(role: RoleStatus) -> str:
    ranks = {
        state: TaskSet.from_numbers(at for at, own in enumerate(role.states) if own == state) for state in role.states
    }
    return f"{'; '.join(f'{numbers} {state}' for state, numbers in ranks.items())}\n{role.command}"


def _expected(job: JobStatus) -> str | None:
    if not job.expected_start:
        return None
    return f"{format_moment(job.expected_start)}, in {format_duration(max(0, job.expected_start - time.time()))}"


def _close(job: JobStatus) -> None:
    for warning in job.warnings:
        print_result(f"warning: {warning}")
    if job.next:
        print_result(f"Try: {job.next}")


def _purge(job: JobStatus) -> str | None:
    if job.purge_from:
        return f"after {job.purge_days} days, so from {format_day(job.purge_from)} for this job's first files"
    return "no purge period is known for this site (purge_days)" if job.has_queue else None


def _say_status(now: JobStatus, list_tasks: bool) -> None:
    print_result(f"{now.name}: {now.state}. {now.summary}")
    code = now.code
    commit = f", commit {code.commit[:8]}{' with changes' * code.dirty}" if code and code.commit else ""
    say_fields(
        [
            ("Slurm id", ", ".join(now.slurm_ids)),
            ("cluster", now.slurm_cluster),
            ("runs as", "local processes, without Slurm" if now.is_local else None),
            ("expected", _expected(now)),
            ("command", not now.roles and now.command),
            *((f"role {role.name}", _role(role)) for role in now.roles),
            ("image", "\n".join(now.images)),
            ("with", " ".join(f"{name}={value}" for name, value in now.parameters.items())),
            ("asks for", now.resources and now.resources.describe()),
            ("code", code and f"{code.project}, {'frozen' if code.snapshot else 'in place'}{commit}"),
            ("data", ", ".join(now.datasets)),
            ("shared code", ", ".join(now.shared_code)),
            ("model", now.model),
            *((f"attempt {attempt.number}", _attempt(attempt)) for attempt in now.attempts[-10:]),
            ("restart", now.restart),
            ("drill", now.drill),
            ("works in", now.folders.get("work")),
            ("output", now.folders.get("output")),
            ("checkpoints", now.folders.get("checkpoints")),
            ("purge", _purge(now)),
        ]
    )
    if now.state == "FAILED" and now.attempts and (failure := now.attempts[-1].failure):
        print_result(indented(failure.tail))
    if now.failures:
        print_result("\n".join(["Failures, by cause:", *failure_lines(now)]))
    if now.tasks and (list_tasks or sum(now.counts.values()) <= _FEW_TASKS):
        rows = [(t.name, t.state, len(t.attempts), *t.parameters.values()) for t in now.tasks]
        say_table(("TASK", "STATE", "ATTEMPTS", *now.tasks[0].parameters), rows)
    _close(now)


@click.command()
@job_argument()
@click.option("--tasks", "list_tasks", is_flag=True, help=f"List a sweep's tasks, even if there are over {_FEW_TASKS}.")
@json_option
def status(job: str, list_tasks: bool, as_json: bool) -> None:
    """Show a job: its state, its attempts, and where it writes."""
    now = connect().jobs.status(job, brief=not (list_tasks or as_json))
    if as_json:
        say_json(now)
    else:
        _say_status(now, list_tasks)
    _check_query([now])


@click.command()
@job_argument()
@json_option
def why(job: str, as_json: bool) -> None:
    """Explain why a job waits, or why each attempt ended, with the evidence and the next command."""
    client = connect()
    tell_of_namesake(client, "why", job)
    now = client.jobs.why(job)
    if as_json:
        say_json(now)
    else:
        print_result(f"{now.name}: {now.state}. {now.summary}")
        for finding in now.findings:
            print_result("\n".join(filter(None, [f"  {finding.text}", indented(finding.evidence, 6)])))
        if now.state == "PENDING" and now.has_queue:
            print_result(
                f"  Slurm expects it to start at {_expected(now)}."
                if now.expected_start
                else "  Slurm has no estimate of its start."
            )
        for option in now.sooner:
            print_result(f"  With {option.options} it would start at {format_moment(option.start)}.")
        _close(now)
    _check_query([now])


@click.command()
@job_argument()
@click.option("--output", "which", flag_value="output", help="Its $JOB_OUTPUT_DIR.")
@click.option("--checkpoints", "which", flag_value="checkpoints", help="Its $CHECKPOINT_DIR.")
@click.option("--job", "which", flag_value="job", help="Its records and logs.")
@json_option
def path(job: str, which: str | None, as_json: bool) -> None:
    """Print the folder that a job works in: cd "$(computeai path JOB)".

    There, job-output and job-checkpoints lead to its other two folders.
    """
    now = connect().jobs.status(job, brief=True)
    if not now.folders:
        raise ComputeAIError(now.summary, fix=now.next or "")
    folder = now.folders[which or "work"]
    if not which and not now.attempts_in_all:
        print_status(f"{now.name} has no working folder until it starts. This is the folder of its records.")
        folder = now.folders["job"]
    if as_json:
        say_json({"name": now.name, "path": folder, **now.folders})
    else:
        print_result(folder)
