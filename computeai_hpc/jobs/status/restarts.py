"""Plain words for how a job resumed, how it would, and what to do where it does not."""

import os
import shlex

from computeai_hpc.common import files
from computeai_hpc.common.units import format_duration
from computeai_hpc.storage.workspace.history import AttemptRecords, TaskRecords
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

THE_START = "from the start"
_LINES = (
    '    if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):\n'
    "        model.load_state_dict(torch.load(path))\n"
    '    first_epoch = int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1'
)


def loaded(attempt: AttemptRecords) -> str | None:
    if attempt.last(Unloaded):
        return None
    verdict = attempt.verdict
    if isinstance(verdict, StartedOver):
        return verdict.loaded
    return verdict.path if verdict else None


def origin(attempt: AttemptRecords) -> str:
    """Say what an attempt started from, and no more than was seen."""
    verdict, offered = attempt.verdict, attempt.offered
    if unloaded := attempt.last(Unloaded):
        return f"was loading {os.path.basename(unloaded.path)}"
    if isinstance(verdict, StartedOver):
        return "started over"
    if verdict and verdict.is_new_stage:
        return "began a later stage"
    if verdict:
        path = verdict.path or (offered.path if offered else None)
        return f"from {os.path.basename(path)}" if path else "went on from a save of its own"
    planned = _planned(attempt)
    path = planned.path if planned else None
    path = path or (offered.path if offered else None)
    return f"was offered {os.path.basename(path)}" if path else THE_START


def _planned(attempt: AttemptRecords) -> Outlook | None:
    resuming = attempt.last(Resuming)
    return resuming.outlook if resuming else None


def _way_after(history: TaskRecords, attempt: AttemptRecords) -> Way | None:
    following = next((one for one in history.attempts if one.number > attempt.number), None)
    planned = _planned(following) if following else None
    return planned.way if planned else None


def _latest_outlook(history: TaskRecords) -> Outlook | None:
    for attempt in reversed(history.attempts[-2:]):
        if found := files.read_if_whole(attempt.folder.outlook, Outlook, history.records.damaged):
            return found
    return None


def _current_outlook(history: TaskRecords) -> Outlook | None:
    is_training = history.attempts and not history.plan.kind.is_service and not history.recorded_ending
    return _latest_outlook(history) if is_training else None


