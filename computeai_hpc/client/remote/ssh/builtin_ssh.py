"""Connect with paramiko, through jump hosts, and to names that stand for several hosts."""

import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import paramiko

from computeai_hpc.client.remote.clusters import KnownCluster, parse_host
from computeai_hpc.client.remote.ssh.credentials import Login
from computeai_hpc.client.remote.ssh.host_keys import KnownHosts, WrongHostKeyError
from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import CONNECT_TIMEOUT, Pipe, SshSettings, read_ssh_settings
from computeai_hpc.errors import UnreachableError, printable

Dial = Callable[[], socket.socket | paramiko.Channel]
_WINDOW = 2**24
_WRITE_SIZE = 2**18  # sendall copies what is left after each packet, so it gets little at a time.
_MOST_JUMPS = 8
_FAILURES = (paramiko.SSHException, OSError, EOFError)
logging.getLogger("paramiko").addHandler(logging.NullHandler())


def _dial(address: tuple[Any, ...]) -> socket.socket:
    connection = socket.create_connection(address[:2], CONNECT_TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class BuiltinSsh:
    """A Transport that logs in when it is made, and runs one command at a time."""

    def __init__(
        self, cluster: KnownCluster, environ: Mapping[str, str], prompter: Prompter, host_keys: list[str] | None = None
    ) -> None:
        """Log in. `host_keys` is a list only while the cluster is being added."""
        self._name = cluster.name
        self._environ = environ
        self._prompter = prompter
        self._host_keys = host_keys
        self._hops: list[paramiko.Transport] = []  # The jump hosts come first, and the login node last.
        self._channel: paramiko.Channel | None = None
        try:
            self._log_in_through_jumps(read_ssh_settings(cluster.host, cluster.port, environ), depth=0)
        except BaseException:
            self.close()
            raise

    @property
    def has_asked(self) -> bool:
        """Return whether the user had to type a secret."""
        return self._prompter.has_asked_a_secret

    def _log_in_through_jumps(self, settings: SshSettings, depth: int) -> None:
        if depth > _MOST_JUMPS:
            raise LoginError("ProxyJump goes round in a circle", fix="correct ~/.ssh/config")
        jumps = [jump for jump in settings.get("proxyjump", ["none"])[0].split(",") if jump != "none"]
        for position, jump in enumerate(jumps):
            jump_settings = read_ssh_settings(*parse_host(jump), self._environ)
            if position == 0:  # As with ssh, only the first jump host's own ProxyJump counts.
                self._log_in_through_jumps(jump_settings, depth + 1)
            else:
                self._log_in(jump_settings)
        self._log_in(settings)

    def _list_dials(self, host: str, port: int) -> Iterator[Dial]:
        """Yield a way to each of a name's addresses, or the one way through the last jump host."""
        if self._hops:
            open_channel = self._hops[-1].open_channel
            yield partial(open_channel, "direct-tcpip", (host, port), ("", 0), _WINDOW, timeout=CONNECT_TIMEOUT)
            return
        for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            yield partial(_dial, address)

    def _connect_and_check_key(self, dial: Dial, known: KnownHosts) -> paramiko.Transport:
        transport = paramiko.Transport(dial(), default_window_size=_WINDOW)
        try:
            options = transport.get_security_options()
            options.key_types = sorted(options.key_types, key=lambda kind: not known.has_type(kind))
            options.ciphers = sorted(options.ciphers, key=lambda cipher: "gcm" not in cipher)  # GCM is the fastest.
            transport.auth_timeout = None  # A person may be looking for their phone.
            transport.start_client(timeout=CONNECT_TIMEOUT)
            known.check(transport.get_remote_server_key(), self._prompter, self._host_keys or [])
        except BaseException:
            transport.close()
            raise
        return transport

    def _log_in(self, settings: SshSettings) -> None:
        host = settings["hostname"][0]
        known = KnownHosts(settings)
        problems: list[Exception] = []
        try:
            for dial in self._list_dials(host, int(settings["port"][0])):
                try:
                    self._hops.append(self._connect_and_check_key(dial, known))
                except (WrongHostKeyError, *_FAILURES) as error:  # Another host of that name may be up, and known.
                    problems.append(error)
                    continue
                Login(self._hops[-1], settings, self._prompter, offers_keyring=self._host_keys is not None).run()
                return
        except _FAILURES as error:
            problems.append(error)
        for problem in problems:
            if isinstance(problem, WrongHostKeyError):
                raise problem
        raise UnreachableError(
            f"{self._name} cannot be reached",
            printable(f"{host}: {problems[0]}"),
            "check the name, your network and any VPN",
        )

    def _open_session(self) -> paramiko.Channel:
        """Open a session. Some sites allow one at a time, and take a moment to see that the last has ended."""
        if self._channel:
            self._channel.close()
        for pause in (0.05, 0.2, 1):
            with suppress(paramiko.ChannelException):
                return self._hops[-1].open_session(timeout=CONNECT_TIMEOUT)
            time.sleep(pause)
        return self._hops[-1].open_session(timeout=CONNECT_TIMEOUT)

    def start(self, command: str) -> Pipe:
        try:
            channel = self._open_session()
            self._channel = channel
            channel.exec_command(command)
        except _FAILURES as error:
            raise UnreachableError(f"{self._name} does not let us run a command", printable(str(error))) from None

        def write(data: bytes) -> None:
            for start in range(0, len(data), _WRITE_SIZE):
                channel.sendall(data[start : start + _WRITE_SIZE])

        def explain_end() -> UnreachableError:
            errors = channel.recv_stderr(2**16)[-4000:] if channel.recv_stderr_ready() else b""
            detail = printable(errors.decode(errors="replace").strip())
            return UnreachableError(f"the connection to {self._name} has ended", detail)

        return Pipe(channel.recv, write, self.close, explain_end)

    def close(self) -> None:
        for transport in reversed(self._hops):
            transport.close()
