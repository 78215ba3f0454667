"""The Client of the cluster that is meant."""

from collections.abc import Mapping
from typing import cast

from computeai_hpc.client import Client
from computeai_hpc.remote.clusters import Clusters


def client_for(environ: Mapping[str, str]) -> Client:
    if (cluster := Clusters(environ).chosen()) is None:
        return Client(environ)
    from computeai_hpc.remote.link import link_to
    from computeai_hpc.remote.proxy import RemoteClient

    return cast(Client, RemoteClient(link_to(cluster, environ)))
