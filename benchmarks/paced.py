"""An engine that computes nothing, and streams 500 tokens a second on the Unix socket that it is given."""

import asyncio
import json
import sys

from aiohttp import web


async def answer(request):
    count, loop = (await request.json())["max_tokens"], asyncio.get_running_loop()
    response, began = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), loop.time()
    await response.prepare(request)
    for number in range(count):
        await asyncio.sleep(began + number / 500 - loop.time())
        choice = {"index": 0, "delta": {"content": " word"}, "finish_reason": "length" if number == count - 1 else None}
        await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
    return response


async def health(request):
    return web.Response()


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.get("/health", health), web.post("/v1/{path:.*}", answer)])
    web.run_app(app, path=sys.argv[1])
