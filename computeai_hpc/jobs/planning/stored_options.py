"""Read back the options that a job was given, to plan another request from them."""

import os

from msgspec.structs import replace

from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.sweep import escape_job_paths
from computeai_hpc.storage.workspace.history import TaskRecords


def read(task: TaskRecords) -> JobSpec:
    """Return a task's options with its command, written so that they mean the same in a new plan."""
    spec = replace(task.submission.spec, command=list(map(os.fsdecode, task.submission.words)) or None)
    # In a sweep, braces that stand for themselves are double already.
    if task.plan.fills_paths or task.plan.kind.is_service or task.records.sweep:
        return spec
    return _escape_paths(spec)


def _escape_each(texts: list[str]) -> list[str]:
    return list(map(escape_job_paths, texts))


def _escape_paths(spec: JobSpec) -> JobSpec:
    roles = [
        replace(role, command=_escape_each(role.command), shell=escape_job_paths(role.shell))
        for role in spec.roles or []
    ]
    return replace(
        spec,
        command=spec.command and _escape_each(spec.command),
        setup=spec.setup and _escape_each(spec.setup),
        setup_once=spec.setup_once and _escape_each(spec.setup_once),
        teardown=spec.teardown and _escape_each(spec.teardown),
        env=spec.env and {name: escape_job_paths(value) for name, value in spec.env.items()},
        checkpoint_dir=spec.checkpoint_dir and escape_job_paths(spec.checkpoint_dir),
        resume_args=spec.resume_args and escape_job_paths(spec.resume_args),
        roles=roles or None,
    )
