"""The Client of the cluster that is meant."""

from collections.abc import Mapping
from typing import cast

from computeai_hpc.client import Client
from computeai_hpc.client.remote.clusters import KnownClusters


def client_for(environ: Mapping[str, str]) -> Client:
    if (cluster := KnownClusters(environ).chosen()) is None:
        return Client(environ)
    from computeai_hpc.client.remote.rpc.link import link_to
    from computeai_hpc.client.remote.rpc.proxy import RemoteClient

    return cast(Client, RemoteClient(link_to(cluster, environ)))
