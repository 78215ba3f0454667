"""Reach one cluster's client from any thread or process."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from computeai_hpc.client import Client
from computeai_hpc.client.remote.choice import client_for
from computeai_hpc.client.remote.clusters import HERE, VARIABLE, KnownClusters
from computeai_hpc.errors import ComputeAIError

# A client over SSH is kept, because it owns the tunnels to deployments. A forked process lacks their threads.
_remote_clients: dict[str, Client] = {}
os.register_at_fork(after_in_child=_remote_clients.clear)


def choose_cluster(name: str | None) -> str:
    """Return the name of the cluster that a command would act on, with this as its --cluster."""
    known = KnownClusters(os.environ)
    if name is not None:
        return name if name == HERE else known.find(name).name
    chosen = known.chosen()
    return chosen.name if chosen else HERE


@contextmanager
def open_client(cluster: str) -> Iterator[Client]:
    """Yield a client for one call. As for a command, it starts from the present variables and settings."""
    try:
        client = _remote_clients.get(cluster) or client_for(_make_environ(cluster))
        yield _remote_clients.setdefault(cluster, client) if client.is_remote else client
    except ComputeAIError:
        raise
    except OSError as error:
        # Over SSH a full disk is a ComputeAIError, so it is one here too.
        from computeai_hpc.client.remote.rpc.values import describe_failure

        raise describe_failure(error, os.uname().nodename).to_error() from error


def forget_client(cluster: str) -> None:
    """Let the next call read the cluster's address again, which `computeai clusters add` may have changed."""
    _remote_clients.pop(cluster, None)


def _make_environ(cluster: str) -> dict[str, str]:
    """Return this process's variables, as they would be with its Python's environment activated.

    A notebook's kernel, or a script that is started by its Python's path, has another Python first on PATH.
    """
    environ = {**os.environ, VARIABLE: cluster}
    is_environment = sys.prefix != sys.base_prefix or os.path.isdir(f"{sys.prefix}/conda-meta")
    folder = os.path.dirname(sys.executable)
    path = environ.get("PATH", os.defpath)
    if is_environment and path.split(os.pathsep)[0] != folder:
        environ["PATH"] = folder + os.pathsep + path
    return environ


def warn(text: str) -> None:
    """Say what a command would print as a warning."""
    warnings.warn(text, RuntimeWarning, stacklevel=2)
