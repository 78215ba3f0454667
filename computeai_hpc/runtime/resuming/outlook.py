"""Decide how a restart gets back to the job's work. One answer is shown as the forecast and then carried out."""

import os
import re
from pathlib import Path

import msgspec

from computeai_hpc.common import files
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.events import Fit, Option
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.rank import variables
from computeai_hpc.runtime.resuming import fits
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Added, Continued, Outlook, Resuming, StartedOver, Way

_RESUME_VARIABLE = re.compile(r"COMPUTEAI_RESUME_|\$\{?resume_epoch")


def needs_epoch(history: TaskRecords, probe_log: ProbeLog) -> bool:
    """Return whether the script goes by the epoch that it is given."""
    if variables.asks_for_epoch(history.plan.checkpoints.resume_args):
        return True
    return not list_variables(history, probe_log).isdisjoint(("COMPUTEAI_RESUME_EPOCH", "resume_epoch"))


def list_variables(history: TaskRecords, probe_log: ProbeLog) -> set[str]:
    """Return the resume variables that the script asks for. In a fork they are always set, which hides the asking."""
    fork = history.records.first_plan.ancestry.fork
    return probe_log.variables.union(fork.variables if fork else [])


def find_program(checkpoint: Checkpoint) -> str | None:
    """Return the program that saved this checkpoint, if the probe saw that."""
    return next((write.round.name.program for write in checkpoint.writes if write.round), None)


def has_option_crashed(history: TaskRecords) -> bool:
    """Return whether the script has crashed on an option that the probe filled in, since the last `run` or `resume`."""
    return any(attempt.ended and attempt.ended.option_crashed for attempt in history.list_attempts(history.number))


def forecast_resume(history: TaskRecords, search: Search, probe_log: ProbeLog, chosen: Checkpoint | None) -> Outlook:
    """Forecast a restart, given the script's own checkpoint that it would be offered."""
    fit = _find_managed_fit(history, probe_log, chosen)
    if fit and probe_log.runs.is_repeated(fit.program):
        outlook = Outlook(way=Way.SEVERAL_MODELS)
    elif fit:
        outlook = Outlook(way=Way.FIT, library=fit.library, path=fits.find_checkpoint(search, probe_log, fit.call))
    elif chosen is None:
        return Outlook(way=Way.NO_SAVE)
    else:
        options = _list_options(probe_log, chosen)
        outlook = Outlook(
            way=_choose_way(history, probe_log, chosen, options),
            path=chosen.path,
            flags=[option.flag for option in options],
            is_switch=_has_switch(options),
        )
    return msgspec.structs.replace(outlook, has_failed=_has_failed(history, outlook.way))


def _find_managed_fit(history: TaskRecords, probe_log: ProbeLog, chosen: Checkpoint | None) -> Fit | None:
    """Return the fit that the probe would resume: the one that is running, or else the last that saved."""
    if history.plan.checkpoints.resume_args or not history.plan.checkpoints.probe:
        return None
    fit = _find_running_fit(probe_log) or _find_last_saved_fit(probe_log, chosen)
    return fit if fit and fit.is_saved else None


def _find_running_fit(probe_log: ProbeLog) -> Fit | None:
    """Return the fit that is running, or was cut short, in the last attempt that got as far as training."""
    for _, events in sorted(probe_log.attempts.items(), reverse=True):
        if events.fits or events.has_saved:
            return events.running_fit
    return None


def _find_last_saved_fit(probe_log: ProbeLog, chosen: Checkpoint | None) -> Fit | None:
    writes = chosen.writes[:1] if chosen else fits.autosaves(probe_log)[-1:]
    if not writes:
        return None
    return fits.find_fit(probe_log, writes[0])


def _list_options(probe_log: ProbeLog, chosen: Checkpoint) -> list[Option]:
    """Return the resume options of the program that saved, as of the last attempt in which it had any."""
    for _, events in sorted(probe_log.attempts.items(), reverse=True):
        options = [option for option in events.options.values() if option.program == find_program(chosen)]
        if options:
            return options
    return []


def _has_switch(options: list[Option]) -> bool:
    return any(option.takes == "nothing" for option in options)


def _read_way(attempt: AttemptRecords) -> Way | None:
    """Return the way in which an attempt was resumed."""
    if attempt.starts_from_fork:
        return Way.OPTION if attempt.last(Added) else None
    resuming = attempt.last(Resuming)
    return resuming.outlook.way if resuming and resuming.outlook else None


