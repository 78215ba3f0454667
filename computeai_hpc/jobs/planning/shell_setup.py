"""The shell lines that run around a job's command: --module, --conda, --setup, --setup-once and --teardown."""

import os
import re
import shlex
from pathlib import Path

import msgspec

from computeai_hpc.spec.job import JobSpec, shell_lines
from computeai_hpc.spec.plan import Program

# `module` is a shell function, which this line defines where it is missing.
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


def _uses_module(lines: list[str]) -> bool:
    return any("module " in line for line in lines)


def _make_load_lines(spec: JobSpec, folder: Path) -> list[str]:
    """Return the shell lines for --module and --conda."""
    lines = []
    if spec.module or _uses_module(shell_lines(spec)):
        lines.append(_MODULE_INIT)
    for listed in spec.module or []:
        names = re.split(r"[\s,]+", listed.strip())
        lines.append(shlex.join(["module", "load", *names]))
    if spec.conda:
        environment = os.path.abspath(folder / spec.conda) if "/" in spec.conda else spec.conda
        lines.append(_CONDA.format(shlex.quote(environment)))
    return lines


def list_lines_before_command(spec: JobSpec, folder: Path) -> list[str]:
    """Return all shell lines that run before the command, and so may change its PATH or its folder."""
    return [*_make_load_lines(spec, folder), *(spec.setup_once or []), *(spec.setup or [])]


def add_to_program(program: Program, spec: JobSpec, folder: Path) -> Program:
    """Return the program with its shell lines, divided between each rank's shell and the one around all ranks."""
    loads = _make_load_lines(spec, folder)
    setup = spec.setup or []
    if not spec.setup_once and not spec.teardown:
        return msgspec.structs.replace(program, setup=loads + setup)
    # The ranks inherit what was loaded, but `module` is a function of each shell.
    if _uses_module(setup):
        setup = [_MODULE_INIT, *setup]
    return msgspec.structs.replace(
        program, setup=setup, loads=loads, setup_once=spec.setup_once or [], teardown=spec.teardown or []
    )
