"""What every command that submits a job offers, and prints afterwards."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click
import msgspec

from computeai_hpc.cli.options import combine_options, dry_run_option, json_option
from computeai_hpc.cli.output import print_fields, print_json, print_notes, print_result, print_status
from computeai_hpc.client import Client
from computeai_hpc.client.text.jobs import format_commit, format_what_would_run
from computeai_hpc.common.units import format_duration, format_size, money, plural
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.command_line import F
from computeai_hpc.spec.plan import Code, Cost, Plan
from computeai_hpc.spec.search import Draws, StopRules

if TYPE_CHECKING:
    from computeai_hpc.client.types import Submitted

# These are the fields of JobSpec that `finetune` and `eval` both offer.
ONE_NODE_OPTIONS = (
    "name", "project", "flavor", "gpus", "gres", "cpus_per_task", "mem", "time", "total_time", "partition", "account",
    "clusters", "qos", "constraint", "sbatch", "after", "python", "conda", "module", "setup", "env", "image",
    "gpu_types",
)  # fmt: skip
_MOST_PATHS = 12


def submit_options(function: F) -> F:
    """Add --dry-run, --wait, --follow and --json."""
    return combine_options(
        dry_run_option,
        click.option("--wait", "-W", is_flag=True, help="Wait for the job to end. Ctrl-C detaches."),
        click.option("--follow", "-f", is_flag=True, help="Print the output until the job ends. Ctrl-C detaches."),
        json_option,
    )(function)


def report_submitted(
    client: Client, submitted: Submitted, dry_run: bool, wait: bool, follow: bool, as_json: bool
) -> None:
    """Print what was submitted, or what would be. With --wait or --follow, exit when the job ends."""
    stays = (wait or follow) and not dry_run
    headline = _format_headline(submitted, dry_run)
    if dry_run or as_json or stays:
        print_status(headline)
    else:
        print_result(headline)
    _print_plan(submitted)
    if stays:
        from computeai_hpc.cli.following import follow_to_end

        next_attempt = len(submitted.attempts) + 1
        follow_to_end(client, submitted.id, submitted.name, next_attempt if follow else None, as_json)
    else:
        _print_without_waiting(submitted, dry_run, as_json)


def _print_without_waiting(submitted: Submitted, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json(_make_json(submitted))
    elif dry_run:
        print_result(format_what_would_run(submitted).rstrip("\n"))
    else:
        command = "status" if submitted.plan.array else "logs -f"
        print_fields([("follow  ", f"computeai {command} {submitted.name}")], print_status)


def _format_headline(submitted: Submitted, dry_run: bool) -> str:
    name = submitted.name
    if dry_run and submitted.has_queue:
        return f"{name} would be submitted"
    if dry_run:
        return f"{name} would run as local processes, without Slurm"
    if not submitted.has_queue:
        return f"Started {name} as local processes, without Slurm"
    array = submitted.plan.array
    new_ids = array.parts if array else 1
    return f"Submitted {name} as Slurm job {', '.join(submitted.slurm_ids[-new_ids:])}"


def _print_plan(submitted: Submitted) -> None:
    plan = submitted.plan
    left_out = _format_paths(plan.code.left_out)
    resources = plan.allocation.describe(is_shared=plan.tasks_per_gpu > 1)
    fields = [
        ("tasks", plan.array and _format_tasks(plan.array, submitted.has_queue)),
        ("draws", plan.sweep and plan.sweep.draws and _format_draws(plan.sweep.draws)),
        ("goal", plan.goal and str(plan.goal)),
        ("stops", not submitted.attempts and _format_stopping(plan.stopping)),
        ("appends", plan.sweep and " ".join(f"--{name}={{{name}}}" for name in plan.sweep.appended)),
        (_label_resources(plan), not plan.kind.runs_user_script and resources),
        ("roles", _format_roles(plan)),
        ("cluster", plan.cluster),
        ("project", (plan.components or [plan.allocation])[0].account),
        ("costs", plan.cost and _format_cost(plan.cost)),
        ("code", _format_code(plan.code)),
        ("data", ", ".join(map(str, plan.inputs.datasets))),
        ("model", ", ".join(map(str, plan.inputs.models))),
        ("linked", _format_paths(plan.code.linked)),
        ("left out", left_out and f"{left_out} (--link PATH brings one in)"),
    ]
    if submitted.expected_start or submitted.start_note:
        from computeai_hpc.client.text.sooner import list_forecast_fields

        fields += list_forecast_fields(submitted)
    print_fields(fields, print_status)
    print_notes(*plan.notes, *submitted.said.splitlines())


def _label_resources(plan: Plan) -> str:
    if plan.tasks_per_gpu > 1:
        return f"{plan.tasks_per_gpu} share"
    return "each has" if plan.array else "asks for"


def _format_paths(paths: list[str]) -> str:
    text = ", ".join(paths[:_MOST_PATHS])
    if len(paths) > _MOST_PATHS:
        text += f" and {len(paths) - _MOST_PATHS} more"
    return text


def _format_tasks(array: Array, has_queue: bool) -> str:
    parts = [f"{len(array.tasks):,}"]
    if array.tasks_per_gpu > 1:
        parts.append(f"{array.tasks_per_gpu} side by side on a GPU")
    if has_queue and array.turns > 1:
        parts.append(f"{array.turns} in turn in each Slurm job")
    if has_queue and array.parts > 1:
        parts.append(f"in {array.parts} arrays (MaxArraySize)")
    if array.max_parallel:
        parts.append(f"at most {array.max_parallel} at once")
    return ", ".join(parts)


def _format_draws(draws: Draws) -> str:
    sampler = f"by Optuna's {draws.sampler.upper()}" if draws.learns else "at random"
    return f"{sampler}, with --sweep-seed {draws.seed}"


def _format_stopping(rules: StopRules) -> str:
    parts = []
    if rules.stop_early:
        first = plural(rules.first_rung, "measurement")
        parts.append(f"tasks that are not in the best third, from {first} of the goal on (--stop-after)")
    if rules.budget:
        parts.append(f"all tasks at {format_duration(rules.budget)} of GPU time")
    return "; ".join(parts)


def _format_roles(plan: Plan) -> str:
    text = ", ".join(f"{role.name} ({role.ranks})" for role in plan.roles)
    if len(plan.components) > 1:
        text += ", as a heterogeneous job"
    return text


def _format_cost(cost: Cost) -> str:
    most = money(cost.most, cost.currency)
    hourly = money(cost.hourly, cost.currency)
    return f"at most {most}: {hourly} an hour, for up to {format_duration(cost.hours * 3600)} in all"


def _format_code(code: Code) -> str:
    if code.snapshot:
        text = f"{code.project}: {plural(code.files, 'file')} ({format_size(code.size)}) frozen"
    else:
        text = f"{code.project}: runs in place"
    if code.commit:
        text += f", at {format_commit(code)}"
    return text


def _make_json(submitted: Submitted) -> dict[str, object]:
    """Return the value for --json, with commands as text, and variables without their values, which may be secrets."""
    plan = msgspec.to_builtins(submitted.plan)
    plan["program"]["command"] = _decode(submitted.plan.program.command)
    plan["program"]["variables"] = sorted(plan["program"]["variables"])
    for printed_role, role in zip(plan.get("roles", ()), submitted.plan.roles, strict=True):
        printed_role["command"] = _decode(role.command)
    return msgspec.structs.asdict(submitted) | {"plan": plan}


def _decode(command: list[bytes]) -> list[str]:
    return [word.decode(errors="replace") for word in command]
