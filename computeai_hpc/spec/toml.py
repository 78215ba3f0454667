"""Read job.toml, and the TOML of settings files, with errors that name the line."""

import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from computeai_hpc.common.encoding import SAVE_AS_UTF8, decode
from computeai_hpc.common.problems import FieldError, Problems, convert_value, match_fields
from computeai_hpc.errors import InputError
from computeai_hpc.spec import roles
from computeai_hpc.spec.job import COMMA_LISTS, JobSpec, Texts, check, flag, given_fields, options, parse_variables

FORMAT = 1
MAX_BYTES = 2**20
_COMMAND_KEYS = ("command", "script", "args")


class AsTyped(float):
    """A number that remembers its spelling, since 1.10 on a command line may be a version."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class TomlFile:
    """A file whose first mistake is raised with its line. common/problems.py has the rules for keys and values."""

    def __init__(self, path: Path) -> None:
        import tomllib  # Most submits read no file.

        self.path = path
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise InputError(f"{path} is over 1 MB", "That is the limit for a job or settings file.")
            self.text = decode(data, str(path), fix=SAVE_AS_UTF8)
            self.table = tomllib.loads(self.text, parse_float=AsTyped)
        except OSError as error:
            raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise self._make_syntax_error(str(error)) from None
        if self.table.pop("format", FORMAT) != FORMAT:
            raise self.error("format", f"only format {FORMAT} is known", "upgrade computeai")

    def _make_syntax_error(self, message: str) -> InputError:
        detail = f"{message}."
        position = re.search(r"at line (\d+)", message)
        if position:
            line = self.text.split("\n")[int(position[1]) - 1]
            detail += f"\nThat line reads {line[:80]!a}."
        fix = 'key = value on each line, with text in straight quotes: time = "4h"'
        return InputError(f"{self.path} is not valid TOML", detail, fix)

    def error(self, key: str, problem: str, fix: str = "") -> InputError:
        """Return an error that names this file, and the first line that has the key."""
        spelling = "[-_]".join(map(re.escape, re.split("[-_]", key)))
        match = re.search(rf"""^(?:[^#\n]*[\[.{{,])?[ \t]*["']?{spelling}["']?[ \t]*[=\].]""", self.text, re.M)
        if match is None:
            return InputError(f"{self.path}: {problem}", fix=fix)
        line = self.text.count("\n", 0, match.start()) + 1
        return InputError(f"{self.path}, line {line}: {problem}", fix=fix)

    def known(self, table: Any, fields: Collection[str], name: str = "") -> dict[str, Any]:
        """Return the values of the table called `name` by field name, and refuse a key that is no field."""
        if not isinstance(table, dict):
            raise self.error(name, f'"{name}" must be a table', f"[{name}]")
        values, mistakes = match_fields(table, fields)
        for key, mistake in mistakes.items():
            raise self.error(key, mistake.problem, mistake.fix)
        return values

    def convert(self, key: str, value: Any, kind: Any) -> Any:
        """Return the value of a key as the type `kind`, or refuse the value."""
        try:
            return convert_value(value, kind)
        except FieldError as error:
            raise self.error(key, f'"{key}" has the wrong kind of value: {error.problem}') from None

    def job_options(self, table: Any, extra: Collection[str] = ()) -> dict[str, Any]:
        """Return a table of options as fields of JobSpec. The keys in `extra` are allowed, and left as they are."""
        kinds = {name: kind for name, (kind, _) in options().items()}
        values = self.known(table, [*kinds, "no_requeue", *extra], "defaults")
        if "no_requeue" in values:
            values["requeue"] = not self.convert("no_requeue", values.pop("no_requeue"), bool)
        if "env" in values:
            values["env"] = self._read_variables(values["env"])
        for key, value in values.items():
            if key in COMMA_LISTS and isinstance(value, list):
                values[key] = ",".join(self.words(key, value))
            elif key in kinds:
                values[key] = self.convert(key, value, kinds[key])
        return values

    def _read_variables(self, given: Any) -> dict[str, str]:
        if isinstance(given, dict):
            return {name: self._read_word("env", value) for name, value in given.items()}
        return parse_variables(self.convert("env", given, Texts))

    def words(self, key: str, value: Any) -> list[str]:
        """Return the words of a command, which is given as a list or as one line."""
        if isinstance(value, list):
            return [self._read_word(key, item) for item in value]
        try:
            return shlex.split(self._read_word(key, value))
        except ValueError as error:
            raise self.error(key, f'"{key}" cannot be split into words. {error}', "a list of strings") from None

    def _read_word(self, key: str, value: Any) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        word: str = self.convert(key, value, str)
        if "\0" in word:
            raise self.error(key, f'"{key}" holds a NUL character, which no command can be given')
        return word


def read_job_file(path: Path) -> JobSpec:
    """Return the job that a job.toml describes."""
    file = TomlFile(path)
    values = file.job_options(file.table, extra=(*_COMMAND_KEYS, "roles"))
    if "roles" in values:
        return _read_job_with_roles(path, values)
    if ("command" in values) == ("script" in values):
        raise file.error("command", 'give either "script" or "command"', 'script = "train.py"')
    if "script" in values:
        command = file.words("script", [values.pop("script")])
    else:
        command = file.words("command", values.pop("command"))
    arguments = file.words("args", values.pop("args", []))
    return JobSpec(command=command + arguments, **values)


def _read_job_with_roles(path: Path, values: dict[str, Any]) -> JobSpec:
    problems = Problems(f"{path} cannot be run")
    tables = problems.take(values, "", "roles", list)
    job_roles = [roles.parse_role(table, f"roles[{position}].", problems) for position, table in enumerate(tables)]
    roles.check(job_roles, values.get("end_after"), problems)
    for key in _COMMAND_KEYS:
        if key in values:
            problems.add(key, "each role has its own command")
    problems.check()
    return JobSpec(roles=job_roles, **values)


def _format_job_file(spec: JobSpec) -> str:
    import tomli_w

    table = {flag(name).removeprefix("--"): value for name, value in given_fields(spec).items() if value != []}
    if spec.roles:
        table["roles"] = [roles.as_table(role) for role in spec.roles]
    return tomli_w.dumps({"format": FORMAT} | table, multiline_strings=True)


def save_job_file(spec: JobSpec, path: Path, replace: bool = False) -> bool:
    """Write a job.toml, or return False if the file exists and may not be replaced.

    A file with variables is private, since they may be secrets.
    """
    check(spec)
    try:
        text = _format_job_file(spec).encode()
        path.touch(exist_ok=replace)
    except FileExistsError:
        return False
    except UnicodeError:
        raise InputError("an argument is not UTF-8 text, which a job file cannot hold") from None
    if spec.env:
        path.chmod(0o600)
    path.write_bytes(text)
    return True
