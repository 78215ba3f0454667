"""Questions during a login. Like ssh, they go to the terminal itself, since stdin may be a script or a tunnel."""

import getpass
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from computeai_hpc.errors import UnreachableError, printable

_turn = threading.RLock()  # several clusters may ask at once


class LoginError(UnreachableError):
    """Trying again would not help, and might lock the account."""


class Prompter:
    is_allowed = "_COMPUTEAI_COMPLETE" not in os.environ  # not while a shell completes, or a screen is drawn

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self.has_asked_a_secret = False

    @property
    def can_ask(self) -> bool:
        try:
            os.close(os.open("/dev/tty", os.O_RDWR))
        except OSError:
            return False
        return self.is_allowed

    @contextmanager
    def _terminal(self, question: str) -> Iterator[None]:
        if not self.can_ask:
            fix = "in a terminal; --host-key, a key in ssh-agent or `clusters add --ssh system` spare later questions"
            raise LoginError(
                f"{self._cluster} asks a question, and there is no terminal to answer it", printable(question), fix
            )
        with _turn:
            yield

    def secret(self, question: str) -> str:
        self.has_asked_a_secret = True
        with self._terminal(question):
            try:
                return getpass.getpass(printable(question).rstrip() + " ")
            except EOFError:
                return ""

    def text(self, question: str) -> str:
        with self._terminal(question), open("/dev/tty", "w") as screen, open("/dev/tty") as keyboard:
            print(printable(question).rstrip(), end=" ", file=screen, flush=True)
            return keyboard.readline().strip()

    def agrees(self, question: str) -> bool:
        return self.text(f"{question} [y/N]").lower() in ("y", "yes")
