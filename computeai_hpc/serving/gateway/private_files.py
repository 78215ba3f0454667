"""Run a program such that the files that it creates stay private, where it cannot have a /dev/shm of its own.

Triton creates a region under the umask, and then sets its mode to 0644. A seccomp filter, which needs no privilege,
turns that one call into a success that does nothing. This file runs alone, and imports nothing of ours.
"""

import ctypes
import os
import struct
import sys

# For each architecture, the number by which the kernel names it and the number of fchmod.
_CALLS = {"x86_64": (0xC000003E, 91), "aarch64": (0xC00000B7, 52), "ppc64le": (0xC0000015, 94)}
_LOAD = 0x20
_SKIP_UNLESS_EQUAL = 0x15
_RETURN = 0x06
_CALL = 0  # This and the next two are offsets in struct seccomp_data.
_ARCHITECTURE = 4
_SECOND_ARGUMENT = 24
_PRETEND = 0x00050000
_ALLOW = 0x7FFF0000
_NO_NEW_PRIVILEGES = 38
_SET_SECCOMP = 22
_FILTER = 2


def _install_filter() -> None:
    """Make fchmod(fd, 0o644) succeed without effect, in this process and all that it starts."""
    architecture, fchmod = _CALLS[os.uname().machine]
    steps = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_SKIP_UNLESS_EQUAL, 0, 5, architecture),
        (_LOAD, 0, 0, _CALL),
        (_SKIP_UNLESS_EQUAL, 0, 3, fchmod),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_SKIP_UNLESS_EQUAL, 0, 1, 0o644),
        (_RETURN, 0, 0, _PRETEND),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
    if prctl(_NO_NEW_PRIVILEGES, 1, None, 0, 0) or prctl(_SET_SECCOMP, _FILTER, program, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    os.umask(0o077)
    _install_filter()
    os.execvp(sys.argv[1], sys.argv[1:])
