"""A sweep's parameters: how they are typed, and how their values get into a command."""

import math
import re
from collections.abc import Mapping
from enum import Enum, auto
from itertools import chain

import msgspec

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec import shell_words
from computeai_hpc.spec.arrays import Axis, AxisItem, Sweep
from computeai_hpc.spec.tasks import MAX_TASKS, too_many

_NAME = r"[^\W\d][\w./-]*"
# {{x}} is the way to say a literal {x}.
_PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})(?:\.\.([1-9][0-9]{0,17}))?")
_RANGE_OF_FRACTIONS = r"[-+.\deE]*\d\.\.\.?[-+.\deE]+"
_JSON = "json:"  # A list of texts follows, and each is one value as it stands.
TASK = "task"  # This placeholder stands for the task's number.
JOB = "job."  # The placeholders for a job's paths begin so. job_paths.py has them.


class Escapes(Enum):
    """Which names lose one pair of their double braces, so that {{x}} becomes {x}."""

    ALL = auto()
    JOB_PATHS = auto()
    PARAMETERS = auto()

    def covers(self, name: str) -> bool:
        kind = Escapes.JOB_PATHS if name.startswith(JOB) else Escapes.PARAMETERS
        return self in (Escapes.ALL, kind)


def check_name(name: str, where: str) -> None:
    """Refuse a parameter's name that could not be a placeholder."""
    if re.fullmatch(_NAME, name):
        return
    fix = "a header row, with a name for each column"
    if name[:1].isalpha():
        fix = re.sub(r"\W+", "_", name)
    detail = "A name starts with a letter, and has letters, digits and . _ / -"
    raise InputError(f"{where}: {name!r} cannot be a parameter's name", detail, fix)


def _split_values(text: str) -> list[str]:
    """Split at commas, but not those in brackets: [1,2],[3,4] is two values."""
    items = [""]
    depth = 0
    for character in text:
        if character in "[({":
            depth += 1
        elif character in "])}":
            depth = max(0, depth - 1)
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def parse_axis(text: str) -> Axis:
    """Read one --sweep, such as lr=0.1,0.2 or seed=1..5."""
    name, _, listed = text.partition("=")
    name = name.strip().removeprefix("--")
    check_name(name, "--sweep")
    if listed.startswith(f"{_JSON}["):
        return Axis(name=name, items=_parse_json_values(name, listed.removeprefix(_JSON)))
    items: list[AxisItem] = []
    for item in _split_values(listed):
        if not item:
            raise InputError(f'--sweep "{text}" has an empty value', fix=f"--sweep {name}=1,2,3 or {name}=1..3")
        whole_range = _RANGE.fullmatch(item)
        if whole_range:
            items.append(_parse_range(*whole_range.groups()))
        elif re.fullmatch(_RANGE_OF_FRACTIONS, item):
            raise InputError(f'--sweep "{text}": only whole numbers make a range', fix="list the values with commas")
        else:
            items.append(item)
    return Axis(name=name, items=items)


