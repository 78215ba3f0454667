"""Choose MASTER_PORT, and see whether the ranks ever use it."""

import os
import socket
from contextlib import suppress
from pathlib import Path

# Below the range from which the kernel gives out ports, so that no outgoing connection takes the chosen port.
PORTS = range(20000, 32768)
_LISTENING = "0A"


def reserve_port() -> socket.socket:
    """Find a free TCP port, and return a socket that holds the UDP port of the same number.

    That keeps other jobs off the number, and leaves the TCP port free for the ranks.
    """
    first = int.from_bytes(os.urandom(4))
    for offset in range(len(PORTS)):
        port = PORTS[(first + offset) % len(PORTS)]
        reserved = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reserved.bind(("", port))
            with socket.socket() as probe:
                probe.bind(("", port))
            return reserved
        except OSError:
            reserved.close()  # The port is taken.
    raise OSError(f"no port from {PORTS[0]} to {PORTS[-1]} is free")


def is_any_in_use(ports: list[int]) -> bool:
    """Return whether this node has a connection to or from any of the ports. A closed one shows for a minute more."""
    endings = tuple(f":{port:04X}" for port in ports)
    for table in ("tcp", "tcp6"):
        with suppress(OSError):  # A node may have no IPv6, or no /proc.
            for line in Path("/proc/net", table).read_text(encoding="ascii").splitlines():
                _, local, remote, state, _ = line.split(None, 4)
                if state != _LISTENING and (local.endswith(endings) or remote.endswith(endings)):
                    return True
    return False
