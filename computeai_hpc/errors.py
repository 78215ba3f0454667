"""Errors that a user can act on. Each says what happened, why, and what to type next."""

from collections.abc import Iterable

# Spaces and joiners that scripts and emoji need.
_HARMLESS = "\n\t\u00a0\u2009\u200c\u200d\u202f\u3000"


class ComputeAIError(Exception):
    """An operation failed."""

    exit_status = 1

    def __init__(self, title: str, detail: str = "", fix: str = "") -> None:
        super().__init__(title, detail, fix)
        self.title = title
        self.detail = detail
        self.fix = fix

    def __str__(self) -> str:
        lines = self.detail.splitlines()
        if self.fix:
            lines.append(f"Try: {self.fix}")
        return "\n  ".join([self.title, *lines])


class InputError(ComputeAIError):
    """The input was refused, and nothing was changed."""

    exit_status = 2


class UnreachableError(ComputeAIError):
    """Slurm did not answer."""

    exit_status = 3


def printable(text: str) -> str:
    """Text that a terminal will show rather than obey."""
    return "".join(c if c.isprintable() or c in _HARMLESS else ascii(c)[1:-1] for c in text)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that a mistyped word most likely meant."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), list(choices), n=1)), None)
