"""Find the words of a command that a shell will run, and the values that are safe there as they are."""

import re
import shlex
from pathlib import PurePath

_POSIX_SHELLS = {"sh", "bash", "zsh", "dash", "ksh", "ash", "mksh"}
_OTHER_SHELLS = {"csh", "tcsh", "fish", "flock", "script", "sg"}  # These run the word after -c.
_JOIN_THEIR_ARGUMENTS = {"ssh", "su", "watch", "parallel"}  # These hand their arguments to a shell.
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


def is_plain(value: str) -> bool:
    """Say whether a value means the same wherever it stands in shell code."""
    return _PLAIN.fullmatch(value) is not None


def code_position(argv: list[str]) -> int | None:
    """Find the word that a POSIX shell in this command runs as code."""
    shells = (at for at, word in enumerate(argv) if PurePath(word).name in _POSIX_SHELLS)
    return next(filter(None, (_code_of_shell(argv, at) for at in shells)), None)


def _code_of_shell(argv: list[str], shell: int) -> int | None:
    has_code = False
    at = shell + 1
    while at < len(argv) and argv[at].startswith(("-", "+")) and not re.search(r"\s", argv[at]):
        option = argv[at]
        at += 1
        if option in ("-", "--"):
            break
        if option.startswith("--"):
            at += option in ("--rcfile", "--init-file")
        else:
            has_code |= "c" in option
            at += option.lower().count("o")
    return at if has_code and at < len(argv) else None


def words_for_another_shell(argv: list[str]) -> list[str]:
    """Return the words that a shell will read in which we cannot set a variable."""
    for at, word in enumerate(argv):
        name = PurePath(word).name
        runs_code = name in _OTHER_SHELLS and "-c" in argv[at:] and not code_position(argv[at:])
        joins_arguments = name in _JOIN_THEIR_ARGUMENTS and at == 0
        if runs_code or joins_arguments:
            return argv[at + 1 :]
    return []


def with_variables(code: str, variables: dict[str, str]) -> str:
    """Set the variables at the very beginning, where no quote can be open."""
    return "".join(f"{name}={shlex.quote(value)}; " for name, value in variables.items()) + code
