"""Read an sbatch command line and script as sbatch does, as far as wrapping them needs."""

import re
import shlex
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import NamedTuple

SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "h": "help",
    "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution",
    "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
# The value of these options, if they take one at all, comes only after "=".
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
# Short switches can share one dash, as in -Hv. The letters after -k are its value.
_COMBINABLE = _SWITCHES - {"no-kill"}
_DIRECTIVE = re.compile(r"(?P<indent>\s*)#(?:SBATCH|SLURM(?=\s+-))(?P<text>.*)")
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"

Options = dict[str, str]


def _complete_name(typed: str) -> str:
    """Return the long option that a unique beginning stands for."""
    known = _SWITCHES | _VALUED
    if typed in known:
        return typed
    candidates = [name for name in known if name.startswith(typed)]
    return candidates[0] if len(candidates) == 1 else typed


def _split_word(word: str) -> list[tuple[str, str | None]]:
    """Return the options in one word, each with its value if the word holds that too."""
    if word.startswith("--"):
        typed, equals, value = word[2:].partition("=")
        return [(_complete_name(typed), value if equals else None)]
    options: list[tuple[str, str | None]] = []
    letters = word[1:]
    while len(letters) > 1 and SHORT.get(letters[0]) in _COMBINABLE:
        options.append((SHORT[letters[0]], None))
        letters = letters[1:]
    options.append((SHORT.get(letters[0], letters[0]), letters[1:] or None))
    return options


def _takes_word(name: str, word: str, is_script: Callable[[str], bool]) -> bool:
    """Return whether the word after an option is the option's value. For an unknown option, this is a guess."""
    if name in _SWITCHES:
        return False
    if name in _VALUED:
        return True
    return not word.startswith("-") and not is_script(word)


def each_option(words: list[str], is_script: Callable[[str], bool]) -> tuple[list[tuple[str, str | None]], int]:
    """Return the long name and the value of each leading option, and how many words the options take."""
    options: list[tuple[str, str | None]] = []
    count = 0
    while count < len(words) and words[count].startswith("-") and words[count] != "-":
        word = words[count]
        count += 1
        if word == "--":
            break
        options += _split_word(word)
        name, value = options[-1]
        if value is None and count < len(words) and _takes_word(name, words[count], is_script):
            options[-1] = (name, words[count])
            count += 1
    return options, count


def _set_last(options: Options, name: str, value: str) -> None:
    """Set an option and move it to the end, so that the later of --requeue and --no-requeue can be told."""
    options.pop(name, None)
    options[name] = value


def read_options(words: list[str], is_script: Callable[[str], bool] = lambda _: False) -> tuple[Options, int]:
    """Return the last value of each leading option, and how many words the options take."""
    every, count = each_option(words, is_script)
    options: Options = {}
    for name, value in every:
        _set_last(options, name, value or "")
    return options, count


def read_sbatch_variables(environ: Mapping[str, str]) -> Options:
    """Return the options that variables such as SBATCH_OUTPUT stand for."""
    return {name: environ[variable] for variable, name in _VARIABLES.items() if variable in environ}


class Header(NamedTuple):
    """The comments before a script's first command, which are all that sbatch reads."""

    lines: list[str]  # These are the directives, with those for other schedulers: #PBS, #BSUB and #DW.
    options: Options
    line_of: dict[str, int]  # Each option was last set on this line.
    warnings: list[tuple[int, str]]  # Each comes with its line.
    heterogeneous: bool


def read_header(script: str) -> Header:
    """Read the directives of a script, and warn of those that do not do what they seem to."""
    lines = script.split("\n")
    comments = list(takewhile(_is_comment_or_blank, lines))
    options: Options = {}
    line_of = {}
    warnings = []
    heterogeneous = False
    for number, line in enumerate(comments, 1):
        directive = _DIRECTIVE.match(line)
        if directive is None:
            continue
        if directive["indent"]:
            warnings.append((number, "this directive is ignored: it is indented"))
            continue
        words = _split_directive(directive["text"])
        warnings += [(number, warning) for warning in _find_slips(words)]
        heterogeneous |= words[:1] in (["hetjob"], ["packjob"])
        for name, value in read_options(words)[0].items():
            _set_last(options, name, value)
            line_of[name] = number
    warnings += _find_late_directives(script, first_command=len(comments) + 1)
    directives = [line for line in comments if re.match("#[A-Z]", line)]
    return Header(directives, options, line_of, warnings, heterogeneous)


def _is_comment_or_blank(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def _split_directive(text: str) -> list[str]:
    try:
        return shlex.split(text, comments=True)
    except ValueError:  # sbatch will say what is wrong with the quotes.
        return []


def _has_typographic_dash(word: str) -> bool:
    return word.lstrip("-").startswith(tuple(_DASHES)) or bool(re.match(rf"--[\w-]*[{_DASHES}]", word))


def _find_slips(words: list[str]) -> list[str]:
    """Return a warning for each common mistake in the words of one directive."""
    warnings = []
    if any(map(_has_typographic_dash, words)):
        warnings.append("this directive has a typographic dash, where sbatch needs -")
    variable = re.search(r"\$(\w+|\{\w+\}|\()", " ".join(words))
    if variable:
        warnings.append(f"sbatch does not expand {variable[0]}; give this option on the command line")
    return warnings


def _find_late_directives(script: str, first_command: int) -> list[tuple[int, str]]:
    """Return a warning for each directive after the line of the first command."""
    from computeai_hpc.spec.shell_code import ShellCode

    starts = {}
    position = 0
    for number, line in enumerate(script.split("\n"), 1):
        if number > first_command and _DIRECTIVE.match(line):
            starts[number] = position
        position += len(line) + 1
    if not starts:
        return []
    code = ShellCode(script)
    warning = f"this directive is ignored: it comes after the first command, on line {first_command}"
    # A directive in a here-document belongs to the script that this one writes.
    return [(number, warning) for number, start in starts.items() if not code.is_text(start)]


def submits_itself(script: str) -> bool:
    """Return whether a script calls sbatch on itself, or calls sbatch at all and has a trap."""
    from computeai_hpc.spec.shell_code import ShellCode

    if "sbatch" not in script:
        return False
    code = ShellCode(script)
    calls = list(code.find_calls("sbatch"))
    if any(re.search(r"\$0|\$\{0|BASH_SOURCE", call) for call in calls):
        return True
    return bool(calls) and any(code.find_calls("trap"))
