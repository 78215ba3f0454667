"""What the Hydra launcher does: submit a batch of a multirun as one job, with its overrides as the tasks' labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import submitit
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import CompactHydraException
from submitit.core import utils

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.executor.environment import FailedWithResult
from computeai_hpc.executor.executor import Executor

# This is Hydra's log, which the user's hydra_logging configures.
_log = logging.getLogger("hydra_plugins.computeai_launcher")
_BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
_FOR_THE_CONSTRUCTOR = ("max_num_timeout", "python")
_NOT_FOR_THE_EXECUTOR = ("submitit_folder", "wait")


def check_sweeper(launcher: Any) -> None:
    """Refuse not to wait, if the sweeper goes by the end of one batch to launch the next."""
    if launcher.params.get("wait", True):
        return
    sweeper = launcher.config.hydra.sweeper
    if sweeper._target_ != _BASIC_SWEEPER:
        title = f"hydra.launcher.wait=false cannot be used with {sweeper._target_.rpartition('.')[2]}"
        detail = "That sweeper may need each job's result. Only Hydra's basic sweeper is known to need none."
        raise _make_hydra_error(InputError(title, detail, "hydra.launcher.wait=true"))
    if sweeper.max_batch_size:
        title = "hydra.launcher.wait=false cannot be used with hydra.sweeper.max_batch_size"
        fix = f"hydra.launcher.array_parallelism={sweeper.max_batch_size} in place of max_batch_size"
        raise _make_hydra_error(InputError(title, "All batches would run at once.", fix))


def _make_hydra_error(error: ComputeAIError) -> Exception:
    """Return an error that Hydra prints without a traceback."""
    compact: Exception = CompactHydraException(f"computeai: {error}")
    return compact


def launch(launcher: Any, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
    """Submit a task for each list of overrides. Return their results, or none if the launcher is not to wait."""
    _make_sweep_folder(launcher.config.hydra.sweep)
    calls = []
    for number, overrides in enumerate(batch, first_number):
        _log.info("\t#%d : %s", number, " ".join(filter_overrides(overrides)))
        arguments = (list(overrides), "hydra.sweep.dir", number, f"job_id_for_{number}", Singleton.get_state())
        calls.append(utils.DelayedSubmission(launcher, *arguments))
    try:
        name, jobs = _make_executor(launcher.params).submit_labelled(calls, make_labels(batch))
    except ComputeAIError as error:
        raise _make_hydra_error(error) from None
    _log.info("Submitted as %s, with its outputs in %s", name, launcher.config.hydra.sweep.dir)
    _log.info("Follow it with: computeai status %s", name)
    if not launcher.params.get("wait", True):
        return []
    return list(map(_wait_for_result, jobs, batch))


def _make_sweep_folder(sweep: Any) -> None:
    folder = Path(str(sweep.dir))
    folder.mkdir(parents=True, exist_ok=True)
    if "mode" in sweep:
        folder.chmod(int(str(sweep.mode), 8))


def _make_executor(settings: dict[str, Any]) -> Executor:
    for_constructor = {name: settings[name] for name in _FOR_THE_CONSTRUCTOR if name in settings}
    executor = Executor(settings["submitit_folder"], **for_constructor)
    others = settings.keys() - {*_FOR_THE_CONSTRUCTOR, *_NOT_FOR_THE_EXECUTOR}
    executor.update_parameters(**{name: value for name, value in settings.items() if name in others})
    return executor


def make_labels(batch: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Return the value that each job gives each key of the app's config, which is empty if it gives none."""
    # A grid repeats a few overrides many times, and the parser is slow.
    texts = list(dict.fromkeys(text for overrides in batch for text in overrides))
    parsed = OverridesParser.create().parse_overrides(texts)
    by_text = dict(zip(texts, map(_make_label, parsed), strict=True))
    jobs = [dict(by_text[text] for text in overrides) for overrides in batch]
    names = [name for name, _ in by_text.values() if not name.startswith(("hydra.", "hydra/"))]
    return {name: [job.get(name, "") for job in jobs] for name in dict.fromkeys(names)}


def _make_label(override: Override) -> tuple[str, str]:
    """Return an override's key without its + or ~, and its value without quotes."""
    name = override.get_key_element().lstrip("+~")
    if override.is_delete():
        return name, "~"
    value = override.value()
    if isinstance(value, str):
        return name, value
    return name, str(override.input_line).partition("=")[2]


def _wait_for_result(job: submitit.Job[JobReturn], overrides: Sequence[str]) -> JobReturn:
    """Return a job's result. A job that has left none has failed, and the sweeper decides what follows from that."""
    try:
        return job.results()[0]
    except utils.UncompletedJobError as error:
        failed = JobReturn(overrides=overrides, status=JobStatus.FAILED)
        failed.return_value = error
        return failed


def raise_if_failed(result: JobReturn) -> JobReturn:
    """Fail the task if the app has raised an error, which Hydra has caught and made its result."""
    try:
        _ = result.return_value
    except Exception as error:
        raise FailedWithResult(result) from error
    return result
