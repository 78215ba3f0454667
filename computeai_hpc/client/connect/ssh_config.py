"""Write the entry of ~/.ssh/config that lets ssh and editors into a job."""

import shlex
from collections.abc import Mapping

from computeai_hpc.client import Client
from computeai_hpc.client.remote.clusters import HERE, KnownClusters
from computeai_hpc.serving.sessions.attach import new_key
from computeai_hpc.spec.job import slug


def make_host_entry(client: Client, environ: Mapping[str, str], program: str, job: str, node: str | None) -> str:
    """Allow this machine's key into the user's jobs, and return the entry. `program` is the path of computeai."""
    clusters = KnownClusters(environ)
    chosen = clusters.chosen()
    cluster = chosen.name if chosen else HERE
    folder = clusters.folder / "ssh"
    key_file = folder / "id_ed25519"
    user, host_key = client.sessions.allow_ssh(new_key(key_file))
    known_hosts = folder / f"known-{slug(cluster)}"
    known_hosts.write_text(f"computeai {host_key}\n", encoding="ascii")

    proxy = [program, "--cluster", cluster, "shell", "--stdio"]
    if node:
        proxy += ["--node", node]
    settings = {
        "User": user,
        "ProxyCommand": shlex.join([*proxy, job]),
        "IdentityFile": f'"{key_file}"',
        "IdentitiesOnly": "yes",
        "UserKnownHostsFile": f'"{known_hosts}"',
        "HostKeyAlias": "computeai",
        "StrictHostKeyChecking": "yes",
    }
    alias = slug(job if cluster == HERE else f"{cluster}-{job}")
    lines = [f"  {name} {value.replace('%', '%%')}" for name, value in settings.items()]
    return "\n".join([f"Host {alias}", *lines])
