"""A stock tritonclient that follows a deployment."""

import os
import time
import weakref
from functools import partial
from importlib import import_module
from typing import Any, Literal

from computeai_hpc.client.connect.local import Relay, listen
from computeai_hpc.client.remote.choice import client_for
from computeai_hpc.client.remote.clusters import VARIABLE
from computeai_hpc.errors import ComputeAIError, InputError


def triton_client(
    name: str,
    key: str | None = None,
    *,
    protocol: Literal["http", "grpc"] = "http",
    cluster: str | None = None,
    timeout: float = 600,
    **options: Any,
) -> Any:
    """An InferenceServerClient for your deployment `name`, once that is ready. `options` are the client's own."""
    if protocol not in ("http", "grpc"):
        raise InputError(f'there is no protocol "{protocol}"', fix='"http" or "grpc"')
    try:
        library = import_module(f"tritonclient.{protocol}")
    except (ImportError, RuntimeError):
        raise ComputeAIError("tritonclient is not installed", fix="pip install 'computeai-hpc[triton]'") from None
    environ = {**os.environ, **({VARIABLE: cluster} if cluster else {})}
    client, deadline = client_for(environ), time.monotonic() + timeout
    while (now := client.deployments.status(name)).state != "READY":
        if now.is_over or time.monotonic() > deadline:
            raise ComputeAIError(
                f"{name} is {now.state}", now.problem or now.summary, f"computeai deployments show {name}"
            )
        time.sleep(0.5)
    relay = Relay(partial(client.deployments.directory, name), client.locate, listen(0, name))
    made = library.InferenceServerClient(relay.address, **options)
    bearer = f"Bearer {relay.directory.deployment.secret if key is None else key}"
    made.register_plugin(lambda request: request.headers.update(authorization=bearer))
    weakref.finalize(made, relay.close)
    return made
