"""Make a stock tritonclient that follows a deployment."""

import os
import time
import weakref
from importlib import import_module
from typing import Any, Literal

from computeai_hpc.client import Client
from computeai_hpc.client.connect.local import Relay, listen
from computeai_hpc.client.connect.target import CallTarget, find_target
from computeai_hpc.client.remote.choice import client_for
from computeai_hpc.client.remote.clusters import VARIABLE
from computeai_hpc.errors import ComputeAIError, InputError


def _wait_until_ready(client: Client, name: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        status = client.deployments.status(name)
        if status.state == "READY":
            return
        if status.is_over or time.monotonic() > deadline:
            detail = status.problem or status.summary
            raise ComputeAIError(f"{name} is {status.state}", detail, f"computeai deployments show {name}")
        time.sleep(0.5)


def _wait_for_a_server(target: CallTarget, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not target.find_servers().servers and time.monotonic() < deadline:
        time.sleep(0.5)
    target.read_when_ready()


def triton_client(
    name: str,
    key: str | None = None,
    *,
    protocol: Literal["http", "grpc"] = "http",
    cluster: str | None = None,
    timeout: float = 600,
    **options: Any,
) -> Any:
    """Wait until the deployment `name` is ready, and return an InferenceServerClient for it, made with `options`.

    Another member's deployment is PROJECT:NAME, and needs `key` or $COMPUTEAI_API_KEY.
    """
    if protocol not in ("http", "grpc"):
        raise InputError(f'there is no protocol "{protocol}"', fix='"http" or "grpc"')
    try:
        library = import_module(f"tritonclient.{protocol}")
    except (ImportError, RuntimeError):
        raise ComputeAIError("tritonclient is not installed", fix="pip install 'computeai-hpc[triton]'") from None
    environ = dict(os.environ)
    if cluster:
        environ[VARIABLE] = cluster
    client = client_for(environ)
    target = find_target(client, name, key)
    if target.shared:
        _wait_for_a_server(target, timeout)
    else:
        _wait_until_ready(client, target.name, timeout)
    relay = Relay(target.find_servers, client.locate, listen(0, name))
    triton = library.InferenceServerClient(relay.address, **options)
    if key is None:
        key = relay.directory.deployment.secret
    bearer = f"Bearer {key}"
    triton.register_plugin(lambda request: request.headers.update(authorization=bearer))
    weakref.finalize(triton, relay.close)
    return triton
