"""Deployments, with their traffic and keys."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.text import deployments
from computeai_hpc.common.text import aligned, located
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.registry.models import Calling
from computeai_hpc.serving.deployments.keys import NewKey
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.serving.deployments.status import DeploymentStatus
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.tui.widgets.deploy import deploy, source_of
from computeai_hpc.tui.widgets.form import Answers, NoticeDialog, Question
from computeai_hpc.tui.widgets.listing import Listing
from computeai_hpc.tui.widgets.table import Cell, Column

_TONES = {"READY": "good", "FAILED": "bad", "STOPPED": "muted"}


class ServeScreen(Listing):
    REFRESH_EVERY = 2
    EMPTY = "No deployments yet. a deploys a model."
    COLUMNS = (
        Column("NAME", 10, grows=1),
        Column("STATE", 12),
        Column("MODEL", 12, grows=1),
        Column("URL", 26, from_width=120),
        Column("REQUESTS", 9, right=True),
        Column("ERRORS", 6, right=True),
        Column("P50/90/99 MS", 15, right=True),
        Column("BATCH", 5, right=True),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "deploy", "Deploy"),
        Binding("t", "test", "Test", tooltip="Send a request"),
        Binding("n", "key", "New key"),
        Binding("v", "revoke", "Revoke"),
        Binding("u", "update", "Update", tooltip="Roll to another version"),
        Binding("x", "stop", "Stop"),
        Binding("r", "start", "Start", show=False, tooltip="One that has ended, with its keys"),
        Binding("D", "remove", "Remove", show=False),
    ]

    def fetch(self) -> list[DeploymentStatus]:
        return self.main.watcher.deployments.all()

    def cells(self, row: DeploymentStatus) -> Sequence[Cell]:
        name, state, *rest = deployments.row(row)
        return [name, (state, _TONES.get(row.state, "warn")), *rest]

    def describe(self, row: DeploymentStatus) -> str:
        keys = [deployments.key_row(key)[1:] for key in self.main.watcher.keys.all(row.name)]
        table = ["", *aligned([deployments.KEY_COLUMNS[1:], *keys])] if keys else []
        return "\n".join([*(f"! {warning}" for warning in row.warnings), deployments.details(row), *table])

    def action_deploy(self) -> None:
        deploy(self)

    def action_test(self) -> None:
        def send(answers: Answers) -> str:
            from computeai_hpc.client.connect.predict import predict

            if row.state != "READY":
                raise ComputeAIError(f"{row.name} is {row.state}", row.summary)
            client, began = self.main.actor(), time.monotonic()
            given: list[tuple[str | None, Path]] = (
                [(None, Path(located(answers["Input"], self.main.project)))] if answers["Input"] else []
            )
            results = predict(partial(client.deployments.directory, row.name), client.locate, row.name, given)
            shown = [f"{name}: {array.dtype} {list(array.shape)}\n{array}" for name, array in results.items()]
            return "\n\n".join([*shown, f"In {1000 * (time.monotonic() - began):.0f} ms"])

        if (row := self.current) and row.can_chat:
            self.main.to_chat_with = row.name
            self.main.action_page("chat")
        elif row and not row.takes_tensors:
            self.main.tell(f"Try: computeai connect {row.name}")
        elif row:
            question = Question("Input", "a .npy, .npz, JSON or CSV file; empty sends zeros")
            self.inquire(
                f"Test {row.name}",
                [question],
                send,
                done=lambda text: self.app.push_screen(NoticeDialog(f"{row.name} answers", text)),
            )

    def action_key(self) -> None:
        def create(answers: Answers) -> NewKey:
            return self.main.actor().keys.create(
                row.name, *(answers[label] or None for label in ("Name", "Expires", "Rate"))
            )

        def show(made: NewKey) -> None:
            self.app.copy_to_clipboard(made.key)
            self.app.push_screen(
                NoticeDialog(
                    f'The key "{made.name}"',
                    f"{made.key}\n\nIt is not shown again. It is on your clipboard, if your terminal allows that.",
                )
            )

        if row := self.current:
            questions = [
                Question("Name", "whose it is"),
                Question("Expires", "never, or as 30d"),
                Question("Rate", "any, or as 100/min"),
            ]
            self.inquire(f"A key for {row.name}", questions, create, done=show)

    def action_revoke(self) -> None:
        if row := self.current:
            self.inquire(
                f"Revoke a key of {row.name}",
                [Question("Name")],
                lambda answers: f"Revoked {self.main.actor().keys.revoke(row.name, answers['Name'])[0].name}",
            )

    def action_update(self) -> None:
        def update(answers: Answers) -> str:
            source = source_of(answers["Model"], self.main.project, self.main.actor()) if answers["Model"] else None
            now = self.main.actor().deployments.update(row.name, source, Serving(), Calling(folder=self.main.project))
            return f"{row.name} rolls to {now.updating_to or now.model}"

        if row := self.current:
            self.inquire(f"Update {row.name}, now {row.model}", [Question("Model", "its latest version")], update)

    def action_stop(self) -> None:
        if row := self.current:
            self.confirm(
                f"Stop {row.name}?",
                "Its keys are kept.",
                "Stop",
                lambda: f"Stopped {self.main.actor().deployments.stop(row.name).name}",
            )

    def action_start(self) -> None:
        if row := self.current:
            self.act(lambda: f"Submitted {self.main.actor().deployments.start(row.name, JobSpec()).name}")

    def action_remove(self) -> None:
        if row := self.current:
            self.confirm(
                f"Remove {row.name}?",
                "Its keys and logs are deleted.",
                "Remove",
                lambda: f"Removed {self.main.actor().deployments.remove(row.name).name}",
            )


SCREEN = ServeScreen
