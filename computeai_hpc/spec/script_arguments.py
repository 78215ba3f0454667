"""Lay new arguments over those of a script, as `rerun JOB -- ARGS` does. The script's own parser is not known."""

import re
import shlex
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from computeai_hpc.errors import InputError
from computeai_hpc.spec import shell_words

_INTERPRETER = r"python[\d.]*|torchrun|accelerate|deepspeed|bash|sh"
_NUMBER = r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf"
_NAMES_AN_OUTPUT = (
    r"(?i)(.*[_.])?(o|out|output|save|(out|output|save|log|logging|work|run|exp|ckpt|checkpoint|result|default_root)s?"
    r"[_.]?(dir|folder)|(out|output|save)_?(path|file|to))"
)
_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<name>[A-Za-z_][\w./@-]*)=(?P<value>.*)", re.DOTALL)


class _Argument(NamedTuple):
    """An option with the words after it, Hydra's NAME=VALUE, or a positional argument."""

    name: str  # This is as it was typed, with its dashes or Hydra's prefix. A positional argument has none.
    values: list[str]
    is_joined: bool = False  # The name and its value are one word.

    @property
    def key(self) -> str:
        """Return what all spellings of the name share."""
        return as_key(self.name)

    @property
    def is_option(self) -> bool:
        return self.name.startswith("-")

    @property
    def words(self) -> list[str]:
        if self.is_joined:
            return [f"{self.name}={self.values[0]}"]
        return [self.name, *self.values] if self.name else self.values


def as_key(name: str) -> str:
    """Return the name of an option, an override or a sweep's parameter, without what differs among its spellings."""
    return name.lstrip("-+~").replace("-", "_")


def find_arguments(command: list[str]) -> int:
    """Return the position at which the script's own arguments begin."""
    is_interpreted = False
    for position, word in enumerate(command):
        if is_interpreted and re.fullmatch(r"-[a-zA-Z]{0,3}[cm]|--module", word):
            return position + 2
        is_a_value = position > 0 and command[position - 1].startswith("-") and not is_interpreted
        if word.endswith((".py", ".sh")) and "=" not in word and not is_a_value:
            return position + 1
        is_interpreted |= re.fullmatch(_INTERPRETER, PurePath(word).name) is not None
    return 1


def _is_number(word: str) -> bool:
    return re.fullmatch(_NUMBER, word, re.IGNORECASE) is not None


def _is_option(word: str) -> bool:
    return re.match(r"--?[A-Za-z_]", word) is not None and not _is_number(word)


def _parse(words: list[str]) -> list[_Argument]:
    """Group the words. An option takes all words up to the next option or override."""
    parsed: list[_Argument] = []
    for word in words:
        last = parsed[-1] if parsed else None
        taker = last if last and last.is_option and not last.is_joined else None
        override = _OVERRIDE.fullmatch(word)
        if _is_option(word):
            name, equals, value = word.partition("=")
            parsed.append(_Argument(name, [value] if equals else [], is_joined=bool(equals)))
        elif override and not (taker and not taker.values):
            parsed.append(_Argument(override["prefix"] + override["name"], [override["value"]], is_joined=True))
        elif taker and word != "--":
            taker.values.append(word)
        else:
            parsed.append(_Argument("", [word]))
    return parsed


def _free_overrides(parsed: list[_Argument], wanted: set[str]) -> list[_Argument]:
    """Part NAME=VALUE from the option before it, as in `--multirun lr=1`, if NAME is to be changed."""
    freed = []
    for argument in parsed:
        rest = _parse(argument.values) if argument.is_option and not argument.is_joined else []
        if rest and rest[0].key in wanted:
            freed += [argument._replace(values=[]), *rest]
        else:
            freed.append(argument)
    return freed


def list_keys(words: list[str]) -> set[str]:
    """Return the keys of the options and overrides among these arguments."""
    return {argument.key for argument in _parse(words) if argument.name}


def list_settings(words: list[str]) -> list[tuple[str, list[str]]]:
    """Return each option or override as it was typed, with its values. A positional argument's name is empty."""
    return [(setting.name, setting.values) for setting in _parse(words)]


def list_values(words: list[str]) -> list[tuple[str, str]]:
    """Return each value among these arguments, after the key of its option. A positional argument's key is empty."""
    return [(argument.key, value) for argument in _parse(words) for value in argument.values]


def names_an_output(key: str) -> bool:
    """Guess by its key whether an option says where the script writes."""
    return re.fullmatch(_NAMES_AN_OUTPUT, key) is not None


def replace_all(command: list[str], arguments: list[str]) -> list[str]:
    """Return the command with these arguments in place of all that its script had."""
    _check_reaches_script(command, arguments)
    return command[: find_arguments(command)] + arguments


