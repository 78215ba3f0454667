"""A server that follows OpenAI's, Anthropic's and Zhipu's published protocols. The last message says what it does."""

import asyncio
import json
import sys

from aiohttp import web

SECRET = "sk-private-0123456789abcdef"
WORDS = ["Hello", " wide", " wörld"]
CITY = '{"city": "Oslo"}'
SLOW = 1.5  # seconds, which is more than the tests' --timeout
seen = []


def last_text(body):
    content = body["messages"][-1]["content"] if "messages" in body else body.get("prompt", "")
    if isinstance(content, list) and [part.get("type") for part in content] == ["text"]:
        return content[0]["text"]
    return content if isinstance(content, str) else json.dumps(content)


def complaint_about(body):
    """Return what such a model would say, with the status 400."""
    match body:
        case {"model": "reasoner", "max_tokens": _}:
            return "This model takes max_completion_tokens, and no max_tokens"
        case {"model": "plain", "reasoning_effort": _}:
            return "Unknown field: reasoning_effort"
        case {"model": "forgetful"} if any("reasoning_content" in message for message in body["messages"]):
            return "Unknown field of a message: reasoning_content"
        case {"model": "unverified", "stream": True}:
            return "You may not stream this model"
        case {"model": "terse", "stream": True}:
            return "Bad request"
        case {"model": "dated", "stream_options": _}:
            return "Unknown field: stream_options"
        case {"model": "thinker", "temperature": _}:
            return "This model takes no temperature"
        case {"model": "penniless"}:
            return "Your credit balance is too low"
    return None


async def trouble(request, body, key):
    seen.append({"path": request.path, "body": body, "betas": request.headers.get("anthropic-beta")})
    if request.app["secret"] and key != request.app["secret"]:
        return web.json_response({"error": {"message": f"Incorrect API key {key}"}}, status=401)
    if body["model"].isdecimal():
        error = {"error": {"message": f"Something about {key}, or {key[:8]}*** in {last_text(body)}"}}
        return web.json_response(error, status=int(body["model"]), headers={"Retry-After": "7"})
    if body["model"] == "silent":
        await asyncio.Event().wait()
    if complaint := complaint_about(body):
        return web.json_response({"error": {"message": complaint}}, status=400)
    if body["model"] == "pondering" or (body["model"] == "slow" and not body.get("stream")):
        await asyncio.sleep(SLOW)
    return None


async def stream(request, body, events, first):
    """`first` is the position of the first event with text."""
    kind = "text/plain" if body["model"] == "mislabelled" else "text/event-stream"
    response = web.StreamResponse(headers={"Content-Type": kind})
    await response.prepare(request)
    try:
        for at, event in enumerate(events):
            if at == {"broken": first + 2, "stillborn": first}.get(body["model"]):
                request.transport.abort()
                return response
            while at == first + 2 and last_text(body) == "endless":
                await response.write(b": still here\r\n\r\n")
                await asyncio.sleep(0.05)
            if body["model"] == "slow":
                await asyncio.sleep(SLOW / len(events))
            name = f"event: {event['type']}\r\n" if "type" in event else ""
            data = f"{name}data: {json.dumps(event, ensure_ascii=False) if event else '[DONE]'}\r\n\r\n".encode()
            for piece in (data[:-9], data[-9:]):  # networks cut anywhere
                await response.write(piece)
                await asyncio.sleep(0.002)
    except (ConnectionError, asyncio.CancelledError):
        seen.append({"path": "hung up"})
    return response


def words_for(body):
    text = last_text(body)
    if '"reference"' in text:
        return [
            {"0": "Good.\n**Score:** 5", "1": "Score: 2/5"}.get(json.loads(text)["reference"][-1:], "Between 3 and 4")
        ]
    if text == "echo":
        return [json.dumps(body)]
    if "json_schema" in body.get("response_format", {}) or "format" in body.get("output_config", {}):
        return [CITY[:8], CITY[8:]]
    return WORDS


def ending_for(body, usual):
    text = last_text(body)
    return text.split()[-1] if "end with " in text else usual


def chat_usage(body):
    usage = {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14}
    if last_text(body) == "cached":
        details = {"cached_tokens": 100_000, "cache_write_tokens": 2000}
        usage |= {"prompt_tokens": 102_010, "prompt_tokens_details": details}
    return usage


def calls_for(body):
    if "tools" not in body or body["messages"][-1]["role"] == "tool" or last_text(body) == "no call":
        return []
    arguments = CITY[:12] if "half a call" in last_text(body) else CITY
    count = 2 if last_text(body) == "two calls" else 1
    function = {"name": "weather", "arguments": arguments}
    if last_text(body) == "first tool":
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"input": "Oslo"}'}
    return [{"id": f"call_{number + 1}", "type": "function", "function": function} for number in range(count)]


def call_deltas(calls):
    """The pieces of several calls come in turns."""
    starts, ends = [], []
    for index, call in enumerate(calls):
        arguments = call["function"]["arguments"]
        starts.append(call | {"index": index, "function": call["function"] | {"arguments": arguments[:8]}})
        ends.append({"index": index, "function": {"arguments": arguments[8:]}})
    return [{"tool_calls": [piece]} for piece in starts + ends]


