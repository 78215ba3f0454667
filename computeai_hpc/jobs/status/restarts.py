"""Plain words for how a job resumed, how it would, and what to do where it does not."""

import os
import shlex
from collections.abc import Iterator

from computeai_hpc.common import files
from computeai_hpc.common.units import format_duration
from computeai_hpc.jobs.status.fork_warnings import warn_of_unused_start
from computeai_hpc.spec.job_kinds import INFERS
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import (
    Added,
    Cause,
    Continued,
    Outlook,
    Resuming,
    StartedOver,
    Unloaded,
    Way,
)

FROM_THE_START = "from the start"
_RESUMING_CODE = (
    '    if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):\n'
    "        model.load_state_dict(torch.load(path))\n"
    '    first_epoch = int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1'
)


def find_loaded_checkpoint(attempt: AttemptRecords) -> str | None:
    """Return the path of the checkpoint that the script was seen to load."""
    verdict = attempt.verdict
    if verdict is None or attempt.last(Unloaded):
        return None
    return verdict.loaded if isinstance(verdict, StartedOver) else verdict.path


def describe_start(task: TaskRecords, attempt: AttemptRecords) -> str:
    """Do as `describe_origin`, also for a job that goes on by rows."""
    if INFERS in task.plan.program.variables and attempt.number > 1:
        return "from the first row without an answer"
    return describe_origin(attempt)


def describe_origin(attempt: AttemptRecords) -> str:
    """Say what an attempt started from, and no more than was seen."""
    verdict = attempt.verdict
    offered = attempt.offered.path if attempt.offered else None
    if unloaded := attempt.last(Unloaded):
        return f"was loading {os.path.basename(unloaded.path)}"
    if isinstance(verdict, StartedOver):
        return "started over"
    if verdict is None:
        path = _find_planned_path(attempt) or offered
        return f"was offered {os.path.basename(path)}" if path else FROM_THE_START
    if verdict.is_new_stage:
        return "began a later stage"
    path = verdict.path or offered
    return f"from {os.path.basename(path)}" if path else "went on from a save of its own"


def _find_plan(attempt: AttemptRecords) -> Outlook | None:
    """Return how the attempt was meant to resume when it started."""
    resuming = attempt.last(Resuming)
    return resuming.outlook if resuming else None


def _find_planned_path(attempt: AttemptRecords) -> str | None:
    planned = _find_plan(attempt)
    return planned.path if planned else None


def _find_way_after(task: TaskRecords, attempt: AttemptRecords) -> Way | None:
    """Return the way in which the next attempt was meant to resume."""
    following = next((other for other in task.attempts if other.number > attempt.number), None)
    planned = _find_plan(following) if following else None
    return planned.way if planned else None


def _read_outlook(task: TaskRecords) -> Outlook | None:
    """Return what a restart would do now, for a training job that has begun and has not ended."""
    if not task.attempts or task.plan.kind.is_service or task.recorded_ending or INFERS in task.plan.program.variables:
        return None
    # An attempt that has only just begun has no outlook yet, so the attempt before it is asked too.
    for attempt in reversed(task.attempts[-2:]):
        if outlook := files.read_if_whole(attempt.folder.outlook, Outlook, task.records.damaged):
            return outlook
    return None


def describe_restart(task: TaskRecords) -> str | None:
    """Say what a restart would do. There is nothing to say before the first step or save, or after the end."""
    outlook = _read_outlook(task)
    if outlook is None:
        return None
    fork = task.records.first_plan.ancestry.fork
    if outlook.way is Way.NO_SAVE and fork:
        return f"It has saved nothing so far, so a restart would begin again from {fork.describe()}."
    if outlook.way is Way.NO_SAVE:
        return "It has saved nothing so far, so a restart would start over."
    name = os.path.basename(outlook.path or "")
    if outlook.way.starts_over or outlook.has_failed:
        return f"A restart would start over, and not from {name}." if name else "A restart would start over."
    if outlook.way is Way.FIT:
        interval = format_duration(task.plan.checkpoints.save_every)
        save = name or f"a save that it makes every {interval}"
        return (
            f"The probe would resume {outlook.library} from the step at which it is told to stop, "
            f"or after a stop without warning from {save}."
        )
    if outlook.way is Way.UNSEEN:
        return (
            f"A restart would be offered {name} in $COMPUTEAI_RESUME_CHECKPOINT. "
            "Whether the program takes it cannot be seen from here: run --drill shows that."
        )
    how = {
        Way.ARGS: "by --resume-args",
        Way.OPTION: f"by adding the script's own {' '.join(outlook.flags)}",
        Way.VARIABLE: "since the script reads the resume variables",
        Way.ITSELF: "since the script looks for its checkpoint when it starts",
    }
    return f"A restart would resume from {name}, {how[outlook.way]}."


