"""Errors that a user can act on. Each says what happened, why, and what to type next."""

from collections.abc import Iterable

# These are the spaces and joiners that some writing systems and emoji need.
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
    """Return the text with its control characters spelt out, so that a terminal shows it rather than obeys it."""
    if text.replace("\n", "").isprintable():  # Nearly all text takes this fast path.
        return text
    return "".join(map(_spell_out, text))


def _spell_out(character: str) -> str:
    if character.isprintable() or character in _HARMLESS:
        return character
    return ascii(character)[1:-1]


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that a mistyped word most likely meant, if any is close."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), list(choices), n=1)), None)
