"""uv, pixi and Poetry, which run a command in the project's environment and would tie that to the frozen copy."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.common import files, log
from computeai_hpc.spec import shell_words

_RUNNERS = {"uv", "pixi", "poetry", "pdm", "hatch", "pipenv", "conda", "mamba", "micromamba"}
_COMMAND = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|bash|sh|.*\.(py|sh)")
# Each runner has the folder of its environment here, and the commands that install into that folder.
# A job that runs such a command gets an environment of its own, in place of a link to the user's.
_INSTALLS = {
    "uv": (".venv", r"sync|add|remove|venv|pip (?:sync|install.* (?:-e|--editable))"),
    "poetry": (".venv", r"install|sync|add|update"),
    "pixi": (".pixi", r"install|reinstall|add|update"),
}
_SECONDS_FOR_POETRY = 30


def count_runner_words(words: list[str]) -> int:
    """Count the words of a runner, such as `uv run --frozen`, that come before the command itself."""
    if Path(words[0]).name not in _RUNNERS or "run" not in words[1:4]:
        return 0
    for position, word in enumerate(words):
        if word in ("-m", "--module"):
            return position - 1
        is_value = words[position - 1] in ("--python", "-p", "--with")
        if _COMMAND.fullmatch(Path(word).name) and not is_value:
            return position
    return 0


def changes_folder(words: list[str]) -> bool:
    """Return whether a runner is told to run its command in another folder."""
    runner = words[: count_runner_words(words)]
    return any(re.match(r"--directory|--cwd|-C$", word) for word in runner)


def list_shell_texts(command: list[str], lines: list[str], scripts: list[Path]) -> list[str]:
    """Return all that a job gives to a shell, as far as can be seen."""
    position = shell_words.code_position(command)
    command_text = shlex.join(command) if position is None else command[position]
    shell_scripts = [script for script in scripts if script.suffix != ".py" and script.is_file()]
    return [command_text, *lines, *map(files.read_text, shell_scripts)]


def _runs_subcommand(text: str, runner: str, subcommands: str) -> bool:
    if f"{runner} " not in text:
        return False
    from computeai_hpc.spec.shell_code import ShellCode

    pattern = rf"\b{runner}(?: +-\S+)* +(?:{subcommands})\b"
    return any(re.search(pattern, call) for call in ShellCode(text).find_calls(runner))


def find_reinstalled(texts: list[str]) -> set[str]:
    """Return the names of the environments that this shell code installs into."""
    found = set()
    for runner, (environment, subcommands) in _INSTALLS.items():
        if any(_runs_subcommand(text, runner, subcommands) for text in texts):
            found.add(environment)
    return found


def variables(texts: list[str], linked: list[str], folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make each runner use the user's environment as it is."""
    found = {}
    without_comments = re.sub(r"(?m)^\s*#.*", "", "\n".join(texts))
    if _shares_uv_environment(without_comments, linked, environ):
        found["UV_NO_SYNC"] = "1"
    if any(".pixi" in Path(path).parts for path in linked):
        found |= {"PIXI_NO_INSTALL": "true", "PIXI_FROZEN": "true"}
    runs_poetry = re.search(r"\bpoetry run\b", without_comments)
    if runs_poetry and ".venv" not in find_reinstalled(texts) and "VIRTUAL_ENV" not in environ:
        found |= _ask_poetry_for_environment(folder, environ)
    return found


def _shares_uv_environment(text: str, linked: list[str], environ: Mapping[str, str]) -> bool:
    """Return whether uv in the job would work on the user's own environment, outside the copy or through a link."""
    environment = environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    if os.path.isabs(environment) or "--active" in text:
        return True
    return any(Path(path).name == environment for path in linked)


def _ask_poetry_for_environment(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return VIRTUAL_ENV. Poetry names an environment after its folder, so the copy would get an empty one."""
    poetry = shutil.which("poetry", path=environ.get("PATH"))
    if poetry is None:
        return {}
    command = [poetry, "env", "info", "--path"]
    try:
        path = subprocess.check_output(command, cwd=folder, env=environ, timeout=_SECONDS_FOR_POETRY, text=True)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Poetry did not name the project's environment", error=error)
        return {}
    return {"VIRTUAL_ENV": path.strip()}
