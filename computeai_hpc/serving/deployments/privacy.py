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

_SECONDS_REFUSAL_HOLDS = 30 * 86400  # After this long, a network namespace is tried again.


def with_tls(site: Site, deployment: Deployment, wanted: bool | None) -> Deployment:
    """Return the deployment with TLS as the user wants it. By default TLS is on wherever it listens beyond loopback."""
    is_declined = deployment.no_tls if wanted is None else not wanted
    if is_declined:
        return replace(deployment, tls=None, site_certificate=None, no_tls=True)
    if deployment.tls:
        return deployment
    # A site's certificate is for its compute nodes.
    if not deployment.in_foreground and (pair := _find_site_certificate(site)):
        return replace(deployment, tls="site", site_certificate=pair, no_tls=False)
    if wanted or deployment.is_on_network:
        return replace(deployment, tls="own", no_tls=False)
    return deployment


def _find_site_certificate(site: Site) -> tuple[str, str] | None:
    """Return the files of the site's certificate and of its key, if the profile names them."""
    certificate = site.profile.tls_certificate
    if not certificate:
        return None
    key = site.profile.tls_key or certificate
    return str(expand(certificate, site.environ) or certificate), str(expand(key, site.environ) or key)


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
            if time.time() - folder.no_namespace.stat().st_mtime < _SECONDS_REFUSAL_HOLDS:
                return f"a node has refused a network namespace lately, as {folder.no_namespace} records"
        return None
    if not site.scheduler.has_compute_nodes:
        raise InputError(
            "the server's own port cannot be kept private here",
            "This machine allows no network namespace, so its other users could call the server without a key.",
            "--host-network, if you are its only user; or a command that listens on {socket}",
        )
    return "network namespaces are off here, so its own port is open to the node"


def ask_for_whole_node(site: Site, spec: JobSpec, reason: str) -> JobSpec:
    """Return the spec with --exclusive, or refuse where the site's policy forbids that."""
    options = spec.sbatch or []
    if not site.scheduler.has_compute_nodes or "--exclusive" in options or "--exclusive=user" in options:
        return spec
    whole = JobSpec(sbatch=[*options, "--exclusive"])
    try:
        site.settings.policy.check_options(whole, site.settings.defaults)
    except InputError as error:
        detail = f"That is because {reason}. {error.detail}"
        raise InputError(
            "the deployment needs a node to itself", detail, "a command that listens on {socket}"
        ) from None
    return replace(spec, sbatch=whole.sbatch)
