"""--launcher ray: run on each node, in the user's Python. Standard library only; Python 3.8 and newer.

The first node starts Ray's head, waits for the others, and runs the command. The others start a worker each, and
keep it for as long as the head lives.
"""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from typing import NoReturn

_FIRST_WITH_TOKENS = (2, 52)
_SECONDS_TO_JOIN = 600
_OBJECT_STORE_SHARE = 0.3  # This is Ray's own default, which it takes of the whole node.
_SMALLEST_OBJECT_STORE = 80 * 2**20
_WAIT_FOR_NODES = """
import logging, sys, time, ray
ray.init(log_to_driver=False, logging_level=logging.ERROR)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(0.2)
"""


def _check_version() -> None:
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        raise SystemExit(f"computeai: --launcher ray needs Ray in {sys.executable}. Try: pip install ray") from None
    release = tuple(int(number) for number in version.split(".")[:2])
    if release < _FIRST_WITH_TOKENS and os.environ["RAY_AUTH_MODE"] == "token":
        raise SystemExit(
            f"computeai: Ray {version} has no authentication, so anybody on the cluster could run code as you. "
            "Try: pip install 'ray>=2.52', or accept that with --env RAY_AUTH_MODE=disabled"
        )


def _resources() -> list[str]:
    """Return the flags that keep Ray within what Slurm has given the job on this node."""
    flags = [f"--num-gpus={os.environ['COMPUTEAI_RAY_GPUS']}"]
    cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    if cpus is None:
        return flags
    flags.append(f"--num-cpus={cpus}")
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(cpus)
    if megabytes:
        memory = megabytes * 2**20
        room = shutil.disk_usage("/dev/shm").free * 0.9
        store = int(max(min(memory * _OBJECT_STORE_SHARE, room), _SMALLEST_OBJECT_STORE))
        flags += [f"--object-store-memory={store}", f"--memory={max(memory - store, store)}"]
    return flags


def _start_ray(*flags: str) -> None:
    own_address = socket.gethostbyname(os.environ["COMPUTEAI_RAY_HOST"])
    # With 0, Ray lets the kernel choose, where its defaults would clash with another job's on the node.
    free_ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={own_address}"]
    command += ["--disable-usage-stats", *free_ports, *_resources(), *flags]
    # Its advice on how to connect is for somebody who has started Ray by hand.
    started = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False)
    if started.returncode:
        raise SystemExit(f"{started.stdout}\ncomputeai: Ray did not start on {socket.gethostname()}")


def _head_answers() -> bool:
    host, _, port = os.environ["RAY_ADDRESS"].rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except ConnectionRefusedError:
        return False
    except OSError:  # A head that is only slow is not gone.
        pass
    return True


def _run_worker() -> int:
    while not _head_answers():
        time.sleep(0.2)
    _start_ray(f"--address={os.environ['RAY_ADDRESS']}")
    # The command may need its actors in order to save.
    is_stopped = []
    signal.signal(signal.SIGTERM, lambda *_: is_stopped.append(True))
    while not is_stopped or _head_answers():
        time.sleep(1)
    return 128 + signal.SIGTERM


def _run_head(command: list[str], folder: str) -> NoReturn:
    port, client_port, dashboard_port = os.environ["COMPUTEAI_RAY_PORTS"].split(",")
    ports = [f"--port={port}", f"--ray-client-server-port={client_port}", f"--dashboard-port={dashboard_port}"]
    # Ray Train asks the dashboard for its actors' state. It listens on loopback, and wants the token too.
    _start_ray("--head", f"--temp-dir={folder}/ray", *ports)
    nodes = os.environ["COMPUTEAI_RANKS"]
    try:
        subprocess.run([sys.executable, "-c", _WAIT_FOR_NODES, nodes], timeout=_SECONDS_TO_JOIN, check=True)
    except subprocess.SubprocessError:
        raise SystemExit(f"computeai: not all {nodes} nodes have joined Ray. See the other ranks' logs.") from None
    noun = "node" if nodes == "1" else "nodes"
    print(f"computeai: Ray runs on {nodes} {noun}", flush=True)
    # The command takes our place, so that SIGTERM reaches it as under any other launcher.
    argv = [sys.executable, *command] if command[0].endswith(".py") else command
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(argv[0], argv)


def main(command: list[str]) -> int:
    _check_version()
    # Every node uses the head's path, which must be short enough for sockets. Ray opens its own folder to all.
    folder = os.environ["COMPUTEAI_RAY_FOLDER"]
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    if os.stat(folder).st_uid != os.getuid():
        raise SystemExit(f"computeai: {folder} belongs to another user")
    if os.environ["COMPUTEAI_RANK"] == "0":
        _run_head(command, folder)
    return _run_worker()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
