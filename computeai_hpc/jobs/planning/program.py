"""From the words after `run` to a command, and the environment to run it in."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common import files
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs.planning import runners
from computeai_hpc.spec.job import JobSpec, shell_lines
from computeai_hpc.spec.plan import LAUNCHERS, Program, Resources
from computeai_hpc.spec.sweep import placeholders

_PYTHON = r"python(3(\.\d+)?)?"
_OWN_LAUNCHERS = {"torchrun", "accelerate", "deepspeed"}
_OWN_MODULES = {"torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"}
_MODULE_INIT = (
    'type module >/dev/null 2>&1 || for computeai_init in "$MODULESHOME/init/bash" /etc/profile.d/*mod*.sh; '
    'do if [ -r "$computeai_init" ]; then . "$computeai_init"; break; fi; done'
)
# `activate` is a shell function, which no job inherits.
_CONDA = (
    "computeai_conda=${{CONDA_EXE:-${{MAMBA_EXE:-$(type -P conda mamba micromamba | head -n 1)}}}}; "
    'case "$computeai_conda" in '
    '"") echo "computeai: conda is not on PATH. Try: --module with your site\'s conda module"; false;; '
    '*conda) eval "$("$computeai_conda" shell.bash hook)" && conda activate {0};; '
    '*) eval "$("$computeai_conda" shell activate --shell bash {0} || echo false)";; esac'
)


def launcher_of(spec: JobSpec) -> str:
    if spec.launcher not in (None, *LAUNCHERS):
        raise InputError(f'there is no launcher "{spec.launcher}"', fix=f"one of {', '.join(LAUNCHERS)}")
    words = spec.command or [""]
    words = words[runners.length(words) :]
    starts_its_own = (first := Path(words[0]).name) in _OWN_LAUNCHERS or _OWN_MODULES & set(words[1:4])
    if spec.launcher == "mpi" and first in ("mpirun", "mpiexec", "srun"):
        raise InputError(
            f"--launcher mpi starts the ranks itself, without {first}", fix="only the program, with --ntasks"
        )
    if first == "deepspeed":
        return spec.launcher or "deepspeed"
    return spec.launcher or ("none" if starts_its_own else "torch")


def _for_deepspeed(words: list[str], folder: Path, notes: list[str]) -> list[str]:
    """Its own launcher would want a hostfile and SSH. Like that one, we pass --local_rank to a script that takes it."""
    if runner := runners.length(words):
        inner = _for_deepspeed(words[runner:], folder, notes)
        return [*words[:runner], *(["python", *inner] if inner[0].endswith(".py") else inner)]
    position, wants_none = _script_position(words, folder), "--no_local_rank" in words
    if Path(words[0]).name == "deepspeed":
        if position is None:
            raise InputError("deepspeed is given no script", fix="--launcher deepspeed python -m MODULE")
        notes += [f"Not used, since Slurm places the ranks: {shlex.join(words[1:position])}."] * (position > 1)
        words, position = words[position:], 0
    script = folder / words[position] if position is not None else None
    takes_it = script and script.is_file() and re.search(r"""['"]--local_rank['"]""", files.read_text(script))
    return words + ["--local_rank"] * bool(takes_it and not wants_none and "--local_rank" not in words)


def _script_position(words: list[str], folder: Path) -> int | None:
    if runner := runners.length(words):
        inner = None if runners.changes_folder(words) else _script_position(words[runner:], folder)
        return None if inner is None else runner + inner
    first = Path(words[0]).name
    if words[0].endswith((".py", ".sh", ".ipynb")):
        return 0
    if re.fullmatch(_PYTHON, first) or first in (*_OWN_LAUNCHERS, "bash", "sh"):
        for position, word in enumerate(words[1:], 1):
            if re.fullmatch(r"-[a-zA-Z]{0,3}[cm]|--module", word):
                break
            if word.endswith((".py", ".sh")) and not word.startswith("-"):
                return position
        return None
    is_path = "/" in words[0] and not os.path.isabs(words[0])
    return 0 if is_path or os.path.isfile(folder / words[0]) else None


