"""The command by which one of a job's programs starts another. entry.py lists the programs."""

import sys


def make_own_command(program: str, *arguments: str) -> list[str]:
    """Return the command that runs a program with this Python, from this copy of the package."""
    return [sys.executable, "-I", "-S", sys.argv[0], program, *arguments]
