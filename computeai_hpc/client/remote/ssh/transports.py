"""Carry bytes to a command on the login node. The system's ssh is here, and paramiko is in builtin_ssh.py."""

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

SshSettings = dict[str, list[str]]  # These are the options of ssh_config by their names in lower case.
CONNECT_TIMEOUT = 15
_ONLY_IN_OPENSSH = ("certificatefile", "controlpath", "proxycommand", "pkcs11provider", "identityagent")
_REFUSAL = "Permission denied|Host key verification failed|Too many authentication"


class Pipe(NamedTuple):
    """The stdin and stdout of a command on the login node."""

    read: Callable[[int], bytes]  # This returns what has come, up to a size, and empty bytes at the end.
    write: Callable[[bytes], object]
    close: Callable[[], object]
    explain_end: Callable[[], UnreachableError]  # This says why the command has ended too soon.


class Transport(Protocol):
    """A way to start commands on one cluster's login node."""

    def start(self, command: str) -> Pipe: ...

    def close(self) -> None: ...


def read_ssh_settings(host: str, port: int | None, environ: Mapping[str, str]) -> SshSettings:
    """Return the user's SSH settings for a host. ssh is asked if it is there, since paramiko knows no Include."""
    ssh = shutil.which("ssh", path=environ.get("PATH"))
    if ssh is None:
        return _read_settings_with_paramiko(host, port)
    port_option = ["-p", str(port)] if port else []
    done = subprocess.run([ssh, "-G", *port_option, "--", host], env=environ, capture_output=True, text=True)
    if done.returncode:
        raise LoginError("ssh cannot read its configuration", printable(done.stderr.strip()), "correct that line")
    settings: SshSettings = {}
    for line in done.stdout.splitlines():
        name, _, value = line.partition(" ")
        settings.setdefault(name, []).append(value)
    return settings


def _read_settings_with_paramiko(host: str, port: int | None) -> SshSettings:
    import getpass

    import paramiko

    settings = {
        "user": [getpass.getuser()],
        "port": ["22"],
        "identityfile": [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")],
        "userknownhostsfile": ["~/.ssh/known_hosts"],
    }
    user, _, hostname = host.rpartition("@")
    path = Path("~/.ssh/config").expanduser()
    config = paramiko.SSHConfig.from_path(path) if path.exists() else paramiko.SSHConfig()
    for name, value in config.lookup(hostname).items():
        settings[name] = value if isinstance(value, list) else [str(value)]
    if user:
        settings["user"] = [user]
    if port:
        settings["port"] = [str(port)]
    return settings


def list_identity_files(settings: SshSettings) -> list[Path]:
    return [Path(text).expanduser() for text in settings.get("identityfile", [])]


def list_known_hosts_files(settings: SshSettings, option: str = "userknownhostsfile") -> list[Path]:
    return [Path(text).expanduser() for text in " ".join(settings.get(option, [])).split()]


def needs_system_ssh(settings: SshSettings) -> bool:
    """Return whether the settings use something that paramiko cannot do."""
    if any(settings.get(name, ["none"]) != ["none"] for name in _ONLY_IN_OPENSSH):
        return True
    if settings.get("gssapidelegatecredentials") == ["yes"]:
        return True
    if any(map(_is_certified_or_hardware_key, list_identity_files(settings))):
        return True
    return any(path.is_file() and b"@cert-authority" in path.read_bytes() for path in list_known_hosts_files(settings))


def _is_certified_or_hardware_key(path: Path) -> bool:
    return Path(f"{path}-cert.pub").exists() or (path.name.endswith("_sk") and path.exists())


def _make_sharing_options(cluster: KnownCluster) -> dict[str, object]:
    """Return the options with which later commands use the same login."""
    folder = Path("~/.ssh").expanduser()
    folder.mkdir(mode=0o700, exist_ok=True)
    # This name is shorter than %C, since a socket's path may have only 104 bytes.
    name = hashlib.sha256(f"{cluster.host} {cluster.port}".encode()).hexdigest()[:8]
    return {"ControlMaster": "auto", "ControlPath": f'"{folder}/cai-{name}"', "ControlPersist": "8h"}


class SystemSsh:
    """A Transport that runs the system's ssh for each command."""

    def __init__(self, cluster: KnownCluster, environ: Mapping[str, str], prompter: Prompter) -> None:
        ssh = shutil.which("ssh", path=environ.get("PATH"))
        if ssh is None:
            raise LoginError("ssh is not on PATH", fix="install OpenSSH")
        options: dict[str, object] = {
            "ConnectTimeout": CONNECT_TIMEOUT,
            "RemoteCommand": "none",
            "ClearAllForwardings": "yes",
            "ForwardX11": "no",
            # With these two, a master whose network has gone does not hold up the next command for long.
            "ServerAliveInterval": 10,
            "ServerAliveCountMax": 3,
        }
        if "controlpath" not in read_ssh_settings(cluster.host, cluster.port, environ):
            options |= _make_sharing_options(cluster)
        if not prompter.can_ask:
            options["BatchMode"] = "yes"
        if cluster.port:
            options["Port"] = cluster.port
        self._command = [ssh, "-T", *(f"-o{name}={value}" for name, value in options.items()), "--", cluster.host]
        self._cluster = cluster
        self._environ = environ

    def start(self, command: str) -> Pipe:
        pipe = subprocess.PIPE
        process = subprocess.Popen([*self._command, command], env=self._environ, stdin=pipe, stdout=pipe, stderr=pipe)
        stdin = process.stdin
        stdout = process.stdout
        stderr = process.stderr
        assert stdin and stdout and stderr
        last_errors = bytearray()

        def collect_errors() -> None:
            while data := os.read(stderr.fileno(), 2**12):
                last_errors[:] = (last_errors + data)[-4000:]

        def write(data: bytes) -> None:
            stdin.write(data)
            stdin.flush()

        def close() -> None:
            process.terminate()
            process.wait()

        def explain_end() -> UnreachableError:
            collector.join(1)  # A master that lives on may keep the pipe open.
            text = printable(last_errors.decode(errors="replace").replace("\r", "").strip())
            kind = LoginError if re.search(_REFUSAL, text) else UnreachableError
            return kind(f"{self._cluster.name} cannot be reached", text, f"ssh {self._cluster.host}")

        collector = threading.Thread(target=collect_errors, daemon=True)
        collector.start()
        return Pipe(lambda most: os.read(stdout.fileno(), most), write, close, explain_end)

    def close(self) -> None:
        """Leave the master running for later commands."""
