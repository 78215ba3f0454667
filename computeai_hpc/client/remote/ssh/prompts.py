"""Ask questions during a login. Like ssh's, they go to the terminal itself, since stdin may be a script or a tunnel."""

import getpass
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from computeai_hpc.errors import UnreachableError, printable

_terminal_lock = threading.RLock()  # Several clusters may ask at once.


class LoginError(UnreachableError):
    """The login was refused. Trying again would not help, and might lock the account."""


class Prompter:
    """Asks the user the questions of one cluster's login. Without a terminal, a question raises LoginError."""

    def __init__(self, cluster: str, is_allowed: bool) -> None:
        self._cluster = cluster
        self._is_allowed = is_allowed
        self.has_asked_a_secret = False

    @property
    def can_ask(self) -> bool:
        try:
            os.close(os.open("/dev/tty", os.O_RDWR))
        except OSError:  # This process has no terminal.
            return False
        return self._is_allowed

    @contextmanager
    def _take_terminal(self, question: str) -> Iterator[None]:
        if not self.can_ask:
            fix = "in a terminal; --host-key, a key in ssh-agent or `clusters add --ssh system` spare later questions"
            raise LoginError(
                f"{self._cluster} asks a question, and there is no terminal to answer it", printable(question), fix
            )
        with _terminal_lock:
            yield

    def ask_secret(self, question: str) -> str:
        self.has_asked_a_secret = True
        with self._take_terminal(question):
            try:
                return getpass.getpass(printable(question).rstrip() + " ")
            except EOFError:  # The user has typed Ctrl-D.
                return ""

    def ask_text(self, question: str) -> str:
        with self._take_terminal(question), open("/dev/tty", "w") as screen, open("/dev/tty") as keyboard:
            print(printable(question).rstrip(), end=" ", file=screen, flush=True)
            return keyboard.readline().strip()

    def confirm(self, question: str) -> bool:
        return self.ask_text(f"{question} [y/N]").lower() in ("y", "yes")
