"""cancel, requeue and rm."""

import click

from computeai_hpc.cli.common import (
    confirm,
    connect,
    job_argument,
    json_option,
    print_result,
    print_status,
    say_json,
    yes_option,
)
from computeai_hpc.common.units import format_size, plural


@click.command()
@job_argument(many=True)
@json_option
def cancel(jobs: tuple[str, ...], as_json: bool) -> None:
    """Stop jobs, until you resume them. Their ranks get SIGTERM, and their files stay."""
    client, done = connect(), []
    for found in [client.jobs.status(job) for job in jobs]:
        done.append(now := client.jobs.cancel(found.id))
        if as_json:
            continue
        if now.state == "CANCELLED":
            print_result(f"{now.name} is cancelled")
        elif now.is_over:
            print_result(f"{now.name} had already ended, as {now.state}")
        else:
            print_result(f"{now.name} is ending")
            for warning in now.warnings:
                print_status(f"warning: {warning}")
    if as_json:
        say_json(done if len(jobs) > 1 else done[0])


@click.command()
@job_argument()
@json_option
def requeue(job: str, as_json: bool) -> None:
    """Stop a running job and queue it again, to go on from its checkpoint. This uses up no retry."""
    now = connect().jobs.requeue(job)
    if as_json:
        say_json(now)
    else:
        print_result(f"{now.name} is queued again. {now.restart or 'It is not known to have saved anything yet.'}")


@click.command()
@job_argument(many=True)
@yes_option
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@json_option
def rm(jobs: tuple[str, ...], yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete ended jobs, with their logs, outputs and checkpoints. Linked data is never touched."""
    client = connect()
    ids = list(dict.fromkeys(client.jobs.id_of(job) for job in jobs))
    removals = [client.jobs.remove(job, dry_run=True) for job in ids]
    show = print_result if dry_run and not as_json else print_status
    for removal in removals:
        show(f"{removal.name}: {plural(removal.files, 'file')} ({format_size(removal.size)}) to delete, in")
        show("\n".join(f"  {folder}" for folder in removal.folders))
        for warning in removal.warnings:
            print_status(f"warning: {warning}")
    if not dry_run:
        confirm(yes)
        removals = [client.jobs.remove(job) for job in ids]
        print_status(f"Deleted {', '.join(removal.name for removal in removals)}")
        for removal in (removal for removal in removals if removal.left):
            print_status(f"note: a file in {removal.left} is still open somewhere. `computeai clean` deletes it later.")
    if as_json:
        say_json(removals)
