"""Inside a job's allocation: become a shell, or an sshd, with the variables and the folder of one of its ranks."""

import os
import pwd
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from computeai_hpc.runtime.own_command import make_own_command
from computeai_hpc.runtime.rank import processes

MARK = "COMPUTEAI_ENTERED"  # This variable tells an attached shell from the job's own processes.
# These describe the terminal and the step of the new shell, and are not taken from the rank.
_OWN_VARIABLES = re.compile(r"TERM|SSH_.*|SLURM_(STEP.*|SRUN.*|TASK_PID|PTY.*)|SLURMD_NODENAME")
_SFTP_SERVERS = ("/usr/lib/openssh/sftp-server", "/usr/libexec/openssh/sftp-server", "/usr/lib/ssh/sftp-server")
_NO_RANK = 10**9


def list_processes(attempt: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the pid and the variables of each of the attempt's processes on this node, the oldest first."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # The process has exited.
            if os.stat(f"/proc/{name}").st_uid != os.getuid():
                continue
            environ = processes.read_variables(int(name))
            if environ.get("COMPUTEAI_ATTEMPT_DIR") == attempt:
                found.append((_read_start_time(name), int(name), environ))
    for _, pid, environ in sorted(found, key=lambda process: process[:2]):
        yield pid, environ


def _read_start_time(pid: str) -> int:
    fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[19])


def _join_rank(attempt: str) -> dict[str, str]:
    """Change to the folder of the lowest rank on this node, and return its variables.

    They are read from a running process, since only that shows what conda and modules have made of them.
    """
    node = os.environ.get("SLURMD_NODENAME")
    candidates = []
    for pid, environ in list_processes(attempt):
        is_on_this_node = node is None or node == environ.get("SLURMD_NODENAME")
        if is_on_this_node and MARK not in environ:
            candidates.append((pid, environ))
    if not candidates:
        raise SystemExit("computeai: the job has no process on this node just now")
    pid, environ = min(candidates, key=lambda candidate: int(candidate[1].get("COMPUTEAI_RANK", _NO_RANK)))
    with suppress(OSError):  # The process has exited, or its folder exists only in its container.
        os.chdir(os.readlink(f"/proc/{pid}/cwd"))
    own = {name: value for name, value in os.environ.items() if _OWN_VARIABLES.fullmatch(name)}
    return environ | own | {MARK: "1", "PWD": os.getcwd()}


def exec_shell(attempt: str, argv: list[str]) -> int:
    """Become this command, or else what SSH has asked for, or else a shell. Return only if that cannot start."""
    environ = _join_rank(attempt)
    argv = argv or _choose_default_command()
    try:
        os.execvpe(argv[0], argv, environ)
    except OSError as error:
        print(f"computeai: cannot run {argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
    return 127


def _choose_default_command() -> list[str]:
    login_shell = pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    command = os.environ.get("SSH_ORIGINAL_COMMAND")
    if command:
        return [login_shell, "-c", command]
    return [login_shell]


def exec_sshd(attempt: str, keys: str) -> NoReturn:
    """Become an sshd on stdin and stdout. It has no port, so only the job's owner can reach it."""
    program = shutil.which("sshd", path=f"{os.environ.get('PATH')}:/usr/sbin:/usr/local/sbin")
    if program is None:
        raise SystemExit("computeai: this node has no sshd. Try: computeai shell")
    sftp_server = next(filter(os.path.exists, _SFTP_SERVERS), "sftp-server")
    options = {
        "HostKey": f'"{keys}/host"',
        "AuthorizedKeysFile": f'"{keys.replace("%", "%%")}/authorized"',
        "AuthenticationMethods": "publickey",
        "StrictModes": "no",  # The workspace is private, whatever lies above it.
        "UsePAM": "no",
        "PidFile": "none",
        "LogLevel": "ERROR",
        "Subsystem": f"sftp {sftp_server}",
        "ForceCommand": shlex.join(make_own_command("enter", attempt)),
    }
    # The Python of the forced command may need LD_LIBRARY_PATH.
    kept = [name for name in ("LD_LIBRARY_PATH", "SLURMD_NODENAME") if name in os.environ]
    if kept:
        options["SetEnv"] = " ".join(f'"{name}={os.environ[name]}"' for name in kept)
    flags = [f"-o{name}={value}" for name, value in options.items()]
    os.execve(program, [program, "-i", "-e", "-f", "/dev/null", *flags], _join_rank(attempt))
