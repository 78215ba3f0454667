"""Run a tool's program on the login node."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from computeai_hpc.errors import ComputeAIError, printable

_NOT_THE_TOOLS = ("PYTHONPATH", "PYTHONHOME", "PIP_USER")


def run(argv: Sequence[str | Path], environ: Mapping[str, str], cwd: str | None = None) -> tuple[int, str]:
    """Its status; and its output, or if it fails the end of what it said."""
    own = {name: value for name, value in environ.items() if name not in _NOT_THE_TOOLS}
    try:
        done = subprocess.run(
            argv, env=own, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise ComputeAIError(f"{argv[0]} is not on PATH", fix="load its module first") from None
    said = "\n".join((done.stderr or done.stdout).strip().splitlines()[-6:])
    return done.returncode, printable(said) if done.returncode else done.stdout


class SetUpError(Exception):
    """A step of a tool's set-up failed. The text is what its program said."""


def step(argv: Sequence[str | Path], environ: Mapping[str, str], cwd: Path | None = None) -> str:
    """Return the program's output, or raise SetUpError."""
    status, said = run(argv, environ, str(cwd) if cwd else None)
    if status:
        raise SetUpError(said)
    return said
