"""Keep strangers away from a deployment: on the cluster's network, and on its own node."""

import subprocess
import time
from contextlib import suppress

from msgspec.structs import replace

from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway import network_namespace
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Command, Deployment

_REFUSAL_HOLDS_FOR = 30 * 86400


def with_tls(site: Site, deployment: Deployment, wanted: bool | None) -> Deployment:
    """Return it with TLS as the user wants it. Unasked, that is on wherever it listens beyond loopback."""
    if wanted is False or (wanted is None and deployment.no_tls):
        return replace(deployment, tls=None, site_certificate=None, no_tls=True)
    if deployment.tls:
        return deployment
    profile = site.profile
    # A site's certificate is for its compute nodes.
    if profile.tls_certificate and not deployment.in_foreground:
        texts = (profile.tls_certificate, profile.tls_key or profile.tls_certificate)
        certificate, key = (str(expand(text, site.environ) or text) for text in texts)
        return replace(deployment, tls="site", site_certificate=(certificate, key), no_tls=False)
    if wanted or deployment.is_on_network:
        return replace(deployment, tls="own", no_tls=False)
    return deployment


def why_on_host_network(site: Site, folder: DeploymentFolder, command: Command | None) -> str | None:
    """Return why the server's own port cannot have a network to itself, if it has such a port and cannot."""
    if command is None or not command.needs_port:
        return None
    if command.host_network:
        return "--host-network opens its own port to the node"
    if command.container and command.container.runtime == "pyxis":
        return "under Pyxis its own port is open to the node"
    if subprocess.run(network_namespace.COMMAND, capture_output=True, check=False).returncode == 0:
        with suppress(FileNotFoundError):
            if time.time() - folder.no_namespace.stat().st_mtime < _REFUSAL_HOLDS_FOR:
                return f"a node has refused a network namespace lately, as {folder.no_namespace} records"
        return None
    if not site.scheduler.has_compute_nodes:
        raise InputError(
            "the server's own port cannot be kept private here",
            "This machine allows no network namespace, so its other users could call the server without a key.",
            "--host-network, if you are its only user; or a command that listens on {socket}",
        )
    return "network namespaces are off here, so its own port is open to the node"


def exclusive(site: Site, spec: JobSpec, reason: str) -> JobSpec:
    """Return it asking for a whole node, or refuse where the site's policy forbids that."""
    if not site.scheduler.has_compute_nodes or any(
        text in ("--exclusive", "--exclusive=user") for text in spec.sbatch or []
    ):
        return spec
    whole = JobSpec(sbatch=[*(spec.sbatch or []), "--exclusive"])
    try:
        site.settings.policy.check_options(whole, site.settings.defaults)
    except InputError as error:
        detail = f"That is because {reason}. {error.detail}"
        raise InputError("it needs a node to itself", detail, "a command that listens on {socket}") from None
    return replace(spec, sbatch=whole.sbatch)
