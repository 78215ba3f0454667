"""Run a server in a network of its own, so that nobody else on the node can reach its port.

The gateway asks over a pair of sockets, and is handed a socket made in here; so no byte takes an extra hop.
This file runs alone, and imports nothing of ours.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

NO_NAMESPACE = "computeai: this node allows no network namespace"
# The words after these are the number of a socket to the gateway, and the server's command.
COMMAND = (sys.executable, "-I", "-S", __file__)
_NEW_USER = 0x10000000  # CLONE_NEWUSER
_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_SET_FLAGS = 0x8914  # SIOCSIFFLAGS
_UP = 0x1  # IFF_UP


def _enter() -> None:
    """Move this process into a new network, as the same user, and bring up its loopback interface."""
    user = os.getuid()
    group = os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_USER | _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


if __name__ == "__main__":
    try:
        _enter()
    except (OSError, AttributeError):  # Only Linux has unshare.
        sys.exit(NO_NAMESPACE)
    if len(sys.argv) == 1:  # It was only asked whether this machine allows one.
        sys.exit(0)
    gateway = socket.socket(fileno=int(sys.argv[1]))
    if os.fork():
        gateway.close()
        try:
            os.execvp(sys.argv[2], sys.argv[2:])
        except OSError as error:
            sys.exit(f"{sys.argv[2]}: {error.strerror}")
    # The parent has become the server. This child makes sockets for as long as the gateway asks.
    os.closerange(0, 3)
    while gateway.recv(1):
        with socket.socket() as made:
            socket.send_fds(gateway, [b"s"], [made.fileno()])
