"""Find the words of a command that a shell will run, and the values that are safe there as they are."""

import re
import shlex
from pathlib import PurePath

_POSIX_SHELLS = {"sh", "bash", "zsh", "dash", "ksh", "ash", "mksh"}
_OTHER_SHELLS = {"csh", "tcsh", "fish", "flock", "script", "sg"}  # These run the word after -c.
_JOIN_THEIR_ARGUMENTS = {"ssh", "su", "watch", "parallel"}  # These hand their arguments to a shell.
# This runs a line in bash where there is one, as scripts expect. An image may have only sh.
RUNS_A_LINE = ["sh", "-c", 'exec "$(command -v bash || echo sh)" -c "$0"']
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


def is_plain(value: str) -> bool:
    """Return whether a value means the same wherever it stands in shell code."""
    return _PLAIN.fullmatch(value) is not None


def code_position(argv: list[str]) -> int | None:
    """Return the position of the word that a POSIX shell in this command runs as code."""
    for shell, word in enumerate(argv):
        if PurePath(word).name in _POSIX_SHELLS:
            position = _find_code_after(argv, shell)
            if position is not None:
                return position
    return None


def _is_shell_option(word: str) -> bool:
    return word.startswith(("-", "+")) and not re.search(r"\s", word)


def _find_code_after(argv: list[str], shell: int) -> int | None:
    """Return the position of the first word after a shell's options, if -c is among those."""
    has_code = False
    position = shell + 1
    while position < len(argv) and _is_shell_option(argv[position]):
        option = argv[position]
        position += 1
        if option in ("-", "--"):
            break
        if option in ("--rcfile", "--init-file"):
            position += 1
        elif not option.startswith("--"):
            has_code |= "c" in option
            position += option.lower().count("o")  # Each -o and -O takes a word.
    if has_code and position < len(argv):
        return position
    return None


def words_for_another_shell(argv: list[str]) -> list[str]:
    """Return the words that will be read by a shell in which we cannot set a variable."""
    if argv and PurePath(argv[0]).name in _JOIN_THEIR_ARGUMENTS:
        return argv[1:]
    for position, word in enumerate(argv):
        if PurePath(word).name in _OTHER_SHELLS:
            rest = argv[position:]
            if "-c" in rest and code_position(rest) is None:
                return rest[1:]
    return []


def with_variables(code: str, variables: dict[str, str]) -> str:
    """Return the code with the variables set at its very beginning, where no quote can be open."""
    return "".join(f"{name}={shlex.quote(value)}; " for name, value in variables.items()) + code
