"""Keep one connection from this process to each cluster, and make it again whenever it drops."""

import copy
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from computeai_hpc.client.remote import install
from computeai_hpc.client.remote.clusters import KnownCluster, KnownClusters
from computeai_hpc.client.remote.rpc import values
from computeai_hpc.client.remote.rpc.messages import AgentRequest, FinalReply, ProgressReply, SetUpRequest
from computeai_hpc.client.remote.rpc.streams import LostError, Mux, Stream, read_marked
from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import SystemSsh, Transport
from computeai_hpc.common import log
from computeai_hpc.common.progress import Watcher
from computeai_hpc.errors import UnreachableError, printable

T = TypeVar("T")
_SILENCE_LIMIT = 30
_COMMAND_RECONNECTS_FOR = 1800
_SCREEN_RECONNECTS_FOR = 10  # A screen says that its news is old, and asks again by itself.
_LONGEST_PAUSE = 30
_MOST_LOSSES_A_MINUTE = 5  # With more in one call, it is the call itself that ends the agent.
_links: dict[str, "Link"] = {}
_links_lock = threading.Lock()


def open_transport(
    cluster: KnownCluster, environ: Mapping[str, str], host_keys: list[str] | None = None, can_prompt: bool = True
) -> Transport:
    """Return the kind of SSH that the cluster was added with. `host_keys` is a list only while it is being added."""
    prompter = Prompter(cluster.name, can_prompt)
    if cluster.ssh == "system":
        return SystemSsh(cluster, environ, prompter)
    from computeai_hpc.client.remote.ssh.builtin_ssh import BuiltinSsh

    return BuiltinSsh(cluster, environ, prompter, host_keys)


class _LinkState:
    """What a link shares with its copy that never prompts."""

    def __init__(self, first_transport: Transport | None) -> None:
        self.first_transport = first_transport
        self.mux: Mux | None = None
        self.reported_loss: Mux | None = None
        self.refusal: LoginError | None = None
        self.lock = threading.Lock()


class Link:
    """A connection to the agent on a cluster. It logs in, and installs computeai there, when it is first used."""

    def __init__(self, cluster: KnownCluster, environ: Mapping[str, str], transport: Transport | None = None) -> None:
        self.cluster = cluster
        self.config = KnownClusters(environ).folder
        self._environ = environ
        self._state = _LinkState(transport)
        self._can_prompt = "_COMPUTEAI_COMPLETE" not in os.environ  # A shell that is completing owns the terminal.

    def without_prompts(self) -> "Link":
        """Return a link over the same connection that leaves the terminal alone, for use while a screen is drawn."""
        quiet = copy.copy(self)
        quiet._can_prompt = False
        return quiet

    def notify(self, text: str) -> None:
        """Print a note for the user, if the terminal is free."""
        if self._can_prompt:
            print(printable(text), file=sys.stderr, flush=True)

    def connect(self) -> Mux:
        """Log in, unless the connection is up."""
        state = self._state
        with state.lock:
            if state.mux and not state.mux.lost.is_set():
                return state.mux
            if state.refusal and not self._can_prompt:  # A screen would try until the account is locked.
                raise state.refusal
            try:
                state.mux = self._log_in()
            except LoginError as error:
                state.refusal = error
                raise
            state.refusal = None
            return state.mux

    def open(self, request: AgentRequest) -> Stream:
        """Send a request, and return the stream on which the agent serves it."""
        return self._reconnect().open(request)

    def ask(self, request: AgentRequest, result_type: object, watcher: Watcher | None = None) -> Any:
        """Send a request once, pass on its reports of progress, and return its result."""
        with self.open(request) as stream:
            return read_result(stream, result_type, watcher)

    def persist(self, work: Callable[[], T]) -> T:
        """Run `work` again whenever the connection drops under it. It must be safe to repeat."""
        losses: list[float] = []
        while True:
            try:
                return work()
            except LostError:
                now = time.monotonic()
                losses = [moment for moment in losses if now - moment < 60]
                losses.append(now)
                if len(losses) > _MOST_LOSSES_A_MINUTE or self._state.mux is None:
                    raise

    def _log_in(self) -> Mux:
        transport = self._state.first_transport
        self._state.first_transport = None
        if transport is None:
            transport = open_transport(self.cluster, self._environ, can_prompt=self._can_prompt)
        try:
            return self._start_agent(transport)
        except BaseException as error:
            transport.close()
            if isinstance(error, OSError | EOFError):
                raise LostError(f"the connection to {self.cluster.name} was lost") from None
            raise

    def _start_agent(self, transport: Transport) -> Mux:
        python = self.cluster.python
        assert python
        # This command means the same to sh, csh and fish.
        program = f"$HOME/{install.folder_for(python)}/computeai"
        is_installed = f'test -x "{program}" && test -x "{python.path}"'
        command = f"""/bin/sh -c '{is_installed} && exec "{program}" --agent; echo; echo @@computeai missing'"""
        pipe = transport.start(command)
        if read_marked(pipe) == "missing":
            if install.find_python(transport, python.path).version != python.version:
                raise LoginError(
                    f"{python.path} on {self.cluster.name} has changed",
                    fix=f"computeai clusters add {self.cluster.name} {self.cluster.host}",
                )
            install.install(transport, python, self.notify)
            pipe = transport.start(command)
            read_marked(pipe)
        mux = Mux(pipe, self.cluster.name, _SILENCE_LIMIT)
        mux.open(SetUpRequest(self.cluster.variables, log.is_verbose()))
        return mux

    def _report_loss(self) -> None:
        state = self._state
        if state.mux and state.mux.lost.is_set() and state.reported_loss is not state.mux:
            state.reported_loss = state.mux
            self.notify(f"note: the connection to {self.cluster.name} was lost; connecting again")

    def _reconnect(self) -> Mux:
        """Connect, and keep trying if this link has been connected before."""
        self._report_loss()
        patience = _COMMAND_RECONNECTS_FOR if self._can_prompt else _SCREEN_RECONNECTS_FOR
        deadline = time.monotonic() + patience
        pause = 0.25
        while True:
            try:
                return self.connect()
            except LoginError:
                raise
            except UnreachableError as error:
                if self._state.mux is None or time.monotonic() + pause > deadline:
                    raise
                log.debug("%s; trying again in %.1f s", error.title, pause)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)  # Login nodes ban those who knock too often.


def read_result(stream: Stream, result_type: object, watcher: Watcher | None = None) -> Any:
    """Pass on the agent's reports of progress, and return its result."""
    while True:
        reply = stream.get(ProgressReply | FinalReply)
        if isinstance(reply, FinalReply):
            return values.convert(reply.value, result_type)
        if watcher:
            watcher(reply.progress)


def link_to(cluster: KnownCluster, environ: Mapping[str, str]) -> Link:
    """Return this process's link to the cluster."""
    with _links_lock:
        if cluster.name not in _links or _links[cluster.name].cluster != cluster:
            _links[cluster.name] = Link(cluster, environ)
        return _links[cluster.name]


# A forked process has none of the threads that serve a connection, so it must log in by itself.
os.register_at_fork(after_in_child=_links.clear)