def _check_script(word: str, path: Path) -> None:
    if not os.path.isfile(path):
        if re.match(rf"({_PYTHON}|torchrun|bash) ", word):
            raise InputError("the command is in quotes, so it reads as one file name", fix=word)
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        meant = nearest(path.name, siblings)
        fix = str(Path(word).with_name(meant)) if meant and meant != path.name else "give its path from this folder"
        raise InputError(f'there is no script "{word}"', f"Looked for the file {path}.", fix)
    if path.suffix == ".ipynb":
        raise InputError(f"{word} is a notebook", fix=f"jupyter nbconvert --to script {shlex.quote(word)}")
    if not os.access(path, os.R_OK):
        raise InputError(f"{word} cannot be read", fix=f"chmod u+r {shlex.quote(word)}")
    with path.open("rb") as file:
        first_line = file.readline(200)
    if first_line.endswith(b"\r\n") and path.suffix != ".py":
        fix = f"sed -i 's/\\r$//' {shlex.quote(word)}"
        raise InputError(f"{word} has Windows line endings, which a shell cannot run", fix=fix)


def _active_python(environ: Mapping[str, str]) -> str:
    for folder in environ.get("PATH", os.defpath).split(":"):
        for name in ("python", "python3"):
            if os.path.isabs(folder) and (found := shutil.which(name, path=folder)):
                return found
    raise InputError("there is no Python on PATH", fix="activate your environment, or give --python")


def _chosen_python(text: str, folder: Path, environ: Mapping[str, str], set_up: bool) -> str:
    if "/" not in text and not (folder / text).is_dir():
        found = text if set_up else shutil.which(text, path=environ.get("PATH"))
    else:
        # Not resolved: a virtual environment's python is a link, and is itself only by that name.
        path = os.path.abspath(folder / re.sub(r"^~(?=/)", lambda _: environ.get("HOME", "~"), text))
        found = shutil.which(f"{path}/bin/python" if os.path.isdir(path) else path)
    if found is None:
        raise InputError(f'--python "{text}" is not a program', fix="--python /path/to/env/bin/python")
    return found


def _loads(spec: JobSpec, folder: Path) -> list[str]:
    """Return the shell lines for --module and --conda."""
    lines = [_MODULE_INIT] if spec.module or any("module " in line for line in shell_lines(spec)) else []
    lines += [shlex.join(["module", "load", *re.split(r"[\s,]+", name.strip())]) for name in spec.module or []]
    if spec.conda:
        environment = os.path.abspath(folder / spec.conda) if "/" in spec.conda else spec.conda
        lines.append(_CONDA.format(shlex.quote(environment)))
    return lines


def _with_shell_lines(program: Program, spec: JobSpec, loads: list[str]) -> Program:
    own = spec.setup or []
    if not (spec.setup_once or spec.teardown):
        return msgspec.structs.replace(program, setup=loads + own)
    # The ranks inherit what was loaded, but `module` is a function of each shell.
    for_ranks = [_MODULE_INIT, *own] if any("module " in line for line in own) else own
    return msgspec.structs.replace(
        program, setup=for_ranks, loads=loads, setup_once=spec.setup_once or [], teardown=spec.teardown or []
    )


