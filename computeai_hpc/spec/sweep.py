"""A sweep's parameters: how they are typed, and how their values get into a command."""

import math
import re
from collections.abc import Mapping
from itertools import chain

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec import shell_words
from computeai_hpc.spec.plan import Axis, Sweep
from computeai_hpc.spec.tasks import MAX_TASKS, too_many

_NAME = r"[^\W\d][\w./-]*"
# {{x}} is the way to say a literal {x}.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})(?:\.\.([1-9][0-9]{0,17}))?")
TASK = "task"


def check_name(name: str, where: str) -> None:
    if not re.fullmatch(_NAME, name):
        detail = "A name starts with a letter, and has letters, digits and . _ / -"
        raise InputError(
            f"{where}: {name!r} cannot be a parameter's name",
            detail,
            re.sub(r"\W+", "_", name) if name[:1].isalpha() else "a header row, with a name for each column",
        )


def _items(text: str) -> list[str]:
    """Split at commas, but not those in brackets: [1,2],[3,4] is two values."""
    items, depth = [""], 0
    for character in text:
        depth = max(0, depth + (character in "[({") - (character in "])}"))
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def parse_axis(text: str) -> Axis:
    name, _, listed = text.partition("=")
    name = name.strip().removeprefix("--")
    check_name(name, "--sweep")
    items: list[str | tuple[int, int, int, int]] = []
    for item in _items(listed):
        if not item:
            raise InputError(f'--sweep "{text}" has an empty value', fix=f"--sweep {name}=1,2,3 or {name}=1..3")
        if match := _RANGE.fullmatch(item):
            first, last = int(match[1]), int(match[2])
            step = int(match[3] or 1) * (1 if last >= first else -1)
            width = len(match[1]) if re.match("0.", match[1]) else 0
            items.append((first, (last - first) // step + 1, step, width))
        elif re.fullmatch(r"[-+.\deE]*\d\.\.\.?[-+.\deE]+", item):
            raise InputError(f'--sweep "{text}": only whole numbers make a range', fix="list the values with commas")
        else:
            items.append(item)
    return Axis(name=name, items=items)


def _size(axis: Axis) -> int:
    return sum(1 if isinstance(item, str) else item[1] for item in axis.items)


def count(axes: list[Axis], rows: int) -> int:
    total = math.prod(map(_size, axes)) * (rows or 1)
    if total > MAX_TASKS:
        raise too_many(f"{total:,}")
    return total


def row_of(sweep: Sweep, task: int) -> int:
    return task // count(sweep.axes, 0)


def values(sweep: Sweep, task: int, row: list[str]) -> dict[str, str]:
    """The last parameter changes fastest, and the file's row slowest."""
    chosen = {}
    for axis in reversed(sweep.axes):
        task, at = divmod(task, _size(axis))
        for item in axis.items:
            if 0 <= at < (1 if isinstance(item, str) else item[1]):
                chosen[axis.name] = item if isinstance(item, str) else str(item[0] + at * item[2]).zfill(item[3])
            at -= 1 if isinstance(item, str) else item[1]
    return dict(zip(sweep.columns, row, strict=True)) | dict(reversed(chosen.items()))


def odd_values(sweep: Sweep, rows: list[list[str]]) -> dict[str, str]:
    """Return a value that is no plain word, for each parameter that has one."""
    listed = ((axis.name, item) for axis in sweep.axes for item in axis.items if isinstance(item, str))
    in_rows = (pair for row in rows for pair in zip(sweep.columns, row, strict=True))
    return {name: value for name, value in chain(listed, in_rows) if not shell_words.is_plain(value)}


def placeholders(text: str) -> set[str]:
    return {match[2] for match in _PLACEHOLDER.finditer(text) if match[2]}


def unplaced(names: list[str], texts: list[str]) -> list[str]:
    """The parameters that have no placeholder. Refuses a placeholder that has no parameter."""
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'the parameter "{twice[0]}" is given twice', fix=f"--sweep {twice[0]}=1,2")
    used = set[str]().union(*map(placeholders, texts))
    if unknown := sorted(used - {*names, TASK}):
        meant = nearest(unknown[0], names)
        raise InputError(
            f"the placeholder {{{unknown[0]}}} has no parameter",
            f"The parameters are: {', '.join(names)}.",
            (f"{{{meant}}}, or " if meant else "") + f"{{{{{unknown[0]}}}}} for the braces themselves",
        )
    return [name for name in names if name not in used]


def fill(text: str, given: Mapping[str, str], shell: bool = False) -> str:
    """Replace the placeholders. In shell code, a value that is not a plain word is passed as a variable."""
    variables: dict[str, str] = {}

    def value(match: re.Match[str]) -> str:
        name = match[2]
        if name not in given:
            return match[1] or match[0]
        if not shell or shell_words.is_plain(given[name]):
            return given[name]
        from computeai_hpc.spec.shell_code import ShellCode

        variable = f"computeai_{list(given).index(name)}"
        variables[variable] = given[name]
        return ShellCode(text).reference(variable, match.start())

    filled = _PLACEHOLDER.sub(value, text)
    return shell_words.with_variables(filled, variables)


def unfit_for_any_text(argv: list[str], setup: list[str], appended: list[str]) -> set[str]:
    """Return the parameters that stand where only a plain word is safe."""
    from computeai_hpc.spec.shell_code import ShellCode

    at_risk = set[str]()
    foreign = shell_words.words_for_another_shell(argv)
    if foreign:
        at_risk.update(appended, *map(placeholders, foreign))
    position = shell_words.code_position(argv)
    codes = setup if position is None else [*setup, _with_appended(argv, position, appended)[position]]
    for text in codes:
        code = ShellCode(text)
        placed = (match for match in _PLACEHOLDER.finditer(text) if match[2])
        at_risk.update(match[2] for match in placed if not code.takes_any_text(match.start()))
    return at_risk


def check_appending(argv: list[str], appended: list[str]) -> None:
    if appended and shell_words.code_position(argv) == len(argv) - 1 and re.search(r"[;|&#\n]", argv[-1].strip()):
        title = f'it is not clear which command in the shell code should get "{appended[0]}"'
        raise InputError(title, fix=f"--{appended[0]} {{{appended[0]}}} in its place")


def _with_appended(argv: list[str], code: int | None, appended: list[str]) -> list[str]:
    extra = [f"--{name}={{{name}}}" for name in appended]
    if extra and code == len(argv) - 1:  # After the code they would be the shell's own $0.
        return [*argv[:-1], " ".join([argv[-1].rstrip(), *extra])]
    return argv + extra


def fill_command(argv: list[str], given: Mapping[str, str], appended: list[str]) -> list[str]:
    code = shell_words.code_position(argv)
    return [fill(word, given, shell=at == code) for at, word in enumerate(_with_appended(argv, code, appended))]
