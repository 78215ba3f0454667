"""From the words after `run` to a command, and the environment to run it in."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import runners, scripts, shell_setup
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.launchers import DEFAULT_LAUNCHER, LAUNCHERS
from computeai_hpc.spec.plan import Program
from computeai_hpc.spec.sweep import placeholders

_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"}


class ResolvedProgram(NamedTuple):
    """A program, and what was learnt about its command."""

    program: Program
    script: Path | None  # This is set if the script is in the project.
    notes: list[str]


def choose_launcher(spec: JobSpec) -> str:
    """Return the launcher that --launcher names, or else the one that suits the command."""
    if spec.launcher not in (None, *LAUNCHERS):
        raise InputError(f'there is no launcher "{spec.launcher}"', fix=f"one of {', '.join(LAUNCHERS)}")
    words = spec.command or [""]
    words = words[runners.count_runner_words(words) :]
    first = Path(words[0]).name
    if spec.launcher:
        if LAUNCHERS[spec.launcher].needs_one_step and first in ("mpirun", "mpiexec", "srun"):
            title = f"--launcher {spec.launcher} starts the ranks itself, without {first}"
            raise InputError(title, fix="only the program, with --ntasks")
        return spec.launcher
    if first == "deepspeed":
        return "deepspeed"
    if first in scripts.LAUNCHER_PROGRAMS or _LAUNCHER_MODULES.intersection(words[1:4]):
        return "none"
    return DEFAULT_LAUNCHER


def resolve(spec: JobSpec, folder: Path, project: Path, environ: Mapping[str, str], *, frozen: bool) -> ResolvedProgram:
    """Check a user's command, and complete it with its interpreter. Code that is `frozen` is not looked for again."""
    if not spec.command or not spec.command[0]:
        raise InputError("there is nothing to run", fix="computeai run train.py")
    _check_image(spec, folder)
    return _CommandResolver(spec, folder, project, environ, frozen).resolve()


def resolve_service(spec: JobSpec, folder: Path, environ: Mapping[str, str]) -> ResolvedProgram:
    """Return the program of a service. Its command is ours and whole, and only its environment is the user's."""
    _check_image(spec, folder)
    python = _find_chosen_python(spec, folder, environ)
    return ResolvedProgram(_make_program(spec, spec.command or [], folder, python), script=None, notes=[])


def find_python(spec: JobSpec, folder: Path, environ: Mapping[str, str]) -> str:
    """Return the Python that a script of this job would run in."""
    bare_python = msgspec.structs.replace(spec, command=["python", "-c", ""])
    return resolve(bare_python, folder, folder, environ, frozen=True).program.argv[0]


def adapt_to_site(program: Program, profile: Profile, gpus_per_node: int | None) -> Program:
    """Add the variables that the site's profile asks for. The user's own win."""
    variables = {}
    if profile.hides_gpus and gpus_per_node:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus_per_node)))
    caches = [name for name in profile.node_caches if name not in program.variables]
    return msgspec.structs.replace(program, variables=variables | program.variables, node_caches=caches)


