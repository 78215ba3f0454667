"""How a job is started, brought back and saved: the parts of a plan that follow from its options alone."""

import math
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.common.units import format_duration, parse_duration, parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec import sweep
from computeai_hpc.spec.goals import parse_goal
from computeai_hpc.spec.job import JobSpec, flag
from computeai_hpc.spec.plan import LAUNCHERS, CheckpointRules, Recovery, Resources, Sweep
from computeai_hpc.spec.tasks import TaskSet


def srun_flags(spec: JobSpec, profile: Profile, allocation: Resources, launcher: str) -> list[str]:
    for text in spec.srun or []:
        # The supervisor speaks to the ranks through srun's own input and output.
        if not re.fullmatch(r"--[a-z][\w-]*(=.*)?", text) or re.match(
            r"--(inp|out|err|pty|unb|multi|test|ntasks\b)", text
        ):
            raise InputError(
                f'--srun "{text}" cannot be used',
                "It must be one long flag, which leaves the ranks and their output alone.",
                "--srun=--cpu-bind=cores",
            )
    on_srun = profile.gpu_request == "srun" and allocation.gpus_per_node
    return [
        *LAUNCHERS[launcher].srun_flags,
        *profile.srun_flags,
        *([f"--gpus-per-node={allocation.gpus_per_node}"] if on_srun else []),
        *(spec.srun or []),
    ]


def usual_total(seconds: int | None, policy: Policy) -> int | None:
    return seconds and policy.within("total_time", 3 * seconds)


def recovery(spec: JobSpec, seconds: int | None, policy: Policy, submit_from_nodes: bool) -> Recovery:
    total, save, stall = (
        parse_duration(text, flag(name)) if (text := getattr(spec, name)) else None
        for name in ("total_time", "save_time", "stall_timeout")
    )
    shortest = min(filter(None, (seconds, total)), default=None)
    if save and shortest and save >= shortest:
        raise InputError(
            f"--save-time {spec.save_time} leaves no time to train",
            f"The limit is {format_duration(shortest)}. As in sbatch, a bare number is minutes.",
            f"--save-time {format_duration(max(1, min(120, shortest // 5)))}",
        )
    for name in ("retries", "total_time", "drill"):
        if spec.requeue is False and getattr(spec, name):
            raise InputError(f"--no-requeue turns recovery off, which {flag(name)} needs", fix="keep one of them")
    slices = math.ceil(total / seconds) if total and seconds else 0
    usual_save = policy.within("save_time", min(120, (shortest or 600) // 5))
    usual_save = max(1, min(usual_save, shortest // 2 if shortest else usual_save))
    usual_attempts = max(100, 2 * slices, (spec.retries or 0) + 1)
    return Recovery(
        enabled=spec.requeue is not False and "requeue" not in policy.disabled,
        retries=spec.retries or 0,
        slices=total is not None,
        total_seconds=total or usual_total(seconds, policy),
        save_seconds=save or usual_save,
        stall_seconds=stall,
        max_attempts=spec.max_attempts or policy.within("max_attempts", usual_attempts),
        may_resubmit=submit_from_nodes and "resubmit" not in policy.disabled,
        drill=bool(spec.drill),
    )


def checkpoints(
    spec: JobSpec, folder: Path, project: Path, profile: Profile, environ: Mapping[str, str]
) -> CheckpointRules:
    try:
        resume_args = shlex.split(spec.resume_args or "")
    except ValueError as error:
        raise InputError("--resume-args cannot be split into words", f"{error}.", "close the quote") from None
    _check_fields("--resume-args", spec.resume_args, ("checkpoint", "epoch", "next_epoch"))
    pattern = spec.checkpoint_pattern
    fields = _check_fields("--checkpoint-pattern", pattern, ("epoch", "step", "rank"))
    if pattern and ("/" in pattern or len(fields) > len(set(fields)) or re.search(r"\{\w+:", pattern)):
        detail = "It is one name, with each of {epoch}, {step} and {rank} at most once, and no format after a colon."
        raise InputError(f'--checkpoint-pattern "{pattern}" cannot be used', detail, "--checkpoint-dir for the folder")
    metric, lowest = parse_goal(spec.keep_best, "--keep-best") if spec.keep_best else (None, True)
    place = spec.checkpoint_dir
    if place and place.startswith(("~", "$")):  # from a file, where no shell has filled it in
        place = str(expand(place, environ) or place)
    if place and not Path(os.path.abspath(folder / place)).is_relative_to(project):
        place = os.path.abspath(folder / place)
    return CheckpointRules(
        resume_args=resume_args,
        folder=place,
        pattern=pattern,
        keep_last=spec.keep_last,
        keep_best=metric,
        best_is_lowest=lowest,
        copy_limit=parse_size(profile.checkpoint_copy_max, "checkpoint_copy_max"),
        probe=spec.probe is not False,
        save_every=save_every(spec),
    )


def save_every(spec: JobSpec) -> int:
    return parse_duration(spec.save_every or "15m", "--save-every")


def refuse_shared_folder(rules: CheckpointRules, tasks: Sweep, rows: bytes, in_place: bool) -> None:
    """Refuse a sweep in which two tasks would have the same --checkpoint-dir."""
    if rules.folder is None or not (in_place or os.path.isabs(rules.folder)):
        return
    lines = rows.splitlines()
    owners: dict[str, int] = {}
    for task in TaskSet(tasks.tasks):
        row = msgspec.json.decode(lines[sweep.row_of(tasks, task)]) if tasks.columns else []
        folder = sweep.fill(rules.folder, {sweep.TASK: str(task)} | sweep.values(tasks, task, row), shell=False)
        if owners.setdefault(folder, task) != task:
            raise InputError(
                f"tasks {owners[folder]} and {task} would share the checkpoint folder {folder}",
                "One could resume from the other's weights.",
                f"--checkpoint-dir '{rules.folder}/{{task}}', and give the script the same folder",
            )


def _check_fields(option: str, text: str | None, known: tuple[str, ...]) -> list[str]:
    fields: list[str] = re.findall(r"(?<!\$)\{(\w+)\}", text or "")
    if unknown := [field for field in fields if field not in known]:
        raise InputError(f"{option} has no {{{unknown[0]}}}", fix=", ".join(f"{{{field}}}" for field in known))
    return fields
