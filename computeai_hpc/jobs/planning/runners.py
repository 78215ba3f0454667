"""uv, pixi and Poetry, which run a command in the project's environment and would tie that to the frozen copy."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.spec import shell_words

_RUNNERS = {"uv", "pixi", "poetry", "pdm", "hatch", "pipenv", "conda", "mamba", "micromamba"}
_COMMAND = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|bash|sh|.*\.(py|sh)")
# A command that installs gets an environment of its own, in place of the link to this one.
_INSTALLS = {
    "uv": (".venv", r"sync|add|remove|venv|pip (?:sync|install.* (?:-e|--editable))"),
    "poetry": (".venv", r"install|sync|add|update"),
    "pixi": (".pixi", r"install|reinstall|add|update"),
}
_POETRY_TAKES = 30


def length(words: list[str]) -> int:
    """Count the words of a runner, such as `uv run --frozen`, that come before the command itself."""
    if Path(words[0]).name not in _RUNNERS or "run" not in words[1:4]:
        return 0
    for at, word in enumerate(words):
        if word in ("-m", "--module"):
            return at - 1
        if _COMMAND.fullmatch(Path(word).name) and words[at - 1] not in ("--python", "-p", "--with"):
            return at
    return 0


def changes_folder(words: list[str]) -> bool:
    return any(re.match(r"--directory|--cwd|-C$", word) for word in words[: length(words)])


def shell_texts(words: list[str], lines: list[str], scripts: list[Path]) -> list[str]:
    """Return all that a job gives to a shell, as far as can be seen."""
    texts = [files.read_text(script) for script in scripts if script.suffix != ".py" and script.is_file()]
    code = shell_words.code_position(words)
    return [shlex.join(words) if code is None else words[code], *lines, *texts]


def _calls(runner: str, text: str) -> Iterator[str]:
    from computeai_hpc.spec.shell_code import ShellCode

    return ShellCode(text).calls_of(runner)


def reinstalled(texts: list[str]) -> set[str]:
    """Return the names of the environments that this shell code installs into."""
    found = set()
    for runner, (environment, verbs) in _INSTALLS.items():
        calls = (call for text in texts if f"{runner} " in text for call in _calls(runner, text))
        if any(re.search(rf"\b{runner}(?: +-\S+)* +(?:{verbs})\b", call) for call in calls):
            found.add(environment)
    return found


def variables(texts: list[str], linked: list[str], folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make each runner use the user's environment as it is."""
    found = {}
    text = re.sub(r"(?m)^\s*#.*", "", "\n".join(texts))
    is_elsewhere = os.path.isabs(environ.get("UV_PROJECT_ENVIRONMENT", "")) or "--active" in text
    if is_elsewhere or any(Path(path).name == environ.get("UV_PROJECT_ENVIRONMENT", ".venv") for path in linked):
        found["UV_NO_SYNC"] = "1"
    if any(".pixi" in Path(path).parts for path in linked):
        found |= {"PIXI_NO_INSTALL": "true", "PIXI_FROZEN": "true"}
    if re.search(r"\bpoetry run\b", text) and ".venv" not in reinstalled(texts) and "VIRTUAL_ENV" not in environ:
        found |= _poetry_environment(folder, environ)
    return found


def _poetry_environment(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Ask for the project's environment. Poetry names it after the folder, so the copy would get an empty one."""
    poetry = shutil.which("poetry", path=environ.get("PATH"))
    with suppress(OSError, subprocess.SubprocessError):
        if poetry:
            command = [poetry, "env", "info", "--path"]
            said = subprocess.check_output(command, cwd=folder, env=environ, timeout=_POETRY_TAKES, text=True)
            return {"VIRTUAL_ENV": said.strip()}
    return {}