def forecast(history: TaskRecords) -> str | None:
    """Say what a restart would do. There is nothing to say before the first step or save, or after the end."""
    outlook = _current_outlook(history)
    if outlook is None:
        return None
    if outlook.way is Way.NO_SAVE:
        return "It has saved nothing so far, so a restart would start over."
    name = os.path.basename(outlook.path or "")
    if outlook.way.starts_over or outlook.has_failed:
        return f"A restart would start over, and not from {name}." if name else "A restart would start over."
    if outlook.way is Way.FIT:
        every = format_duration(history.plan.checkpoints.save_every)
        without_warning = f"from {name}" if name else f"from a save that it makes every {every}"
        return (
            f"The probe would resume {outlook.library} from the step at which it is told to stop, "
            f"or after a stop without warning {without_warning}."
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


def drill(history: TaskRecords) -> str | None:
    if not history.plan.recovery.drill:
        return None
    attempts = history.attempts_of(history.number)
    drilled = next((one.number for one in attempts if one.ended and one.ended.cause is Cause.DRILL), None)
    if drilled is None:
        return "not held, since the job ended before a save" if history.recorded_ending else "waits for the first save"
    judged = next((one for one in attempts if one.number > drilled and one.verdict), None)
    if judged and isinstance(judged.verdict, Continued):
        return f"passed: attempt {judged.number} went on, {origin(judged)}"
    if judged:
        return f"failed: attempt {judged.number} started over"
    if history.recorded_ending:
        return "undecided: after the interruption, nothing showed whether the script went on"
    return f"attempt {drilled} was interrupted; waits for a sign that the script goes on"


def _fix(history: TaskRecords, outlook: Outlook | None) -> str:
    """Say what would make this kind of script resume."""
    way = outlook.way if outlook else Way.UNSEEN
    flags = outlook.flags if outlook else []
    words = " ".join([*flags[:1], "{checkpoint}"])
    if outlook and outlook.is_switch:
        words = flags[0]
    if history.plan.checkpoints.resume_args:
        given = shlex.join(history.plan.checkpoints.resume_args)
        return f"Your --resume-args ({given}) had no effect. Check that the script acts on it, and counts on from it."
    if way is Way.FIT:
        return "The model, its settings or the call of its training loop differed from those of the saved run."
    if way is Way.OPTION:
        return f"Its {flags[0]} was added, and that did not make it go on. Save and restore the epoch or step as well."
    if way is Way.OPTION_CRASHED:
        return "It crashed with its own resume option. Correct that, or give other words with --resume-args."
    if way is Way.SEVERAL_OPTIONS:
        return f"It has {' and '.join(flags)}. Say which to use: --resume-args '{words}'"
    if way is Way.SEVERAL_MODELS:
        return (
            "It trains several models, and none may be given another's checkpoint. "
            "Run each as a task of a sweep, or as a command with an argument of its own."
        )
    if way is Way.NO_OPTIMIZER:
        return f"Its save was not seen to hold an optimizer's state. To use it anyway: --resume-args '{words}'"
    if way is Way.VARIABLE:
        return "It reads the resume variables. Make it count on from the saved epoch or step as well."
    return f"Add --resume-args '--resume {{checkpoint}}', with your script's own option, or these lines:\n{_LINES}"


def _on_starting_over(history: TaskRecords) -> list[str]:
    for attempt in reversed(history.attempts):
        verdict = attempt.verdict
        if not isinstance(verdict, StartedOver):
            continue
        what = "found no checkpoint, and started over" if not attempt.offered else "started over"
        if verdict.loaded:
            what = f"loaded {os.path.basename(verdict.loaded)}, and yet started over in its count"
        text = f"In attempt {attempt.number} the script {what}."
        if verdict.kept_in and os.path.isdir(verdict.kept_in):
            text += f" The earlier checkpoints are kept in {verdict.kept_in}."
        planned = _planned(attempt)
        if planned and planned.way is Way.NO_SAVE:
            return [f"{text} If it saves any, say where with --checkpoint-dir or --checkpoint-pattern."]
        # After `resume`, the fix has been given or tried.
        return [f"{text} {_fix(history, planned)}" if attempt.started.request == history.number else text]
    outlook = _current_outlook(history)
    if outlook and outlook.way.starts_over:
        return [f"If it is interrupted, the script will start over. {_fix(history, outlook)}"]
    return []


def _on_loading(history: TaskRecords) -> list[str]:
    last = history.attempts[-1] if history.attempts else None
    unloaded = last.last(Unloaded) if last else None
    if not (last and unloaded and last.ended and last.ended.cause is Cause.CRASHED):
        return []
    return [
        f"Attempt {last.number} crashed while the probe was resuming it from {unloaded.path}, which is kept. "
        f"If the script cannot load that, this starts it over: computeai resume {history.name} --no-probe"
    ]


def _on_pickled_state(history: TaskRecords) -> list[str]:
    for attempt in reversed(history.attempts):
        resuming = attempt.last(Resuming)
        if resuming and resuming.newer_than_pickle:
            return [
                f"Attempt {attempt.number} was given what checkpoint() had returned in an earlier attempt, which is "
                f"older than {resuming.newer_than_pickle}. Let the function load $COMPUTEAI_RESUME_CHECKPOINT."
            ]
    return []


def _on_protection(history: TaskRecords) -> list[str]:
    outlook = _current_outlook(history)
    if outlook is None:
        return []
    found = [
        f"An interruption in the middle of a save would leave no whole {path}: {reason}."
        for path, reason in outlook.unprotected.items()
    ]
    if outlook.unsaved:
        found.append(f"The probe could not save {outlook.library or 'the training loop'}: {outlook.unsaved}.")
    return found


def warnings(history: TaskRecords) -> list[str]:
    attempts = history.attempts_of(history.number)
    found = []
    last = attempts[-1] if attempts else None
    planned = _planned(last) if last else None
    has_found_nothing = last and last.number > 1 and last.last(Resuming) and not last.offered
    has_found_nothing = has_found_nothing and not (planned and planned.path)
    if has_found_nothing and not history.plan.checkpoints.folder and history.task.shares_folder.exists():
        found.append(
            "Other jobs or tasks ran in place in the same folder, so no checkpoint was looked for there. "
            "Save to $CHECKPOINT_DIR, or give each its own --checkpoint-dir."
        )
    for attempt in attempts:
        added = attempt.last(Added)
        if added and attempt.ended and attempt.ended.option_crashed:
            what = "crashed before its first step"
            if _way_after(history, attempt) is Way.SEVERAL_MODELS:
                what = "was about to resume two models from one checkpoint"
            found.append(
                f"Attempt {attempt.number} {what} when it was given {shlex.join(added.words)}, "
                f"so the script was run once more without that. See: computeai logs {history.name} "
                f"--attempt {attempt.number}"
            )
    if any(resuming.args_unfilled for attempt in attempts if (resuming := attempt.last(Resuming))):
        found.append("--resume-args was left off, since the checkpoint's name has no epoch. Use {checkpoint} alone.")
    if last and has_found_nothing and last.verdict is None:
        found.append(
            f"Attempt {last.number} found no checkpoint, and began afresh. "
            "If the script saves any, say where with --checkpoint-dir or --checkpoint-pattern."
        )
    return (
        found + _on_starting_over(history) + _on_loading(history) + _on_pickled_state(history) + _on_protection(history)
    )
