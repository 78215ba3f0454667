"""Run textual-serve behind a token. Whoever gets in can run any command as the user, and login nodes are shared."""

import getpass
import hmac
import os
import re
import secrets
import shlex
import socket
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from textual_serve.server import Server

from computeai_hpc.errors import InputError

_LOOPBACK = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def _is_allowed(request: web.Request, token: str) -> bool:
    """Return whether a request has the token, is addressed to this host's loopback, and comes from our own page."""
    path = request.raw_path.partition("?")[0]
    given_token = path.partition("/")[2].partition("/")[0]
    if not hmac.compare_digest(os.fsencode(given_token), token.encode()):
        return False
    # Any port is accepted, since ssh may forward another.
    if not re.fullmatch(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", request.headers.get("Host", "")):
        return False
    origin = request.headers.get("Origin")
    if origin is None:  # A browser names the origin whenever it opens a WebSocket.
        return not request.path.endswith("/ws")
    return origin == f"http://{request.host}"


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
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        reason = f"{os.strerror(error.errno or 0)}."
        raise InputError(f"cannot listen on port {port}", reason, "leave out --port") from None
    token = secrets.token_hex(24)
    port = listener.getsockname()[1]
    print_line("On your own machine, run:")
    print_line(f"  ssh -N -L {port}:{_LOOPBACK}:{port} {getpass.getuser()}@{socket.gethostname()}")
    print_line("and open:")
    print_line(f"  http://{_LOOPBACK}:{port}/{token}/")
    print_line("Keep that address to yourself. Ctrl-C stops the server.")
    web.run_app(_make_application(command, token), sock=listener, print=None, access_log=None, shutdown_timeout=1)