def bearer(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


async def completions(request):
    body, is_zhipu = await request.json(), "paas" in request.path
    if (answer := await trouble(request, body, bearer(request))) is not None:
        return answer
    if is_zhipu and ("stream_options" in body or body.get("temperature", 0) > 1):
        return web.json_response({"error": {"code": "1210", "message": "wrong parameter"}}, status=400)
    own = {"id": "c1", "created": 1, "model": body["model"]}
    usage = chat_usage(body)
    calls = calls_for(body)
    finish = ending_for(body, "tool_calls" if calls else "stop")
    if body["model"] == "thinker" and body.get("max_completion_tokens", 0) < 1000:
        finish = "length"
    opening = {"role": "assistant", "content": ""}
    if last_text(body) == "think":
        opening["reasoning_content"] = "Hmm"
    if body["model"] == "cramped":
        return await stream(request, body, [{"error": {"message": "The prompt is too long", "code": 400}}, {}], 1)
    if not body.get("stream") or body["model"] == "whole":
        said = {"content": None, "tool_calls": calls} if calls else {"content": "".join(words_for(body))}
        choices = [{"index": 0, "message": opening | said, "finish_reason": finish}]
        return web.json_response(own | {"object": "chat.completion", "choices": choices, "usage": usage})
    deltas = call_deltas(calls) or [{"content": word} for word in words_for(body)]
    own["object"] = "chat.completion.chunk"
    events = [own | {"choices": [{"index": 0, "delta": delta}]} for delta in (opening, *deltas)]
    events.append(own | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    if is_zhipu:
        events[-1]["usage"] = usage
    elif body.get("stream_options", {}).get("include_usage") and body["model"] != "reticent":
        events.append(own | {"choices": [], "usage": usage})
    return await stream(request, body, [*events, {}], 1)


def messages_usage(body):
    if last_text(body) != "cached":
        return {"input_tokens": 7, "cache_read_input_tokens": 4, "output_tokens": 3}
    return {
        "input_tokens": 10,
        "cache_read_input_tokens": 100_000,
        "cache_creation_input_tokens": 2000,
        "cache_creation": {"ephemeral_5m_input_tokens": 1500, "ephemeral_1h_input_tokens": 500},
        "output_tokens": 3,
    }


def thinking_events():
    deltas = [{"type": "thinking_delta", "thinking": "Hmm"}, {"type": "signature_delta", "signature": "signed"}]
    return [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
    ]


async def messages(request):
    body = await request.json()
    if (answer := await trouble(request, body, request.headers.get("x-api-key", ""))) is not None:
        return answer
    roles = {message["role"] for message in body["messages"]}
    is_incomplete = "max_tokens" not in body or "anthropic-version" not in request.headers
    if is_incomplete or roles - {"user", "assistant"} or {"temperature", "top_p"} <= body.keys():
        return web.json_response({"type": "error", "error": {"message": "invalid request"}}, status=400)
    if "tools" in body and "tool_result" not in last_text(body):
        block = {"type": "tool_use", "id": "call_1", "name": "weather", "input": json.loads(CITY)}
        empty = block | {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in (CITY[:8], CITY[8:])]
        if "bare call" in last_text(body):
            deltas = []
        stop = ending_for(body, "tool_use")
    else:
        block = {"type": "text", "text": "".join(words_for(body))}
        empty = block | {"text": ""}
        deltas = [{"type": "text_delta", "text": word} for word in words_for(body)]
        stop = ending_for(body, "end_turn")
    own = {"id": "m1", "type": "message", "role": "assistant", "model": body["model"]}
    usage = messages_usage(body)
    if not body.get("stream") or body["model"] == "whole":
        return web.json_response(own | {"content": [block], "stop_reason": stop, "usage": usage})
    thinking = thinking_events() if last_text(body) == "think" else []
    index = 1 if thinking else 0
    events = [
        {"type": "message_start", "message": own | {"content": [], "usage": usage | {"output_tokens": 1}}},
        *thinking,
        {"type": "content_block_start", "index": index, "content_block": empty},
        {"type": "ping"},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ]
    return await stream(request, body, events, 3)


async def count(request):
    """It says 42, where an answer's usage says 11, so that a test can tell which was asked."""
    body = await request.json()
    if (answer := await trouble(request, body, request.headers.get("x-api-key") or bearer(request))) is not None:
        return answer
    if body["model"].endswith("uncounted"):
        raise web.HTTPNotFound
    if body.keys() & {"max_tokens", "stream"} or ("input" in body) != ("responses" in request.path):
        raise web.HTTPBadRequest
    return web.json_response({"usage": {"prompt_tokens": 42}} if "paas" in request.path else {"input_tokens": 42})


async def what_was_seen(request):
    return web.json_response(seen)


app = web.Application()
app["secret"] = SECRET if "--keyed" in sys.argv else ""
app.add_routes([web.get("/seen", what_was_seen), web.get("/health", what_was_seen), web.post("/v1/messages", messages)])
app.add_routes(
    [
        web.post(path, completions)
        for path in ("/v1/chat/completions", "/v1/completions", "/api/paas/v4/chat/completions")
    ]
)
if app["secret"]:  # As an engine of our own, it speaks only chat.
    for path in ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "/api/paas/v4/tokenizer"):
        app.router.add_post(path, count)

if __name__ == "__main__":
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        print=lambda _: print("listening on", sys.argv[1], flush=True),
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )
