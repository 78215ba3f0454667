"""A form for a new job, which is checked by a real dry run as the user types."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import msgspec
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.timer import Timer
from textual.widgets import Button, Input, Label, Select, Static

from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.roles import Role
from computeai_hpc.spec.toml import save_job_file
from computeai_hpc.tui.screens import submit_fields, submit_roles
from computeai_hpc.tui.screens.base import BaseScreen
from computeai_hpc.tui.widgets.cells import plain
from computeai_hpc.tui.widgets.dialogs import PickScriptDialog, ask_to_confirm
from computeai_hpc.tui.widgets.form import Answers, FormDialog

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobRow, SubmitChoices, Submitted

_MENUS = ("partition", "gpu_type")
_ADD_ROLE = ("add one", -1)  # The other entries of the menu of roles have a role's index.
_SECONDS_AFTER_TYPING = 0.25
_MOST_PATHS = 5


class _FormStart(NamedTuple):
    folder: str
    choices: SubmitChoices
    spec: JobSpec | None  # With None, the fields stay as they are.


def _fetch_template(client: Client, job: JobRow) -> _FormStart:
    """Return what an earlier job was submitted with, under a name that is free."""
    spec, folder, _ = client.jobs.original(job.id)
    is_from_sbatch_script = not spec.command and not spec.roles
    is_from_submitit = "computeai_hpc.executor.worker" in (spec.command or [])
    if is_from_sbatch_script or is_from_submitit:
        raise InputError(f"{job.name} came from an sbatch script or from submitit, so it fills no form")
    choices = client.cluster.offer()
    return _FormStart(folder, choices, msgspec.structs.replace(spec, name=client.jobs.free_name(spec.name or "job")))


class SubmitScreen(BaseScreen):
    CSS_PATH = "submit.tcss"
    AUTO_FOCUS = "#script"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.page('jobs')", "Back"),
        Binding("ctrl+r", "submit", "Submit", tooltip="Queue the job"),
        Binding("ctrl+o", "pick", "Pick a script", tooltip="From this folder"),
        Binding("ctrl+t", "save", "Save job.toml", tooltip="For computeai run job.toml"),
        Binding("f1", "app.keys", "Keys"),
        # Without priority, text that arrives in one packet with the Tab before it would land in the old field.
        Binding("tab", "app.focus_next", show=False, priority=True),
        Binding("shift+tab", "app.focus_previous", show=False, priority=True),
        Binding("down,enter", "move(1)", show=False, priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.folder = ""
        self._gpu_types: dict[str, list[str]] = {}  # Each partition has its own.
        self._typing_timer: Timer | None = None
        # The id is kept until a submit is known to have succeeded, so that a second try cannot make a second job.
        self._job_id = new_job_id()
        self._is_submitting = False
        self._roles: list[Role] = []

    def compose_body(self) -> ComposeResult:
        with Horizontal(id="halves"):
            with VerticalScroll(id="fields", can_focus=False):
                for name, field in submit_fields.FIELDS.items():
                    with Horizontal(classes="field"):
                        yield Label(field.label)
                        if name in _MENUS:
                            yield Select[str]([], prompt=field.hint, id=name, compact=True)
                        else:
                            yield Input(placeholder=field.hint, id=name, compact=True, select_on_focus=False)
                with Horizontal(classes="field"):
                    yield Label("Roles")
                    yield Select([_ADD_ROLE], prompt="(none)", id="roles", compact=True)
                yield Button("Submit", "primary", compact=True)
                yield Static(id="verdict")
            with VerticalScroll(id="preview"):
                yield Static(id="line")
                yield Static(id="file")

    def _read_values(self) -> dict[str, str]:
        typed = {field.id or "": field.value for field in self.query(Input)}
        selected = {menu.id or "": menu.selection or "" for menu in self.query(Select)}
        return typed | selected

    def reload(self) -> None:
        shared = self.shared
        template = shared.template
        shared.template = None

        def fetch() -> _FormStart:
            if template:
                return _fetch_template(shared.polling_client, template)
            return _FormStart(self.folder or shared.project, shared.polling_client.cluster.offer(), None)

        def fail(error: ComputeAIError) -> None:
            shared.show_error(error)
            if template:
                shared.action_page("jobs")

        self.call_in_background("choices", fetch, self._fill, fail)

    def _fill(self, start: _FormStart) -> None:
        self.folder = start.folder
        self._gpu_types = start.choices.gpu_types
        values = submit_fields.make_values(start.spec) if start.spec else self._read_values()
        self._fill_menu("partition", _label_partitions(start.choices), values["partition"])
        self._fill_gpu_menu(values["gpu_type"])
        if start.spec:
            for field in self.query(Input):
                field.value = values[field.id or ""]
            self._roles = start.spec.roles or []
        self._show_roles()
        self._check()

    def _fill_menu(self, name: str, labels: dict[str, str], selected: str) -> None:
        """Give a menu its values with their labels. A selected value that is not among them is added."""
        if selected and selected not in labels:
            labels = labels | {selected: selected}
        menu = self.query_one(f"#{name}", Select)
        with menu.prevent(Select.Changed):
            menu.set_options((plain(label), value) for value, label in labels.items())
            menu.value = selected or Select.NULL

    def _list_gpu_types(self) -> list[str]:
        """Return the GPU types of the selected partition, or else of all partitions."""
        partition = self._read_values()["partition"]
        if partition in self._gpu_types:
            return self._gpu_types[partition]
        return sorted({name for names in self._gpu_types.values() for name in names})

    def _fill_gpu_menu(self, selected: str) -> None:
        self._fill_menu("gpu_type", {name: name for name in self._list_gpu_types()}, selected)

    def _show_roles(self) -> None:
        menu = self.query_one("#roles", Select)
        entries = [(plain(role.name), index) for index, role in enumerate(self._roles)]
        with menu.prevent(Select.Changed):
            menu.set_options([*entries, _ADD_ROLE])
            menu.prompt = ", ".join(f"{role.name} ({role.ranks})" for role in self._roles) or "(none)"

    def _edit_role(self, index: int, answers: Answers, problem: str = "") -> None:
        def take_answers(given: Answers | None) -> None:
            if given is not None:
                try:
                    self._roles = submit_roles.apply_answers(self._roles, index, given)
                except InputError as error:
                    self._edit_role(index, given, error.detail)
                    return
            self._show_roles()
            self._check()

        self.app.push_screen(FormDialog("A role", submit_roles.QUESTIONS, answers, problem), take_answers)

    def on_select_changed(self, event: Select.Changed) -> None:
        if event.select.id == "roles" and isinstance(event.value, int):
            if event.value < 0:
                self._edit_role(len(self._roles), {})
            else:
                self._edit_role(event.value, submit_roles.make_answers(self._roles[event.value]))
        elif event.select.id == "partition":
            gpu_type = self._read_values()["gpu_type"]
            self._fill_gpu_menu(gpu_type if gpu_type in self._list_gpu_types() else "")
        self._check()

    def on_input_changed(self) -> None:
        if self._typing_timer:
            self._typing_timer.stop()
        self._typing_timer = self.set_timer(_SECONDS_AFTER_TYPING, self._check)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "move" or isinstance(self.focused, Input)

    def action_move(self, by: int) -> None:
        if by > 0:
            self.focus_next()
        else:
            self.focus_previous()

    def _read_spec(self) -> JobSpec | None:
        """Return the job that the form describes, or show why the form cannot be read and return None."""
        try:
            spec = submit_fields.make_spec(self._read_values())
        except InputError as error:
            self._show_refusal(error)
            return None
        return msgspec.structs.replace(spec, roles=self._roles or None)

    def _check(self) -> None:
        """Show the command line for the form, and start a dry run."""
        spec = self._read_spec() if self.folder else None
        if spec is None:
            return
        self._show_command_line(spec)
        if not spec.command and not spec.roles:
            self._show_verdict("Give a script or a command.")
            return
        shared = self.shared
        folder = self.folder

        def dry_run() -> Submitted:
            return shared.polling_client.jobs.submit(spec, folder, new_job_id(), dry_run=True)

        self.call_in_background("check", dry_run, self._show_plan, self._show_refusal)

    def _show_command_line(self, spec: JobSpec) -> None:
        folder = self.folder
        home = self.shared.environ.get("HOME")
        if home is not None and f"{folder}/".startswith(f"{home}/"):
            folder = "~" + folder.removeprefix(home)
        words = ["computeai", "run", *command_line.spell(spec)]
        if spec.roles:  # Only a job file can hold roles.
            words.append("job.toml")
        text = Text.assemble(plain(f"in {folder}\n", "dim"), plain(f"$ {shlex.join(words)}", "bold"))
        self.query_one("#line", Static).update(text)

    def _show_verdict(self, text: str, css_class: str = "", script: str = "") -> None:
        self.query_one("#verdict", Static).set_classes(css_class).update(plain(text))
        preview = plain(script)
        preview.highlight_regex(r"(?m)^#SBATCH|^#(?!SBATCH).*$|^exec .*$", "dim")
        self.query_one("#file", Static).update(preview)

    def _show_plan(self, planned: Submitted) -> None:
        plan = planned.plan
        tasks = f"{plural(len(plan.array.tasks), 'task')}, each " if plan.array else ""
        lines = [f"✓ {tasks}{plan.allocation.describe()}"]
        for label, paths in (("Linked", plan.code.linked), ("Left out", plan.code.left_out)):
            if paths:
                lines.append(f"{label}: {', '.join(paths[:_MOST_PATHS])}")
        script = planned.script or "It will run as local processes, without Slurm."
        self._show_verdict("\n".join([*lines, *plan.notes]), "-good", script)

    def _show_refusal(self, error: ComputeAIError) -> None:
        self._show_verdict(f"✗ {error}", "-bad")

    def on_button_pressed(self) -> None:
        self.action_submit()

    def action_submit(self) -> None:
        if self._is_submitting or not self.folder:
            return
        spec = self._read_spec()
        if spec is None:
            return
        shared = self.shared
        folder = self.folder
        job_id = self._job_id

        def submit() -> Submitted:
            return shared.make_client().jobs.submit(spec, folder, job_id)

        self._is_submitting = True
        self._show_verdict("Submitting…")
        self.call_in_background("submit", submit, self._finish_submit, self._fail_submit)

    def _finish_submit(self, submitted: Submitted) -> None:
        self._is_submitting = False
        self._job_id = new_job_id()
        self.shared.show_notice(f"Submitted {submitted.name}")
        self.query_one("#name", Input).clear()
        self.shared.store.refresh()
        self.shared.action_page("jobs")

    def _fail_submit(self, error: ComputeAIError) -> None:
        self._is_submitting = False
        self._show_refusal(error)

    def action_pick(self) -> None:
        self.app.push_screen(PickScriptDialog(self.folder), self._take_script)

    def _take_script(self, path: Path | None) -> None:
        if path:
            self.query_one("#script", Input).value = shlex.quote(os.path.relpath(path, self.folder))

    def action_save(self, replace: bool = False) -> None:
        spec = self._read_spec()
        if spec is None:
            return
        path = Path(self.folder, "job.toml")

        def report(was_saved: bool) -> None:
            if was_saved:
                self.shared.show_notice(f"Saved {path}")
                return
            question = f"Replace {path}?"
            detail = "What it holds now is lost."
            ask_to_confirm(self.app, question, detail, "Replace", lambda: self.action_save(replace=True))

        self.call_in_background("save", lambda: save_job_file(spec, path, replace), report)


def _label_partitions(choices: SubmitChoices) -> dict[str, str]:
    labels = {}
    for name, seconds in choices.time_limits.items():
        labels[name] = f"{name} (up to {format_duration(seconds)})" if seconds else name
    return labels
