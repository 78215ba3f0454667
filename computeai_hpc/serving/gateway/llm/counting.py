"""How many tokens a request would take, by the upstream's own count."""

import msgspec

from computeai_hpc.serving.gateway.llm import meter, outgoing
from computeai_hpc.serving.gateway.llm.exchange import Exchange, blaming_the_request
from computeai_hpc.serving.gateway.llm.failures import read_error
from computeai_hpc.serving.gateway.llm.outgoing import UpstreamRequest
from computeai_hpc.serving.gateway.llm.protocol import (
    CHAT,
    MESSAGES,
    MESSAGES_COUNT,
    RESPONSES,
    RESPONSES_COUNT,
    BadAnswer,
    Json,
    as_parts,
    pick_fields,
    without,
)
from computeai_hpc.serving.gateway.llm.reading import AnswerReader
from computeai_hpc.serving.gateway.llm.upstreams import Upstream, read_whole

COUNTED = {MESSAGES_COUNT: MESSAGES, RESPONSES_COUNT: RESPONSES}
_ZHIPU_COUNT = "/v1/tokenizer"
_NO_COUNTER = (400, 401, 403, 404, 405, 422, 501)  # Providers answer an unknown path with any of these.


def _convert_part(part: Json, role: str) -> Json:
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"]} | pick_fields(part["image_url"], "detail")
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "output_text" if role == "assistant" else "input_text", "text": part["text"]}


def _convert_message(message: Json) -> list[Json]:
    items: list[Json] = []
    role = message["role"]
    if role == "tool":
        items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]})
    elif parts := as_parts(message["content"]):
        items.append({"role": role, "content": [_convert_part(part, role) for part in parts]})
    for call in message.get("tool_calls") or ():
        items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return items


def _as_responses(chat: Json) -> Json:
    """Return a chat completion's request in the form of Responses, which is the only form that OpenAI counts."""
    items = [item for message in chat["messages"] for item in _convert_message(message)]
    request = {"model": chat["model"], "input": items}
    if chat.get("tools"):
        request["tools"] = [{"type": "function", **tool["function"]} for tool in chat["tools"]]
    if schema := (chat.get("response_format") or {}).get("json_schema"):
        request["text"] = {"format": {"type": "json_schema", **schema}}
    return request


def _make_calls(path: str, body: Json, upstream: Upstream) -> tuple[UpstreamRequest | None, UpstreamRequest]:
    """Return the call to the provider's counter, and one for an answer of one token, whose usage has the count."""
    body = without(body, "stream")
    if upstream.protocol == "anthropic":
        request = without(outgoing.translate_request(path, body, upstream).body, "max_tokens")
        shortest = without(request, "thinking") | {"max_tokens": 1}
        return UpstreamRequest(MESSAGES_COUNT, request), UpstreamRequest(MESSAGES, shortest)
    chat = outgoing.as_chat(path, body, upstream)
    shortest = pick_fields(chat, "messages", "tools") | {"max_tokens": 1}
    probe = outgoing.translate_request(CHAT, shortest, upstream)
    if upstream.provider is None:
        return None, probe
    if upstream.protocol == "zhipu":
        return UpstreamRequest(_ZHIPU_COUNT, without(probe.body, "max_tokens")), probe
    return UpstreamRequest(RESPONSES_COUNT, _as_responses(chat | {"model": upstream.model})), probe


class CountingExchange(Exchange):
    """Counts a request's tokens by the provider's free counter, or else by a paid answer of one token."""

    async def _count_by_counter(self, call: UpstreamRequest) -> int | None:
        async with self._upstream.post(call.path, msgspec.json.encode(call.body), self._betas) as answer:
            if answer.status in _NO_COUNTER:
                return None
            if answer.status != 200:
                raise await read_error(answer, self._upstream, call.path)
            given = msgspec.json.decode(await read_whole(answer))
        return int(given["usage"]["prompt_tokens"] if call.path == _ZHIPU_COUNT else given["input_tokens"])

    async def _count_by_answer(self, call: UpstreamRequest) -> int:
        reading = AnswerReader(self._upstream, call.body, self._meter)
        self._meter.count()
        async with self._post_until_accepted(call) as answer:
            reading.completion(await self._read_whole(answer, reading))
        if self._entry.estimated:
            raise BadAnswer("it gives no count")
        return self._entry.tokens_in

    async def _converse(self) -> list[bytes]:
        with blaming_the_request():
            counter, probe = _make_calls(COUNTED[self._path], self._body, self._upstream)
        count = await self._count_by_counter(counter) if counter else None
        if count is None:
            self._meter.guessed_input = meter.guess_input(self._body)
            count = await self._count_by_answer(probe)
        if self._path == RESPONSES_COUNT:
            return self._finish_with({"object": "response.input_tokens", "input_tokens": count})
        return self._finish_with({"input_tokens": count})
