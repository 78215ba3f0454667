"""Refuse a script that does not compile, or that imports what the job's Python lacks, before it waits in the queue."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import inputs, scripts
from computeai_hpc.jobs.planning.plan import JobRequest
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Program

_CHECKER = Path(__file__).parent / "checker/check_imports.py"
_INJECTED = PACKAGE / "runtime/inject"
# A login node's file system can be very slow, and a job must not wait for a check.
_MOST_SECONDS = 10
_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_PYTHON_FLAGS = re.compile(r"-[uBOqs]+|-[WX].+")
# With these flags, Slurm's plugins start the ranks in a container or in another environment.
_OTHER_ENVIRONMENT = re.compile(r"\s*--(container|image|uenv|view|environment|task-prolog|get-user-env)")


class _EntryPoint(NamedTuple):
    """What a command hands to Python."""

    kind: str  # This is "script", or "module" after -m.
    name: str


class _ScriptError(msgspec.Struct):
    """What the checker found: a module that is missing, or else the compiler's message."""

    file: str
    line: int
    message: str
    module: str
    python: str
    version: str


class ScriptCheck:
    """The check of one program. The job's Python does it while the rest of the plan is made."""

    def __init__(
        self, site: Site, request: JobRequest, spec: JobSpec, program: Program, project: Path, *, has_template: bool
    ) -> None:
        """Take `has_template` for a site's own sbatch template, whose lines may load modules."""
        self._site = site
        self._folder = request.folder
        self._spec = spec
        self._program = program
        self._project = project
        self._deadline = time.monotonic() + _MOST_SECONDS
        # Inside another job, the probe would take the checker for that job's script.
        self._environ = {**request.environ, **program.variables, "COMPUTEAI_PROBE": ""}
        if program.python_folder:
            self._environ["PATH"] = f"{program.python_folder}:{self._environ.get('PATH', os.defpath)}"
        # A screen plans as the user types, which is too often to load modules and conda.
        is_too_slow = site.is_watching and bool(spec.module or spec.conda)
        self._python = None if has_template or is_too_slow else _find_python(spec, program, self._environ)
        self._process = self._start()

    def finish(self) -> list[str]:
        """Wait for the answer. Raise InputError for an error that is certain, and otherwise return notes."""
        error = _read_error(self._process, self._deadline) if self._process else None
        return self._judge(error) if error else []

    def close(self) -> None:
        """End the checker, with all that it has started, if it is still at work."""
        if self._process is None or self._process.returncode is not None:
            return
        with self._process, suppress(ProcessLookupError):
            os.killpg(self._process.pid, SIGKILL)

    def _start(self) -> subprocess.Popen[bytes] | None:
        target = _find_target(self._program.argv, self._folder)
        if target is None or (target.kind == "module" and not self._python):
            return None
        with log.on_error("The script could not be checked.", OSError):
            return subprocess.Popen(
                self._make_command(target),
                cwd=self._folder,
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        return None

    def _make_command(self, target: _EntryPoint) -> list[str]:
        if not self._python:
            return [sys.executable, "-B", str(_CHECKER), "syntax", target.name, str(self._project)]
        folders = [str(self._project), str(_INJECTED), str(self._site.workspace.code)]
        command = [self._python, "-B", str(_CHECKER), target.kind, target.name, *folders]
        loads = self._program.loads or self._program.setup
        if not loads:
            return command
        lines = ['computeai_command=("$@"); set --', *(f"{{ {line}; }} || exit" for line in loads)]
        return ["bash", "-c", "\n".join([*lines, 'exec "${computeai_command[@]}"']), "bash", *command]

    def _judge(self, error: _ScriptError) -> list[str]:
        place = _describe_place(error, self._folder)
        if error.module:
            if self._may_arrive(error.module):
                return []
            raise _make_import_error(error, place)
        if not self._python:
            return [f"Python {error.version} cannot compile {place}: {error.message}. The job's Python may differ."]
        detail = f"{error.message}\nThe job's Python is {error.python} ({error.version})."
        raise InputError(f"{place} does not compile", detail, "correct it, or choose another Python with --python")

    def _may_arrive(self, module: str) -> bool:
        """Return whether the job may find a module that is missing here and now."""
        waits_for_a_job = self._spec.after or any(re.match("--dep|-d", flag) for flag in self._spec.sbatch or [])
        if waits_for_a_job:
            return True
        search_path = filter(None, self._environ.get("PYTHONPATH", "").split(":"))
        if not all(os.path.exists(self._folder / entry) for entry in search_path):
            return True  # The nodes may have that folder.
        return module in (pin.name for pin in inputs.shared_code(self._site, self._spec.project))


def _find_target(words: list[str], folder: Path) -> _EntryPoint | None:
    """Return the script or module that a command surely runs."""
    if _PYTHON.fullmatch(Path(words[0]).name):
        arguments = words[1:]
        while arguments and _PYTHON_FLAGS.fullmatch(arguments[0]):
            arguments = arguments[1:]
        if len(arguments) > 1 and arguments[0] == "-m":
            return _EntryPoint("module", arguments[1]) if re.fullmatch(r"\w+(\.\w+)*", arguments[1]) else None
        script = arguments[0] if arguments else ""
    elif Path(words[0]).name in ("bash", "sh"):
        return None
    else:
        position = scripts.find_script(words, folder)
        script = "" if position is None else words[position]
    if script.endswith(".py") and os.path.isfile(folder / script):
        return _EntryPoint("script", script)
    return None


def _find_python(spec: JobSpec, program: Program, environ: Mapping[str, str]) -> str | None:
    """Return the Python that will run the script, or None if only the job can know what that Python has."""
    if spec.image or spec.setup or spec.setup_once:
        return None
    if any(map(_OTHER_ENVIRONMENT.match, [*(spec.sbatch or []), *(spec.srun or [])])):
        return None
    first = program.argv[0]
    if _PYTHON.fullmatch(Path(first).name):
        return first
    if Path(first).name not in scripts.LAUNCHER_PROGRAMS or spec.module or spec.conda:
        return None
    return _find_python_of_launcher(program.argv, environ)


def _find_python_of_launcher(words: list[str], environ: Mapping[str, str]) -> str | None:
    """Return a launcher's own Python, with which it starts the script unless it is told otherwise."""
    if "PYTHON_EXEC" in environ or "--no-python" in words or "--no_python" in words:
        return None
    launcher = shutil.which(words[0], path=environ.get("PATH"))
    if launcher is None:
        return None
    interpreter = re.match(r"#!(/\S*/python[\d.]*)\n", files.read_text(Path(launcher), most=500))
    return interpreter[1] if interpreter else None


def _read_error(process: subprocess.Popen[bytes], deadline: float) -> _ScriptError | None:
    with log.on_error("The check of the script gave no answer.", subprocess.TimeoutExpired, ValueError):
        # The answer may have been waiting since before the deadline, and takes a moment to read.
        output, _ = process.communicate(timeout=max(deadline - time.monotonic(), 0.1))
        # Modules and conda may print lines of their own.
        last_line = output.rstrip().rpartition(b"\n")[2]
        if process.returncode == 0 and last_line.startswith(b"{"):
            return msgspec.json.decode(last_line, type=_ScriptError)
    return None


def _describe_place(error: _ScriptError, folder: Path) -> str:
    if not error.file:
        return "the command"
    file = Path(error.file)
    if file.is_relative_to(folder):
        file = file.relative_to(folder)
    return f"{file}, line {error.line}," if error.line else str(file)


def _make_import_error(error: _ScriptError, place: str) -> InputError:
    return InputError(
        f'{place} needs the module "{error.module}", which the job\'s Python lacks',
        f"The job's Python is {error.python} ({error.version}).",
        "install it there, choose an environment with --python or --conda, or --no-check if only the nodes have it",
    )
