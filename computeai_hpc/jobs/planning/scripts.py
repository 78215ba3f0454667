"""Find the script in a command, and check that it can run."""

import os
import re
import shlex
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs.planning import runners

_PYTHON = r"python(3(\.\d+)?)?"
LAUNCHER_PROGRAMS = {"torchrun", "accelerate", "deepspeed"}  # These start a script's workers themselves.


def find_script(words: list[str], folder: Path) -> int | None:
    """Return the position of the script in a command, or None if the command has none that can be told."""
    runner_words = runners.count_runner_words(words)
    if runner_words:
        return _find_after_runner(words, runner_words, folder)
    if words[0].endswith((".py", ".sh", ".ipynb")):
        return 0
    program = Path(words[0]).name
    if re.fullmatch(_PYTHON, program) or program in (*LAUNCHER_PROGRAMS, "bash", "sh"):
        return _find_after_interpreter(words)
    is_relative_path = "/" in words[0] and not os.path.isabs(words[0])
    if is_relative_path or os.path.isfile(folder / words[0]):
        return 0
    return None


def _find_after_runner(words: list[str], runner_words: int, folder: Path) -> int | None:
    if runners.changes_folder(words):
        return None
    position = find_script(words[runner_words:], folder)
    if position is None:
        return None
    return runner_words + position


def _find_after_interpreter(words: list[str]) -> int | None:
    for position, word in enumerate(words[1:], 1):
        runs_code_or_module = re.fullmatch(r"-[a-zA-Z]{0,3}[cm]|--module", word)
        if runs_code_or_module:
            return None
        if word.endswith((".py", ".sh")) and not word.startswith("-"):
            return position
    return None


def check_script(word: str, path: Path) -> None:
    """Refuse a script that is missing or cannot run. `word` is the path as the user typed it."""
    if not os.path.isfile(path):
        raise _make_missing_script_error(word, path)
    if path.suffix == ".ipynb":
        raise InputError(f"{word} is a notebook", fix=f"jupyter nbconvert --to script {shlex.quote(word)}")
    if not os.access(path, os.R_OK):
        raise InputError(f"{word} cannot be read", fix=f"chmod u+r {shlex.quote(word)}")
    with path.open("rb") as file:
        first_line = file.readline(200)
    if first_line.endswith(b"\r\n") and path.suffix != ".py":
        fix = f"sed -i 's/\\r$//' {shlex.quote(word)}"
        raise InputError(f"{word} has Windows line endings, which a shell cannot run", fix=fix)


def _make_missing_script_error(word: str, path: Path) -> InputError:
    if re.match(rf"({_PYTHON}|torchrun|bash) ", word):
        return InputError("the command is in quotes, so it reads as one file name", fix=word)
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    meant = nearest(path.name, siblings)
    fix = "give its path from this folder"
    if meant and meant != path.name:
        fix = str(Path(word).with_name(meant))
    return InputError(f'there is no script "{word}"', f"Looked for the file {path}.", fix)


def runs_by_itself(path: Path) -> bool:
    """Return whether a script is executable and names its interpreter."""
    return os.access(path, os.X_OK) and files.read_text(path, most=2) == "#!"


def adapt_for_deepspeed(words: list[str], folder: Path) -> tuple[list[str], list[str]]:
    """Return a command without DeepSpeed's own launcher, which would want a hostfile and SSH, and notes.

    Like that launcher, we pass --local_rank to a script that takes it.
    """
    runner_words = runners.count_runner_words(words)
    if runner_words:
        inner, notes = adapt_for_deepspeed(words[runner_words:], folder)
        if inner[0].endswith(".py"):
            inner = ["python", *inner]
        return words[:runner_words] + inner, notes
    position = find_script(words, folder)
    wants_local_rank = "--no_local_rank" not in words
    notes = []
    if Path(words[0]).name == "deepspeed":
        if position is None:
            raise InputError("deepspeed is given no script", fix="--launcher deepspeed python -m MODULE")
        if position > 1:
            notes.append(f"Not used, since Slurm places the ranks: {shlex.join(words[1:position])}.")
        words = words[position:]
        position = 0
    if wants_local_rank and _lacks_local_rank(words, position, folder):
        words = [*words, "--local_rank"]
    return words, notes


def _lacks_local_rank(words: list[str], position: int | None, folder: Path) -> bool:
    """Return whether the script has the option --local_rank, and the command does not give it."""
    if position is None or "--local_rank" in words:
        return False
    script = folder / words[position]
    return script.is_file() and re.search(r"""['"]--local_rank['"]""", files.read_text(script)) is not None
