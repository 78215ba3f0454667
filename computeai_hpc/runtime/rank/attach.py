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

from computeai_hpc.runtime.rank import processes

MARK = "COMPUTEAI_ENTERED"
_OF_THIS_STEP = re.compile(r"TERM|SSH_.*|SLURM_(STEP.*|SRUN.*|TASK_PID|PTY.*)|SLURMD_NODENAME")
_SFTP = ("/usr/lib/openssh/sftp-server", "/usr/libexec/openssh/sftp-server", "/usr/lib/ssh/sftp-server")


def processes_of(attempt: str) -> Iterator[tuple[int, dict[str, str]]]:
    """On this node, the oldest first."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if os.stat(f"/proc/{name}").st_uid == os.getuid():
                environ = processes.environment_of(int(name))
                if environ.get("COMPUTEAI_ATTEMPT_DIR") == attempt:
                    started = int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[19])
                    found.append((started, int(name), environ))
    return ((pid, environ) for _, pid, environ in sorted(found, key=lambda item: item[:2]))


def _move_in(attempt: str) -> dict[str, str]:
    """From a running process, since only that shows what conda and modules have made of them."""
    node = os.environ.get("SLURMD_NODENAME")
    ranks = [
        (pid, environ)
        for pid, environ in processes_of(attempt)
        if MARK not in environ and node in (None, environ.get("SLURMD_NODENAME"))
    ]
    if not ranks:
        raise SystemExit("computeai: the job has no process on this node just now")
    pid, environ = min(ranks, key=lambda rank: int(rank[1].get("COMPUTEAI_RANK", 10**9)))
    with suppress(OSError):
        os.chdir(os.readlink(f"/proc/{pid}/cwd"))
    own = {name: value for name, value in os.environ.items() if _OF_THIS_STEP.fullmatch(name)}
    return environ | own | {MARK: "1", "PWD": os.getcwd()}


def shell(attempt: str, argv: list[str]) -> int:
    environ, login_shell = _move_in(attempt), pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    if command := os.environ.get("SSH_ORIGINAL_COMMAND") if not argv else None:
        argv = [login_shell, "-c", command]
    try:
        os.execvpe((argv or [login_shell])[0], argv or [login_shell], environ)
    except OSError as error:
        print(f"computeai: cannot run {(argv or [login_shell])[0]}: {error.strerror}", file=sys.stderr, flush=True)
    return 127


def sshd(attempt: str, keys: str) -> int:
    """On stdin and stdout, so that it has no port, and only the job's owner gets to it."""
    if (program := shutil.which("sshd", path=f"{os.environ.get('PATH')}:/usr/sbin:/usr/local/sbin")) is None:
        raise SystemExit("computeai: this node has no sshd. Try: computeai shell")
    options = {
        "HostKey": f'"{keys}/host"',
        "AuthorizedKeysFile": f'"{keys.replace("%", "%%")}/authorized"',
        "AuthenticationMethods": "publickey",
        "StrictModes": "no",  # the workspace is private, whatever lies above it
        "UsePAM": "no",
        "PidFile": "none",
        "LogLevel": "ERROR",
        "Subsystem": f"sftp {next(filter(os.path.exists, _SFTP), 'sftp-server')}",
        "ForceCommand": shlex.join([sys.executable, "-I", "-S", sys.argv[0], "enter", attempt]),
    }
    # Our Python may need the first.
    if kept := [
        f'"{name}={os.environ[name]}"' for name in ("LD_LIBRARY_PATH", "SLURMD_NODENAME") if name in os.environ
    ]:
        options["SetEnv"] = " ".join(kept)
    argv = [program, "-i", "-e", "-f", "/dev/null", *(f"-o{name}={value}" for name, value in options.items())]
    os.execve(program, argv, _move_in(attempt))
