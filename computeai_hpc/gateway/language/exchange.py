"""One try of one request at one upstream: translated, passed on, and counted."""

import asyncio
import math
import re
from typing import Any

import msgspec

from computeai_hpc.gateway.front import Request
from computeai_hpc.gateway.language import anthropic
from computeai_hpc.gateway.language.anthropic import Json
from computeai_hpc.gateway.language.upstreams import CHAT, Answer, Upstream
from computeai_hpc.gateway.ledger import Entry
from computeai_hpc.gateway.refusal import Refusal, error_body, response

MESSAGES = "/v1/messages"
MALFORMED = (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError, msgspec.MsgspecError)
CALLERS_FAULT = (400, 413, 422)
_LARGEST_ANSWER = 2**28
_BYTES_IN_A_TOKEN = 4
_SHUNNED_FOR = 5
_STREAM = [(b"Content-Type", b"text/event-stream"), (b"Cache-Control", b"no-cache")]
_decode, _encode = msgspec.json.decode, msgspec.json.encode


class Failed(Exception):
    """Before the caller has had a byte, so another upstream may be tried."""

    def __init__(self, why: str, status: int = 502, seconds: float = _SHUNNED_FOR) -> None:
        super().__init__(why)
        self.status, self.seconds = status, seconds


def _size_of_text(value: Any) -> int:
    if isinstance(value, str):
        return 0 if value.startswith("data:") else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(_size_of_text(inner) for key, inner in value.items() if key not in ("role", "type", "source"))
    return sum(map(_size_of_text, value)) if isinstance(value, list) else 0


def _message_in(error: Any) -> str:
    while isinstance(error, dict):
        error = error.get("error") or error.get("message") or error.get("detail") or ""
    return str(error)


def _as_events(events: list[Json]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event)) for event in events])


