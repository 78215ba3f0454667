"""One process's connection to a cluster, which is made again whenever it drops."""

import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from computeai_hpc.client.remote import install
from computeai_hpc.client.remote.clusters import KnownCluster, KnownClusters
from computeai_hpc.client.remote.rpc.streams import LostError, Mux, Stream, read_marked
from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import SystemSsh, Transport
from computeai_hpc.common.progress import Progress, Watcher
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import UnreachableError, printable

T = TypeVar("T")
_SILENT_AFTER = 30
_MOST_LOSSES = 5  # of one call within a minute: then it is the call that ends the agent
_links: dict[str, "Link"] = {}
_making = threading.Lock()


def tell(text: str) -> None:
    if Prompter.is_allowed:
        print(printable(text), file=sys.stderr, flush=True)


def carrier_for(cluster: KnownCluster, environ: Mapping[str, str], host_keys: list[str] | None = None) -> Transport:
    if cluster.ssh == "system":
        return SystemSsh(cluster, environ, Prompter(cluster.name))
    from computeai_hpc.client.remote.ssh.builtin_ssh import BuiltinSsh

    return BuiltinSsh(cluster, environ, Prompter(cluster.name), host_keys)


class Link:
    def __init__(self, cluster: KnownCluster, environ: Mapping[str, str], carrier: Transport | None = None) -> None:
        self.cluster, self._environ, self._carrier = cluster, environ, carrier
        self.config = KnownClusters(environ).folder
        self._mux: Mux | None = None
        self._mourned: Mux | None = None
        self._refusal: LoginError | None = None
        self._told = 0.0
        self._connecting = threading.Lock()

    @property
    def _patience(self) -> float:
        """A screen says that its news is old, and asks again by itself."""
        return 1800 if Prompter.is_allowed else 10

    def watch_sending(self, now: Progress) -> None:
        if time.monotonic() - self._told > 5:
            self._told = time.monotonic()
            tell(f"sending the project: {format_size(now.done)} of {format_size(now.total or 0)}")

    def _start(self, carrier: Transport) -> Mux:
        python = self.cluster.python
        assert python
        # In these words it means the same to sh, csh and fish.
        own = f"$HOME/{install.folder_for(python)}/computeai"
        is_there = f'test -x "{own}" && test -x "{python.path}"'
        command = f"""/bin/sh -c '{is_there} && exec "{own}" --agent; echo; echo @@computeai missing'"""
        if read_marked(pipe := carrier.start(command)) == "missing":
            if install.find_python(carrier, python.path).version != python.version:
                raise LoginError(
                    f"{python.path} on {self.cluster.name} has changed",
                    fix=f"computeai clusters add {self.cluster.name} {self.cluster.host}",
                )
            install.install(carrier, python, tell)
            read_marked(pipe := carrier.start(command))
        mux = Mux(pipe, self.cluster.name, _SILENT_AFTER)
        mux.open("settle", self.cluster.variables)
        return mux

    def connect(self) -> Mux:
        with self._connecting:
            if self._mux is None or self._mux.lost.is_set():
                if self._refusal and not Prompter.is_allowed:  # a screen would try until the account is locked
                    raise self._refusal
                try:
                    self._mux, self._refusal = self._log_in(), None
                except LoginError as error:
                    self._refusal = error
                    raise
            return self._mux

    def _log_in(self) -> Mux:
        carrier, self._carrier = self._carrier or carrier_for(self.cluster, self._environ), None
        try:
            return self._start(carrier)
        except BaseException as error:
            carrier.close()
            if isinstance(error, OSError | EOFError):
                raise LostError(f"the connection to {self.cluster.name} was lost") from None
            raise

    def _reconnect(self) -> Mux:
        if self._mux and self._mux.lost.is_set() and self._mourned is not self._mux:
            self._mourned = self._mux
            tell(f"note: the connection to {self.cluster.name} was lost; connecting again")
        deadline, pause = time.monotonic() + self._patience, 0.25
        while True:
            try:
                return self.connect()
            except UnreachableError as error:
                if isinstance(error, LoginError) or self._mux is None or time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 30)  # login nodes ban those who knock too often

    def open(self, *request: object) -> Stream:
        return self._reconnect().open(*request)

    def ask(self, *request: object, watcher: Watcher | None = None) -> Any:
        with self.open(*request) as stream:
            while isinstance(answer := stream.get(), Progress) and watcher:
                watcher(answer)
            return answer

    def persist(self, work: Callable[[], T]) -> T:
        """`work` must be safe to repeat."""
        losses: list[float] = []
        while True:
            try:
                return work()
            except LostError:
                losses = [*(moment for moment in losses if time.monotonic() - moment < 60), time.monotonic()]
                if len(losses) > _MOST_LOSSES or self._mux is None:
                    raise


def link_to(cluster: KnownCluster, environ: Mapping[str, str]) -> Link:
    with _making:
        if cluster.name not in _links or _links[cluster.name].cluster != cluster:
            _links[cluster.name] = Link(cluster, environ)
        return _links[cluster.name]
