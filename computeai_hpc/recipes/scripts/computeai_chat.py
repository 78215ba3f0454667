"""The text that a served model reads and writes, by its tokenizer's own chat template.

A prompt is always exactly what the template gives an engine. An answer is what the template writes after that, up to
the token at which the engine stops. Fine-tuning and evaluation both take their text from here.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from computeai_messages import split_thought
from computeai_refusal import Refusal

Json = dict[str, Any]
Tools = list[Json] | None

# These stand in for a message's content, to show where the template puts it.
_QUESTION = "Qz7question"
_THOUGHT = "Qz7thought"
_ANSWER = "Qz7answer"
_NEXT = "Qz7next"
_ASKED: list[Json] = [{"role": "user", "content": _QUESTION}]
_ANSWERED: Json = {"role": "assistant", "content": _ANSWER}
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_OPEN = "<think>"
_CLOSE = "</think>"


class Unfit(Refusal):  # type: ignore[misc]
    """The template cannot express a conversation."""


class PromptAndAnswer(NamedTuple):
    prompt: str
    answer: str


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Count how far two texts, or two lists of tokens, begin alike."""
    for at, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return at
    return min(len(one), len(other))


def _is_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(_OPEN)


def _list_marks(message: Json, mark: str) -> list[str]:
    """Return a mark for each tool call of a message, or the one mark for a message without calls."""
    return [f"{mark}{number}x" for number, _ in enumerate(message.get("tool_calls", []))] or [mark]


def _mark(message: Json, mark: str) -> Json:
    """Return the message with a mark in place of what it says."""
    if not message.get("tool_calls"):
        return message | {"content": mark}
    named = zip(message["tool_calls"], _list_marks(message, mark), strict=True)
    calls = [call | {"function": {"name": name, "arguments": {"a": "b"}}} for call, name in named]
    return message | {"content": "", "tool_calls": calls}


def _describe_message(message: Json) -> str:
    if message.get("tool_calls"):
        return "a tool call"
    return {"system": "the system prompt", "tool": "a tool's result"}.get(message["role"], "a turn")


def _list_left_out(messages: list[Json], marks: list[str], text: str) -> list[str]:
    """Describe each message of which a mark is missing from the text."""
    left_out = []
    for message, mark in zip(messages, marks, strict=True):
        if any(part not in text for part in _list_marks(message, mark)):
            left_out.append(_describe_message(message))
    return left_out


