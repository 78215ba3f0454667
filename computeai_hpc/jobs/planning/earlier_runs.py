"""Warn before a job is cut into slices, if an earlier job has shown that its script does not resume."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.planning import scripts
from computeai_hpc.runtime.supervisor.slices import is_seen_to_start_over
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder, Workspace
from computeai_hpc.storage.workspace.records import Continued, Submission

# The index is not opened for a submit, so only so many of the newest records are read.
_MOST_JOBS = 100
_MOST_TASKS = 3


def warn_of_starting_over(workspace: Workspace, plan: Plan) -> list[str]:
    """Return a warning if the newest sign of whether the script resumes says that it does not."""
    for job in islice(workspace.all_jobs(), _MOST_JOBS):
        with log.on_error(f"cannot tell whether the script of {job.id} resumed", OSError, ComputeAIError):
            for task, attempt in _list_attempts_like(job, plan):
                if isinstance(attempt.verdict, Continued):
                    return []
                if is_seen_to_start_over(attempt):
                    return [_describe(task, attempt, plan)]
    return []


def _list_attempts_like(job: JobFolder, plan: Plan) -> Iterator[tuple[TaskRecords, AttemptRecords]]:
    """Yield a job's attempts that ran the plan's script and were to resume in the same way, newest first."""
    first = files.read_if_whole(job.request(1), Submission)
    if first is None or _identify_script(first.plan) != _identify_script(plan):
        return
    for task in islice(JobRecords(job).task_records(), _MOST_TASKS):
        for attempt in reversed(task.attempts):
            rules = task.submissions[attempt.started.request].plan.checkpoints
            if (rules.resume_args, rules.probe) == (plan.checkpoints.resume_args, plan.checkpoints.probe):
                yield task, attempt


def _locate_script(plan: Plan) -> str | None:
    folder = Path(plan.code.project, plan.code.subfolder)
    position = scripts.find_script(plan.program.argv, folder) if plan.program.argv else None
    if position is None:
        return None
    return os.path.normpath(folder / plan.program.argv[position])


def _identify_script(plan: Plan) -> list[str]:
    """Return what two jobs have in common if they run the same script or module, with whichever arguments."""
    script = _locate_script(plan)
    if script:
        return [script]
    words = plan.program.argv
    if words[1:2] == ["-m"]:
        return [plan.code.project, *words[1:3]]
    return [plan.code.project, *words]


def _describe(task: TaskRecords, attempt: AttemptRecords, plan: Plan) -> str:
    script = _locate_script(plan)
    name = os.path.basename(script) if script else "This command"
    seen = "started over after an interruption" if attempt.verdict else "had no way back to its checkpoints"
    text = f"{name} {seen} in the job {task.name}, so slices may only repeat work."
    if script and os.path.exists(script) and os.path.getmtime(script) > task.submission.time:
        text += " It has been edited since."
    return f"{text} Try: --drill, which shows early whether it resumes, or leave out --time-min."