def _parse_json_values(name: str, listed: str) -> list[AxisItem]:
    try:
        texts = msgspec.json.decode(listed, type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        texts = []
    if not texts or "\0" in "".join(texts):
        title = f'--sweep "{name}" has no list of texts after "{_JSON}"'
        raise InputError(title, fix=f"""--sweep '{name}={_JSON}["a, b", "c"]'""")
    return list(texts)


def spell_axis(name: str, texts: list[str]) -> str:
    """Return a --sweep that has exactly these values, even if some hold commas or look like ranges."""
    if all(re.fullmatch(r"[\w./+-]+", text) and ".." not in text for text in texts):
        return f"{name}={','.join(texts)}"
    import json

    return f"{name}={_JSON}{json.dumps(texts, ensure_ascii=False)}"


def _parse_range(first: str, last: str, stride: str | None) -> AxisItem:
    distance = int(last) - int(first)
    step = int(stride or 1)
    if distance < 0:
        step = -step
    has_leading_zero = len(first) > 1 and first.startswith("0")
    width = len(first) if has_leading_zero else 0
    return int(first), distance // step + 1, step, width


def _count_item(item: AxisItem) -> int:
    return 1 if isinstance(item, str) else item[1]


def count_axis(axis: Axis) -> int:
    """Return how many values a parameter has."""
    return sum(map(_count_item, axis.items))


def pick_value(axis: Axis, position: int) -> str:
    """Return the parameter's value at this position."""
    for item in axis.items:
        if position >= _count_item(item):
            position -= _count_item(item)
        elif isinstance(item, str):
            return item
        else:
            first, _, step, width = item
            return str(first + position * step).zfill(width)
    raise IndexError(position)


def find_position(axis: Axis, value: str) -> int:
    """Return the position of one of a parameter's values."""
    position = 0
    for item in axis.items:
        if item == value:
            return position
        if not isinstance(item, str) and re.fullmatch(r"-?[0-9]+", value):
            first, length, step, _ = item
            numbers = range(first, first + length * step, step)
            if int(value) in numbers:
                return position + numbers.index(int(value))
        position += _count_item(item)
    raise ValueError(value)


def count(axes: list[Axis], rows: int) -> int:
    """Return the number of tasks for a grid and the rows of a sweep file, or refuse too many."""
    total = math.prod(map(count_axis, axes), start=max(1, rows))
    if total > MAX_TASKS:
        raise too_many(f"{total:,}")
    return total


def find_row(sweep: Sweep, task: int) -> int:
    """Return the position of a task's row in the sweep file."""
    return task // count(sweep.axes, 0)


def values(sweep: Sweep, task: int, row: list[str]) -> dict[str, str]:
    """Return a task's value of each parameter. The last parameter changes fastest, and the file's row slowest."""
    chosen = {}
    rest = task
    for axis in reversed(sweep.axes):
        rest, position = divmod(rest, count_axis(axis))
        chosen[axis.name] = pick_value(axis, position)
    from_row = dict(zip(sweep.columns, row, strict=True))
    return from_row | dict(reversed(chosen.items()))


def odd_values(sweep: Sweep, rows: list[list[str]]) -> dict[str, str]:
    """Return a value that is no plain word, for each parameter that has such a value."""
    listed = ((axis.name, item) for axis in sweep.axes for item in axis.items if isinstance(item, str))
    in_rows = chain.from_iterable(zip(sweep.columns, row, strict=True) for row in rows)
    return {name: value for name, value in chain(listed, in_rows) if not shell_words.is_plain(value)}


def placeholders(*texts: str) -> set[str]:
    """Return the names that stand in braces in these texts."""
    matches = chain.from_iterable(map(_PLACEHOLDER.finditer, texts))
    return {match["name"] for match in matches if match["name"]}


def unplaced(names: list[str], texts: list[str]) -> list[str]:
    """Return the parameters that have no placeholder, and refuse a placeholder that has no parameter."""
    for name in names:
        if names.count(name) > 1:
            raise InputError(f'the parameter "{name}" is given twice', fix=f"--sweep {name}=1,2")
    used = placeholders(*texts)
    unknown = {name for name in used - {*names, TASK} if not name.startswith(JOB)}
    if unknown:
        raise _make_placeholder_error(min(unknown), names)
    return [name for name in names if name not in used]


def _make_placeholder_error(unknown: str, names: list[str]) -> InputError:
    fix = "{{" + unknown + "}} for the braces themselves"
    meant = nearest(unknown, names)
    if meant:
        fix = f"{{{meant}}}, or {fix}"
    detail = f"The parameters are: {', '.join(names)}."
    return InputError(f"the placeholder {{{unknown}}} has no parameter", detail, fix)


def fill(text: str, given: Mapping[str, str], shell: bool = False, escapes: Escapes = Escapes.ALL) -> str:
    """Replace the placeholders. In shell code, a value that is not a plain word is passed as a variable."""
    variables: dict[str, str] = {}

    def replace(match: re.Match[str]) -> str:
        name = match["name"]
        if match["literal"] and escapes.covers(match["literal"][1:-1]):
            return match["literal"]
        if name not in given:
            return match[0]
        if not shell or shell_words.is_plain(given[name]):
            return given[name]
        from computeai_hpc.spec.shell_code import ShellCode

        variable = f"computeai_{list(given).index(name)}"
        variables[variable] = given[name]
        return ShellCode(text).reference(variable, match.start())

    filled = _PLACEHOLDER.sub(replace, text)
    return shell_words.with_variables(filled, variables)


def escape_job_paths(text: str) -> str:
    """Return a text in which each {job.x} stands for itself."""
    return re.sub(rf"(?<!\$)\{{(?={re.escape(JOB)}){_NAME}\}}", r"{\g<0>}", text)


def unfit_for_any_text(argv: list[str], setup: list[str], appended: list[str]) -> set[str]:
    """Return the parameters that stand where only a plain word is safe."""
    from computeai_hpc.spec.shell_code import ShellCode

    at_risk: set[str] = set()
    foreign = shell_words.words_for_another_shell(argv)
    if foreign:
        at_risk.update(appended, placeholders(*foreign))
    shell_texts = list(setup)
    position = shell_words.code_position(argv)
    if position is not None:
        shell_texts.append(_append_options(argv, position, appended)[position])
    for text in shell_texts:
        code = ShellCode(text)
        for match in _PLACEHOLDER.finditer(text):
            if match["name"] and not code.takes_any_text(match.start()):
                at_risk.add(match["name"])
    return at_risk


def check_appending(argv: list[str], appended: list[str]) -> None:
    """Refuse to append options to shell code that has several commands."""
    ends_in_code = shell_words.code_position(argv) == len(argv) - 1
    if appended and ends_in_code and re.search(r"[;|&#\n]", argv[-1].strip()):
        name = appended[0]
        title = f'it is not clear which command in the shell code should get "{name}"'
        raise InputError(title, fix=f"--{name} {{{name}}} after the command that takes it")


def _append_options(argv: list[str], code_position: int | None, appended: list[str]) -> list[str]:
    options = [f"--{name}={{{name}}}" for name in appended]
    if options and code_position == len(argv) - 1:
        # As words after the code, the options would be the shell's own $0 and $1.
        code = " ".join([argv[-1].rstrip(), *options])
        return [*argv[:-1], code]
    return argv + options


def fill_command(
    argv: list[str], given: Mapping[str, str], appended: list[str], escapes: Escapes = Escapes.ALL
) -> list[str]:
    """Return one task's command. The parameters in `appended` are added as options."""
    code_position = shell_words.code_position(argv)
    words = _append_options(argv, code_position, appended)
    if argv[:-1] == shell_words.RUNS_A_LINE:
        code_position = len(argv) - 1
    return [fill(word, given, position == code_position, escapes) for position, word in enumerate(words)]