def resolve(
    spec: JobSpec, folder: Path, project: Path, environ: Mapping[str, str], *, frozen: bool
) -> tuple[Program, Path | None, list[str]]:
    """The program, its script if that is in the project, and notes. `frozen` code is not looked for again."""
    words, notes, script = list(spec.command or []), list[str](), None
    if not words or not words[0]:
        raise InputError("there is nothing to run", fix="computeai run train.py")
    if spec.image and (spec.conda or (spec.python and "/" not in spec.python and (folder / spec.python).is_dir())):
        raise InputError(
            "an image has its own environment", fix="leave out --conda; --python takes a path in the image"
        )
    loads = _loads(spec, folder)
    setup = [*loads, *(spec.setup_once or []), *(spec.setup or [])]
    words = _for_deepspeed(words, folder, notes) if launcher_of(spec) == "deepspeed" else words
    position = _script_position(words, folder)
    is_unchecked = any(re.search(r"\b(cd|pushd)\b", line) for line in setup)
    is_unchecked |= position is not None and bool(spec.sweep or spec.sweep_file) and bool(placeholders(words[position]))
    if spec.image and position is not None and os.path.isabs(words[position]):
        is_unchecked |= not os.path.exists(words[position])  # the image may have it
    if position is not None and not is_unchecked:
        path = folder / words[position]
        if not frozen:
            _check_script(words[position], path)
        path = Path(os.path.realpath(path.parent), path.name)
        if path.is_relative_to(project):
            script = path
            if os.path.isabs(words[position]) or ".." in Path(words[position]).parts:
                words[position] = os.path.relpath(path, folder)
        else:
            words[position] = str(path)
            if not spec.in_place and path.suffix in (".py", ".sh"):
                notes.append(f"{path} is outside {project}, so it is not frozen.")

    is_elsewhere = bool(setup or spec.image)  # what is on PATH here says nothing
    python = (
        _chosen_python(spec.python, folder, environ, bool(setup)) if spec.python and not spec.image else spec.python
    )
    if position == 0 and words[0].endswith(".py"):
        words = ["python", f"./{words[0]}" if words[0].startswith("-") else words[0], *words[1:]]
    elif position == 0 and words[0].endswith(".sh") and not _runs_by_itself(folder / words[0]):
        words.insert(0, "bash")
    elif position == 0:
        if not frozen and not is_unchecked and not os.access(folder / words[0], os.X_OK):
            raise InputError(f"{words[0]} is not executable", fix=f"chmod +x {shlex.quote(words[0])}")
        words[0] = words[0] if "/" in words[0] else f"./{words[0]}"
    if words[0] in ("python", "python3"):
        words[0] = python or ("python3" if is_elsewhere else _active_python(environ))
    python_folder = os.path.dirname(python) or None if python and not spec.image else None
    search = f"{python_folder or ''}:{(spec.env or {}).get('PATH') or environ.get('PATH', os.defpath)}"
    if position != 0 and not is_elsewhere and not frozen and not shutil.which(words[0], path=search):
        if os.path.isabs(words[0]) or " " in words[0]:
            _check_script(words[0], folder / words[0])
        notes.append(f'"{words[0]}" is not on PATH here. The job will fail unless the nodes have it.')
    program = Program(
        command=[os.fsencode(word) for word in words],
        launcher=launcher_of(spec),
        variables=spec.env or {},
        python_folder=python_folder,
        pai_variables=bool(spec.pai_variables),
    )
    return _with_shell_lines(program, spec, loads), script, notes


def for_site(program: Program, profile: Profile, allocation: Resources | None) -> Program:
    """Add the variables that the site's profile asks for. The user's own win."""
    variables = {}
    if profile.hides_gpus and allocation and allocation.gpus_per_node:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(allocation.gpus_per_node)))
    caches = [name for name in profile.node_caches if name not in program.variables]
    return msgspec.structs.replace(program, variables=variables | program.variables, node_caches=caches)


def _runs_by_itself(path: Path) -> bool:
    return os.access(path, os.X_OK) and files.read_text(path, most=2) == "#!"


def python_of(spec: JobSpec, folder: Path, environ: Mapping[str, str]) -> str:
    """The one that a script of this job would run in."""
    asking = msgspec.structs.replace(spec, command=["python", "-c", ""])
    return resolve(asking, folder, folder, environ, frozen=True)[0].argv[0]
