"""A form that is checked, by a real dry run, as one types."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import msgspec
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.timer import Timer
from textual.widgets import Button, Input, Label, Select, Static

from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.roles import Role
from computeai_hpc.spec.toml import save_job_file
from computeai_hpc.tui.submit import form, roles
from computeai_hpc.tui.widgets.base import Base, plain
from computeai_hpc.tui.widgets.dialogs import Confirm, PickScript
from computeai_hpc.tui.widgets.form import Answers, Form

if TYPE_CHECKING:
    from computeai_hpc.cluster.capacity import SubmitChoices
    from computeai_hpc.jobs.submission.submit import Submitted

_CHOICES = {"partition": "(the default)", "gpu_type": "(any)"}


class SubmitScreen(Base):
    CSS_PATH = "screen.tcss"
    AUTO_FOCUS = "#script"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.page('jobs')", "Back"),
        Binding("ctrl+r", "submit", "Submit", tooltip="Queue the job"),
        Binding("ctrl+o", "pick", "Pick a script", tooltip="From this folder"),
        Binding("ctrl+t", "save", "Save job.toml", tooltip="For computeai run job.toml"),
        Binding("f1", "app.keys", "Keys"),
        # With priority, or text that arrives in one packet with the Tab before it lands in the old field.
        Binding("tab", "app.focus_next", show=False, priority=True),
        Binding("shift+tab", "app.focus_previous", show=False, priority=True),
        Binding("down,enter", "move(1)", show=False, priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.folder = ""
        self._offer: SubmitChoices | None = None
        self._timer: Timer | None = None
        self._job_id = new_id()  # kept until the submit is known to have ended, so that a second try cannot double it
        self._submitting = False
        self._roles: list[Role] = []

    def body(self) -> ComposeResult:
        with Horizontal(id="halves"):
            with VerticalScroll(id="fields", can_focus=False):
                for name, field in form.FIELDS.items():
                    with Horizontal(classes="field"):
                        yield Label(field.label)
                        if name in _CHOICES:
                            yield Select[str]([], prompt=_CHOICES[name], id=name, compact=True)
                        else:
                            yield Input(placeholder=field.hint, id=name, compact=True, select_on_focus=False)
                with Horizontal(classes="field"):
                    yield Label("Roles")
                    yield Select([("add one", -1)], prompt="(none)", id="roles", compact=True)
                yield Button("Submit", "primary", compact=True)
                yield Static(id="verdict")
            with VerticalScroll(id="preview"):
                yield Static(id="line")
                yield Static(id="file")

    def values(self) -> dict[str, str]:
        chosen = {select.id or "": select.selection or "" for select in self.query(Select)}
        return {field.id or "": field.value for field in self.query(Input)} | chosen

    def look(self) -> None:
        app, template = self.main, self.main.template
        app.template = None

        def read() -> tuple[str, SubmitChoices, JobSpec | None]:
            client = app.watcher
            if template is None:
                return self.folder or app.project, client.cluster.offer(), None
            spec, folder, _ = client.jobs.original(template.id)
            if not (spec.command or spec.roles) or "computeai_hpc.executor.worker" in (spec.command or []):
                raise InputError(f"{template.name} came from an sbatch script or from submitit, so it fills no form")
            return (
                folder,
                client.cluster.offer(),
                msgspec.structs.replace(spec, name=client.jobs.free_name(spec.name or "job")),
            )

        def failed(error: ComputeAIError) -> None:
            app.complain(error)
            if template:
                app.action_page("jobs")

        self.ask("offer", read, self._got_offer, failed)

    def _got_offer(self, found: tuple[str, SubmitChoices, JobSpec | None]) -> None:
        self.folder, self._offer, spec = found
        values, limits = form.from_spec(spec) if spec else self.values(), self._offer.time_limits
        labels = {
            name: f"{name}{f' (up to {format_duration(limit)})' if limit else ''}" for name, limit in limits.items()
        }
        self._offer_choices("partition", labels, values["partition"])
        self._offer_gpus(values["gpu_type"], keep=True)
        for field in self.query(Input) if spec else ():
            field.value = values[field.id or ""]
        self._show_roles(spec.roles or [] if spec else self._roles)
        self._check()

    def _offer_choices(self, name: str, labels: dict[str, str], wanted: str) -> None:
        select = self.query_one(f"#{name}", Select)
        with select.prevent(Select.Changed):
            labels = labels | ({wanted: wanted} if wanted and wanted not in labels else {})
            select.set_options((plain(label), value) for value, label in labels.items())
            select.value = wanted or Select.NULL

    def _offer_gpus(self, wanted: str, keep: bool) -> None:
        by_partition = self._offer.gpu_types if self._offer else {}
        types = by_partition.get(
            self.values()["partition"], sorted({name for own in by_partition.values() for name in own})
        )
        self._offer_choices("gpu_type", {name: name for name in types}, wanted if keep or wanted in types else "")

    def _show_roles(self, every: list[Role]) -> None:
        self._roles, select = every, self.query_one("#roles", Select)
        with select.prevent(Select.Changed):
            select.set_options([*((plain(role.name), at) for at, role in enumerate(every)), ("add one", -1)])
            select.prompt = ", ".join(f"{role.name} ({role.ranks})" for role in every) or "(none)"

    def _edit_role(self, at: int, answers: Answers, problem: str = "") -> None:
        def take(given: Answers | None) -> None:
            try:
                self._show_roles(self._roles if given is None else roles.edited(self._roles, at, given))
            except InputError as error:
                return self._edit_role(at, given or {}, error.detail)
            return self._check()

        self.app.push_screen(Form("A role", roles.QUESTIONS, answers, problem), take)

    def on_select_changed(self, event: Select.Changed) -> None:
        if event.select.id == "roles" and isinstance(event.value, int):
            is_new = event.value < 0
            self._edit_role(
                len(self._roles) if is_new else event.value,
                roles.answers_of(None if is_new else self._roles[event.value]),
            )
        if event.select.id == "partition":
            self._offer_gpus(self.values()["gpu_type"], keep=False)
        self._check()

    def on_input_changed(self) -> None:
        if self._timer:
            self._timer.stop()
        self._timer = self.set_timer(0.25, self._check)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "move" or isinstance(self.focused, Input)

    def action_move(self, by: int) -> None:
        self.focus_next() if by > 0 else self.focus_previous()

    def _spec(self) -> JobSpec | None:
        try:
            return msgspec.structs.replace(form.to_spec(self.values()), roles=self._roles or None)
        except InputError as error:
            self._refused(error)
            return None

    def _check(self) -> None:
        if not self.folder or (spec := self._spec()) is None:
            return None
        home = self.main.environ.get("HOME", "\0")
        place = "~" + self.folder.removeprefix(home) if f"{self.folder}/".startswith(f"{home}/") else self.folder
        line = shlex.join(["computeai", "run", *command_line.spell(spec), *["job.toml"] * bool(spec.roles)])
        self.query_one("#line", Static).update(Text.assemble(plain(f"in {place}\n", "dim"), plain(f"$ {line}", "bold")))
        if not spec.command and not spec.roles:
            return self._judge("Give a script or a command.", "")
        app, folder = self.main, self.folder
        return self.ask(
            "check",
            lambda: app.watcher.jobs.submit(spec, folder, new_id(), dry_run=True),
            self._accepted,
            self._refused,
        )

    def _judge(self, text: str, look: str, script: str = "") -> None:
        self.query_one("#verdict", Static).set_classes(look).update(plain(text))
        shown = plain(script)
        shown.highlight_regex(r"(?m)^#SBATCH|^#(?!SBATCH).*$|^exec .*$", "dim")
        self.query_one("#file", Static).update(shown)

    def _accepted(self, planned: Submitted) -> None:
        plan = planned.plan
        tasks = f"{plural(len(plan.array.tasks), 'task')}, each " if plan.array else ""
        lists = [
            f"{label}: {', '.join(paths[:5])}"
            for label, paths in (("Linked", plan.code.linked), ("Left out", plan.code.left_out))
            if paths
        ]
        self._judge(
            "\n".join([f"✓ {tasks}{plan.allocation.describe()}", *lists, *plan.notes]),
            "-good",
            planned.script or "It will run as local processes, without Slurm.",
        )

    def _refused(self, error: ComputeAIError) -> None:
        self._judge(f"✗ {error}", "-bad")

    def on_button_pressed(self) -> None:
        self.action_submit()

    def action_submit(self) -> None:
        if self._submitting or not self.folder or (spec := self._spec()) is None:
            return
        app, folder, job_id, self._submitting = self.main, self.folder, self._job_id, True
        self._judge("Submitting…", "")

        def done(job: Submitted) -> None:
            self._submitting, self._job_id = False, new_id()
            app.tell(f"Submitted {job.name}")
            self.query_one("#name", Input).clear()
            app.store.refresh()
            app.action_page("jobs")

        def failed(error: ComputeAIError) -> None:
            self._submitting = False
            self._refused(error)

        self.ask("submit", lambda: app.actor().jobs.submit(spec, folder, job_id), done, failed)

    def action_pick(self) -> None:
        def picked(path: Path | None) -> None:
            if path:
                self.query_one("#script", Input).value = shlex.quote(os.path.relpath(path, self.folder))

        self.app.push_screen(PickScript(self.folder), picked)

    def action_save(self, replace: bool = False) -> None:
        if (spec := self._spec()) is None:
            return
        path = Path(self.folder, "job.toml")

        def written(done: bool) -> None:
            if done:
                return self.main.tell(f"Saved {path}")
            question = Confirm(f"Replace {path}?", "What it holds now is lost.", "Replace")
            self.app.push_screen(question, lambda yes: self.action_save(replace=True) if yes else None)
            return None

        self.ask("save", lambda: save_job_file(spec, path, replace), written)


SCREEN = SubmitScreen