class Chat:
    """Renders conversations with one tokenizer's chat template, and knows the tokens that end an answer."""

    def __init__(self, tokenizer: Any, declared_stops: list[int], must_stop: bool = True) -> None:
        self.tokenizer = tokenizer
        self._must_stop = must_stop
        self._added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._stops: list[str] = tokenizer.convert_ids_to_tokens(declared_stops)
        self._checked_shapes: set[object] = set()
        self._wants_parts = False
        self._takes_thoughts = False
        if not self._shows(_ASKED, _QUESTION):
            self._wants_parts = True  # Some templates for images take only lists of parts.
        thinking = _ANSWERED | dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT)
        self._takes_thoughts = self._shows([*_ASKED, thinking], _THOUGHT)
        self._find_stops()

    @property
    def stop_ids(self) -> list[int]:
        return list(self.tokenizer.convert_tokens_to_ids(self._stops))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_after(self, prompt: str, prompt_ids: list[int], text: str) -> list[int]:
        """Encode what follows a prompt. On its own, some tokenizers would put a space before it."""
        together = self.encode(prompt + text)
        if together[: len(prompt_ids)] == prompt_ids:
            return together[len(prompt_ids) :]
        return self.encode(text)

    def prompt(self, messages: list[Json], tools: Tools, **switches: bool) -> str:
        """Return the text from which a served model writes its next answer."""
        return self._render(messages, tools, add_generation_prompt=True, **switches)

    def exchange(self, messages: list[Json], tools: Tools) -> PromptAndAnswer:
        """Return the prompt for the last message, and that message as the model should write it."""
        *before, last = messages
        switches = {}
        # A model that thinks only when asked to must have been asked, if it is to learn a thought.
        if split_thought(last["content"])[0]:
            switches["enable_thinking"] = True
        answer = self._render_answer(before, last, tools, switches)
        own_stops = len(self._find_tokens(self._stops, last["content"]))
        if len(self._find_tokens(self._stops, answer)) <= own_stops:
            answer += self._render_start_of_next(messages, tools)
        ends = self._find_tokens(self._stops, answer)[own_stops:]
        if not ends and not self._must_stop:
            return PromptAndAnswer(self.prompt(before, tools, **switches), answer)
        if not ends:
            detail = f"The model would never learn to stop. It writes: {answer[-200:]!r}"
            raise Unfit("the chat template ends an answer with no stop token", detail)
        kept = answer[: ends[0].end()]
        contents = [split_thought(last["content"])[1].strip()]
        contents += [call["function"]["name"] for call in last.get("tool_calls", [])]
        if any(part in answer and part not in kept for part in contents):
            detail = f"The template writes: {answer[:600]!r}\nAn engine would stop after: {kept[:600]!r}"
            raise Unfit("the chat template has a stop token inside an answer", detail)
        return PromptAndAnswer(self.prompt(before, tools, **switches), kept)

    def opening(self, before: list[Json], tools: Tools) -> str:
        """Return what an answer without a thought has before its words, such as an empty thought."""
        return self._render_answer(before, _ANSWERED, tools, {}).partition(_ANSWER)[0]

    def without_thought(self, prompt: str, written: str) -> str:
        """Return the words of what a model wrote. If it never stopped thinking, there are none."""
        opener, closer = self.thought_marks()
        for mark in (closer, _CLOSE):
            if mark in written:
                return written.partition(mark)[2]
        if _is_thinking(prompt) or written.lstrip().startswith((opener, _OPEN)):
            return ""
        return written

    def check(self, messages: list[Json], tools: Tools) -> None:
        """Refuse a conversation of which the template would leave something out."""
        shape = (bool(tools), *((message["role"], len(message.get("tool_calls", []))) for message in messages))
        if shape in self._checked_shapes:
            return
        marks = [f"Qz7at{at}x" for at in range(len(messages))]
        text = "".join(self.exchange(list(map(_mark, messages, marks)), tools))
        missing = _list_left_out(messages, marks, text)
        if tools and self.prompt(messages[:-1], tools) == self.prompt(messages[:-1], None):
            missing.insert(0, "the tools")
        if missing:
            contents = [message.get("tool_calls") or message["content"] for message in messages]
            served = "".join(self.exchange(messages, tools))
            detail = f"The row says: {str(contents)[:600]}\nThe model would see: {served[:600]!r}"
            raise Unfit(f"the chat template leaves out {missing[0]}", detail)
        self._checked_shapes.add(shape)

    def _prepare_message(self, message: Json) -> Json:
        """Return a message in the form in which an engine would give it to this template."""
        if self._takes_thoughts and message["role"] == "assistant":
            thought, words = split_thought(message["content"])
            message = message | {"content": words}
            if thought:
                message |= dict.fromkeys(_THOUGHT_FIELDS, thought)
        if self._wants_parts:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _render(self, messages: list[Json], tools: Tools, **switches: bool) -> str:
        sent = list(map(self._prepare_message, messages))
        try:
            return str(self.tokenizer.apply_chat_template(sent, tools=tools, tokenize=False, **switches))
        except Exception as error:  # A template is a program, and may fail in any way.
            raise Unfit("the chat template refuses the conversation", f"It says: {error}") from None

    def _shows(self, messages: list[Json], mark: str) -> bool:
        """Return whether the template writes the mark for these messages."""
        try:
            return mark in self._render(messages, None, enable_thinking=True)
        except Unfit:
            return False

    @staticmethod
    def _find_tokens(tokens: list[str], text: str) -> list[re.Match[str]]:
        """Return each place at which the text has one of the tokens. The longest token there counts."""
        present = sorted((token for token in tokens if token in text), key=len, reverse=True)
        return list(re.finditer("|".join(map(re.escape, present)), text)) if present else []

    def _render_answer(self, before: list[Json], last: Json, tools: Tools, switches: dict[str, bool]) -> str:
        """Return all that the template writes for the last message."""
        # Only what follows the question is compared, since a template may move the system prompt once it is answered.
        asked = [*before[:-1], before[-1] | {"content": _QUESTION}]

        def written(message: Json) -> str:
            return self._render([*asked, message], tools, **switches).rpartition(_QUESTION)[2]

        header = self.prompt(asked, tools, **switches).rpartition(_QUESTION)[2]
        thought, words = split_thought(last["content"])
        whole = written(last)
        answer = whole[len(header) :]
        is_closed = not _is_thinking(header) or (_CLOSE in answer and not answer.lstrip().startswith(_OPEN))
        if whole.startswith(header) and thought in answer and is_closed:
            return answer

        # The template writes a past answer otherwise than it asks for a new one, as when it drops the thought.
        whole = written(last | {"content": words})
        shared = whole[: shared_length(whole, written(_ANSWERED).partition(_ANSWER)[0])]
        body = whole[len(re.sub(r"<[^<>]*$", "", shared)) :]
        if _is_thinking(header):
            return f"{thought}\n{_CLOSE}\n\n{body}"
        if thought:
            return f"{_OPEN}\n{thought}\n{_CLOSE}\n\n{body}"
        return body

    def _render_start_of_next(self, messages: list[Json], tools: Tools) -> str:
        """Return how the next message begins. Some models, such as GLM, end an answer by beginning that."""
        last = messages[-1]
        following = {"role": "user", "content": _NEXT}
        if calls := last.get("tool_calls"):
            following |= {"role": "tool", "tool_call_id": calls[0]["id"], "name": calls[0]["function"]["name"]}
        marked = [*messages[:-1], _mark(last, _ANSWER)]
        alone = self._render(marked, tools).partition(_ANSWER)[2]
        followed = self._render([*marked, following], tools).partition(_NEXT)[0].partition(_ANSWER)[2]
        return followed[shared_length(alone, followed) :]

    def _find_stops(self) -> None:
        """Add the tokens that end an answer and a call, where the model does not declare them."""
        ending = self._render_answer(_ASKED, _ANSWERED, None, {}).partition(_ANSWER)[2]
        ending += self._render_start_of_next([*_ASKED, _ANSWERED], None)
        if not self._find_tokens(self._stops, ending):
            self._stops += [token[0] for token in self._find_tokens(self._added, ending)[:1]]
        call = {"id": "c00000000", "type": "function", "function": {"name": _ANSWER, "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(Unfit):  # It may know no tools.
            ending = self._render_answer(_ASKED, calling, None, {}).partition(_ANSWER)[2]
            following = self._render_start_of_next([*_ASKED, calling], None)
            if not self._find_tokens(self._stops, ending + following):
                tokens = self._find_tokens(self._added, ending)[-1:] or self._find_tokens(self._added, following)[:1]
                self._stops += [token[0] for token in tokens]

    def thought_marks(self) -> tuple[str, str]:
        """Return what the template writes before a thought, and between that and the words."""
        thinking = _ANSWERED | {"content": f"{_OPEN}{_THOUGHT}{_CLOSE}{_ANSWER}"}
        opener, _, rest = self._render_answer(_ASKED, thinking, None, {"enable_thinking": True}).partition(_THOUGHT)
        return opener.strip() or _OPEN, rest.partition(_ANSWER)[0].strip() or _CLOSE
