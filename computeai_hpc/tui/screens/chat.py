"""Talk to one language model, or to two side by side."""

import asyncio
from typing import ClassVar

import msgspec
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Input, Static

from computeai_hpc.client.connect.chat import Conversation, Sampling
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.tui.screens.base import BaseScreen
from computeai_hpc.tui.widgets.cells import plain
from computeai_hpc.tui.widgets.form import Answers, FormDialog, Question

_QUESTIONS = (
    Question("Model", "a deployment or a route"),
    Question("Beside it", "a second one, or none"),
    Question("System", "the system prompt"),
    Question("Temperature", "the model's own"),
    Question("Top p", "the model's own"),
    Question("Max tokens", "the model's own"),
)
_SAMPLING_LABELS = {"system": "System", "temperature": "Temperature", "top_p": "Top p", "max_tokens": "Max tokens"}
_ANSWERING = "answering"  # The workers that stream answers are in this group.


def _parse_sampling(answers: Answers) -> Sampling:
    typed = {field: answers.get(label) or None for field, label in _SAMPLING_LABELS.items()}
    try:
        return msgspec.convert(typed, Sampling, strict=False)
    except msgspec.ValidationError:
        raise InputError("the temperature, top p and max tokens must be numbers") from None


class ChatPane(VerticalScroll):
    """The conversation with one model."""

    def __init__(self, conversation: Conversation) -> None:
        super().__init__(Static(plain(conversation.name, "bold underline")))
        self.conversation = conversation

    async def ask(self, prompt: str, sampling: Sampling) -> None:
        """Show the prompt, and then the answer as it arrives."""
        text = Text.assemble("\n", plain(f"> {prompt}\n", "bold"))
        widget = Static()

        def append(piece: str, style: str = "") -> None:
            text.append_text(plain(piece.replace("\r", ""), style))
            widget.update(text.copy())

        await self.mount(widget)
        self.anchor()
        widget.update(text.copy())
        try:
            turn = await self.conversation.send(prompt, sampling, append)
        except ComputeAIError as error:
            append(f"\n! {error}", "bold")
        except asyncio.CancelledError:
            append("\n(stopped)", "dim")
            raise
        else:
            append(f"\n{turn}", "dim")


class ChatScreen(BaseScreen):
    AUTO_FOCUS = "#prompt"
    CSS_PATH = "chat.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+o", "settings", "Models and settings", priority=True),
        Binding("ctrl+n", "forget", "New conversation", priority=True),
        Binding("escape", "stop", "Stop or back"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._settings: Answers = {}
        self._sampling = Sampling()

    def compose_body(self) -> ComposeResult:
        yield Horizontal()
        yield Input(placeholder="Say something. Ctrl-O chooses the models.", id="prompt", compact=True)

    def reload(self) -> None:
        name = self.shared.to_chat_with
        if name:
            self.shared.to_chat_with = None
            self._apply_settings(self._settings | {"Model": name, "Beside it": ""})
        elif not self._settings:
            self.call_in_background("default", self._find_ready_model, self._use_default_model)

    def _find_ready_model(self) -> str:
        for deployment in self.shared.polling_client.deployments.all():
            if deployment.can_chat and deployment.state == "READY":
                return deployment.name
        return ""

    def _use_default_model(self, name: str) -> None:
        if not self._settings:  # The user may have chosen a model meanwhile.
            self._apply_settings({"Model": name})

    def _apply_settings(self, settings: Answers | None, starts_afresh: bool = False) -> None:
        """Give each chosen model a pane. A model that has a pane keeps its conversation, unless `starts_afresh`."""
        if settings is None:
            return
        self._settings = settings
        names = list(dict.fromkeys(filter(None, (settings.get("Model"), settings.get("Beside it")))))
        kept = {}
        if not starts_afresh:
            kept = {pane.conversation.name: pane for pane in self.query(ChatPane) if pane.conversation.name in names}

        def prepare() -> tuple[Sampling, list[Conversation]]:
            sampling = _parse_sampling(settings)
            return sampling, [Conversation(self.shared.make_client(), name) for name in names if name not in kept]

        def show(prepared: tuple[Sampling, list[Conversation]]) -> None:
            self._sampling, conversations = prepared
            self._replace_panes(list(kept.values()), conversations)

        self.call_in_background("models", prepare, show)

    def _replace_panes(self, kept: list[ChatPane], new_conversations: list[Conversation]) -> None:
        for pane in self.query(ChatPane):
            if pane not in kept:
                pane.remove()
        self.query_one(Horizontal).mount_all(map(ChatPane, new_conversations))

    def action_settings(self) -> None:
        self.app.push_screen(FormDialog("Chat with", _QUESTIONS, self._settings), self._apply_settings)

    def action_forget(self) -> None:
        self.workers.cancel_group(self, _ANSWERING)
        self._apply_settings(self._settings, starts_afresh=True)

    def action_stop(self) -> None:
        stopped = self.workers.cancel_group(self, _ANSWERING)
        if not stopped:
            self.shared.action_page("jobs")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if not self.query(ChatPane):
            self.action_settings()
            return
        is_answering = any(worker.group == _ANSWERING and worker.is_running for worker in self.workers)
        if is_answering or not event.value.strip():
            return
        for pane in self.query(ChatPane):
            self.run_worker(pane.ask(event.value, self._sampling), group=_ANSWERING)
        event.input.clear()
