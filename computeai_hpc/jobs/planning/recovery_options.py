"""How a job is started, brought back and saved: the parts of a plan that follow from its options alone."""

import math
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.common.units import format_duration, parse_duration, parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import slices, sweeps
from computeai_hpc.spec.arrays import Sweep
from computeai_hpc.spec.goals import parse_goal
from computeai_hpc.spec.job import JobSpec, flag
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.plan import CheckpointRules, Recovery, Resources
from computeai_hpc.spec.sweep import fill

_LONG_FLAG = r"--[a-z][\w-]*(=.*)?"
# The supervisor counts the ranks, and speaks to them through srun's own input and output.
_DISTURBS_THE_RANKS = r"--(inp|out|err|pty|unb|multi|test|ntasks\b)"
_USUAL_SAVE_SECONDS = 120
_USUAL_ATTEMPTS = 100
_DEFAULT_SAVE_EVERY = 15 * 60


def make_srun_flags(spec: JobSpec, profile: Profile, allocation: Resources, launcher: str) -> list[str]:
    """Return the flags for the srun that starts the ranks. The user's own come last."""
    users = spec.srun or []
    for text in users:
        if not re.fullmatch(_LONG_FLAG, text) or re.match(_DISTURBS_THE_RANKS, text):
            detail = "It must be one long flag, which leaves the ranks and their output alone."
            raise InputError(f'--srun "{text}" cannot be used', detail, "--srun=--cpu-bind=cores")
    flags = [*LAUNCHERS[launcher].srun_flags, *profile.srun_flags]
    if profile.gpu_request == "srun" and allocation.gpus_per_node:
        flags.append(f"--gpus-per-node={allocation.gpus_per_node}")
    return flags + users


def usual_total(seconds: int | None, policy: Policy) -> int | None:
    """Return the default of --total-time for a job with this time limit."""
    if not seconds:
        return seconds
    return policy.within("total_time", 3 * seconds)


def plan_recovery(spec: JobSpec, asked: Resources, policy: Policy, profile: Profile) -> Recovery:
    """Return the rules by which a job with these resources goes on."""
    seconds = asked.seconds
    total = _parse_optional_duration(spec.total_time, "--total-time")
    if seconds and asked.min_seconds and not total:
        total = slices.read_whole_time(spec, seconds)
    save = _parse_optional_duration(spec.save_time, "--save-time")
    stall = _parse_optional_duration(spec.stall_timeout, "--stall-timeout")
    shortest = min(filter(None, (asked.min_seconds, seconds, total)), default=None)
    _check_save_time(spec, save, shortest)
    _check_needs_requeue(spec)
    return Recovery(
        enabled=spec.requeue is not False and "requeue" not in policy.disabled,
        retries=spec.retries or 0,
        slices=total is not None,
        total_seconds=total or usual_total(seconds, policy),
        save_seconds=save or _choose_save_seconds(shortest, policy),
        stall_seconds=stall,
        max_attempts=spec.max_attempts or _choose_max_attempts(spec, shortest, total, policy),
        may_resubmit=profile.submit_from_nodes and "resubmit" not in policy.disabled,
        drill=bool(spec.drill),
    )


def _parse_optional_duration(text: str | None, option: str) -> int | None:
    return parse_duration(text, option) if text else None


