"""--setup-once and --teardown: one shell around all of an attempt's launchers, as an sbatch script is around srun."""

import os
import select
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from computeai_hpc.runtime.own_command import make_own_command
from computeai_hpc.runtime.rank import variables

# Each attempt chooses these anew, so values that the supervisor has inherited must not reach the launchers.
_MASTER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "JAX_COORDINATOR_ADDRESS")


class LauncherCommand(NamedTuple):
    """A command that starts one or more launchers."""

    argv: list[str]
    environ: dict[str, str]


def make_script(loads: list[str], setup: str, teardown: str, cwd: Path, code_folder: Path) -> str:
    """Return the shell's script. Its arguments are the launchers' command, which alone gets its input and output."""
    lines = [
        'computeai_command=("$@"); set --',
        "exec 197<&0 198>&1 </dev/null >&2",
        f"cd {shlex.quote(str(cwd))} || exit",
        *variables.make_strict(loads),
        setup,
        variables.make_python_path_line(code_folder),
        '"${computeai_command[@]}" <&197 >&198 197<&- 198>&-',
        "computeai_status=$?",
        teardown,
        'exit "$computeai_status"',
    ]
    return "\n".join(lines) + "\n"


def wrap_commands(commands: list[LauncherCommand], script: Path, job_variables: dict[str, str]) -> LauncherCommand:
    """Return one command that runs the script around these commands."""
    argv, environ = commands[0]
    # The program is looked up now, because the set-up may change PATH.
    argv = [shutil.which(argv[0]) or argv[0], *argv[1:]]
    if len(commands) > 1:
        argv = make_own_command("fan-out", str(len(commands)), *argv)
    inherited = {name: value for name, value in environ.items() if name not in _MASTER_VARIABLES}
    return LauncherCommand(["bash", str(script), *argv], inherited | job_variables)


def fan_out(count: int, argv: list[str]) -> int:
    """Do without Slurm what srun does: start the launchers, and give each a copy of this process's input."""
    launchers = []
    for rank in range(count):
        environ = os.environ | {"COMPUTEAI_LOCAL_RANK": str(rank)}
        launchers.append(subprocess.Popen(argv, stdin=subprocess.PIPE, bufsize=0, env=environ))
    pipes = [launcher.stdin for launcher in launchers if launcher.stdin]
    _copy_input(launchers, pipes)
    # A launcher ends its rank when its input ends.
    for pipe in pipes:
        pipe.close()
    return max(abs(launcher.wait()) for launcher in launchers)


def _copy_input(launchers: "list[subprocess.Popen[bytes]]", pipes: list[IO[bytes]]) -> None:
    """Copy the input to the pipes until it ends, a launcher fails, or all launchers have exited."""
    while True:
        codes = [launcher.poll() for launcher in launchers]
        if any(codes) or None not in codes:
            return
        readable, _, _ = select.select([0], [], [], 0.05)
        if not readable:
            continue
        data = os.read(0, 1 << 16)
        if not data:
            return
        for pipe in pipes:
            with suppress(BrokenPipeError):  # That launcher has exited.
                pipe.write(data)
