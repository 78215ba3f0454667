"""textual-serve behind a token. Whoever gets in can run any command as the user, and login nodes are shared."""

import getpass
import hmac
import os
import re
import secrets
import shlex
import socket
import sys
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


def _application(token: str) -> web.Application:
    """The token is in every path, not in a cookie: a browser sends those to every port of a host."""
    server = Server(f"exec {shlex.quote(sys.executable)} -P -m computeai_hpc tui")
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.raw_path.partition("?")[0].split("/")[1:2] or [""]
        # Any port, since ssh may forward another.
        local = re.fullmatch(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", request.headers.get("Host", ""))
        origin = request.headers.get("Origin", None if request.path.endswith("/ws") else f"http://{request.host}")
        if (
            not hmac.compare_digest(os.fsencode(given[0]), token.encode())
            or not local
            or origin != f"http://{request.host}"
        ):
            return web.Response(status=403)
        return await handler(request)

    async def index(request: web.Request) -> web.Response:
        text = page.replace("{socket}", f"ws://{request.host}/{token}/ws")
        return web.Response(text=text, content_type="text/html", headers=_HEADERS)

    application = web.Application(middlewares=[guard])
    application.add_routes(
        [
            web.get(f"/{token}/", index),
            web.get(f"/{token}/ws", server.handle_websocket),
            web.static(f"/{token}/static", server.statics_path),
        ]
    )
    return application


def serve(port: int, say: Callable[[str], None]) -> None:
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}", f"{os.strerror(error.errno or 0)}.", "leave out --port"
        ) from None
    token, port = secrets.token_hex(24), listener.getsockname()[1]
    say(f"On your own machine, run:\n  ssh -N -L {port}:{_LOOPBACK}:{port} {getpass.getuser()}@{socket.gethostname()}")
    say(f"and open:\n  http://{_LOOPBACK}:{port}/{token}/\nKeep that address to yourself. Ctrl-C stops the server.")
    web.run_app(_application(token), sock=listener, print=None, access_log=None, shutdown_timeout=1)
