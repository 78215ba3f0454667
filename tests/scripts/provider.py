"""A server that follows OpenAI's, Anthropic's and Zhipu's published protocols. The last message says what it does."""

import asyncio
import json
import sys

from aiohttp import web

SECRET = "sk-private-0123456789abcdef"
WORDS = ["Hello", " wide", " wörld"]
seen = []


def last_text(body):
    content = body["messages"][-1]["content"] if "messages" in body else body.get("prompt", "")
    return content if isinstance(content, str) else json.dumps(content)


async def trouble(request, body, key):
    seen.append({"path": request.path, "body": body, "betas": request.headers.get("anthropic-beta")})
    if request.app["secret"] and key != request.app["secret"]:
        return web.json_response({"error": {"message": f"Incorrect API key {key}"}}, status=401)
    if body["model"].isdecimal():
        error = {"error": {"message": f"Something about {key}, or {key[:8]}*** in {last_text(body)}"}}
        return web.json_response(error, status=int(body["model"]), headers={"Retry-After": "7"})
    if body["model"] == "silent":
        await asyncio.Event().wait()
    return None


async def stream(request, body, events, first):
    """`first` is the position of the first event with text."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    try:
        for at, event in enumerate(events):
            if at == {"broken": first + 2, "stillborn": first}.get(body["model"]):
                request.transport.abort()
                return response
            while at == first + 2 and last_text(body) == "endless":
                await response.write(b": still here\r\n\r\n")
                await asyncio.sleep(0.05)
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
    return WORDS


async def completions(request):
    body, is_zhipu = await request.json(), "paas" in request.path
    if (
        answer := await trouble(request, body, request.headers.get("Authorization", "").removeprefix("Bearer "))
    ) is not None:
        return answer
    if is_zhipu and ("stream_options" in body or body.get("temperature", 0) > 1):
        return web.json_response({"error": {"code": "1210", "message": "wrong parameter"}}, status=400)
    own, usage = (
        {"id": "c1", "created": 1, "model": body["model"]},
        {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14},
    )
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    calls = "tools" in body and body["messages"][-1]["role"] != "tool"
    finish = "tool_calls" if calls else "stop"
    if not body.get("stream"):
        message = (
            {"role": "assistant", "content": None, "tool_calls": [call]}
            if calls
            else {"role": "assistant", "content": "".join(words_for(body))}
        )
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return web.json_response(own | {"object": "chat.completion", "choices": choices, "usage": usage})
    deltas = [{"content": word} for word in words_for(body)]
    if calls:
        deltas = [{"tool_calls": [call | {"index": 0, "function": {"name": "weather", "arguments": '{"city":'}}]}]
        deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": ' "Oslo"}'}}]})
    own["object"] = "chat.completion.chunk"
    events = [
        own | {"choices": [{"index": 0, "delta": delta}]} for delta in ({"role": "assistant", "content": ""}, *deltas)
    ]
    events.append(
        own | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]} | ({"usage": usage} if is_zhipu else {})
    )
    events += [own | {"choices": [], "usage": usage}] * body.get("stream_options", {}).get("include_usage", False)
    return await stream(request, body, [*events, {}], 1)


async def messages(request):
    body = await request.json()
    if (answer := await trouble(request, body, request.headers.get("x-api-key", ""))) is not None:
        return answer
    roles = {message["role"] for message in body["messages"]}
    if "max_tokens" not in body or "anthropic-version" not in request.headers or roles - {"user", "assistant"}:
        return web.json_response({"type": "error", "error": {"message": "invalid request"}}, status=400)
    calls = "tools" in body and "tool_result" not in last_text(body)
    use = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}}
    block, stop = (use, "tool_use") if calls else ({"type": "text", "text": "".join(WORDS)}, "end_turn")
    own = {"id": "m1", "type": "message", "role": "assistant", "model": body["model"]}
    usage = {"input_tokens": 7, "cache_read_input_tokens": 4, "output_tokens": 3}
    if not body.get("stream"):
        return web.json_response(own | {"content": [block], "stop_reason": stop, "usage": usage})
    deltas = [{"type": "input_json_delta", "partial_json": part} for part in ('{"city":', ' "Oslo"}')]
    events = [
        {"type": "message_start", "message": own | {"content": [], "usage": usage | {"output_tokens": 1}}},
        {
            "type": "content_block_start",
            "index": 0,
            "content_block": block | ({"input": {}} if calls else {"text": ""}),
        },
        {"type": "ping"},
        *(
            {"type": "content_block_delta", "index": 0, "delta": delta}
            for delta in (deltas if calls else [{"type": "text_delta", "text": word} for word in WORDS])
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ]
    return await stream(request, body, events, 3)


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

if __name__ == "__main__":
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        print=lambda _: print("listening on", sys.argv[1], flush=True),
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )
