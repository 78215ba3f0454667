"""Decide how a restart gets back to the job's work. One answer is shown as the forecast and then carried out."""

import os
import re

import msgspec

from computeai_hpc.common import files
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.events import Fit, Option
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.resuming import fits
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.storage.workspace.history import AttemptRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Continued, Outlook, Resuming, StartedOver, Way

_VARIABLES = re.compile(r"COMPUTEAI_RESUME_|\$\{?resume_epoch")


def needs_epoch(history: TaskRecords, ledger: ProbeLog) -> bool:
    """Say whether the script goes by the epoch that it is given."""
    in_args = any(re.search(r"\{(next_)?epoch\}", word) for word in history.plan.checkpoints.resume_args)
    return in_args or not ledger.variables.isdisjoint(("COMPUTEAI_RESUME_EPOCH", "resume_epoch"))


def program_of(checkpoint: Checkpoint) -> str | None:
    return next((write.round.name.program for write in checkpoint.writes if write.round), None)


def forecast_resume(history: TaskRecords, search: Search, ledger: ProbeLog, chosen: Checkpoint | None) -> Outlook:
    """Forecast a restart, given the script's own checkpoint that it would be offered."""
    fit = _managed_fit(history, ledger, chosen)
    if fit and ledger.runs.is_repeated(fit.program):
        found = Outlook(way=Way.SEVERAL_MODELS)
    elif fit:
        found = Outlook(way=Way.FIT, library=fit.library, path=fits.newest_of(search, ledger, fit.call))
    elif chosen is None:
        return Outlook(way=Way.NO_SAVE)
    else:
        options = _options(ledger, chosen)
        found = Outlook(
            way=_way(history, ledger, chosen, options),
            path=chosen.path,
            flags=[option.flag for option in options],
            is_switch=any(option.takes == "nothing" for option in options),
        )
    return msgspec.structs.replace(found, has_failed=_has_failed(history, found.way))


def _managed_fit(history: TaskRecords, ledger: ProbeLog, chosen: Checkpoint | None) -> Fit | None:
    """Return the call that the probe would resume: the one that is running, or else the last that saved."""
    if history.plan.checkpoints.resume_args or not history.plan.checkpoints.probe:
        return None
    trained = [doings for _, doings in sorted(ledger.attempts.items()) if doings.fits or doings.has_saved]
    fit = trained[-1].running_fit if trained else None
    if fit is None:
        writes = chosen.writes[:1] if chosen else fits.autosaves(ledger)[-1:]
        fit = fits.fit_of(ledger, writes[0]) if writes else None
    return fit if fit and fit.is_saved else None


def _options(ledger: ProbeLog, chosen: Checkpoint) -> list[Option]:
    """Return the resume options of the program that saved, as of the last attempt in which it had any."""
    for _, doings in sorted(ledger.attempts.items(), reverse=True):
        if found := [option for option in doings.options.values() if option.program == program_of(chosen)]:
            return found
    return []


def _way_of(attempt: AttemptRecords) -> Way | None:
    resuming = attempt.last(Resuming)
    return resuming.outlook.way if resuming and resuming.outlook else None


def _has_failed(history: TaskRecords, way: Way) -> bool:
    """Say whether this way has been tried since the last `run` or `resume`, and the script started over."""
    verdicts = [one.verdict for one in history.attempts_of(history.number) if one.verdict and _way_of(one) is way]
    return bool(verdicts) and isinstance(verdicts[-1], StartedOver)


def _way(history: TaskRecords, ledger: ProbeLog, chosen: Checkpoint, options: list[Option]) -> Way:
    if history.plan.checkpoints.resume_args:
        return Way.ARGS
    has_several_models = ledger.runs.has_several_models(program_of(chosen) or "")
    if any(one.ended and one.ended.option_crashed for one in history.attempts_of(history.number)):
        return Way.SEVERAL_MODELS if has_several_models else Way.OPTION_CRASHED
    own_way = _own_way(history, ledger, chosen, options)
    if own_way and not _has_failed(history, own_way):
        return own_way
    if options and has_several_models:
        return Way.SEVERAL_MODELS
    if len(options) > 1:
        return Way.SEVERAL_OPTIONS
    if options and options[0].takes and not options[0].is_used:
        return Way.OPTION if _has_optimizer(chosen) else Way.NO_OPTIMIZER
    # A script may list its folder for other reasons, so this sign is the weakest.
    if _sought(chosen) and not _has_failed(history, Way.ITSELF):
        return Way.ITSELF
    return Way.NO_OPTION if chosen.writes else Way.UNSEEN


def _own_way(history: TaskRecords, ledger: ProbeLog, chosen: Checkpoint, options: list[Option]) -> Way | None:
    """Return how the script resumes without our help, if it shows signs of that."""
    if ledger.variables or _shell_reads_variables(history):
        return Way.VARIABLE
    # Once it has been given its checkpoint, a script opens that as if it had looked for it.
    was_helped = any(_way_of(one) in (Way.OPTION, Way.ARGS, Way.FIT) for one in history.attempts)
    has_gone_on = any(isinstance(one.verdict, Continued) and not one.verdict.is_new_stage for one in history.attempts)
    # A script may look for its checkpoint, and then load it only if its switch is set.
    has_switch = any(option.takes == "nothing" for option in options) and _has_optimizer(chosen)
    if not was_helped and (has_gone_on or (_sought(chosen) == "file" and not has_switch)):
        return Way.ITSELF
    is_left_to_script = any(fit.by_script for doings in ledger.attempts.values() for fit in doings.fits.values())
    return Way.ITSELF if is_left_to_script or any(option.is_used for option in options) else None


def _sought(chosen: Checkpoint) -> str | None:
    return next((write.save.sought for write in chosen.writes if write.save.sought), None)


def _has_optimizer(chosen: Checkpoint) -> bool:
    """Say whether it holds an optimizer's state, or was written together with a file that holds only that."""
    paths = {path for write in chosen.writes if write.round for path in write.round.paths}
    together = filter(None, map(chosen.series.search.writes.of, paths))
    return "optimizer" in chosen.holds or any(write.holds == {"optimizer"} for write in together)


def _shell_reads_variables(history: TaskRecords) -> bool:
    """Look for the variables in the command and in its shell script, which the probe cannot see into."""
    texts = list(history.argv)
    scripts = [
        working_folder.locate_working_folder(history) / word
        for word in history.argv[:2]
        if word.endswith((".sh", ".sbatch"))
    ]
    for script in [history.folder.script] if history.plan.kind.runs_user_script else scripts:
        if os.path.isfile(script):
            texts.append(files.read_text(script))
    return any(map(_VARIABLES.search, texts))