class _CommandResolver:
    """Rewrites the words of one command, step by step, into those that a rank can start."""

    def __init__(self, spec: JobSpec, folder: Path, project: Path, environ: Mapping[str, str], frozen: bool) -> None:
        self._spec = spec
        self._folder = folder
        self._project = project
        self._environ = environ
        self._is_frozen = frozen
        self._words = list(spec.command or [])
        self._notes: list[str] = []
        self._setup = shell_setup.list_lines_before_command(spec, folder)
        # After shell lines, or in an image, what is on PATH here says nothing.
        self._has_own_path = bool(self._setup or spec.image)

    def resolve(self) -> ResolvedProgram:
        """Take each step in turn."""
        if choose_launcher(self._spec) == "deepspeed":
            self._words, self._notes = scripts.adapt_for_deepspeed(self._words, self._folder)
        position = scripts.find_script(self._words, self._folder)
        script = None
        if position is not None and self._can_see_script(self._words[position]):
            script = self._locate_script(position)
        python = _find_chosen_python(self._spec, self._folder, self._environ)
        if position == 0:
            self._make_script_runnable()
        if self._words[0] in ("python", "python3"):
            self._words[0] = python or self._find_default_python()
        program = _make_program(self._spec, self._words, self._folder, python)
        if position != 0:
            self._check_on_path(program.python_folder)
        return ResolvedProgram(program, script, self._notes)

    def _can_see_script(self, word: str) -> bool:
        """Return whether the path of the script means the same here as in the job."""
        spec = self._spec
        if any(re.search(r"\b(cd|pushd)\b", line) for line in self._setup):
            return False
        if (spec.sweep or spec.sweep_file) and placeholders(word):
            return False
        may_be_in_image = spec.image and os.path.isabs(word) and not os.path.exists(word)
        return not may_be_in_image

    def _locate_script(self, position: int) -> Path | None:
        """Spell the script's path so that the job finds it, and return the script if it is in the project."""
        word = self._words[position]
        typed_path = self._folder / word
        if not self._is_frozen:
            scripts.check_script(word, typed_path)
        path = Path(os.path.realpath(typed_path.parent), typed_path.name)
        if path.is_relative_to(self._project):
            # Only a plain relative path leads into the frozen copy.
            if os.path.isabs(word) or ".." in Path(word).parts:
                self._words[position] = os.path.relpath(path, self._folder)
            return path
        self._words[position] = str(path)
        if not self._spec.in_place and path.suffix in (".py", ".sh"):
            self._notes.append(f"{path} is outside {self._project}, so it is not frozen.")
        return None

    def _make_script_runnable(self) -> None:
        """Give the script that begins the command its interpreter, or else a path that needs no search."""
        script = self._words[0]
        path = self._folder / script
        if script.endswith(".py"):
            if script.startswith("-"):
                self._words[0] = f"./{script}"
            self._words.insert(0, "python")
        elif script.endswith(".sh") and not scripts.runs_by_itself(path):
            self._words.insert(0, "bash")
        elif not self._is_frozen and self._can_see_script(script) and not os.access(path, os.X_OK):
            raise InputError(f"{script} is not executable", fix=f"chmod +x {shlex.quote(script)}")
        elif "/" not in script:
            self._words[0] = f"./{script}"

    def _find_default_python(self) -> str:
        if self._has_own_path:
            return "python3"
        folders = self._environ.get("PATH", os.defpath).split(":")
        for folder in filter(os.path.isabs, folders):
            found = shutil.which("python", path=folder) or shutil.which("python3", path=folder)
            if found:
                return found
        raise InputError("there is no Python on PATH", fix="activate your environment, or give --python")

    def _check_on_path(self, python_folder: str | None) -> None:
        """Warn of a program that is not on PATH, and refuse a word that can only be a wrong path."""
        if self._has_own_path or self._is_frozen:
            return
        name = self._words[0]
        job_path = (self._spec.env or {}).get("PATH") or self._environ.get("PATH", os.defpath)
        if shutil.which(name, path=f"{python_folder or ''}:{job_path}"):
            return
        if os.path.isabs(name) or " " in name:
            scripts.check_script(name, self._folder / name)
        self._notes.append(f'"{name}" is not on PATH here. The job will fail unless the nodes have it.')


def _check_image(spec: JobSpec, folder: Path) -> None:
    """Refuse an environment of this machine for a job in a container."""
    if not spec.image:
        return
    names_a_venv = spec.python and "/" not in spec.python and (folder / spec.python).is_dir()
    if spec.conda or names_a_venv:
        fix = "leave out --conda; --python takes a path in the image"
        raise InputError("an image has its own environment", fix=fix)


def _find_chosen_python(spec: JobSpec, folder: Path, environ: Mapping[str, str]) -> str | None:
    """Return the program that --python means, or None without that option."""
    typed = spec.python
    if not typed or spec.image:
        return typed
    if "/" in typed or (folder / typed).is_dir():
        found = _find_python_at(typed, folder, environ)
    elif shell_setup.list_lines_before_command(spec, folder):
        found = typed  # Those lines may put it on PATH.
    else:
        found = shutil.which(typed, path=environ.get("PATH"))
    if found is None:
        raise InputError(f'--python "{typed}" is not a program', fix="--python /path/to/env/bin/python")
    return found


def _find_python_at(typed: str, folder: Path, environ: Mapping[str, str]) -> str | None:
    """Return the Python at a path, which may also be that of an environment."""
    if typed.startswith("~/"):
        typed = environ.get("HOME", "~") + typed[1:]
    # Links are not followed, because a virtual environment's python is a link, and is itself only by that name.
    path = os.path.abspath(folder / typed)
    if os.path.isdir(path):
        path = f"{path}/bin/python"
    return shutil.which(path)


def _make_program(spec: JobSpec, words: list[str], folder: Path, python: str | None) -> Program:
    python_folder = None
    if python and not spec.image:
        python_folder = os.path.dirname(python) or None
    program = Program(
        command=[os.fsencode(word) for word in words],
        launcher=choose_launcher(spec),
        variables=spec.env or {},
        python_folder=python_folder,
        pai_variables=bool(spec.pai_variables),
    )
    return shell_setup.add_to_program(program, spec, folder)
