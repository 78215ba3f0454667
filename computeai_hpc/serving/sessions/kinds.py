"""The kinds of session, and everything in which they differ.

To add a kind, write a subclass of `SessionKind`, list it in `_KINDS`, and add its name to `Kind`.
"""

import hashlib
import hmac
import json
import os
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.runtime.rank import attach

Kind = Literal["jupyter", "vscode", "shell"]
FetchJson = Callable[[str], Awaitable[object]]  # This gets a path from the session's own server.
_HAS_JUPYTERLAB = "import importlib.util as u, sys; sys.exit(not u.find_spec('jupyterlab'))"


class Session(msgspec.Struct, frozen=True, kw_only=True):
    """The content of services/ID/session.json."""

    format: int = 1
    kind: Kind
    secret: str
    python: str
    folder: str
    idle_seconds: int | None
    no_tls: bool = False


class SessionProgram(NamedTuple):
    argv: list[str]
    variables: dict[str, str]


def make_token(secret: str) -> str:
    """Return the token that a browser holds. The session's port does not accept it in place of the secret."""
    return hmac.new(secret.encode(), b"browser", "sha256").hexdigest()


def make_cookie(secret: str) -> str:
    """Return the value of the cookie with which a browser is logged in to code-server."""
    return hashlib.sha256(make_token(secret).encode()).hexdigest()


class SessionKind(ABC):
    """What the job, the status report and the browser's relay need to know about one kind of session."""

    name: Kind
    job_name: str  # A session that is given no name gets this one.
    opens_in_browser = True
    start_page = ""
    logs_in_by_cookie = False  # Its server takes no token in a URL.
    needs_python = False

    @abstractmethod
    def check_installed(self, python: str, environ: Mapping[str, str]) -> None:
        """Raise InputError if the session's program is missing. This runs on the login node."""

    @abstractmethod
    def prepare_program(self, session: Session, private: Path) -> SessionProgram | None:
        """Write the program's files, and return how to start it on the socket `private`/socket, if it has a program."""

    @abstractmethod
    async def find_last_use(self, fetch: FetchJson) -> float | None:
        """Return when the session was last used, or None if it does not say. A tab that only polls is not a use."""


class NotebookKind(SessionKind):
    """JupyterLab, in the user's own Python."""

    name = "jupyter"
    job_name = "notebook"
    start_page = "lab"
    needs_python = True

    def check_installed(self, python: str, environ: Mapping[str, str]) -> None:
        if subprocess.run([python, "-c", _HAS_JUPYTERLAB], env=environ, cwd="/", capture_output=True).returncode:
            fix = f"{python} -m pip install jupyterlab; or --python, --conda or --module"
            raise InputError(f"{python} has no JupyterLab", fix=fix)

    def prepare_program(self, session: Session, private: Path) -> SessionProgram:
        (private / "token").write_text(make_token(session.secret))
        flags = [
            "--no-browser",
            f"--ServerApp.sock={private}/socket",
            "--ServerApp.allow_root=True",
            "--ServerApp.allow_remote_access=True",
            f"--ServerApp.root_dir={session.folder}",
            "--KernelManager.transport=ipc",
        ]
        variables = {"JUPYTER_TOKEN_FILE": f"{private}/token", "JUPYTER_RUNTIME_DIR": str(private)}
        return SessionProgram([session.python, "-m", "jupyterlab", *flags], variables)

    async def find_last_use(self, fetch: FetchJson) -> float | None:
        match await fetch("/api/status"):
            case {"last_activity": str(moment)}:
                kernels = await fetch("/api/kernels?no_track_activity=1")
                if '"busy"' in json.dumps(kernels):
                    return time.time()
                return datetime.fromisoformat(moment).timestamp()
        return None


class CodeServerKind(SessionKind):
    """VS Code in the browser, served by code-server."""

    name = "vscode"
    job_name = "vscode"
    logs_in_by_cookie = True

    def check_installed(self, python: str, environ: Mapping[str, str]) -> None:
        if not shutil.which("code-server", path=environ.get("PATH")):
            fix = "conda install -c conda-forge code-server; or --conda, or --module"
            raise InputError("code-server is not on PATH", fix=fix)

    def prepare_program(self, session: Session, private: Path) -> SessionProgram:
        (private / "config.yaml").write_text(f'auth: password\nhashed-password: "{make_cookie(session.secret)}"\n')
        flags = [
            f"--config={private}/config.yaml",
            f"--socket={private}/socket",
            "--disable-telemetry",
            "--disable-update-check",
            f"--session-socket={private}/ipc",
        ]
        return SessionProgram(["code-server", *flags, session.folder], {})

    async def find_last_use(self, fetch: FetchJson) -> float | None:
        match await fetch("/healthz"):
            case {"lastHeartbeat": int(milliseconds)}:
                return milliseconds / 1000
        return None


class ShellKind(SessionKind):
    """A job that only holds its resources, so that shells can be opened in it."""

    name = "shell"
    job_name = "shell"
    opens_in_browser = False

    def check_installed(self, python: str, environ: Mapping[str, str]) -> None:
        """Do nothing, since every node has a shell."""

    def prepare_program(self, session: Session, private: Path) -> None:
        return None

    async def find_last_use(self, fetch: FetchJson) -> float:
        processes = attach.list_processes(os.environ["COMPUTEAI_ATTEMPT_DIR"])
        has_open_shell = any(attach.MARK in environ for _, environ in processes)
        return time.time() if has_open_shell else 0


_KINDS = {kind.name: kind for kind in (NotebookKind(), CodeServerKind(), ShellKind())}


def get_session_kind(name: Kind) -> SessionKind:
    """Return the kind that is stored under this name."""
    return _KINDS[name]
