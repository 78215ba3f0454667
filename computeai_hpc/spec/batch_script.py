"""Read an sbatch command line and script as sbatch does, as far as wrapping them needs."""

import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "h": "help",
    "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution",
    "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
# Their value, if they take one at all, comes only after "=".
_SWITCHES = {
    "contiguous", "exclusive", "get-user-env", "help", "hold", "ignore-pbs", "nice", "no-kill", "no-requeue",
    "overcommit", "oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "spread-job",
    "test-only", "usage", "use-min-nodes", "verbose", "version", "wait",
}  # fmt: skip
_VALUED = {
    *SHORT.values(),
    "wrap",
    "open-mode",
    "comment",
    "export",
    "export-file",
    "bbf",
    "wait-all-nodes",
} - _SWITCHES
_VARIABLES = {
    "SBATCH_ARRAY_INX": "array", "SBATCH_CLUSTERS": "clusters", "SLURM_CLUSTERS": "clusters", "SBATCH_ERROR": "error",
    "SBATCH_JOB_NAME": "job-name", "SBATCH_NO_REQUEUE": "no-requeue", "SBATCH_OPEN_MODE": "open-mode",
    "SBATCH_OUTPUT": "output", "SBATCH_REQUEUE": "requeue", "SBATCH_TIMELIMIT": "time", "SBATCH_WAIT": "wait",
}  # fmt: skip
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"

Options = dict[str, str]


def _long_name(typed: str) -> str:
    known = _SWITCHES | _VALUED
    starting = [name for name in known if name.startswith(typed)]
    return starting[0] if len(starting) == 1 and typed not in known else typed


def each_option(words: list[str], is_script: Callable[[str], bool]) -> tuple[list[tuple[str, str | None]], int]:
    """Their long names and values, and how many words they take. An unknown one takes the next word, if it can."""
    options: list[tuple[str, str | None]] = []
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        word, at = words[at], at + 1
        if word == "--":
            break
        if word.startswith("--"):
            typed, equals, rest = word[2:].partition("=")
            name, value = _long_name(typed), rest if equals else None
        else:
            letters = word[1:]
            while len(letters) > 1 and SHORT.get(letters[0]) in _SWITCHES - {"no-kill"}:
                options.append((SHORT[letters[0]], None))
                letters = letters[1:]
            name, value = SHORT.get(letters[0], letters[0]), letters[1:] or None
        wants = value is None and name not in _SWITCHES
        if wants and at < len(words) and (name in _VALUED or not (words[at].startswith("-") or is_script(words[at]))):
            value, at = words[at], at + 1
        options.append((name, value))
    return options, at


def read_options(words: list[str], is_script: Callable[[str], bool] = lambda _: False) -> tuple[Options, int]:
    options, (every, count) = Options(), each_option(words, is_script)
    for name, value in every:
        options.pop(name, None)  # the last one wins, also of --requeue and --no-requeue
        options[name] = value or ""
    return options, count


def read_sbatch_variables(environ: Mapping[str, str]) -> Options:
    return {name: environ[variable] for variable, name in _VARIABLES.items() if variable in environ}


class Header(NamedTuple):
    lines: list[str]  # the comments between the first line and the first command, which are all that sbatch reads
    options: Options
    line_of: dict[str, int]
    warnings: list[tuple[int, str]]
    heterogeneous: bool


def read_header(script: str) -> Header:
    from computeai_hpc.spec.shell_code import ShellCode

    lines, options, line_of, warnings = [], Options(), {}, []
    first_command, heterogeneous = None, False
    code = cache(lambda: ShellCode(script))
    end = 0
    for number, line in enumerate(script.split("\n"), 1):
        start, end = end, end + len(line) + 1
        directive = re.match(r"(\s*)#(?:SBATCH|SLURM(?=\s+-))(.*)", line)
        if first_command is None and line.strip() and not line.lstrip().startswith("#"):
            first_command = number
        if first_command is None and re.match("#[A-Z]", line):  # with #PBS, #BSUB and #DW
            lines.append(line)
        # A directive in a here-document belongs to the script that this one writes.
        if directive is None or (first_command and code().is_text(start)):
            continue
        if first_command:
            warnings.append(
                (number, f"this directive is ignored: it comes after the first command, on line {first_command}")
            )
        elif directive[1]:
            warnings.append((number, "this directive is ignored: it is indented"))
        else:
            words = []
            with suppress(ValueError):  # sbatch will say what is wrong with it
                words = shlex.split(directive[2], comments=True)
            if any(word.lstrip("-")[:1] in tuple(_DASHES) or re.match(rf"--[\w-]*[{_DASHES}]", word) for word in words):
                warnings.append((number, "this directive has a typographic dash, where sbatch needs -"))
            if variable := re.search(r"\$(\w+|\{\w+\}|\()", " ".join(words)):
                warnings.append((number, f"sbatch does not expand {variable[0]}; give this option on the command line"))
            heterogeneous |= words[:1] in (["hetjob"], ["packjob"])
            for name, value in read_options(words)[0].items():
                options.pop(name, None)
                options[name], line_of[name] = value, number
    return Header(lines, options, line_of, warnings, heterogeneous)


def submits_itself(script: str) -> bool:
    """Say whether a script calls sbatch on itself, or calls it at all and has a trap."""
    from computeai_hpc.spec.shell_code import ShellCode

    if "sbatch" not in script:
        return False
    code = ShellCode(script)
    calls = list(code.calls_of("sbatch"))
    names_itself = any(re.search(r"\$0|\$\{0|BASH_SOURCE", call) for call in calls)
    return names_itself or bool(calls and next(code.calls_of("trap"), None))
