"""Cancel, requeue, resume and remove, for any screen that has jobs in hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.common.units import format_size, plural
from computeai_hpc.tui.store import ACTIVE
from computeai_hpc.tui.widgets.base import Base

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.jobs.status.job_list import JobRow
    from computeai_hpc.jobs.submission.remove import Removal


def _names(lines: list[JobRow]) -> str:
    return (
        lines[0].name
        if len(lines) == 1
        else f"{len(lines):,} jobs ({', '.join(line.name for line in lines[:3])}{', …' * (len(lines) > 3)})"
    )


class WithJobs(Base):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("x", "cancel", "Cancel", tooltip="Stop, until you resume it"),
        Binding("R", "requeue", "Requeue", show=False, tooltip="Stop, and go on from the checkpoint"),
        Binding("r", "resume", "Resume", tooltip="Continue what has ended"),
        Binding("D", "remove", "Remove", show=False, tooltip="Delete with all its files"),
        Binding("e", "again", "Edit as new", show=False, tooltip="Fill the form from this job"),
    ]

    def chosen(self) -> list[JobRow]:
        raise NotImplementedError

    def acted(self, removed: bool) -> None:
        """After an action has begun."""

    def _eligible(self, test: Callable[[JobRow], bool], otherwise: str) -> list[JobRow]:
        if not (lines := list(filter(test, self.chosen()))):
            self.main.tell(otherwise, "warning")
        return lines

    def _do(self, lines: list[JobRow], action: Callable[[Client, JobRow], object], done: str) -> None:
        app = self.main

        def work() -> None:
            client = app.actor()
            for line in lines:
                action(client, line)

        def finish(_: None) -> None:
            app.tell(f"{done} {_names(lines)}")
            app.store.refresh()

        app.errands.send(f"{done} {[line.id for line in lines]}", work, finish, app.complain)
        self.acted(removed=done == "Removed")

    def _confirm(self, verb: str, lines: list[JobRow], detail: str, then: Callable[[], None]) -> None:
        from computeai_hpc.tui.widgets.dialogs import Confirm

        self.app.push_screen(Confirm(f"{verb} {_names(lines)}?", detail, verb), lambda yes: then() if yes else None)

    def action_cancel(self) -> None:
        def cancel(client: Client, line: JobRow) -> None:
            client.jobs.cancel_foreign(line.slurm_id) if line.foreign else client.jobs.cancel(line.id)

        if lines := self._eligible(
            lambda line: line.state in ACTIVE, "Only a job that waits or runs can be cancelled."
        ):
            left = sum(line.tasks - line.tasks_ended for line in lines)
            detail = (
                f"That is {plural(left, 'unfinished task')}. " * bool(left) + "Work since the last checkpoint is lost."
            )
            self._confirm("Cancel", lines, detail, lambda: self._do(lines, cancel, "Cancelled"))

    def action_requeue(self) -> None:
        if lines := self._eligible(
            lambda line: line.state == "RUNNING" and not line.foreign,
            "Only a running job of computeai's can be requeued.",
        ):
            detail = "It gives up its nodes and queues again. Work since the last checkpoint is lost."
            self._confirm(
                "Requeue", lines, detail, lambda: self._do(lines, lambda c, line: c.jobs.requeue(line.id), "Requeued")
            )

    def action_resume(self) -> None:
        def resume(client: Client, line: JobRow) -> None:
            from computeai_hpc.spec.job import JobSpec

            client.jobs.resume(line.id, JobSpec())

        def is_resumable(line: JobRow) -> bool:
            return not line.foreign and (line.state not in ACTIVE or line.tasks_ended > 0)

        if lines := self._eligible(is_resumable, "Only a job of computeai's that has ended can be resumed."):
            detail = "This queues it again, to go on from its checkpoint."
            self._confirm("Resume", lines, detail, lambda: self._do(lines, resume, "Resumed"))

    def action_remove(self) -> None:
        def is_removable(line: JobRow) -> bool:
            return not line.foreign and line.state not in ACTIVE and "/" not in line.id

        def ask(found: list[Removal]) -> None:
            amount = (
                f"{plural(sum(one.files for one in found), 'file')} ({format_size(sum(one.size for one in found))})"
            )
            detail = f"This deletes {amount}: logs, outputs and checkpoints. It cannot be undone."
            self._confirm(
                "Remove", lines, detail, lambda: self._do(lines, lambda c, line: c.jobs.remove(line.id), "Removed")
            )

        if lines := self._eligible(is_removable, "Only a whole job of computeai's that has ended can be removed."):
            self.ask("remove", lambda: [self.main.watcher.jobs.remove(line.id, dry_run=True) for line in lines], ask)

    def action_again(self) -> None:
        if lines := self._eligible(lambda line: not line.foreign, "Only a job of computeai's can fill the form."):
            self.main.template = lines[0]
            self.main.action_page("submit")