def merge(command: list[str], arguments: list[str]) -> list[str]:
    """Return the command with each option of `arguments` in place of the script's own of that name, or else added."""
    start = find_arguments(command)
    earlier = command[start:]
    if not earlier or not arguments:
        return replace_all(command, earlier + arguments)
    _check_reaches_script(command, arguments)
    changes = _parse(arguments)
    for change in changes:
        if not change.name:
            raise _make_unclear_error(f'it is not clear which argument "{change.values[0]}" replaces', earlier)
    overrides = {change.key for change in changes if not change.is_option}
    parsed = _free_overrides(_parse(earlier), overrides)
    for name in dict.fromkeys(change.name for change in changes):
        parsed = _apply(parsed, [change for change in changes if change.name == name], earlier)
    return command[:start] + [word for argument in parsed for word in argument.words]


def _check_reaches_script(command: list[str], arguments: list[str]) -> None:
    position = shell_words.code_position(command)
    is_shell_code = position is not None and position < find_arguments(command)
    if arguments and is_shell_code and not re.search(r"\$\{?[@*1-9]", command[position or 0]):
        detail = "The script's arguments are inside the code, which is not rewritten."
        raise InputError("the job's command is shell code", detail, "computeai run, with the new code")


def _make_unclear_error(title: str, earlier: list[str]) -> InputError:
    detail = "Only options and NAME=VALUE can be matched with the job's arguments."
    return InputError(title, detail, f"--replace-args -- {shlex.join(earlier)}, with your change")


def _find_matches(parsed: list[_Argument], change: _Argument) -> list[int]:
    """Return the positions of the arguments that a change is for. Those of its own kind come before the other kind."""
    matches = [position for position, argument in enumerate(parsed) if argument.name and argument.key == change.key]
    own_kind = [position for position in matches if parsed[position].is_option == change.is_option]
    if own_kind or len(change.values) != 1:
        return own_kind
    return matches


def _apply(parsed: list[_Argument], changes: list[_Argument], earlier: list[str]) -> list[_Argument]:
    """Put the changes, which share a name, in the place of the last argument of that name, and drop the others."""
    matches = _find_matches(parsed, changes[0])
    if not matches:
        end = _find_end(parsed, changes[0])
        return parsed[:end] + [_spell_like_all(parsed, change) for change in changes] + parsed[end:]
    applied = []
    for position, argument in enumerate(parsed):
        if position not in matches:
            applied.append(argument)
            continue
        if position == matches[-1]:
            applied += [_spell_like(argument, change) for change in changes]
        positional = _find_positional(argument, changes[-1], earlier)
        if positional:
            applied.append(_Argument("", positional))
    return applied


def _find_end(parsed: list[_Argument], change: _Argument) -> int:
    """Return where a new argument goes. Hydra needs its overrides side by side, and no option counts after --."""
    if change.is_option:
        separators = (position for position, argument in enumerate(parsed) if argument.words == ["--"])
        return next(separators, len(parsed))
    overrides = [position for position, argument in enumerate(parsed) if argument.name and not argument.is_option]
    return overrides[-1] + 1 if overrides else len(parsed)


def _spell_like(old: _Argument, new: _Argument) -> _Argument:
    """Return the new argument in the old one's spelling, which the script is known to accept."""
    if len(new.values) != 1 or not old.values or new.name.startswith(("+", "~")) or old.name.startswith("~"):
        return new
    needs_joining = _is_option(new.values[0])
    return _Argument(old.name, new.values, old.is_joined or needs_joining)


def _spell_like_all(parsed: list[_Argument], new: _Argument) -> _Argument:
    """Join a new option to its value if all the script's options are, since some scripts accept nothing else."""
    with_values = [argument for argument in parsed if argument.is_option and argument.values]
    all_are_joined = bool(with_values) and all(argument.is_joined for argument in with_values)
    if all_are_joined and new.name.startswith("--") and len(new.values) == 1:
        return new._replace(is_joined=True)
    return new


def _find_positional(old: _Argument, new: _Argument, earlier: list[str]) -> list[str]:
    """Return those words after an option that are not its values, as in `--lr 0.1 data/`. Refuse to guess."""
    has_one_for_many = len(old.values) == 1 and (old.is_joined or new.values)
    if not old.values or len(old.values) == len(new.values) or has_one_for_many:
        return []
    numbers = list(takewhile(_is_number, old.values))
    is_list = len(numbers) > 1 and len(new.values) > 1
    if (is_list or len(numbers) == 1 == len(new.values)) and all(map(_is_number, new.values)):
        return old.values[len(numbers) :]
    title = f'it is not clear which words of "{shlex.join(old.words)}" belong to {old.name}'
    raise _make_unclear_error(title, earlier)