def _has_failed(history: TaskRecords, way: Way) -> bool:
    """Return whether the script started over when this way was last tried, since the last `run` or `resume`."""
    for attempt in reversed(history.list_attempts(history.number)):
        if attempt.verdict and _read_way(attempt) is way:
            return isinstance(attempt.verdict, StartedOver)
    return False


def _choose_way(history: TaskRecords, probe_log: ProbeLog, chosen: Checkpoint, options: list[Option]) -> Way:
    """Return the best way back to a checkpoint of the script's own, or the reason why there is none."""
    if history.plan.checkpoints.resume_args:
        return Way.ARGS
    has_several_models = probe_log.runs.has_several_models(find_program(chosen) or "")
    if has_option_crashed(history):
        return Way.SEVERAL_MODELS if has_several_models else Way.OPTION_CRASHED
    own_way = _find_own_way(history, probe_log, chosen, options)
    if own_way and not _has_failed(history, own_way):
        return own_way
    way = _choose_by_options(chosen, options, has_several_models) or _choose_last_resort(history, chosen)
    # A fork has started by this option, and without it would fall back to before its start.
    if way is Way.NO_OPTIMIZER and history.records.first_plan.ancestry.fork:
        return Way.OPTION
    return way


def _choose_by_options(chosen: Checkpoint, options: list[Option], has_several_models: bool) -> Way | None:
    """Return whether the probe can fill in the script's option, or why not. Return None if there is none to fill."""
    if not options:
        return None
    if has_several_models:
        return Way.SEVERAL_MODELS
    if len(options) > 1:
        return Way.SEVERAL_OPTIONS
    (option,) = options
    if not option.takes or option.is_used:
        return None
    return Way.OPTION if _has_optimizer(chosen) else Way.NO_OPTIMIZER


def _choose_last_resort(history: TaskRecords, chosen: Checkpoint) -> Way:
    # A script may list its folder for other reasons, so this sign is the weakest.
    if _read_how_sought(chosen) and not _has_failed(history, Way.ITSELF):
        return Way.ITSELF
    return Way.NO_OPTION if chosen.writes else Way.UNSEEN


def _find_own_way(history: TaskRecords, probe_log: ProbeLog, chosen: Checkpoint, options: list[Option]) -> Way | None:
    """Return how the script resumes without help, if it shows signs of that."""
    if list_variables(history, probe_log) or _shell_reads_variables(history):
        return Way.VARIABLE
    if _finds_checkpoint_itself(history, chosen, options):
        return Way.ITSELF
    all_fits = [fit for events in probe_log.attempts.values() for fit in events.fits.values()]
    if any(fit.by_script for fit in all_fits) or any(option.is_used for option in options):
        return Way.ITSELF
    return None


def _finds_checkpoint_itself(history: TaskRecords, chosen: Checkpoint, options: list[Option]) -> bool:
    """Return whether the script has gone on without help before, or has looked for this very checkpoint."""
    # Once it has been given its checkpoint, a script opens that as if it had looked for it.
    if any(_read_way(attempt) in (Way.OPTION, Way.ARGS, Way.FIT) for attempt in history.attempts):
        return False
    verdicts = [attempt.verdict for attempt in history.attempts]
    if any(isinstance(verdict, Continued) and not verdict.is_new_stage for verdict in verdicts):
        return True
    # A script may look for its checkpoint, and then load it only if its switch is set.
    needs_switch = _has_switch(options) and _has_optimizer(chosen)
    return _read_how_sought(chosen) == "file" and not needs_switch


def _read_how_sought(chosen: Checkpoint) -> str | None:
    """Return how the script looked for this checkpoint before it saved it, if it did."""
    return next((write.save.sought for write in chosen.writes if write.save.sought), None)


def _has_optimizer(chosen: Checkpoint) -> bool:
    """Return whether the checkpoint holds an optimizer's state, or was saved with a file that holds only that."""
    paths = {path for write in chosen.writes if write.round for path in write.round.paths}
    saved_together = filter(None, map(chosen.series.search.writes.find, paths))
    return "optimizer" in chosen.holds or any(write.holds == {"optimizer"} for write in saved_together)


def _shell_reads_variables(history: TaskRecords) -> bool:
    """Look for the resume variables in the command and in its shell script, which the probe cannot see into."""
    scripts = [files.read_text(script) for script in _list_shell_scripts(history) if os.path.isfile(script)]
    return any(map(_RESUME_VARIABLE.search, [*history.argv, *scripts]))


def _list_shell_scripts(history: TaskRecords) -> list[Path]:
    if history.plan.kind.runs_user_script:
        return [history.folder.script]
    folder = working_folder.locate_working_folder(history)
    return [folder / word for word in history.argv[:2] if word.endswith((".sh", ".sbatch"))]
