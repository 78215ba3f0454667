"""Write #SBATCH lines such that no value can become another flag."""

import re
from collections.abc import Iterable

from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import flag, options

# The plan must know about these flags, or they would cut the job off from its records. Each has what to use instead.
_RESERVED = {
    "job-name": "--name",
    "no-requeue": "--no-requeue",
    "gpus-per-task": "--gpus or --gpus-per-node",
    "gpus-per-socket": "--gpus-per-node",
    "tres-per-task": "--gpus and --cpus-per-task",
    "ntasks-per-gpu": "--ntasks-per-node",
    "tasks-per-node": "--ntasks-per-node",
    "cpus-per-gpu": "--cpus-per-task",
    "signal": "--save-time",
    "output": "computeai logs JOB",
    "error": "computeai logs JOB",
    "open-mode": "computeai logs JOB",
    "chdir": "cd to that folder first",
    "export": "--env",
    "export-file": "--env",
    "wrap": "the command after the options",
    "wait": "--wait",
    "test-only": "--dry-run",
    "parsable": "--json",
    "help": "sbatch --help",
    "version": "sbatch --version",
    "quiet": "--json",
}


def directive(name: str, value: object = None) -> str:
    """Return one flag as an #SBATCH line has it, quoted if need be."""
    if value is None:
        return f"--{name}"
    text = str(value)
    if not text.isprintable():
        raise InputError(f"the value {text!r} of --{name} holds a line break or control character", fix="remove it")
    if not re.fullmatch(r"[\w%+,./:=@\[\]-]+", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"--{name}={text}"


def find_value(directives: list[str], name: str) -> str:
    """Return the value that `directive` gave to the last flag of this name, or "" if there is no such flag."""
    prefix = f"--{name}="
    for line in reversed(directives):
        if line.startswith(prefix):
            return _unquote(line.removeprefix(prefix))
    return ""


def render_lines(directives: Iterable[str]) -> str:
    """Return the #SBATCH lines for these flags."""
    return "".join(f"#SBATCH {line}\n" for line in directives)


def parse_user_flag(text: str) -> tuple[str, str | None]:
    """Return the long name and the value of one flag given with --sbatch. Refuse a flag that is ours to set."""
    name, value = parse_flag(text)
    _refuse_reserved(name)
    return name, value and _unquote(value)


def parse_flag(text: str) -> tuple[str, str | None]:
    """Return the long name and the value of one flag of sbatch."""
    # It is imported here to keep it out of the start-up of submits and supervisors.
    from computeai_hpc.spec.batch_script import SHORT

    long = re.fullmatch(r"--([a-z][a-z0-9_-]*)(?:=(.*)| +([^-].*))?", text.strip(), re.S)
    if long:
        name, after_equals, after_space = long.groups()
        return name, after_space or after_equals
    short = re.fullmatch(r"-([A-Za-z]) *([^-\s].*)?", text.strip(), re.S)
    if short and short[1] in SHORT:
        return SHORT[short[1]], short[2]
    fix = "--sbatch '--mail-type=END' --sbatch '--exclusive'"
    raise InputError(f"--sbatch {text!r} is not one sbatch flag", fix=fix)


def _refuse_reserved(name: str) -> None:
    instead = {flag(field).removeprefix("--"): flag(field) for field in options()} | _RESERVED
    # sbatch takes any unambiguous start of a flag's name.
    matches = [reserved for reserved in instead if reserved.startswith(name)]
    if matches:
        meant = name if name in matches else matches[0]
        detail = "computeai looks after that flag itself."
        raise InputError(f"--{meant} cannot be passed with --sbatch", detail, instead[meant])


def _unquote(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted else value
