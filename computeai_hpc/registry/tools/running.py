"""Run a tool's program on the login node."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, printable

_DROPPED_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PIP_USER")  # These are for the user's own Python.


def run(argv: Sequence[str | Path], environ: Mapping[str, str], cwd: str | None = None) -> tuple[int, str]:
    """Run a program, and return its status and its output. After a failure, the output is the end of its errors."""
    kept = {name: value for name, value in environ.items() if name not in _DROPPED_VARIABLES}
    try:
        done = subprocess.run(
            argv, env=kept, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise ComputeAIError(f"{argv[0]} is not on PATH", fix="load its module first") from None
    # The arguments stay out of the log, since an index's address may hold a password.
    log.debug("%s ended with status %d", argv[0], done.returncode)
    if done.returncode == 0:
        return 0, done.stdout
    last_lines = (done.stderr or done.stdout).strip().splitlines()[-6:]
    return done.returncode, printable("\n".join(last_lines))


class SetUpError(Exception):
    """A step of a tool's set-up failed. The text is what its program said."""


def step(argv: Sequence[str | Path], environ: Mapping[str, str], cwd: Path | None = None) -> str:
    """Return the program's output, or raise SetUpError."""
    status, output = run(argv, environ, str(cwd) if cwd else None)
    if status:
        raise SetUpError(output)
    return output


def make_venv(python: str, folder: Path, environ: Mapping[str, str]) -> None:
    """Make a virtual environment that has pip, or raise SetUpError."""
    step([python, "-m", "venv", folder], environ)