def describe_drill(task: TaskRecords) -> str | None:
    """Say how far the --drill has come, if the job has one."""
    if not task.plan.recovery.drill:
        return None
    attempts = task.list_attempts(task.number)
    for position, attempt in enumerate(attempts):
        if attempt.ended and attempt.ended.cause is Cause.DRILL:
            return _describe_drill_result(task, attempt, attempts[position + 1 :])
    if task.recorded_ending:
        return "not held, since the job ended before a save"
    return "waits for the first save"


def _describe_drill_result(task: TaskRecords, interrupted: AttemptRecords, later: list[AttemptRecords]) -> str:
    for attempt in later:
        if isinstance(attempt.verdict, Continued):
            return f"passed: attempt {attempt.number} went on, {describe_origin(attempt)}"
        if attempt.verdict:
            return f"failed: attempt {attempt.number} started over"
    if task.recorded_ending:
        return "undecided: after the interruption, nothing showed whether the script went on"
    return f"attempt {interrupted.number} was interrupted; waits for a sign that the script goes on"


def _suggest_fix(task: TaskRecords, outlook: Outlook | None) -> str:
    """Say what would make this kind of script resume."""
    if task.plan.checkpoints.resume_args:
        given = shlex.join(task.plan.checkpoints.resume_args)
        return (
            f"Your --resume-args ({given}) had no effect. "
            "Check that the script loads the checkpoint, and counts on from the saved epoch or step."
        )
    outlook = outlook or Outlook(way=Way.UNSEEN)
    flags = outlook.flags
    resume_args = flags[0] if outlook.is_switch else " ".join([*flags[:1], "{checkpoint}"])
    fixes = {
        Way.FIT: "The model, its settings or the call of its training loop differed from those of the saved run.",
        Way.OPTION_CRASHED: (
            "The script crashed with its own resume option. Correct that, or give other arguments with --resume-args."
        ),
        Way.SEVERAL_OPTIONS: f"It has {' and '.join(flags)}. Say which to use: --resume-args '{resume_args}'",
        Way.SEVERAL_MODELS: (
            "It trains several models, and none may be given another's checkpoint. "
            "Run each as a task of a sweep, or as a command with an argument of its own."
        ),
        Way.NO_OPTIMIZER: (
            f"Its save was not seen to hold an optimizer's state. To use it anyway: --resume-args '{resume_args}'"
        ),
        Way.VARIABLE: "It reads the resume variables. Make it count on from the saved epoch or step as well.",
    }
    if outlook.way in fixes:
        return fixes[outlook.way]
    if outlook.way is Way.OPTION:
        return f"Its {flags[0]} was added, and that did not make it go on. Save and restore the epoch or step as well."
    return (
        f"Add --resume-args '--resume {{checkpoint}}', with your script's own option, or these lines:\n{_RESUMING_CODE}"
    )


def list_warnings(task: TaskRecords) -> list[str]:
    """Return the warnings about how a task has resumed, and how it would."""
    if INFERS in task.plan.program.variables:
        return []
    checks = (
        warn_of_unused_start,
        _warn_of_shared_folder,
        _warn_of_crashed_options,
        _warn_of_unused_resume_args,
        _warn_of_missing_checkpoint,
        _warn_of_starting_over,
        _warn_of_crash_while_loading,
        _warn_of_old_pickled_state,
        _warn_of_unsafe_saves,
    )
    return [warning for check in checks for warning in check(task)]


def _find_restart_without_checkpoint(task: TaskRecords) -> AttemptRecords | None:
    """Return the last attempt, if it is a restart for which no checkpoint was found."""
    attempts = task.list_attempts(task.number)
    if not attempts:
        return None
    last = attempts[-1]
    is_restart = last.number > 1 and last.last(Resuming) is not None
    if is_restart and not last.offered and not _find_planned_path(last):
        return last
    return None