def _check_save_time(spec: JobSpec, save: int | None, limit: int | None) -> None:
    if save and limit and save >= limit:
        suggested = max(1, min(_USUAL_SAVE_SECONDS, limit // 5))
        raise InputError(
            f"--save-time {spec.save_time} leaves no time to train",
            f"An attempt may have only {format_duration(limit)}. As in sbatch, a bare number is minutes.",
            f"--save-time {format_duration(suggested)}",
        )


def _check_needs_requeue(spec: JobSpec) -> None:
    for name in ("retries", "total_time", "drill"):
        if spec.requeue is False and getattr(spec, name):
            raise InputError(f"--no-requeue turns recovery off, which {flag(name)} needs", fix="keep one of them")


def _choose_save_seconds(limit: int | None, policy: Policy) -> int:
    """Return the default of --save-time: at most a fifth of the limit, or up to half if the site wants more."""
    if not limit:
        return max(1, policy.within("save_time", _USUAL_SAVE_SECONDS))
    allowed = policy.within("save_time", min(_USUAL_SAVE_SECONDS, limit // 5))
    return max(1, min(allowed, limit // 2))


def _choose_max_attempts(spec: JobSpec, seconds: int | None, total: int | None, policy: Policy) -> int:
    """Return the default of --max-attempts, which leaves room for all slices and all retries."""
    most_slices = math.ceil(total / seconds) if total and seconds else 0
    retries = spec.retries or 0
    return policy.within("max_attempts", max(_USUAL_ATTEMPTS, 2 * most_slices, retries + 1))


def plan_checkpoints(
    spec: JobSpec, folder: Path, project: Path, profile: Profile, environ: Mapping[str, str]
) -> CheckpointRules:
    """Return the rules for a job's checkpoints."""
    resume_args = _parse_resume_args(spec.resume_args or "")
    _check_pattern(spec.checkpoint_pattern or "")
    goal = parse_goal(spec.keep_best, "--keep-best") if spec.keep_best else None
    return CheckpointRules(
        resume_args=resume_args,
        folder=_locate_checkpoint_dir(spec.checkpoint_dir, folder, project, environ),
        pattern=spec.checkpoint_pattern,
        keep_last=spec.keep_last,
        keep_best=goal.metric if goal else None,
        best_is_lowest=goal is None or goal.lowest,
        copy_limit=parse_size(profile.checkpoint_copy_max, "checkpoint_copy_max"),
        probe=spec.probe is not False,
        save_every=save_every(spec),
    )


def _parse_resume_args(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError("--resume-args cannot be split into words", f"{error}.", "close the quote") from None
    _read_placeholders("--resume-args", text, ("checkpoint", "epoch", "next_epoch"))
    return words


def _check_pattern(pattern: str) -> None:
    names = _read_placeholders("--checkpoint-pattern", pattern, ("epoch", "step", "rank"))
    has_repeats = len(names) > len(set(names))
    has_format = re.search(r"\{\w+:", pattern)
    if "/" in pattern or has_repeats or has_format:
        detail = "It is one name, with each of {epoch}, {step} and {rank} at most once, and no format after a colon."
        raise InputError(f'--checkpoint-pattern "{pattern}" cannot be used', detail, "--checkpoint-dir for the folder")


def _read_placeholders(option: str, text: str, known: tuple[str, ...]) -> list[str]:
    """Return the names that stand in braces in an option's value, and refuse an unknown name."""
    names: list[str] = re.findall(r"(?<!\$)\{(\w+)\}", text)
    for name in names:
        if name not in known:
            raise InputError(f"{option} has no {{{name}}}", fix=", ".join(f"{{{other}}}" for other in known))
    return names


def _locate_checkpoint_dir(typed: str | None, folder: Path, project: Path, environ: Mapping[str, str]) -> str | None:
    """Return --checkpoint-dir as a full path if it is outside the project, and else as it was typed."""
    if not typed:
        return typed
    if typed.startswith(("~", "$")):  # This comes from a file, where no shell has filled it in.
        typed = str(expand(typed, environ) or typed)
    full = os.path.abspath(folder / typed)
    return typed if Path(full).is_relative_to(project) else full


def save_every(spec: JobSpec) -> int:
    """Return the seconds between the probe's saves."""
    if not spec.save_every:
        return _DEFAULT_SAVE_EVERY
    return parse_duration(spec.save_every, "--save-every")


def refuse_shared_folder(rules: CheckpointRules, sweep: Sweep, rows: bytes, in_place: bool) -> None:
    """Refuse a sweep in which two tasks would have the same --checkpoint-dir."""
    if rules.folder is None or rules.folder.startswith(("{job.output}", "{job.checkpoints}")):
        return
    if not in_place and not os.path.isabs(rules.folder):
        return  # Each task has the folder in its own frozen copy.
    owners: dict[str, int] = {}
    for task, values in sweeps.list_task_values(sweep, rows):
        folder = fill(rules.folder, values)
        if folder in owners:
            raise InputError(
                f"tasks {owners[folder]} and {task} would share the checkpoint folder {folder}",
                "One task could resume from the other's weights.",
                f"--checkpoint-dir '{rules.folder}/{{task}}', and give the script the same folder",
            )
        owners[folder] = task
