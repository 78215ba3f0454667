"""--setup-once and --teardown: one shell around all of an attempt's launchers, as an sbatch script is around srun."""

import os
import select
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from computeai_hpc.runtime.rank import variables

Command = tuple[list[str], dict[str, str]]


def script(strict: list[str], setup: str, teardown: str, cwd: Path, code: Path) -> str:
    """Write the shell's script. The launchers' command is its arguments, and they alone get its input and output."""
    lines = [
        'computeai_command=("$@"); set --',
        "exec 197<&0 198>&1 </dev/null >&2",
        f"cd {shlex.quote(str(cwd))} || exit",
        *variables.strict_steps(strict),
        setup,
        variables.python_path_line(code),
        '"${computeai_command[@]}" <&197 >&198 197<&- 198>&-',
        "computeai_status=$?",
        teardown,
        'exit "$computeai_status"',
    ]
    return "\n".join(lines) + "\n"


def around(launchers: list[Command], file: Path, job_variables: dict[str, str]) -> Command:
    """Return one command that runs the script `file` around these."""
    argv, environ = launchers[0]
    # The set-up may change PATH.
    argv = [shutil.which(argv[0]) or argv[0], *argv[1:]]
    if len(launchers) > 1:
        argv = [sys.executable, "-I", "-S", sys.argv[0], "fan-out", str(len(launchers)), *argv]
    of_each_attempt = ("MASTER_ADDR", "MASTER_PORT", "JAX_COORDINATOR_ADDRESS")
    inherited = {name: value for name, value in environ.items() if name not in of_each_attempt}
    return ["bash", str(file), *argv], inherited | job_variables


def fan_out(count: int, argv: list[str]) -> int:
    """Do without Slurm what srun does: start the launchers, and give each a copy of our input."""
    launchers = [
        subprocess.Popen(argv, stdin=subprocess.PIPE, bufsize=0, env=os.environ | {"COMPUTEAI_LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]
    inputs = [launcher.stdin for launcher in launchers if launcher.stdin]
    while True:
        codes = [launcher.poll() for launcher in launchers]
        if any(codes) or None not in codes:
            break
        if not select.select([0], [], [], 0.05)[0]:
            continue
        data = os.read(0, 1 << 16)
        if not data:
            break
        for pipe in inputs:
            with suppress(BrokenPipeError):
                pipe.write(data)
    # A launcher ends its rank when its input ends.
    for pipe in inputs:
        pipe.close()
    return max(abs(launcher.wait()) for launcher in launchers)