def _warn_of_shared_folder(task: TaskRecords) -> Iterator[str]:
    if task.plan.checkpoints.folder or not _find_restart_without_checkpoint(task):
        return
    if task.task.shares_folder.exists():
        yield (
            "Other jobs or tasks ran in place in the same folder, so no checkpoint was looked for there. "
            "Save to $CHECKPOINT_DIR, or give each its own --checkpoint-dir."
        )


def _warn_of_crashed_options(task: TaskRecords) -> Iterator[str]:
    for attempt in task.list_attempts(task.number):
        added = attempt.last(Added)
        if not (added and attempt.ended and attempt.ended.option_crashed):
            continue
        what = "crashed before its first step"
        if _find_way_after(task, attempt) is Way.SEVERAL_MODELS:
            what = "was about to resume two models from one checkpoint"
        yield (
            f"Attempt {attempt.number} {what} when it was given {shlex.join(added.words)}, "
            f"so the script was run once more without that. See: computeai logs {task.name} --attempt {attempt.number}"
        )


def _warn_of_unused_resume_args(task: TaskRecords) -> Iterator[str]:
    records = (attempt.last(Resuming) for attempt in task.list_attempts(task.number))
    if any(resuming and resuming.args_unfilled for resuming in records):
        yield "--resume-args was left off, since the checkpoint's name has no epoch. Use {checkpoint} alone."


def _warn_of_missing_checkpoint(task: TaskRecords) -> Iterator[str]:
    attempt = _find_restart_without_checkpoint(task)
    if attempt and attempt.verdict is None:
        yield (
            f"Attempt {attempt.number} found no checkpoint, and began afresh. "
            "If the script saves any, say where with --checkpoint-dir or --checkpoint-pattern."
        )


def _warn_of_starting_over(task: TaskRecords) -> Iterator[str]:
    for attempt in reversed(task.attempts):
        if isinstance(attempt.verdict, StartedOver) and not attempt.starts_from_fork:
            yield _describe_starting_over(task, attempt, attempt.verdict)
            return
    outlook = _read_outlook(task)
    if outlook and outlook.way.starts_over:
        yield f"If it is interrupted, the script will start over. {_suggest_fix(task, outlook)}"


def _describe_starting_over(task: TaskRecords, attempt: AttemptRecords, verdict: StartedOver) -> str:
    if verdict.loaded:
        what = f"loaded {os.path.basename(verdict.loaded)}, and yet started over in its count"
    elif attempt.offered:
        what = "started over"
    else:
        what = "found no checkpoint, and started over"
    text = f"In attempt {attempt.number} the script {what}."
    if verdict.kept_in and os.path.isdir(verdict.kept_in):
        text += f" The earlier checkpoints are kept in {verdict.kept_in}."
    planned = _find_plan(attempt)
    if planned and planned.way is Way.NO_SAVE:
        return f"{text} If it saves any, say where with --checkpoint-dir or --checkpoint-pattern."
    if attempt.started.request != task.number:
        return text  # The user has resumed the job since, and so has seen the fix or tried it.
    return f"{text} {_suggest_fix(task, planned)}"


def _warn_of_crash_while_loading(task: TaskRecords) -> Iterator[str]:
    if not task.attempts:
        return
    last = task.attempts[-1]
    unloaded = last.last(Unloaded)
    if unloaded and last.ended and last.ended.cause is Cause.CRASHED:
        yield (
            f"Attempt {last.number} crashed while the probe was resuming it from {unloaded.path}, which is kept. "
            f"If the script cannot load that, this starts it over: computeai resume {task.name} --no-probe"
        )


def _warn_of_old_pickled_state(task: TaskRecords) -> Iterator[str]:
    for attempt in reversed(task.attempts):
        resuming = attempt.last(Resuming)
        if resuming and resuming.newer_than_pickle:
            yield (
                f"Attempt {attempt.number} was given what checkpoint() had returned in an earlier attempt, which is "
                f"older than {resuming.newer_than_pickle}. Let the function load $COMPUTEAI_RESUME_CHECKPOINT."
            )
            return


def _warn_of_unsafe_saves(task: TaskRecords) -> Iterator[str]:
    outlook = _read_outlook(task)
    if outlook is None:
        return
    for path, reason in outlook.unprotected.items():
        yield f"An interruption in the middle of a save would leave no whole {path}: {reason}."
    if outlook.unsaved:
        yield f"The probe could not save {outlook.library or 'the training loop'}: {outlook.unsaved}."
