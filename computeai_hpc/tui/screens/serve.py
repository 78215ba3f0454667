"""Deployments, with their traffic and keys."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.arguments import resolve_model
from computeai_hpc.client.text import deployments as deployment_text
from computeai_hpc.client.types import CallingOptions, ServeOptions
from computeai_hpc.common.text import aligned, resolve_path
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.tui.screens.deploy_form import ask_and_deploy
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.widgets.form import Answers, Question
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.client.types import DeploymentStatus, NewKey

_TONES = {"READY": "good", "FAILED": "bad", "STOPPED": "muted"}


class ServeScreen(ListingScreen["DeploymentStatus"]):
    RELOAD_SECONDS = 2
    EMPTY_TEXT = "No deployments yet. Press a to deploy a model."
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

    def fetch_rows(self) -> list[DeploymentStatus]:
        return self.shared.polling_client.deployments.all()

    def identify(self, row: DeploymentStatus) -> str:
        return row.name

    def make_cells(self, row: DeploymentStatus) -> Sequence[Cell]:
        name, state, *rest = deployment_text.format_row(row)
        return [name, (state, _TONES.get(row.state, "warn")), *rest]

    def fetch_details(self, row: DeploymentStatus) -> str:
        lines = [f"! {warning}" for warning in row.warnings]
        lines.append(deployment_text.format_details(row))
        keys = self.shared.polling_client.keys.all(row.name)
        if keys:
            table = [deployment_text.KEY_COLUMNS, *map(deployment_text.format_key_row, keys)]
            lines += ["", *aligned([cells[1:] for cells in table])]  # The first column names the deployment.
        return "\n".join(lines)

    def action_deploy(self) -> None:
        ask_and_deploy(self)

    def action_test(self) -> None:
        deployment = self.current
        if deployment is None:
            return
        if deployment.can_chat:
            self.shared.to_chat_with = deployment.name
            self.shared.action_page("chat")
        elif deployment.takes_tensors:
            self.ask_and_perform(
                f"Test {deployment.name}",
                [Question("Input", "a .npy, .npz, JSON or CSV file; empty sends zeros")],
                partial(self._predict, deployment),
                on_result=partial(self.show_text, f"{deployment.name} answers"),
            )
        else:
            self.shared.show_notice(f"Try: computeai connect {deployment.name}")

    def _predict(self, deployment: DeploymentStatus, answers: Answers) -> str:
        from computeai_hpc.client.connect.predict import predict

        name = deployment.name
        if deployment.state != "READY":
            raise ComputeAIError(f"{name} is {deployment.state}", deployment.summary)
        client = self.shared.make_client()
        began = time.monotonic()
        inputs: list[tuple[str | None, Path]] = []
        if answers["Input"]:
            inputs.append((None, Path(resolve_path(answers["Input"], self.shared.project))))
        outputs = predict(partial(client.deployments.directory, name), client.locate, name, inputs).require_all()
        blocks = [f"{output}: {array.dtype} {list(array.shape)}\n{array}" for output, array in outputs.items()]
        return "\n\n".join([*blocks, f"In {1000 * (time.monotonic() - began):.0f} ms"])

    def action_key(self) -> None:
        deployment = self.current
        if deployment is None:
            return

        def create(answers: Answers) -> NewKey:
            name, expires, rate = (answers[question.label] or None for question in questions)
            return self.shared.make_client().keys.create(deployment.name, name, expires, rate)

        questions = [
            Question("Name", "whose it is"),
            Question("Expires", "never, or as 30d"),
            Question("Rate", "any, or as 100/min"),
        ]
        self.ask_and_perform(f"A key for {deployment.name}", questions, create, on_result=self._show_new_key)

    def _show_new_key(self, new: NewKey) -> None:
        self.app.copy_to_clipboard(new.key)
        advice = "It is not shown again. It is on your clipboard, if your terminal allows that."
        self.show_text(f'The key "{new.name}"', f"{new.key}\n\n{advice}")

    def action_revoke(self) -> None:
        deployment = self.current
        if deployment is None:
            return

        def revoke(answers: Answers) -> str:
            revoked = self.shared.make_client().keys.revoke(deployment.name, answers["Name"])
            return f"Revoked {revoked[0].name}"

        self.ask_and_perform(f"Revoke a key of {deployment.name}", [Question("Name")], revoke)

    def action_update(self) -> None:
        deployment = self.current
        if deployment is None:
            return

        def update(answers: Answers) -> str:
            client = self.shared.make_client()
            folder = self.shared.project
            source = resolve_model(client, answers["Model"], folder) if answers["Model"] else None
            status = client.deployments.update(deployment.name, source, ServeOptions(), CallingOptions(folder=folder))
            return f"{deployment.name} rolls to {status.updating_to or status.model}"

        title = f"Update {deployment.name}, now {deployment.model}"
        self.ask_and_perform(title, [Question("Model", "its latest version")], update)

    def action_stop(self) -> None:
        if self.current:
            name = self.current.name
            self.confirm_and_perform(f"Stop {name}?", "Its keys are kept.", "Stop", partial(self._stop, name))

    def _stop(self, name: str) -> str:
        self.shared.make_client().deployments.stop(name)
        return f"Stopped {name}"

    def action_start(self) -> None:
        if self.current:
            self.perform(partial(self._start, self.current.name))

    def _start(self, name: str) -> str:
        self.shared.make_client().deployments.start(name, JobSpec())
        return f"Submitted {name}"

    def action_remove(self) -> None:
        if self.current:
            name = self.current.name
            detail = "Its keys and logs are deleted."
            self.confirm_and_perform(f"Remove {name}?", detail, "Remove", partial(self._remove_deployment, name))

    def _remove_deployment(self, name: str) -> str:
        self.shared.make_client().deployments.remove(name)
        return f"Removed {name}"
