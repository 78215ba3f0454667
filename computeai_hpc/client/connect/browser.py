"""Give a session a local address, which follows the session to whichever node it has."""

import asyncio
import hmac
import re
import socket
import threading
from collections.abc import Callable

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.serving.gateway.balancer import Locate
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.sessions.api import SessionAccess
from computeai_hpc.serving.sessions.kinds import make_cookie, make_token


class _CookieLogin(connections.Splicing):
    """A browser's connection to code-server, which takes no token in a URL. The token is exchanged for its cookie."""

    def __init__(self, dial: connections.Dial, secret: str) -> None:
        super().__init__(dial)
        self._secret = secret

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Hold the connection, and dial only once the first request has been read."""
        connections.Holding.connection_made(self, transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        found = re.match(rb"GET /\?token=(\w+) ", data)
        if not found or not hmac.compare_digest(found[1], make_token(self._secret).encode()):
            super().connection_made(self._transport)
            return
        cookie = f"code-server-session={make_cookie(self._secret)}; Path=/; HttpOnly; SameSite=Lax"
        self._transport.write(
            f"HTTP/1.1 302 Found\r\nLocation: /\r\nSet-Cookie: {cookie}\r\nConnection: close\r\n\r\n".encode()
        )
        self._transport.close()


def offer(find_access: Callable[[], SessionAccess], locate: Locate, listener: socket.socket) -> str:
    """Serve a session on the listener, and return its URL, which works for as long as this process lives."""
    access = find_access()

    async def connect() -> asyncio.Transport:
        if access.server is None:
            raise ConnectionError("the session has not started")
        return await connections.dial_server(
            access.server, access.secret, locate(access.server.host, access.server.port)
        )

    async def dial() -> asyncio.Transport:
        nonlocal access
        try:
            return await connect()
        except OSError:  # The session may have moved to another node.
            try:
                access = await asyncio.to_thread(find_access)
            except ComputeAIError as error:
                raise ConnectionError(error.title) from None
            return await connect()

    async def serve() -> None:
        def accept() -> connections.Splicing:
            return _CookieLogin(dial, access.secret) if access.logs_in_by_cookie else connections.Splicing(dial)

        server = await asyncio.get_running_loop().create_server(accept, sock=listener)
        await server.serve_forever()

    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/{access.start_page}?token={make_token(access.secret)}"
