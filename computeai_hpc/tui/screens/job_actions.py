"""The base of the screens on which jobs can be cancelled, requeued, resumed and removed."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from textual.binding import Binding, BindingType

from computeai_hpc.common.units import format_size, plural
from computeai_hpc.tui.screens.base import BaseScreen
from computeai_hpc.tui.store import ACTIVE

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.client.types import JobRow, Removal

_MOST_NAMES = 3


class _JobAction(NamedTuple):
    verb: str
    past_tense: str
    apply: Callable[[Client, JobRow], object]


def _cancel(client: Client, job: JobRow) -> None:
    if job.foreign:
        client.jobs.cancel_foreign(job.slurm_id)
    else:
        client.jobs.cancel(job.id)


def _resume(client: Client, job: JobRow) -> None:
    from computeai_hpc.spec.job import JobSpec

    client.jobs.resume(job.id, JobSpec())


_CANCEL = _JobAction("Cancel", "Cancelled", _cancel)
_REQUEUE = _JobAction("Requeue", "Requeued", lambda client, job: client.jobs.requeue(job.id))
_RESUME = _JobAction("Resume", "Resumed", _resume)
_REMOVE = _JobAction("Remove", "Removed", lambda client, job: client.jobs.remove(job.id))


def is_task(job: JobRow) -> bool:
    """Return whether a row is one task of a sweep."""
    return "/" in job.id


def _can_requeue(job: JobRow) -> bool:
    return not job.foreign and job.state == "RUNNING"


def _can_resume(job: JobRow) -> bool:
    return not job.foreign and (job.state not in ACTIVE or job.tasks_ended > 0)


def _can_remove(job: JobRow) -> bool:
    return not job.foreign and job.state not in ACTIVE and not is_task(job)


def _format_names(jobs: list[JobRow]) -> str:
    if len(jobs) == 1:
        return jobs[0].name
    names = [job.name for job in jobs[:_MOST_NAMES]]
    if len(jobs) > _MOST_NAMES:
        names.append("…")
    return f"{len(jobs):,} jobs ({', '.join(names)})"


class JobActionsScreen(BaseScreen):
    """A screen with these actions defines `list_chosen_jobs`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("x", "cancel", "Cancel", tooltip="Stop, until you resume it"),
        Binding("R", "requeue", "Requeue", show=False, tooltip="Stop, and go on from the checkpoint"),
        Binding("r", "resume", "Resume", tooltip="Continue what has ended"),
        Binding("D", "remove", "Remove", show=False, tooltip="Delete with all its files"),
        Binding("e", "again", "Edit as new", show=False, tooltip="Fill the form from this job"),
    ]

    def list_chosen_jobs(self) -> list[JobRow]:
        """Return the jobs that an action is meant for."""
        raise NotImplementedError

    def after_action(self, removes_jobs: bool) -> None:
        """Update the screen, now that an action has begun."""

    def _choose(self, is_eligible: Callable[[JobRow], bool], if_none: str) -> list[JobRow]:
        """Return the chosen jobs that are eligible. Show a warning if there are none."""
        jobs = list(filter(is_eligible, self.list_chosen_jobs()))
        if not jobs:
            self.shared.show_notice(if_none, "warning")
        return jobs

    def _confirm_and_apply(self, action: _JobAction, jobs: list[JobRow], detail: str) -> None:
        from computeai_hpc.tui.widgets.dialogs import ask_to_confirm

        question = f"{action.verb} {_format_names(jobs)}?"
        ask_to_confirm(self.app, question, detail, action.verb, lambda: self._apply(action, jobs))

    def _apply(self, action: _JobAction, jobs: list[JobRow]) -> None:
        shared = self.shared

        def apply_to_all() -> None:
            client = shared.make_client()
            for job in jobs:
                action.apply(client, job)

        def announce(_: None) -> None:
            shared.show_notice(f"{action.past_tense} {_format_names(jobs)}")
            shared.store.refresh()

        # The call belongs to the app, because this screen may close before the call ends.
        shared.calls.start(f"{action.verb} {[job.id for job in jobs]}", apply_to_all, announce, shared.show_error)
        self.after_action(removes_jobs=action is _REMOVE)

    def action_cancel(self) -> None:
        jobs = self._choose(lambda job: job.state in ACTIVE, "Only a job that waits or runs can be cancelled.")
        if not jobs:
            return
        detail = "Work since the last checkpoint is lost."
        unfinished = sum(job.tasks - job.tasks_ended for job in jobs)
        if unfinished:
            detail = f"That is {plural(unfinished, 'unfinished task')}. {detail}"
        self._confirm_and_apply(_CANCEL, jobs, detail)

    def action_requeue(self) -> None:
        jobs = self._choose(_can_requeue, "Only a running job of computeai's can be requeued.")
        if jobs:
            detail = "It gives up its nodes and queues again. Work since the last checkpoint is lost."
            self._confirm_and_apply(_REQUEUE, jobs, detail)

    def action_resume(self) -> None:
        jobs = self._choose(_can_resume, "Only a job of computeai's that has ended can be resumed.")
        if jobs:
            self._confirm_and_apply(_RESUME, jobs, "This queues it again, to go on from its checkpoint.")

    def confirm_update(self, job: JobRow, options: str, trade: str) -> None:
        """Ask whether to give a waiting job these options. The tasks of a sweep change together."""
        from computeai_hpc.spec.command_line import parse

        changes = parse(shlex.split(options))
        action = _JobAction("Update", "Updated", lambda client, job: client.jobs.update(job.id.split("/")[0], changes))
        self._confirm_and_apply(action, [job], f"It gets {options}, and keeps its place in the queue. {trade}")

    def action_remove(self) -> None:
        jobs = self._choose(_can_remove, "Only a whole job of computeai's that has ended can be removed.")
        if not jobs:
            return

        def preview() -> list[Removal]:
            return [self.shared.polling_client.jobs.remove(job.id, dry_run=True) for job in jobs]

        def confirm(removals: list[Removal]) -> None:
            files = plural(sum(removal.files for removal in removals), "file")
            size = format_size(sum(removal.size for removal in removals))
            detail = f"This deletes {files} ({size}): logs, outputs and checkpoints. It cannot be undone."
            self._confirm_and_apply(_REMOVE, jobs, detail)

        self.call_in_background("remove", preview, confirm)

    def action_again(self) -> None:
        jobs = self._choose(lambda job: not job.foreign, "Only a job of computeai's can fill the form.")
        if jobs:
            self.shared.template = jobs[0]
            self.shared.action_page("submit")
