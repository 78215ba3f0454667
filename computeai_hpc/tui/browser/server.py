"""Run textual-serve behind a token. Whoever gets in can run any command as the user, and login nodes are shared."""

import shlex
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from textual_serve.server import Server

from computeai_hpc.common import loopback

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def _is_allowed(request: web.Request, token: str) -> bool:
    origin = request.headers.get("Origin")
    if origin is None and request.path.endswith("/ws"):  # A browser names the origin whenever it opens a WebSocket.
        return False
    return loopback.is_allowed(token, request.raw_path, request.headers.get("Host", ""), origin)


def _make_application(command: list[str], token: str) -> web.Application:
    """Return the web application. The token is in every path, since a cookie would go to every port of the host."""
    server = Server(f"exec {shlex.join(command)}")
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not _is_allowed(request, token):
            return web.Response(status=403)
        return await handler(request)

    async def send_page(request: web.Request) -> web.Response:
        text = page.replace("{socket}", f"ws://{request.host}/{token}/ws")
        return web.Response(text=text, content_type="text/html", headers=_HEADERS)

    application = web.Application(middlewares=[guard])
    application.add_routes(
        [
            web.get(f"/{token}/", send_page),
            web.get(f"/{token}/ws", server.handle_websocket),
            web.static(f"/{token}/static", server.statics_path),
        ]
    )
    return application


def serve(command: list[str], port: int, print_line: Callable[[str], None]) -> None:
    """Print how to reach the server, and then run the command for each browser tab, until Ctrl-C."""
    listener = loopback.listen(port)
    token = loopback.make_token()
    for line in loopback.describe_way_in(listener, token):
        print_line(line)
    web.run_app(_make_application(command, token), sock=listener, print=None, access_log=None, shutdown_timeout=1)
