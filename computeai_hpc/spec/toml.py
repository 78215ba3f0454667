"""Read job.toml, and the TOML of settings files, with errors that name the line."""

import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from computeai_hpc.common.encoding import SAVE_AS_UTF8, text_of
from computeai_hpc.common.problems import Problems
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec import roles
from computeai_hpc.spec.job import JobSpec, Text, Texts, check, options, parse_variables, said

FORMAT = 1
MAX_BYTES = 2**20


class AsTyped(float):
    """A number that remembers its spelling, since 1.10 on a command line may be a version."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _plain(value: Any) -> Any:
    """Give msgspec the plain floats that it insists on."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return float(value) if isinstance(value, float) else value


class TomlFile:
    def __init__(self, path: Path) -> None:
        import tomllib  # most submits read no file

        self.path = path
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise InputError(f"{path} is over 1 MB", "That is the limit for a job or settings file.")
            self.text = text_of(data, str(path), fix=SAVE_AS_UTF8)
            self.table = tomllib.loads(self.text, parse_float=AsTyped)
        except OSError as error:
            raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            at = re.search(r"at line (\d+)", str(error))
            line = f"\nThat line reads {self.text.split(chr(10))[int(at[1]) - 1][:80]!a}." if at else ""
            fix = 'key = value on each line, with text in straight quotes: time = "4h"'
            raise InputError(f"{path} is not valid TOML", f"{error}.{line}", fix) from None
        if self.table.pop("format", FORMAT) != FORMAT:
            raise self.error("format", f"only format {FORMAT} is known", "upgrade computeai")

    def error(self, key: str, problem: str, fix: str = "") -> InputError:
        spelling = "[-_]".join(map(re.escape, re.split("[-_]", key)))
        match = re.search(rf"""^(?:[^#\n]*[\[.{{,])?[ \t]*["']?{spelling}["']?[ \t]*[=\].]""", self.text, re.M)
        line = f", line {self.text.count(chr(10), 0, match.start()) + 1}" if match else ""
        return InputError(f"{self.path}{line}: {problem}", fix=fix)

    def known(self, table: Any, fields: Collection[str], name: str = "") -> dict[str, Any]:
        """The table by field name. Dashes and underscores are the same."""
        if not isinstance(table, dict):
            raise self.error(name, f'"{name}" must be a table', f"[{name}]")
        values = {}
        for key, value in table.items():
            field = key.replace("-", "_")
            if field not in fields:
                meant = nearest(field.lstrip("_"), fields)
                if meant and "_" not in key:
                    meant = meant.replace("_", "-")
                raise self.error(key, f'unknown key "{key}"', meant or f"one of {', '.join(sorted(fields))}")
            if field in values:
                raise self.error(key, f'"{key}" is given twice', "keep one spelling")
            values[field] = value
        return values

    def convert(self, key: str, value: Any, kind: Any) -> Any:
        # TOML reads an unquoted 4, 1.5 or 04:00:00 as a number or a clock time; on a command line all are text.
        if kind in (Text, str) and type(value).__name__ in ("int", "AsTyped", "time", "date"):
            value = str(value)
        elif kind == Texts and isinstance(value, str):
            value = [value]
        try:
            return msgspec.convert(_plain(value), kind, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace(" | null", "")
            raise self.error(key, f'"{key}" has the wrong kind of value. {problem}') from None

    def job_options(self, table: Any, extra: Collection[str] = ()) -> dict[str, Any]:
        kinds = {name: kind for name, (kind, _) in options().items()}
        values = self.known(table, [*kinds, "no_requeue", *extra], "defaults")
        if "no_requeue" in values:
            values["requeue"] = not self.convert("no_requeue", values.pop("no_requeue"), bool)
        if isinstance(values.get("env"), dict):
            values["env"] = {name: self._word("env", value) for name, value in values["env"].items()}
        elif "env" in values:
            values["env"] = parse_variables(self.convert("env", values["env"], Texts))
        return {key: self.convert(key, value, kinds[key]) if key in kinds else value for key, value in values.items()}

    def words(self, key: str, value: Any) -> list[str]:
        if isinstance(value, list):
            return [self._word(key, item) for item in value]
        try:
            return shlex.split(self._word(key, value))
        except ValueError as error:
            raise self.error(key, f'"{key}" cannot be split into words. {error}', "a list of strings") from None

    def _word(self, key: str, value: Any) -> str:
        word: str = str(value).lower() if isinstance(value, bool) else self.convert(key, value, str)
        if "\0" in word:
            raise self.error(key, f'"{key}" holds a NUL character, which no command can be given')
        return word


def read_job_file(path: Path) -> JobSpec:
    file = TomlFile(path)
    values = file.job_options(file.table, extra=("command", "script", "args", "roles"))
    if "roles" in values:
        problems = Problems(f"{path} cannot be run")
        listed = problems.take(values, "", "roles", list)
        every = [roles.parse_role(table, f"roles[{at}].", problems) for at, table in enumerate(listed)]
        roles.check(every, values.get("end_after"), problems)
        for key in values.keys() & {"command", "script", "args"}:
            problems.add(key, "each role has its own command")
        problems.check()
        return JobSpec(roles=every, **values)
    if ("command" in values) == ("script" in values):
        raise file.error("command", 'give either "script" or "command"', 'script = "train.py"')
    if "script" in values:
        command = file.words("script", [values.pop("script")])
    else:
        command = file.words("command", values.pop("command"))
    return JobSpec(command=command + file.words("args", values.pop("args", [])), **values)


def job_file_text(spec: JobSpec) -> str:
    import tomli_w

    table = {name.replace("_", "-"): value for name, value in said(spec).items() if value != []}
    table |= {"roles": list(map(roles.as_table, spec.roles))} if spec.roles else {}
    return tomli_w.dumps({"format": FORMAT} | table, multiline_strings=True)


def save_job_file(spec: JobSpec, path: Path, replace: bool = False) -> bool:
    """False if there is such a file. One with variables is private, since they may be secrets."""
    check(spec)
    try:
        text = job_file_text(spec).encode()
        path.touch(exist_ok=replace)
    except FileExistsError:
        return False
    except UnicodeError:
        raise InputError("an argument is not UTF-8 text, which a job file cannot hold") from None
    if spec.env:
        path.chmod(0o600)
    path.write_bytes(text)
    return True
