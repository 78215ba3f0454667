"""Record the values of the script's options, with their defaults, for the parameters of `computeai query`."""

from __future__ import annotations

import os
import re
import sys

from . import events

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping

# A default may come from a variable, whose value must then reach no file.
_SECRET = r"secret|passw|passphrase|credential|cookie|auth|jwt|token|key|webhook|(^|_)(pat|pass|pwd|dsn)$"
# These are a login in a URL, a password in a query, and a key that the script may have read from a file.
_LIKE_A_SECRET = r"://[^/\s]*@|(?i:passw\w*|token|secret|key)=|[A-Za-z0-9]{20}"
_SHORTEST_SECRET = 4
_MOST_RECORDS = 10  # Subcommands parse in turn, and a script may parse in a loop.
_MOST_OPTIONS = 1000
_LONGEST_VALUE = 500
_records: list[str] = []


def record(values: Mapping[str, Any]) -> None:
    """Append what a parser has returned, if the user's own script is running as the first rank."""
    if events.rank() or len(_records) >= _MOST_RECORDS or not _is_users_script():
        return
    import json

    texts = {}
    for name, value in list(values.items())[:_MOST_OPTIONS]:
        text = _spell(value)
        if value is None or (text is not None and not _may_be_secret(name, value, text)):
            texts[name] = text
    line = json.dumps(texts)
    _records.append(line)
    try:
        with open(os.path.join(os.path.dirname(events.FOLDER), "options.jsonl"), "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())
    except OSError:
        pass  # Training goes on when the disk is full.


def _is_users_script() -> bool:
    """Return False in an installed tool such as torchrun, whose options are not the job's parameters."""
    main: str | None = getattr(sys.modules.get("__main__"), "__file__", None)
    if not main or "-packages/" in main or main.startswith(os.path.dirname(os.__file__)):
        return False
    return os.path.basename(os.path.dirname(main)) != "bin" or main.endswith(".py")


def _spell(value: object) -> str | None:
    """Return a number, a text, a path or a short list of these as text, and None for anything else."""
    plain = (str, int, float, os.PathLike)
    if isinstance(value, plain):
        text = str(value)
    elif isinstance(value, (list, tuple)) and all(isinstance(item, plain) for item in value):
        text = f"[{','.join(map(str, value))}]"
    else:
        return None
    return text.encode(errors="replace").decode() if len(text) <= _LONGEST_VALUE else None


def _may_be_secret(name: str, value: object, text: str) -> bool:
    if isinstance(value, (int, float)):  # This keeps --max-tokens.
        return False
    if _names_secret(name) or re.search(_LIKE_A_SECRET, text):
        return True
    # An option with a harmless name may have its default from a secret variable.
    secrets = (given for variable, given in os.environ.items() if _names_secret(variable))
    return any(len(secret) >= _SHORTEST_SECRET and secret in text for secret in secrets)


def _names_secret(name: str) -> bool:
    words = re.sub("tokeni[sz]|author(?!i)", "", name.lower())
    return name != "PWD" and re.search(_SECRET, words) is not None
