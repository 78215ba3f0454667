"""Hide what looks like a secret in a job's settings and code, before it is shown beside another job's."""

import re
from collections.abc import Callable

from computeai_hpc.jobs.planning.environment import is_secret

HIDDEN = "(hidden)"
_LONGEST_LINE = 2000
_SHORTEST_KEY = 16
_SECRET_FILE = re.compile(
    r"\.env(\..*)?|.*\.env|\.envrc|\.netrc|\.pypirc|\.npmrc|\.pgpass|\.s3cfg|\.git-credentials|kaggle\.json"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(pem|key|p12|pfx)"
    r"|(.*[-_.])?(secrets?|credentials?|passwords?|token|api[-_]?keys?|key|auth)(\.(txt|json|ya?ml|toml|ini|cfg))?",
    re.IGNORECASE,
)
_SECRET_FOLDERS = {".ssh", ".aws", ".kaggle", ".secrets", "secrets", "credentials"}
_PRIVATE_KEY = b"PRIVATE KEY-----"
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)")
# These are the keys of Hugging Face, OpenAI and Anthropic, GitHub, GitLab, AWS, Slack, and Weights & Biases.
_KNOWN_KEY = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|glpat-[\w-]+|AKIA[A-Z0-9]{16}"
    r"|xox[a-z]-[\w-]+|wandb_v1_\w+)|(?<=Bearer )[\w.~+/=-]{8,}|(?<=login )[0-9a-f]{40}"
)
# A name is followed by = or :, or is an option that is followed by a space. The value is only looked at, so that a
# name within it is found too.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?:(?P<name>[\w.-]+)["'\]]{0,2}(?:: *str)?\s*[=:](?!=)\s*|(?P<option>--[\w.-]+) +)"""
    r"""(?="(?P<double>[^"]*)|'(?P<single>[^']*)|(?P<bare>[^\s"',;()\[\]{}]+)(?![^\s,;)}\]"']))"""
)
# A name in quotes gets a default, as in add_argument("--api-key", default="…") and setdefault("TOKEN", "…").
_DEFAULT = re.compile(
    r"""(?:add_argument|option|setdefault|getenv|get)\(\s*["'](?P<name>[\w-]+)["'],(?:.*?default\s*=)?\s*"""
    r"""(?P<quote>["'])(?!-)(?P<value>.*?)(?P=quote)"""
)
_MAY_BE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}")
_PASSWORD = re.compile(r"secret|passw|passphrase|api[-_]?key|access[-_]?key", re.IGNORECASE)


def show_setting(name: str, value: str) -> str:
    """Return the value of a variable or an argument, unless its name or its form is that of a secret."""
    if value and is_secret(name.replace("-", "_"), value):
        return HIDDEN
    return show_text(value)


def show_variable(name: str, value: str) -> str:
    """Return the value of an --env. A long run of letters and digits is taken for a key, whatever its name is."""
    return HIDDEN if _MAY_BE_A_KEY.fullmatch(value) else show_setting(name, value)


def show_text(text: str) -> str:
    """Return an option's value or a command, without any value that it gives to a secret's name."""
    return "\n".join(_hide_values(line, _names_secret) for line in text.split("\n"))


def is_secret_file(path: str, content: bytes) -> bool:
    *folders, name = path.split("/")
    is_named_so = _SECRET_FILE.fullmatch(name) or not _SECRET_FOLDERS.isdisjoint(folders)
    return bool(is_named_so) or _PRIVATE_KEY in content


def show_line(line: str, is_python: bool = False) -> str:
    """Return a line of a file without the secrets that it assigns."""
    return _DEFAULT.sub(_hide_default, _hide_values(line, _assigns_secret, is_python))


def _hide_default(match: re.Match[str]) -> str:
    if not _assigns_secret(match["name"], match["value"]):
        return match[0]
    return f"{match.string[match.start() : match.start('value')]}{HIDDEN}{match['quote']}"


def _hide_values(line: str, is_hidden: Callable[[str, str], bool], is_python: bool = False) -> str:
    """Hide known forms of keys, and each value that `is_hidden` chooses by its name. A very long line is cut."""
    if len(line) > _LONGEST_LINE:
        # The last word is dropped, since the cut may have parted a secret from the @ that marks it.
        start = line[:_LONGEST_LINE]
        return _hide_values(start[: max(start.rfind(" "), start.rfind(","), 0)], is_hidden, is_python) + " …"
    line = _KNOWN_KEY.sub(HIDDEN, _LOGIN_IN_URL.sub(HIDDEN, line))
    pieces = []
    shown = 0
    for match in _ASSIGNMENT.finditer(line):
        form = next(form for form in ("double", "single", "bare") if match[form] is not None)
        is_expression = form == "bare" and is_python and "#" not in line[: match.start()]
        name = match["name"] or match["option"]
        if match.start() >= shown and not is_expression and is_hidden(name, match[form]):
            pieces += [line[shown : match.start(form)], HIDDEN]
            shown = match.end(form)
    return "".join(pieces) + line[shown:]


def _names_secret(name: str, value: str) -> bool:
    is_literal = bool(value) and not value.startswith(("$", "--"))
    # The rules are made for the names of variables, and would miss --db-pass.
    return is_literal and is_secret(name.replace("-", "_"), value)


def _assigns_secret(name: str, value: str) -> bool:
    """Return whether a value is a secret. Code has many names such as `key` and `token`, which alone prove nothing."""
    if not _names_secret(name, value):
        return False
    return name.isupper() or len(value) >= _SHORTEST_KEY or _PASSWORD.search(name) is not None
