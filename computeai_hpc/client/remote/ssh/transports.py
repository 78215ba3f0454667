"""What carries bytes to a command on the login node: the system's ssh here, or paramiko."""

import hashlib
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from computeai_hpc.client.remote.clusters import KnownCluster
from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.errors import UnreachableError, printable

Settings = dict[str, list[str]]
CONNECTING_TAKES = 15


class Pipe(NamedTuple):
    read: Callable[[int], bytes]  # what has come, up to so much; nothing at the end
    write: Callable[[bytes], object]
    close: Callable[[], object]
    failure: Callable[[], UnreachableError]  # once it has ended too soon


class Transport(Protocol):
    def start(self, command: str) -> Pipe: ...

    def close(self) -> None: ...


def settings_of(host: str, port: int | None, environ: Mapping[str, str]) -> Settings:
    """ssh knows its own files best: paramiko's reader has no Include."""
    if ssh := shutil.which("ssh", path=environ.get("PATH")):
        done = subprocess.run(
            [ssh, "-G", *["-p", str(port)] * bool(port), "--", host], env=environ, capture_output=True, text=True
        )
        if done.returncode:
            raise LoginError("ssh cannot read its configuration", printable(done.stderr.strip()), "correct that line")
        found: Settings = {}
        for name, _, value in (line.partition(" ") for line in done.stdout.splitlines()):
            found.setdefault(name, []).append(value)
        return found
    import getpass

    import paramiko

    (user, _, name), path = host.rpartition("@"), Path("~/.ssh/config").expanduser()
    own = (paramiko.SSHConfig.from_path(path) if path.exists() else paramiko.SSHConfig()).lookup(name)
    usual = {
        "user": getpass.getuser(),
        "port": "22",
        "identityfile": [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")],
        "userknownhostsfile": "~/.ssh/known_hosts",
    }
    typed = {key: str(value) for key, value in (("user", user), ("port", port)) if value}
    return {
        key: value if isinstance(value, list) else [str(value)] for key, value in (usual | dict(own) | typed).items()
    }


def needs_system_ssh(settings: Settings) -> bool:
    """For what paramiko cannot do."""
    identities = [Path(path).expanduser() for path in settings.get("identityfile", [])]
    known = [Path(path).expanduser() for path in " ".join(settings.get("userknownhostsfile", [])).split()]
    return (
        any(
            settings.get(name, ["none"]) != ["none"]
            for name in ("certificatefile", "controlpath", "proxycommand", "pkcs11provider", "identityagent")
        )
        or settings.get("gssapidelegatecredentials") == ["yes"]
        or any(
            Path(f"{path}-cert.pub").exists() or (path.name.endswith("_sk") and path.exists()) for path in identities
        )
        or any(path.is_file() and b"@cert-authority" in path.read_bytes() for path in known)
    )


class SystemSsh:
    def __init__(self, cluster: KnownCluster, environ: Mapping[str, str], asker: Prompter) -> None:
        if (ssh := shutil.which("ssh", path=environ.get("PATH"))) is None:
            raise LoginError("ssh is not on PATH", fix="install OpenSSH")
        options = {
            "ConnectTimeout": CONNECTING_TAKES,
            "RemoteCommand": "none",
            "ClearAllForwardings": "yes",
            "ForwardX11": "no",
        }
        # So that a master whose network has gone does not hold up the next command for long.
        options |= {"ServerAliveInterval": 10, "ServerAliveCountMax": 3}
        if "controlpath" not in settings_of(cluster.host, cluster.port, environ):
            (folder := Path("~/.ssh").expanduser()).mkdir(mode=0o700, exist_ok=True)
            # Shorter than %C, since a socket's path may have only 104 bytes.
            name = hashlib.sha256(f"{cluster.host} {cluster.port}".encode()).hexdigest()[:8]
            options |= {"ControlMaster": "auto", "ControlPath": f'"{folder}/cai-{name}"', "ControlPersist": "8h"}
        options |= {} if asker.can_ask else {"BatchMode": "yes"}
        options |= {"Port": cluster.port} if cluster.port else {}
        self._command = [ssh, "-T", *(f"-o{name}={value}" for name, value in options.items()), "--", cluster.host]
        self._name, self._environ = cluster.name, environ

    def start(self, command: str) -> Pipe:
        pipe = subprocess.PIPE
        process = subprocess.Popen([*self._command, command], env=self._environ, stdin=pipe, stdout=pipe, stderr=pipe)
        stdin, stdout, stderr, said = process.stdin, process.stdout, process.stderr, bytearray()
        assert stdin and stdout and stderr

        def listen() -> None:
            while data := os.read(stderr.fileno(), 2**12):
                said[:] = (said + data)[-4000:]

        def write(data: bytes) -> None:
            stdin.write(data)
            stdin.flush()

        def close() -> None:
            process.terminate()
            process.wait()

        def failure() -> UnreachableError:
            listener.join(1)  # a master that lives on may keep the pipe open
            text = printable(said.decode(errors="replace").replace("\r", "").strip())
            is_refused = re.search("Permission denied|Host key verification failed|Too many authentication", text)
            return (LoginError if is_refused else UnreachableError)(
                f"{self._name} cannot be reached", text, f"ssh {self._command[-1]}"
            )

        (listener := threading.Thread(target=listen, daemon=True)).start()
        return Pipe(lambda most: os.read(stdout.fileno(), most), write, close, failure)

    def close(self) -> None:
        """The master stays, as it should."""
