"""Write #SBATCH lines such that no value can become another flag."""

import re

from computeai_hpc.errors import InputError
from computeai_hpc.spec.batch_script import SHORT
from computeai_hpc.spec.job import flag, options

# Flags that the plan must know about, or that would cut the job off from its records; and what to use instead.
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
    if value is None:
        return f"--{name}"
    text = str(value)
    if not text.isprintable():
        raise InputError(f"the value {text!r} of --{name} holds a line break or control character", fix="remove it")
    if not re.fullmatch(r"[\w%+,./:=@\[\]-]+", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"--{name}={text}"


def passed_through(text: str) -> tuple[str, str | None]:
    """The long name and the value of one flag given with --sbatch."""
    match = re.fullmatch(r"--([a-z][a-z0-9_-]*)(?:=(.*)| +([^-].*))?", text.strip(), re.S)
    short = re.fullmatch(r"-([A-Za-z]) *([^-\s].*)?", text.strip(), re.S)
    if match:
        name, value = match[1], match[2] if match[3] is None else match[3]
    elif short and short[1] in SHORT:
        name, value = SHORT[short[1]], short[2]
    else:
        fix = "--sbatch '--mail-type=END' --sbatch '--exclusive'"
        raise InputError(f"--sbatch {text!r} is not one sbatch flag", fix=fix)
    instead = {flag(field)[2:]: flag(field) for field in options()} | _RESERVED
    # sbatch takes any unambiguous start of a flag's name.
    if taken := name if name in instead else next((full for full in instead if full.startswith(name)), None):
        raise InputError(f"--{taken} cannot be passed with --sbatch", "computeai looks after it.", instead[taken])
    if value and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    return name, value
