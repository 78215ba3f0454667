"""One try of one request at one upstream: translated, passed on, and counted."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import msgspec

from computeai_hpc.serving.gateway.http.client import StreamedResponse
from computeai_hpc.serving.gateway.http.errors import HttpError, encode_response
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.llm import dialects, meter, outgoing, pricing
from computeai_hpc.serving.gateway.llm.assembly import WholeCompletion, WholeMessage, as_chunk, as_events
from computeai_hpc.serving.gateway.llm.failures import UpstreamError, read_error
from computeai_hpc.serving.gateway.llm.outgoing import UpstreamRequest
from computeai_hpc.serving.gateway.llm.protocol import (
    CALLERS_FAULT,
    CHAT,
    MALFORMED,
    MESSAGES,
    MESSAGES_COUNT,
    BadAnswer,
    Json,
    Untranslatable,
    without,
)
from computeai_hpc.serving.gateway.llm.reading import AnswerReader
from computeai_hpc.serving.gateway.llm.upstreams import LARGEST_ANSWER, Upstream, read_whole
from computeai_hpc.serving.gateway.llm.writers import AnswerWriter, create_writer
from computeai_hpc.storage.deployments.ledger import LedgerEntry

_STREAM = [(b"Content-Type", b"text/event-stream"), (b"Cache-Control", b"no-cache")]
_NOT_A_STREAM = (b"{", b"[", b"<")  # JSON and HTML begin with these. Not every server gives the right content type.


@contextmanager
def blaming_the_request() -> Iterator[None]:
    """Blame the request, and not the upstream, for whatever goes wrong in the block."""
    try:
        yield
    except Untranslatable as error:  # Another upstream may speak the caller's protocol.
        raise UpstreamError(str(error), 400, 0) from None
    except KeyError as error:
        raise HttpError(400, f"the request cannot be read: it lacks {error}") from None
    except MALFORMED as error:
        raise HttpError(400, f"the request cannot be read: {error}") from None


def _find_event_data(lines: list[bytes]) -> list[bytes]:
    texts = (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
    return [text for text in texts if text not in (b"", b"[DONE]")]


class Exchange:
    """Sends a request to one upstream, and keeps the request's entry in the ledger up to date meanwhile."""

    def __init__(
        self, path: str, body: Json, upstream: Upstream, entry: LedgerEntry, request: HttpRequest, limits_spend: bool
    ) -> None:
        self._path = path
        self._body = body
        self._upstream = upstream
        self._entry = entry
        self._limits_spend = limits_spend
        self._stream = request.stream
        self._betas = ""
        if path in (MESSAGES, MESSAGES_COUNT):
            self._betas = request.headers.get(b"anthropic-beta", b"").decode(errors="replace")
        self._meter = meter.TokenMeter(entry, upstream)
        self._silence = asyncio.timeout(upstream.timeout)

    async def run(self) -> list[bytes]:
        """Answer the caller. Raise UpstreamError if another upstream may be tried, or HttpError for a bad request."""
        self._entry.provider = self._upstream.name if self._upstream.provider else ""
        self._entry.upstream = self._upstream.model
        try:
            async with self._silence:
                return await self._converse()
        except TimeoutError:
            failure = UpstreamError(f"it was silent for {self._upstream.timeout:g} s", 504)
            failure.is_paid_for = True  # A silent model may have been thinking, and a provider charges for that.
        except HttpError as error:
            if error.status in CALLERS_FAULT:
                meter.clear(self._entry)
                raise
            failure = UpstreamError(error.message, error.status)
        except UpstreamError as error:
            failure = error
        except OSError as error:
            failure = UpstreamError(f"it cannot be reached, or went away ({error})", 503)
        except BadAnswer as error:
            failure = UpstreamError(str(error), seconds=0)
        except MALFORMED:
            failure = UpstreamError("its answer cannot be read")
        return await self._give_up(failure)

    async def _give_up(self, failure: UpstreamError) -> list[bytes]:
        """End a stream that has begun with an error event. Otherwise count what the try has cost, and raise."""
        if self._stream.has_begun:
            self._entry.outcome = "failed"
            await self._stream.write(self._writer.failure(f"{self._upstream.name} broke off: {failure}"))
            return self._stream.end()
        if self._meter.pieces or self._meter.usage:
            failure.is_paid_for = True
        if failure.is_paid_for:
            self._meter.count()
        else:
            meter.clear(self._entry)
        raise failure

    def _should_add_stream(self) -> bool:
        """Return whether to ask for a stream unasked. With one, a router can tell a long answer from a hang."""
        if self._upstream.engine or self._body.get("stream"):
            return False
        if self._upstream.traits and not self._upstream.traits.counts_streams:
            return False
        return outgoing.can_be_streamed(self._path, self._body)

    async def _converse(self) -> list[bytes]:
        """Translate the request, send it, and give the caller the answer."""
        with blaming_the_request():
            call = outgoing.translate_request(self._path, self._body, self._upstream)
            self._writer: AnswerWriter = create_writer(self._path, call.path, self._entry.model, self._body)
            self._meter.guessed_input = meter.guess_input(self._body)
            if self._should_add_stream():
                call = outgoing.translate_request(self._path, self._body | {"stream": True}, self._upstream)
        reading = AnswerReader(self._upstream, call.body, self._meter)
        self._meter.count()  # A request that is abandoned before its answer is counted too.
        async with self._post_until_accepted(call) as answer:
            if self._body.get("stream"):
                return await self._relay(answer, reading)
            given = await self._read_whole(answer, reading)
        completion = reading.completion(given) | {"model": self._entry.model}
        return self._finish_with(self._writer.whole(given, completion))

    def _finish_with(self, body: Json) -> list[bytes]:
        encoded = msgspec.json.encode(body)
        self._entry.outcome = "answered"
        return [encode_response(200, encoded)]

    def _repair(self, call: UpstreamRequest, complaint: str) -> UpstreamRequest | None:
        """Return a call that avoids the complaint, if there is one. Each repair removes its cause, so repairs end."""
        # With adaptive thinking, it is for the model to decide whether it thinks at all.
        is_adaptive = self._path == MESSAGES and (self._body.get("thinking") or {}).get("type") == "adaptive"
        if call.path == CHAT and (body := dialects.repair(call.body, complaint, is_adaptive)):
            return UpstreamRequest(call.path, body)
        # A provider that cannot stream may say so in any words, or in none.
        if self._upstream.provider and call.body.get("stream") and not self._body.get("stream"):
            return UpstreamRequest(call.path, without(call.body, "stream", "stream_options"))
        if "stream_options" in call.body and re.search("stream_options|include_usage", complaint):
            return UpstreamRequest(call.path, without(call.body, "stream_options"))
        return None

    def _check_priced(self, call: UpstreamRequest) -> None:
        if not (self._limits_spend and self._upstream.provider):
            return
        with blaming_the_request():
            unpriced = pricing.surcharges(call.body)
        if unpriced:
            raise UpstreamError(
                f"this key has a limit on spend, and there is no price for {', '.join(unpriced)}", 403, 0
            )

    @asynccontextmanager
    async def _post_until_accepted(self, call: UpstreamRequest) -> AsyncIterator[StreamedResponse]:
        """Give the upstream's successful response, after repairing the call as often as that helps."""
        self._check_priced(call)
        while True:
            async with self._upstream.post(call.path, msgspec.json.encode(call.body), self._betas) as answer:
                if answer.status == 200:
                    yield answer
                    return
                error = await read_error(answer, self._upstream, call.path)
            repaired = self._repair(call, error.message) if isinstance(error, HttpError) else None
            if repaired is None:
                raise error
            call = repaired

    def _restart_silence(self) -> None:
        self._silence.reschedule(asyncio.get_running_loop().time() + self._upstream.timeout)

    async def _read_start(self, answer: StreamedResponse) -> bytes:
        """Return the first bytes of the answer. Some providers send blank lines while their model works."""
        while (data := await answer.read()).isspace():
            self._restart_silence()
        return data.lstrip()

    async def _read_batches(
        self, answer: StreamedResponse, start: bytes, reading: AnswerReader
    ) -> AsyncIterator[list[bytes]]:
        """Yield the events that have arrived together, still encoded."""
        if start.startswith(_NOT_A_STREAM):  # The upstream has ignored "stream".
            given = msgspec.json.decode(await read_whole(answer, start), type=Json)
            events = as_events(given) if self._upstream.protocol == "anthropic" else [as_chunk(given)]
            yield [msgspec.json.encode(event) for event in events]
            return
        rest = b""
        data = start
        while data:
            self._restart_silence()
            *lines, rest = (rest + data).split(b"\n")
            if len(rest) > LARGEST_ANSWER:
                raise BadAnswer("its answer has no end")
            yield _find_event_data(lines)
            data = await answer.read()
        if not reading.is_finished:
            raise UpstreamError("its stream ended early")

    async def _read_whole(self, answer: StreamedResponse, reading: AnswerReader) -> Json:
        """Return the upstream's whole answer, whether it comes as JSON or as a stream."""
        start = await self._read_start(answer)
        if start.startswith(_NOT_A_STREAM):
            return msgspec.json.decode(await read_whole(answer, start), type=Json)
        whole = WholeMessage() if self._upstream.protocol == "anthropic" else WholeCompletion()
        size = 0
        async for batch in self._read_batches(answer, start, reading):
            size += sum(map(len, batch))
            if size > LARGEST_ANSWER:
                raise BadAnswer("its answer has no end")
            for event in map(msgspec.json.decode, batch):
                reading.chunks(event)
                whole.feed(event)
            self._meter.count()
        if self._upstream.traits and not self._meter.usage:
            self._upstream.traits.counts_streams = False
        return whole.answer()

    async def _relay(self, answer: StreamedResponse, reading: AnswerReader) -> list[bytes]:
        """Pass the upstream's answer on to the caller as a stream."""
        unsent = b""
        async for batch in self._read_batches(answer, await self._read_start(answer), reading):
            try:
                for event in map(msgspec.json.decode, batch):
                    unsent += self._writer.piece(event, reading.chunks(event))
            finally:
                # What only opens a stream is held back, so that an upstream that then fails can still be replaced.
                if unsent and (self._meter.pieces or reading.is_finished):
                    await self._send(unsent)
                    unsent = b""
        ending = self._writer.end(self._meter.report())
        self._entry.outcome = "answered"
        await self._send(ending)
        return self._stream.end()

    async def _send(self, data: bytes) -> None:
        self._meter.count()
        if not self._stream.has_begun:
            self._stream.begin(200, _STREAM)
        self._silence.reschedule(None)  # A slow caller is no fault of the upstream's.
        await self._stream.write(data)
        self._restart_silence()
