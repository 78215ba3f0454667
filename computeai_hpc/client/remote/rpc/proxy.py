"""Stand in for the Client on a laptop. Each call is forwarded as its method's declaration says."""

import inspect
import os
import time
from functools import partial
from typing import Any, NamedTuple, NoReturn

from computeai_hpc.client import Client, Pace, Topic
from computeai_hpc.client.remote import install
from computeai_hpc.client.remote.rpc import methods, tunnels
from computeai_hpc.client.remote.rpc.link import Link
from computeai_hpc.client.remote.rpc.messages import CallRequest, TunnelRequest
from computeai_hpc.client.remote.rpc.methods import DRY_RUN, WATCHER, AnyMethod
from computeai_hpc.client.remote.rpc.streams import LostError
from computeai_hpc.client.remote.sync import parameters
from computeai_hpc.client.remote.sync.sender import Sender
from computeai_hpc.common import log
from computeai_hpc.common.rpc import Declaration, UploadKind, find_declaration
from computeai_hpc.errors import ComputeAIError, UnreachableError

Arguments = dict[str, Any]


class _DeclaredMethod(NamedTuple):
    topic: str
    name: str
    function: AnyMethod
    declaration: Declaration


def _refuse(topic: str, name: str, /, *_: object, **__: object) -> NoReturn:
    raise methods.refuse_call(topic, name)


class ForwardingClient(Client):
    """A Client whose methods run on a cluster. Every path that it takes or returns is the cluster's."""

    is_remote = True

    def __init__(self, link: Link, pace: Pace = "command") -> None:
        # Client.__init__ would read this machine's site, which has nothing to do with the cluster's.
        self.link = link
        self._pace = pace
        self._paced_clients = {pace: self}
        self._id = os.urandom(6).hex()
        self._tunnel_ports: dict[tuple[str, int], int] = {}

    def locate(self, host: str, port: int) -> tuple[str, int]:
        """Return an address on this machine that a tunnel joins to a node's port."""
        if (host, port) not in self._tunnel_ports:
            self._tunnel_ports[host, port] = tunnels.listen(partial(self.link.open, TunnelRequest(host, port)))
        return "127.0.0.1", self._tunnel_ports[host, port]

    def _make_paced_client(self, pace: Pace) -> Client:
        return type(self)(self.link, pace)

    def _open_topic(self, name: str, topic: type[Topic]) -> Topic:
        """Return an object of the topic's class that has no site, and whose public methods are all replaced."""
        proxy = object.__new__(topic)
        for method_name, function in methods.list_public_methods(topic).items():
            declaration = find_declaration(function)
            if declaration is None:
                setattr(proxy, method_name, partial(_refuse, name, method_name))
            else:
                method = _DeclaredMethod(name, method_name, function, declaration)
                setattr(proxy, method_name, partial(self._bind_and_call, method))
        return proxy

    def _bind_and_call(self, method: _DeclaredMethod, /, *positional: object, **keywords: object) -> Any:
        bound = inspect.signature(method.function).bind(None, *positional, **keywords)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        del arguments["self"]
        started = time.monotonic()
        outcome = "failed"
        try:
            result = self._call(method, arguments)
            outcome = "returned"
        except ComputeAIError as error:
            install.explain_missing_extra(error, self.link.cluster.name)
            raise
        finally:
            # The arguments and the result stay out of the log, because they may be secret.
            seconds = time.monotonic() - started
            log.debug("%s: %s.%s %s after %.3f s", self.link.cluster.name, method.topic, method.name, outcome, seconds)
        return result

    def _call(self, method: _DeclaredMethod, arguments: Arguments) -> Any:
        watcher = arguments.get(WATCHER)
        must_happen_once = method.declaration.once and not arguments.get(DRY_RUN)
        request = CallRequest(
            client_id=self._id,
            pace=self._pace,
            topic=method.topic,
            method=method.name,
            arguments={name: value for name, value in arguments.items() if name != WATCHER},
            token=os.urandom(12).hex() if must_happen_once else None,
            wants_progress=watcher is not None,
        )
        ask = partial(self.link.ask, request, methods.read_types(method.function)["return"], watcher)
        if method.declaration.returns_secret:
            try:
                return ask()
            except LostError as error:
                detail = "A key may have been made that nobody has seen."
                raise UnreachableError(error.title, detail, "computeai keys list") from None
        try:
            return self.link.persist(ask)
        except KeyboardInterrupt:
            if must_happen_once:
                name = self.link.cluster.name
                self.link.notify(f"\nnote: {name} has the request, and will finish it. Check before you repeat it.")
            raise


class RemoteClient(ForwardingClient):
    """A Client whose methods run on a cluster, and which moves the laptop's files that a call names."""

    def __init__(self, link: Link, pace: Pace = "command") -> None:
        super().__init__(link, pace)
        self.sender = Sender(link)

    def _call(self, method: _DeclaredMethod, arguments: Arguments) -> Any:
        declaration = method.declaration
        if declaration.downloads:
            return parameters.DOWNLOADERS[declaration.downloads].receive(self.link, method.topic, arguments)
        result = self._upload_and_call(method, arguments, list(declaration.uploads.items()))
        if declaration.returns_folder:
            folder = getattr(result, declaration.returns_folder)
            return result._replace(**{declaration.returns_folder: self.sender.find_own_folder(folder) or folder})
        return result

    def _upload_and_call(
        self, method: _DeclaredMethod, arguments: Arguments, uploads: list[tuple[str, UploadKind]]
    ) -> Any:
        """Send the first of the uploads. Its sender goes on with the others, and then with the call itself."""
        if not uploads:
            return super()._call(method, arguments)
        parameter, kind = uploads[0]

        def proceed(changes: Arguments) -> Any:
            return self._upload_and_call(method, arguments | changes, uploads[1:])

        call = parameters.PendingCall(ForwardingClient(self.link), self.sender, parameter, arguments, proceed)
        return parameters.UPLOADERS[kind].send(call)
