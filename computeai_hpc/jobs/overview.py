"""Remember the report of a large sweep that has ended, so that listing jobs need not read its tasks again."""

from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from computeai_hpc.jobs.standing import Standing
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History
from computeai_hpc.workspace.layout import JobFolder

T = TypeVar("T")
_FEWEST_TASKS = 20


class _Overview(msgspec.Struct, Generic[T]):
    requests: list[str]  # A resume or a cancellation adds a file there.
    attempts: dict[int, list[int]]  # These tasks have no ending of their own, and may be requeued by hand.
    report: T


def _requests(job: JobFolder) -> list[str]:
    return sorted(files.names_in(job.requests))


def keep(found: list[tuple[History, Standing]], report: object) -> None:
    records = found[0][0].records
    if len(records.tasks) < _FEWEST_TASKS:
        return
    job = records.folder
    with suppress(OSError):
        if not all(now.settled for _, now in found):
            job.overview.unlink(missing_ok=True)
            return
        requests = _requests(job)
        if f"{max(records.requests) + 1}.json" in requests:
            return
        unended = [history for history, _ in found if not history.ending and not history.cancelled]
        attempts = {history.index: [attempt.number for attempt in history.attempts] for history in unended}
        job.overview.parent.mkdir(exist_ok=True)
        files.replace(job.overview, _Overview(requests, attempts, report))


def of(job: JobFolder, kind: type[T]) -> T | None:
    if not job.overview.exists():
        return None
    kept: _Overview[T] | None = files.read_if_whole(job.overview, _Overview[kind])  # type: ignore[valid-type]
    if kept is None or kept.requests != _requests(job):
        return None
    is_unchanged = all(job.task(index).attempt_numbers() == numbers for index, numbers in kept.attempts.items())
    return kept.report if is_unchanged else None
