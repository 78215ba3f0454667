"""Find the checkpoint that --from, or JOB@EPOCH as a model, names."""

import os
import re
from typing import NamedTuple

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import job_refs
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.scan import scan_task
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.resuming import outlook
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Outlook, ResumePoint

_MOST_NAMES = 6


class ForkPoint(NamedTuple):
    """A checkpoint of another job, with what is known of how that job's script resumes."""

    task: TaskRecords
    probe_log: ProbeLog
    forecast: Outlook
    point: ResumePoint
    checkpoint: Checkpoint | None  # It is None for a save that the probe has made.
    is_named: bool  # The user has said which checkpoint.


def find(site: Site, typed: str) -> ForkPoint:
    """Return the checkpoint for JOB, JOB@EPOCH or JOB@NAME. Without @, it is the one that a restart would use."""
    task, which = find_task(site, typed)
    probe_log = ProbeLog(task.task)
    catalog = Catalog(scan_task(task, probe_log))
    point, chosen = catalog.choose(outlook.needs_epoch(task, probe_log))
    if which is not None:
        chosen = find_named(task, catalog, which)
        point = chosen.point()
    forecast = outlook.forecast_resume(task, catalog.scan.search, probe_log, chosen)
    if which is None and forecast.path and (chosen is None or forecast.path != chosen.path):
        # The probe resumes a training loop from its own choice of save.
        chosen = next((other for other in catalog.all() if other.path == forecast.path), None)
        point = chosen.point() if chosen else ResumePoint(path=forecast.path)
    if point is None:
        detail = "It has not started yet." if not task.attempts else "It has saved none that is whole."
        raise InputError(f"{task.name} has no checkpoint to start from", detail, f"computeai checkpoints {task.name}")
    return ForkPoint(task, probe_log, forecast, point, chosen, is_named=which is not None)


def find_task(site: Site, typed: str) -> tuple[TaskRecords, str | None]:
    """Return the task, and what follows the @. A job's name may have an @ too."""
    job, at, which = typed.rpartition("@")
    name, _, task = typed.partition("/")
    is_all_name = "@" not in task and site.workspace.named(name) is not None
    if not at or is_all_name:
        return job_refs.find(site, typed).single_task(), None
    return job_refs.find(site, job).single_task(), which


def matches(which: str, epoch: int | None, step: int | None, name: str) -> bool:
    """Return whether what follows the @ is a checkpoint's number or its name."""
    patterns = [f"(checkpoint=)?{re.escape(name)}"]
    if epoch is not None:
        patterns.append(f"(epoch=)?0*{epoch}")
    if step is not None:
        patterns.append(f"step=0*{step}")
    return any(re.fullmatch(pattern, which) for pattern in patterns)


def _find_by_word(task: TaskRecords, catalog: Catalog, word: str) -> Checkpoint | None:
    """Return the checkpoint for `best` or `last`."""
    if word == "last":
        return catalog.choose().chosen
    if word != "best":
        return None
    from computeai_hpc.runtime.registration.selection import TaskResult

    best = TaskResult(task).find_best()
    if best is None and catalog.all():
        detail = "None is called best, and none has a validation metric or a --keep-best."
        raise InputError(f"it is not known which checkpoint of {task.name} is the best", detail, f"{task.name}@last")
    return next((one for one in catalog.all() if best and one.path == best.path), None)


def find_named(task: TaskRecords, catalog: Catalog, which: str) -> Checkpoint:
    """Return the whole checkpoint with this number or name, or the best or last. The likeliest series comes first."""
    checkpoints = catalog.all()
    found = [one for one in checkpoints if matches(which, one.listed_epoch, one.step, os.path.basename(one.path))]
    if not found and (meant := _find_by_word(task, catalog, which.removeprefix("checkpoint="))):
        return meant
    whole = next((one for one in found if one.problem is None), None)
    if whole:
        return whole
    fix = f"computeai checkpoints {task.name}"
    if found:
        raise InputError(f"{found[0].path} is not whole", f"{found[0].problem}.", fix)
    raise InputError(f'{task.name} has no checkpoint "{which}"', _describe_choices(checkpoints), fix)


def _describe_choices(checkpoints: list[Checkpoint]) -> str:
    epochs = [one.listed_epoch for one in checkpoints if one.listed_epoch is not None]
    names = [os.path.basename(one.path) for one in checkpoints if one.listed_epoch is None]
    sentences = []
    if epochs:
        sentences.append(f"It has these epochs: {str(TaskSet.from_numbers(epochs))[:200]}.")
    if names:
        sentences.append(f"These have no epoch, and go by name: {', '.join(names[:_MOST_NAMES])}.")
    return " ".join(sentences) or "It has none."
