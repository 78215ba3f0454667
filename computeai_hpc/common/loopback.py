"""Guard a page on loopback, which every user of a login node can reach.

The token is in every path, since a cookie would go to every port of the host.
"""

import getpass
import hmac
import os
import re
import secrets
import socket

from computeai_hpc.errors import InputError

ADDRESS = "127.0.0.1"


def listen(port: int) -> socket.socket:
    """Listen on this port, or on a free one if it is 0."""
    try:
        return socket.create_server((ADDRESS, port))
    except OSError as error:
        reason = f"{os.strerror(error.errno or 0)}."
        raise InputError(f"cannot listen on port {port}", reason, "leave out --port") from None


def make_token() -> str:
    return secrets.token_hex(24)


def is_allowed(token: str, target: str, host: str, origin: str | None) -> bool:
    """Return whether a request has the token, is addressed to this host's loopback, and comes from no other site."""
    path = target.partition("?")[0]
    given_token = path.partition("/")[2].partition("/")[0]
    if not hmac.compare_digest(os.fsencode(given_token), token.encode()):
        return False
    # Any port is accepted, since ssh may forward another.
    if not re.fullmatch(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", host):
        return False
    return origin in (None, f"http://{host}")


def describe_way_in(listener: socket.socket, token: str, needs_tunnel: bool = True) -> list[str]:
    """Return the lines that tell the user how to open the page."""
    port = listener.getsockname()[1]
    lines = ["Open:"]
    if needs_tunnel:
        tunnel = f"  ssh -N -L {port}:{ADDRESS}:{port} {getpass.getuser()}@{socket.gethostname()}"
        lines = ["On your own machine, run:", tunnel, "and open:"]
    return [*lines, f"  http://{ADDRESS}:{port}/{token}/", "Keep that address to yourself. Ctrl-C stops the server."]
