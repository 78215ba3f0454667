"""A sweep's parameters: how they are typed, and how their values get into a command."""

import math
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePath

from computeai_hpc.errors import InputError, nearest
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


def _open_quote(code: str) -> str:
    unclosed = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(['"]).*""", r"\1", code, flags=re.S)
    return unclosed[-1:] if unclosed.endswith(("'", '"')) else ""


def fill(text: str, given: Mapping[str, str], shell: bool = False) -> str:
    """In the code of `sh -c`, a value is quoted to suit its place, so that it stays text."""

    def value(match: re.Match[str]) -> str:
        if match[2] not in given:
            return match[1] or match[0]
        found = given[match[2]]
        if not shell:
            return found
        quote = _open_quote(text[: match.start()])
        return f"{quote}{shlex.quote(found)}{quote}"

    return _PLACEHOLDER.sub(value, text)


def _code_position(argv: list[str]) -> int:
    shells = [at for at, word in enumerate(argv) if PurePath(word).name in ("sh", "bash", "zsh", "dash", "ksh")]
    flags = (at for at, word in enumerate(argv) if shells and at > shells[0] and re.fullmatch("-[a-z]*c", word))
    return next(flags, len(argv)) + 1


def check_appending(argv: list[str], appended: list[str]) -> None:
    if appended and _code_position(argv) == len(argv) - 1 and re.search(r"[;|&#\n]", argv[-1].strip()):
        title = f'it is not clear which command in the shell code should get "{appended[0]}"'
        raise InputError(title, fix=f"--{appended[0]} {{{appended[0]}}} in its place")


def fill_command(argv: list[str], given: Mapping[str, str], appended: list[str]) -> list[str]:
    code = _code_position(argv)
    words = [fill(word, given, shell=at == code) for at, word in enumerate(argv)]
    extra = [f"--{name}={given[name]}" for name in appended]
    if code == len(words) - 1 and extra:  # after the code they would be the shell's own $0
        return [*words[:-1], f"{words[-1].rstrip()} {shlex.join(extra)}"]
    return words + extra
