"""One or two models, side by side."""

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
from computeai_hpc.tui.widgets.base import Base, plain
from computeai_hpc.tui.widgets.form import Answers, Form, Question

_QUESTIONS = (
    Question("Model", "a deployment or a route"),
    Question("Beside it", "a second one, or none"),
    Question("System", "the system prompt"),
    Question("Temperature", "the model's own"),
    Question("Top p", "the model's own"),
    Question("Max tokens", "the model's own"),
)


class Pane(VerticalScroll):
    def __init__(self, conversation: Conversation) -> None:
        super().__init__(Static(plain(conversation.name, "bold underline")))
        self.conversation = conversation

    async def say(self, text: str, sampling: Sampling) -> None:
        shown, answer = Text.assemble("\n", plain(f"> {text}\n", "bold")), Static()

        def add(piece: str, style: str = "") -> None:
            answer.update(shown.append_text(plain(piece.replace("\r", ""), style)).copy())

        await self.mount(answer)
        self.anchor()
        add("")
        try:
            add(f"\n{await self.conversation.say(text, sampling, add)}", "dim")
        except ComputeAIError as error:
            add(f"\n! {error}", "bold")
        except asyncio.CancelledError:
            add("\n(stopped)", "dim")
            raise


class ChatScreen(Base):
    AUTO_FOCUS = "#prompt"
    CSS_PATH = "screen.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+o", "settings", "Models and settings", priority=True),
        Binding("ctrl+n", "forget", "New conversation", priority=True),
        Binding("escape", "stop", "Stop or back"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._answers: Answers = {}
        self._sampling = Sampling()

    def body(self) -> ComposeResult:
        yield Horizontal()
        yield Input(placeholder="Say something. Ctrl-O chooses the models.", id="prompt", compact=True)

    def look(self) -> None:
        def first() -> Answers:
            ready = (d.name for d in self.main.watcher.deployments.all() if d.can_chat and d.state == "READY")
            return {"Model": next(ready, "")}

        if name := self.main.to_chat_with:
            self.main.to_chat_with = None
            self._apply(self._answers | {"Model": name, "Beside it": ""})
        elif not self._answers:
            self.ask("first", first, lambda answers: self._apply(None if self._answers else answers))

    def _apply(self, answers: Answers | None, afresh: bool = False) -> None:
        if answers is None:
            return
        self._answers = answers
        kept = {} if afresh else {pane.conversation.name: pane for pane in self.query(Pane)}
        names = list(dict.fromkeys(filter(None, (answers.get("Model"), answers.get("Beside it")))))

        def prepare() -> tuple[Sampling, list[Conversation]]:
            typed = {q.label.lower().replace(" ", "_"): answers.get(q.label) or None for q in _QUESTIONS[2:]}
            try:
                sampling = msgspec.convert(typed, Sampling, strict=False)
            except msgspec.ValidationError:
                raise InputError("the temperature, top p and max tokens must be numbers") from None
            return sampling, [Conversation(self.main.actor(), name) for name in names if name not in kept]

        def show(found: tuple[Sampling, list[Conversation]]) -> None:
            self._sampling = found[0]
            for pane in self.query(Pane):
                if pane not in map(kept.get, names):
                    pane.remove()
            self.query_one(Horizontal).mount_all(map(Pane, found[1]))

        self.ask("models", prepare, show)

    def action_settings(self) -> None:
        self.app.push_screen(Form("Chat with", _QUESTIONS, self._answers), self._apply)

    def action_forget(self) -> None:
        self.workers.cancel_group(self, "turn")
        self._apply(self._answers, afresh=True)

    def action_stop(self) -> None:
        if not self.workers.cancel_group(self, "turn"):
            self.main.action_page("jobs")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if not self.query(Pane):
            self.action_settings()
        elif event.value.strip() and not any(worker.group == "turn" and worker.is_running for worker in self.workers):
            for pane in self.query(Pane):
                self.run_worker(pane.say(event.value, self._sampling), group="turn")
            event.input.clear()


SCREEN = ChatScreen
