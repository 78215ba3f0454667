"""How many tokens a request would take, by the upstream's own count."""

import msgspec

from computeai_hpc.serving.gateway.llm import meter, outgoing
from computeai_hpc.serving.gateway.llm.exchange import Exchange, reading_the_request
from computeai_hpc.serving.gateway.llm.failures import error_for
from computeai_hpc.serving.gateway.llm.outgoing import UpstreamRequest
from computeai_hpc.serving.gateway.llm.protocol import (
    CHAT,
    MESSAGES,
    MESSAGES_COUNT,
    RESPONSES,
    RESPONSES_COUNT,
    BadAnswer,
    Json,
    kept,
    parts_of,
    without,
)
from computeai_hpc.serving.gateway.llm.reading import Reading
from computeai_hpc.serving.gateway.llm.upstreams import Upstream, read_whole

COUNTED = {MESSAGES_COUNT: MESSAGES, RESPONSES_COUNT: RESPONSES}
_ZHIPU_COUNT = "/v1/tokenizer"
_NO_COUNTER = (400, 401, 403, 404, 405, 422, 501)  # Providers answer an unknown path with any of these.


def _input_part(part: Json, role: str) -> Json:
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"]} | kept(part["image_url"], "detail")
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "output_text" if role == "assistant" else "input_text", "text": part["text"]}


def _as_responses(chat: Json) -> Json:
    """OpenAI counts only a request in this form."""
    items: list[Json] = []
    for message in chat["messages"]:
        role = message["role"]
        if role == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **result})
        elif parts := parts_of(message["content"]):
            items.append({"role": role, "content": [_input_part(part, role) for part in parts]})
        for call in message.get("tool_calls") or ():
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    made = {"model": chat["model"], "input": items}
    if chat.get("tools"):
        made["tools"] = [{"type": "function", **tool["function"]} for tool in chat["tools"]]
    if schema := (chat.get("response_format") or {}).get("json_schema"):
        made["text"] = {"format": {"type": "json_schema", **schema}}
    return made


def _calls(path: str, body: Json, upstream: Upstream) -> tuple[UpstreamRequest | None, UpstreamRequest]:
    """Return the call to the provider's counter, and one for an answer of one token, whose usage has the count."""
    body = without(body, "stream")
    if upstream.protocol == "anthropic":
        request = without(outgoing.call_for(path, body, upstream).body, "max_tokens")
        return UpstreamRequest(MESSAGES_COUNT, request), UpstreamRequest(
            MESSAGES, without(request, "thinking") | {"max_tokens": 1}
        )
    chat = outgoing.as_chat(path, body, upstream)
    shortest = kept(chat, "messages", "tools") | {"max_tokens": 1}
    probe = outgoing.call_for(CHAT, shortest, upstream)
    if upstream.provider is None:
        return None, probe
    if upstream.protocol == "zhipu":
        return UpstreamRequest(_ZHIPU_COUNT, without(probe.body, "max_tokens")), probe
    return UpstreamRequest(RESPONSES_COUNT, _as_responses(chat | {"model": upstream.model})), probe


class CountingExchange(Exchange):
    """A provider's counter is free. An answer of one token is paid for like any other."""

    async def _by_counter(self, call: UpstreamRequest) -> int | None:
        async with self._upstream.post(call.path, msgspec.json.encode(call.body), self._betas) as answer:
            if answer.status in _NO_COUNTER:
                return None
            if answer.status != 200:
                raise await error_for(answer, self._upstream, call.path)
            given = msgspec.json.decode(await read_whole(answer))
        return int(given["usage"]["prompt_tokens"] if call.path == _ZHIPU_COUNT else given["input_tokens"])

    async def _by_answer(self, call: UpstreamRequest) -> int:
        reading = Reading(self._upstream, call.body, self._meter)
        self._meter.count()
        async with self._answer_to(call) as answer:
            reading.completion(await self._whole(answer, reading))
        if self._entry.estimated:
            raise BadAnswer("it gives no count")
        return self._entry.tokens_in

    async def _converse(self) -> list[bytes]:
        with reading_the_request():
            counter, probe = _calls(COUNTED[self._path], self._body, self._upstream)
        count = await self._by_counter(counter) if counter else None
        if count is None:
            self._meter.guessed_input = meter.guess_input(self._body)
            count = await self._by_answer(probe)
        if self._path == RESPONSES_COUNT:
            return self._answered({"object": "response.input_tokens", "input_tokens": count})
        return self._answered({"input_tokens": count})
