"""Choose between this machine's Client and a cluster's."""

from collections.abc import Mapping

from computeai_hpc.client import Client
from computeai_hpc.client.remote.clusters import KnownClusters


def client_for(environ: Mapping[str, str], can_prompt: bool = True) -> Client:
    """Return the client of the chosen cluster. A screen passes can_prompt=False, so that a login leaves it alone."""
    cluster = KnownClusters(environ).chosen()
    if cluster is None:
        return Client(environ)
    from computeai_hpc.client.remote.rpc.link import link_to
    from computeai_hpc.client.remote.rpc.proxy import RemoteClient

    link = link_to(cluster, environ)
    return RemoteClient(link if can_prompt else link.without_prompts())