class Exchange:
    def __init__(self, path: str, body: Json, upstream: Upstream, entry: Entry, request: Request) -> None:
        self._path, self._body, self._upstream, self._entry, self._outlet = path, body, upstream, entry, request.outlet
        self._betas = request.headers.get(b"anthropic-beta", b"").decode(errors="replace") * (path == MESSAGES)
        self._to_anthropic, self._from_anthropic = path == MESSAGES, upstream.protocol == "anthropic"
        self._reader, self._writer = anthropic.EventsToChunks(), anthropic.ChunksToEvents(entry.model)
        self._usage: Json = {}
        self._last: Json = {}
        self._pieces = self._size = self._guessed_in = 0
        self._is_finished = False

    def _request(self) -> tuple[str, bytes]:
        body, path, protocol = self._body, self._path, self._upstream.protocol
        if self._from_anthropic and path not in (CHAT, MESSAGES):
            raise Failed(f"it has no {path}", 404, 0)
        try:
            if self._to_anthropic != self._from_anthropic:
                translate = anthropic.request_to_openai if self._to_anthropic else anthropic.request_from_openai
                body, path = translate(body), CHAT if self._to_anthropic else MESSAGES
            body = body | {"model": self._upstream.model}
            if protocol == "zhipu":  # it always counts a stream, and knows only the older names
                body.pop("stream_options", None)
                body |= {"max_tokens": body.pop("max_completion_tokens")} if "max_completion_tokens" in body else {}
                if body.get("temperature") is not None:
                    body |= (
                        {"temperature": min(1, body["temperature"])} if body["temperature"] else {"do_sample": False}
                    )
            elif protocol == "openai" and body.get("stream"):
                body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
            texts = [self._body.get(name) for name in ("system", "messages", "prompt", "input", "tools")]
            self._guessed_in = math.ceil(_size_of_text(texts) / _BYTES_IN_A_TOKEN)
            return path, _encode(body)
        except anthropic.Untranslatable as error:  # another upstream may speak the caller's protocol
            raise Failed(str(error), 400, 0) from None
        except MALFORMED as error:
            raise Refusal(
                400, f"the request cannot be read: {'it lacks ' * isinstance(error, KeyError)}{error}"
            ) from None

    def _count(self) -> None:
        """By the upstream's figures. Until it gives them, by what has been seen."""
        entry, usage, upstream = self._entry, self._usage, self._upstream
        seen = max(self._pieces, self._size // _BYTES_IN_A_TOKEN)
        entry.tokens_in = int(usage.get("prompt_tokens") or self._reader.tokens_in or self._guessed_in)
        entry.tokens_out = int(usage.get("completion_tokens") or 0) if usage else seen
        entry.estimated = not usage
        entry.owed = upstream.price.of(entry.tokens_in, entry.tokens_out)
        if upstream.provider:
            entry.cost = upstream.provider.cost_of(upstream.model).of(entry.tokens_in, entry.tokens_out)

    def _reported(self) -> Json:
        entry = self._entry
        counts = {"prompt_tokens": entry.tokens_in, "completion_tokens": entry.tokens_out}
        return self._usage | counts | {"total_tokens": entry.tokens_in + entry.tokens_out, "cost": entry.owed}

    def _without_secrets(self, text: str) -> str:
        secret = self._upstream.provider.secret if self._upstream.provider else ""
        # Providers quote a key whole, or by its two ends.
        ends = (secret[:8], secret[-8:]) if secret else ()
        return re.sub(r"\S+", lambda word: "[secret]" if any(end in word[0] for end in ends) else word[0], text)

    async def _whole(self, answer: Answer) -> bytes:
        data = bytearray()
        while piece := await answer.read():
            data += piece
            if len(data) > _LARGEST_ANSWER:
                raise ValueError("its answer has no end")
        return bytes(data)

    async def _refusal(self, answer: Answer) -> Exception:
        if answer.status not in CALLERS_FAULT:
            after = answer.header(b"retry-after")
            seconds = min(300, int(after[:6])) if after.isdigit() else _SHUNNED_FOR
            status = answer.status if answer.status in (404, 429, 503) else 502
            return Failed(f"it answers {answer.status}", status, seconds)
        said = await self._whole(answer)
        try:
            message = _message_in(_decode(said))
        except MALFORMED:
            message = said.decode(errors="replace")
        return Refusal(answer.status, self._without_secrets(message))

    async def run(self) -> list[bytes]:
        path, body = self._request()
        entry, upstream = self._entry, self._upstream
        entry.provider, entry.upstream = upstream.name * bool(upstream.provider), upstream.model
        self._count()  # so that a request that is abandoned before its answer is counted too
        try:
            async with asyncio.timeout(upstream.timeout) as limit, upstream.ask(path, body, self._betas) as answer:
                if answer.status != 200:
                    raise await self._refusal(answer)
                if self._body.get("stream"):
                    return await self._stream(answer, limit)
                return self._at_once(_decode(await self._whole(answer)))
        except TimeoutError:
            failure = Failed(f"it was silent for {upstream.timeout:g} s", 504)
        except Refusal as refusal:
            if refusal.status in CALLERS_FAULT:
                self._uncount()
                raise
            failure = Failed(refusal.message, refusal.status)
        except Failed as error:
            failure = error
        except OSError as error:
            failure = Failed(f"it cannot be reached, or went away ({error})", 503)
        except MALFORMED:
            failure = Failed("its answer cannot be read")
        if not self._outlet.has_begun:
            self._uncount()
            raise failure
        entry.outcome = "failed"
        said = error_body(502, f"{upstream.name} broke off: {failure}")
        await self._outlet.write(b"event: error\n" * self._to_anthropic + b"data: %b\n\n" % said)
        return self._outlet.end()

    def _uncount(self) -> None:
        entry = self._entry
        entry.tokens_in, entry.tokens_out, entry.owed, entry.cost, entry.estimated = 0, 0, 0, 0, False

    def _at_once(self, given: Json) -> list[bytes]:
        answer = anthropic.answer_to_openai(given) if self._from_anthropic else given
        if not (answer.get("choices") or answer.get("data")):
            raise ValueError
        self._usage, self._size = answer.get("usage") or {}, _size_of_text(answer.get("choices"))
        self._count()
        answer |= {"model": self._entry.model, "usage": self._reported()}
        if self._to_anthropic:
            answer = (
                given | {"model": self._entry.model} if self._from_anthropic else anthropic.answer_from_openai(answer)
            )
        self._entry.outcome = "answered"
        return [response(200, _encode(answer))]

    def _passed_on(self, event: Json) -> bytes:
        if event.get("error"):
            raise Failed(self._without_secrets(_message_in(event))[:300])
        out, chunks = [], self._reader.feed(event) if self._from_anthropic else [event]
        for chunk in chunks:
            self._usage = chunk.pop("usage", None) or self._usage
            for choice in chunk.get("choices") or ():
                if (finish := choice.get("finish_reason")) == "network_error":  # Zhipu's way to break off
                    raise Failed("its model failed")
                self._is_finished |= bool(finish)
                if size := _size_of_text(choice.get("delta") or choice.get("text")):
                    self._pieces, self._size = self._pieces + 1, self._size + size
            if self._to_anthropic:
                out.append(b"" if self._from_anthropic else _as_events(self._writer.feed(chunk)))
            elif chunk.get("choices"):
                chunk["model"], self._last = self._entry.model, chunk
                out.append(b"data: %b\n\n" % _encode(chunk))
        if self._to_anthropic and self._from_anthropic:
            if event["type"] == "message_start":
                event["message"]["model"] = self._entry.model
            return _as_events([event])
        return b"".join(out)

    def _ending(self) -> bytes:
        if self._to_anthropic:
            return b"" if self._from_anthropic else _as_events(self._writer.end(self._reported()))
        wants_usage = (self._body.get("stream_options") or {}).get("include_usage")
        last = b"data: %b\n\n" % _encode(self._last | {"choices": [], "usage": self._reported()})
        return last * bool(wants_usage) + b"data: [DONE]\n\n"

    async def _stream(self, answer: Answer, limit: asyncio.Timeout) -> list[bytes]:
        loop, outlet, rest, out = asyncio.get_running_loop(), self._outlet, b"", b""
        while data := await answer.read():
            limit.reschedule(loop.time() + self._upstream.timeout)
            *lines, rest = (rest + data).split(b"\n")
            if len(rest) > _LARGEST_ANSWER:
                raise ValueError
            try:
                for line in lines:
                    if line.startswith(b"data:") and (text := line[5:].strip()) and text != b"[DONE]":
                        out += self._passed_on(_decode(text))
            finally:
                # What only opens a stream is held back, so that an upstream that then fails can still be replaced.
                if out and (self._pieces or self._is_finished):
                    self._count()
                    if not outlet.has_begun:
                        outlet.begin(200, _STREAM)
                    limit.reschedule(None)
                    await outlet.write(out)
                    limit.reschedule(loop.time() + self._upstream.timeout)
                    out = b""
        if not self._is_finished:
            raise Failed("its stream ended early")
        self._count()
        self._entry.outcome = "answered"
        await outlet.write(self._ending())
        return outlet.end()
