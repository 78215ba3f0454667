"""paramiko as the carrier, with jump hosts, and names that stand for several hosts."""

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
from computeai_hpc.client.remote.ssh.host_keys import ChangedError, KnownHosts
from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import CONNECTING_TAKES, Pipe, Settings, settings_of
from computeai_hpc.errors import UnreachableError, printable

_WINDOW, _PACKET = 2**24, 2**15
_MOST_JUMPS = 8
_FAILURES = (paramiko.SSHException, OSError, EOFError)
logging.getLogger("paramiko").addHandler(logging.NullHandler())


def _dial(address: Any) -> socket.socket:
    made = socket.create_connection(address[:2], CONNECTING_TAKES)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made


class BuiltinSsh:
    def __init__(
        self, cluster: KnownCluster, environ: Mapping[str, str], asker: Prompter, host_keys: list[str] | None = None
    ) -> None:
        """`host_keys` is a list only while the cluster is being added."""
        self._name, self._environ, self._asker, self._host_keys = cluster.name, environ, asker, host_keys
        self._transports: list[paramiko.Transport] = []
        self._channel: paramiko.Channel | None = None
        try:
            self._reach(settings_of(cluster.host, cluster.port, environ), 0)
        except BaseException:
            self.close()
            raise

    @property
    def has_asked(self) -> bool:
        return self._asker.has_asked_a_secret

    def _reach(self, settings: Settings, depth: int) -> None:
        if depth > _MOST_JUMPS:
            raise LoginError("ProxyJump goes round in a circle", fix="correct ~/.ssh/config")
        jumps = [jump for jump in settings.get("proxyjump", ["none"])[0].split(",") if jump != "none"]
        for at, jump in enumerate(settings_of(*parse_host(jump), self._environ) for jump in jumps):
            self._log_in(jump) if at else self._reach(jump, depth + 1)
        self._log_in(settings)

    def _ways_to(self, host: str, port: int) -> Iterator[Callable[[], Any]]:
        if self._transports:
            yield partial(
                self._transports[-1].open_channel,
                "direct-tcpip",
                (host, port),
                ("", 0),
                _WINDOW,
                timeout=CONNECTING_TAKES,
            )
        else:
            yield from (partial(_dial, found[4]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))

    def _greet(self, way: Callable[[], Any], known: KnownHosts) -> paramiko.Transport:
        transport = paramiko.Transport(way(), default_window_size=_WINDOW)
        try:
            options = transport.get_security_options()
            options.key_types = sorted(options.key_types, key=lambda kind: not known.has_type(kind))
            options.ciphers = sorted(options.ciphers, key=lambda cipher: "gcm" not in cipher)  # the fastest here
            transport.auth_timeout = None  # a person may be looking for their phone
            transport.start_client(timeout=CONNECTING_TAKES)
            known.check(transport.get_remote_server_key(), self._asker, self._host_keys or [])
        except BaseException:
            transport.close()
            raise
        return transport

    def _log_in(self, settings: Settings) -> None:
        host, known = settings["hostname"][0], KnownHosts(settings)
        problems: list[Exception] = []
        try:
            for way in self._ways_to(host, int(settings["port"][0])):
                try:
                    self._transports.append(self._greet(way, known))
                except (ChangedError, *_FAILURES) as error:  # another host of that name may be up, and known
                    problems.append(error)
                else:
                    return Login(self._transports[-1], settings, self._asker, self._host_keys is not None).run()
        except _FAILURES as error:
            problems.append(error)
        if changed := next((problem for problem in problems if isinstance(problem, ChangedError)), None):
            raise changed
        raise UnreachableError(
            f"{self._name} cannot be reached",
            printable(f"{host}: {problems[0]}"),
            "check the name, your network and any VPN",
        )

    def _session(self) -> paramiko.Channel:
        """Some sites allow one at a time, and take a moment to see that the last has ended."""
        if self._channel:
            self._channel.close()
        for pause in (0.05, 0.2, 1):
            with suppress(paramiko.ChannelException):
                return self._transports[-1].open_session(timeout=CONNECTING_TAKES)
            time.sleep(pause)
        return self._transports[-1].open_session(timeout=CONNECTING_TAKES)

    def start(self, command: str) -> Pipe:
        try:
            channel = self._channel = self._session()
            channel.exec_command(command)
        except _FAILURES as error:
            raise UnreachableError(f"{self._name} runs no command for us", printable(str(error))) from None

        def write(data: bytes) -> None:
            for at in range(0, len(data), 8 * _PACKET):  # sendall copies what is left after each packet
                channel.sendall(data[at : at + 8 * _PACKET])

        def failure() -> UnreachableError:
            said = channel.recv_stderr(2**16)[-4000:] if channel.recv_stderr_ready() else b""
            return UnreachableError(
                f"the connection to {self._name} has ended", printable(said.decode(errors="replace").strip())
            )

        return Pipe(channel.recv, write, self.close, failure)

    def close(self) -> None:
        for transport in reversed(self._transports):
            transport.close()
